"""The interface of the `fake_cuda` fixture.

with fake_cuda.count() as counts:
    pyroem.fit(rows, 3)
assert counts.waits <= 10, counts

with fake_cuda.tf32():
    pyroem.fit(rows, 3)

with fake_cuda.no_float64():
    pyroem.fit(rows, 3)

multiprocessing.get_context("spawn").Process(target=fake_cuda.worker(function), args=(rank,))
"""

from tests.fake_cuda.counting import count
from tests.fake_cuda.installation import worker
from tests.fake_cuda.precision import no_float64, tf32

__all__ = ["count", "no_float64", "tf32", "worker"]
