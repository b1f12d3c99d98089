import os

import matplotlib
import pyro
import pytest
import torch

import pyroem
from tests.fake_cuda import api as fake_cuda_api
from tests.fake_cuda import is_installed
from tests.helpers import needs_cuda

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers share the CPU cores. Multithreading tests set the thread count with the `threads` fixture.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # `make test-cuda` selects tests by the keyword "cuda". Without it, a test that uses `fake_cuda` would never run.
    for item in items:
        if "fake_cuda" in item.fixturenames:
            item.extra_keyword_matches.add("cuda")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def fake_cuda():
    """The module `tests.fake_cuda.api`. Skips the test if the fake CUDA backend is not installed."""
    if not is_installed():
        pytest.skip("needs the fake CUDA backend: make test-cuda")
    return fake_cuda_api


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=[pyroem.EM(), pyroem.GradientMAP()], ids=["em", "gradient"])
def optimizer(request):
    return request.param


@pytest.fixture
def threads():
    """`torch.set_num_threads`. The original thread count is restored after the test."""
    original_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_thread_count)


@pytest.fixture(autouse=True)
def _reset_pyro_state():
    pyro.set_rng_seed(0)
    pyro.enable_validation(True)  # torch.compile disables validation for the whole process
    pyro.clear_param_store()
