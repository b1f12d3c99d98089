"""A huge batch is fitted in parts, and gives what it would give whole."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem.data import Data
from pyroem.fitting import chunking
from tests.helpers import make_blobs

X = np.stack([make_blobs(60, [[0, 0], [8 + seed, 0]], seed=seed)[0] for seed in range(12)]).reshape(6, 2, 60, 2)
X[4, 1, 7] = -999


@pytest.fixture
def fit_in_chunks(monkeypatch):
    def fit(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(chunking, "_MAX_CHUNK_SIZE", 4)
            return pyroem.fit(*arguments, batched=True, **options)

    return fit


@pytest.mark.parametrize("shape", [(60,), (6, 2, 60)])
def test_the_fits_are_those_of_the_whole_batch(fit_in_chunks, optimizer, shape):
    options = {"sample_weight": 1 + np.arange(np.prod(shape)).reshape(shape) % 7, "seed": 0}
    whole, fit = pyroem.fit(X, 2, optimizer, batched=True, **options), fit_in_chunks(X, 2, optimizer, **options)
    assert fit.status == whole.status
    assert fit.outliers(X).nonzero().tolist() == [[4, 1, 7]]
    torch.testing.assert_close(fit.bic, whole.bic)
    torch.testing.assert_close(fit.history[..., -1], whole.log_likelihood)
    torch.testing.assert_close(
        fit_in_chunks(X, 2, start=whole.mixture, **options).history[..., 0], whole.log_likelihood
    )


def test_gradients_are_those_of_the_whole_batch(fit_in_chunks):
    x = torch.tensor(X, requires_grad=True)
    fits = fit_in_chunks(x, 2, differentiable=True, seed=0), pyroem.fit(x, 2, batched=True, differentiable=True, seed=0)
    torch.testing.assert_close(*(torch.autograd.grad(fit.mixture.means.square().sum(), x) for fit in fits))


def test_messages_number_the_data_sets_of_the_whole_batch(fit_in_chunks, capsys):
    with pytest.raises(ValueError, match="row 7, column 0 in data set 4, 1"):
        fit_in_chunks(np.where(X == -999, np.nan, X), 2)
    with pytest.warns(pyroem.CollapseWarning, match=r"1 of 12 fits \(data sets \(4, 1\)\)"):
        fit_in_chunks(np.where((X == -999).any((2, 3), keepdims=True), 1.0, X), 2, progress=True, seed=0)
    assert "chunks" in capsys.readouterr().err


def test_data_sets_of_unequal_lengths_cost_what_they_cost_apart(monkeypatch):
    def count_evaluated_rows(datasets):
        row_counts.clear()
        pyroem.fit(datasets, 2, batched=True, seed=0)
        return sum(row_counts)

    def record_pass(data, parameters):
        row_counts.append(data.row_count * len(parameters.weights))
        return compute_statistics(data, parameters)

    row_counts, compute_statistics = [], Data.compute_statistics
    monkeypatch.setattr(Data, "compute_statistics", record_pass)
    short = [make_blobs(50, [[0, 0], [8, 0]], seed=seed)[0] for seed in range(20)]
    long = [make_blobs(5000, [[0, 0], [8, 0]])[0]]
    assert count_evaluated_rows(short + long) == count_evaluated_rows(short) + count_evaluated_rows(long)
