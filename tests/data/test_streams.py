import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyroem
from pyroem.data import streams
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs

X, LABELS = make_blobs(1003, [[0, 0], [4, 0], [0, 4]])
X = torch.tensor(X[LABELS.argsort()])


class BufferReusingStream:
    """Reuses one buffer for every batch."""

    def __iter__(self):
        buffer = torch.empty(100, 2, dtype=X.dtype)
        for batch in X.split(100):
            yield buffer[: len(batch)].copy_(batch)


STREAMS = {
    "loader": lambda: DataLoader(X, 64),
    "tuples": lambda: DataLoader(TensorDataset(X), 64),
    "shuffled": lambda: DataLoader(X, 500, shuffle=True),
    "arrays": lambda: [*np.array_split(X.numpy(), 7), np.empty((0, 2))],
    "frames": lambda: [pytest.importorskip("pandas").DataFrame(batch) for batch in np.array_split(X.numpy(), 3)],
    "dicts": lambda: [{"x": batch} for batch in X.split(300)],
    "reused buffer": BufferReusingStream,
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_MIN_BLOCK_ELEMENTS", 600)
    monkeypatch.setattr(streams, "MAX_CACHED_BYTES", 0)


def test_small_stream_is_cached_after_two_passes(monkeypatch):
    class CountingStream(BufferReusingStream):
        pass_count = 0

        def __iter__(self):
            self.pass_count += 1
            return super().__iter__()

    expected, stream = pyroem.fit(BufferReusingStream(), 3, seed=0), CountingStream()
    monkeypatch.setattr(streams, "MAX_CACHED_BYTES", 2**20)
    torch.testing.assert_close(pyroem.fit(stream, 3, seed=0).history, expected.history, rtol=0, atol=0)
    assert stream.pass_count == 2


@pytest.mark.parametrize("name", STREAMS)
def test_stream_fit_matches_in_memory_fit(name, optimizer, device):
    actual = helpers.fit_and_assert_monotone(STREAMS[name](), 3, optimizer, seed=0, device=device)
    expected = pyroem.fit(X, 3, optimizer, seed=0)
    assert actual.mixture.means.device == device
    assert actual.bic.item() == pytest.approx(expected.bic.item(), abs=1e-4)
    assert_same_mixture(actual.mixture, expected.mixture, 1e-3 if name == "shuffled" else 1e-9)
    if name == "shuffled":
        with pytest.raises(ValueError, match="shuffle=False"):
            actual.predict(STREAMS[name]())
    else:
        torch.testing.assert_close(actual.log_prob(STREAMS[name]()), expected.log_prob(X))


def test_large_sorted_stream_and_memory_map_match_in_memory_fit(optimizer, tmp_path):
    x, labels = make_blobs(80_000, 8 * np.mgrid[:3, :3].reshape(2, -1).T, dtype=np.float32)
    x = x[labels.argsort()]
    np.save(tmp_path / "x.npy", x)
    expected = pyroem.fit(x, 9, optimizer, seed=0)
    for source in (np.array_split(x, 13), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_same_mixture(pyroem.fit(source, 9, optimizer, seed=0).mixture, expected.mixture, 1e-4)


def test_batches_supply_weights_and_labels(optimizer):
    row_indices = torch.arange(len(X))
    weights = row_indices % 3
    labels = torch.where(row_indices % 50 == 0, torch.tensor(np.sort(LABELS)), -1)
    records = [
        {"x": row, "sample_weight": weight, "labels": label}
        for row, weight, label in zip(X, weights, labels, strict=True)
    ]
    actual = pyroem.fit(DataLoader(records, 250), 3, optimizer, seed=0)
    expected = pyroem.fit(X, 3, optimizer, sample_weight=weights, labels=labels, seed=0)
    assert_same_mixture(actual.mixture, expected.mixture)


def test_loader_of_scalars_is_one_column_and_generator_can_be_scored():
    fit = pyroem.fit(DataLoader(X[:, 0], 100), 2, seed=0)
    actual = fit.predict(batch[:, :1] for batch in X.split(100))
    expected = pyroem.fit(X[:, 0], 2, seed=0).predict(X[:, 0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class NoisyStream:
    def __iter__(self):
        return iter((X + 1e-9 * torch.randn(X.shape)).split(100))


class ExhaustibleStream:
    def __init__(self):
        self.batches = iter(X.split(100))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("make_stream", "message"),
    [
        (lambda: (batch for batch in X.split(100)), "one-shot"),
        (NoisyStream, "changed between passes"),
        (ExhaustibleStream, "1003 rows and then 0"),
        (lambda: DataLoader(TensorDataset(X, X[:, 0]), 64), "2 arrays.*sample_weight"),
        (lambda: DataLoader(X, None), "one row or one column"),
        (lambda: DataLoader(X, 64, drop_last=True), "drop_last"),
        (lambda: DataLoader(X, 64, sampler=DistributedSampler(X, 2, 0)), "repeats or drops"),
        (lambda: TensorDataset(X), "DataLoader"),
        (lambda: [{"rows": X}], "keys"),
        (lambda: [X, X[:, :1]], "Batch 1 has 1 columns"),
        (lambda: [X, X.index_fill(0, torch.tensor(2), torch.nan)], "row 1005, column 0"),
        (lambda: DataLoader([]), "no rows"),
    ],
)
def test_fit_rejects_an_invalid_stream(make_stream, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pyroem.fit(make_stream(), 3)


def test_killed_fit_resumes_from_its_checkpoint(tmp_path):
    x = make_blobs(2000, [[0], [2]])[0]
    np.save(tmp_path / "x.npy", x)
    code = (
        "import numpy, time, pyroem\n"
        "def save_checkpoint(step):\n"
        "    pyroem.save(step.mixture, 'checkpoint')\n"
        "    if step.index == 5: print(flush=True)\n"
        "    time.sleep(0.002)\n"
        "pyroem.fit(numpy.load('x.npy'), 2, pyroem.EM(10**6, 0, False), seed=0, callback=save_checkpoint)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = pyroem.fit(x, 2, start=pyroem.load(tmp_path / "checkpoint"))
    uninterrupted = pyroem.fit(x, 2, seed=0)
    assert resumed.history[0] > uninterrupted.history[0]
    assert_same_mixture(resumed.mixture, uninterrupted.mixture, 1e-3)
