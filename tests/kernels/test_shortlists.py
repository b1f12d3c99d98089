"""The shortlist kernel is exact for any cached state, and its sparse passes approximate the exact result."""

import numpy as np
import pytest
import torch

from pyroem.core import Parameters, Rows
from pyroem.kernels.numba import NumbaKernel, shortlists
from pyroem.utils.arrays import to_numpy
from tests.kernels.contract import assert_contract, make_inputs

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _force_shortlists(monkeypatch):
    monkeypatch.setattr(shortlists, "_MAX_SHORTLIST_FRACTION", 1)


def make_factory(rows):
    """A `Shortlists` factory whose cached assignments for `rows` are random."""
    row_count = rows.values.shape[1]
    factory = shortlists.Shortlists(row_count, 1)
    factory.cache_assignments(rows, np.random.default_rng(0).integers(500, size=row_count))
    return factory


@pytest.mark.parametrize("spread", [2, 12, 40])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1500, 3, 250), (700, 17, 30), (330, 70, 130), (200, 203, 9)], ids=str)
def test_contract_holds_for_random_and_computed_assignments(dtype, shape, spread):
    rows, parameters = make_inputs(shape, dtype, spread)
    factory = make_factory(rows)
    for _ in range(2):
        assert_contract((factory, CPU), rows, parameters)
    assert len(factory.get_cache(rows).spans) > 0


@pytest.mark.parametrize(("dtype", "spread"), [(torch.float64, 2), (torch.float64, 12), (torch.float32, 12)])
def test_contract_holds_with_all_screening_levels_and_multiple_blocks(dtype, spread):
    rows, parameters = make_inputs((170, 345, 140), dtype, spread)
    factory = make_factory(rows)
    for _ in range(2):
        assert_contract((factory, CPU), rows, parameters)


@pytest.mark.parametrize("dims", [2, 40])
@pytest.mark.parametrize("missing", [False, True])
def test_weights_labels_and_missing_values(dims, missing):
    rows, parameters = make_inputs((400, dims, 20), torch.float32, spread=15)
    values = rows.values.masked_fill((torch.rand(rows.values.shape) < 0.3) & missing, torch.nan)
    rows = Rows(values, torch.randint(3, (1, 400)).float(), torch.randint(-60, 20, (1, 400)).clamp_min(-1), missing)
    assert_contract((make_factory(rows), CPU), rows, parameters)


@pytest.mark.parametrize("dims", [2, 256])
def test_screening_keeps_overlapping_components_far_from_the_center(dtype, dims):
    rows, (weights, means, variances) = make_inputs((300, dims, 12), dtype, spread=4)
    shifts = 3e3 * torch.randn(3, 1, dims).round()
    rows = Rows((rows.values + shifts.to(dtype)).view(1, -1, dims))
    means = (means + shifts).to(dtype).double().view(1, -1, dims)
    factory = make_factory(rows)
    for _ in range(2):
        assert_contract((factory, CPU), rows, Parameters(weights.repeat(1, 3) / 3, means, variances.repeat(1, 3)))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_shortlists_are_short_and_sparse_passes_read_only_active_tiles(threads, thread_count):
    threads(thread_count)
    rows, parameters = make_inputs((20_000, 32, 200), torch.float32, spread=15)
    factory, parameters = shortlists.Shortlists(20_000, 1), to_numpy(parameters)
    exact = [factory(parameters, CPU).compute_statistics(rows) for _ in range(2)][-1]
    dense = NumbaKernel(parameters, CPU).compute_statistics(rows)
    np.testing.assert_allclose(exact.offsets, dense.offsets, atol=1e-3)
    assert np.diff(factory.get_cache(rows).spans).mean() < 5

    all_active = factory.create_sparse_kernel(np.ones(200, bool))(parameters, CPU).compute_statistics(rows)
    np.testing.assert_allclose(all_active.counts, exact.counts, rtol=1e-5)
    five_active = factory.create_sparse_kernel(np.arange(200) < 5)(parameters, CPU).compute_statistics(rows)
    np.testing.assert_allclose(five_active.offsets[:, :5], exact.offsets[:, :5], atol=1e-3)
    assert five_active.counts.sum() < 0.1 * 20_000


def test_a_tempered_pass_divides_the_logits(monkeypatch):
    monkeypatch.setattr(shortlists, "_TEMPERED_MARGIN", 25)
    rows, parameters = make_inputs((900, 40, 70), torch.float64, spread=6)
    x, (weights, means, variances) = rows.values[0], (parameter[0] for parameter in parameters)
    logits = weights.log() - 20 * variances.log() - torch.cdist(x, means).square() / (2 * variances)
    factory, responsibilities = make_factory(rows), (logits / 3).softmax(1)
    for rebuild in (True, False):
        actual = factory.compute_tempered_statistics(rows, to_numpy(parameters), 3, rebuild)
        np.testing.assert_allclose(actual.counts[0], responsibilities.sum(0), atol=1e-6)
        expected = responsibilities.T @ x - responsibilities.sum(0)[:, None] * means
        np.testing.assert_allclose(actual.offsets[0], expected, atol=1e-5)
    assert_contract((factory, CPU), rows, parameters)


def test_assignments_of_a_slice_match_the_current_parameters():
    rows, parameters = make_inputs((3000, 4, 30), torch.float32, spread=15)
    factory, parameters = make_factory(rows), to_numpy(parameters)
    factory(parameters, CPU).compute_statistics(rows)
    for mixture in (parameters, parameters._replace(means=parameters.means[:, ::-1].copy())):
        actual, expected = ({"component": torch.empty(1, 700, dtype=torch.int64)} for _ in range(2))
        factory(mixture, CPU).score_rows(rows.take(slice(1000, 1700)), actual)
        NumbaKernel(mixture, CPU).score_rows(rows.take(slice(1000, 1700)), expected)
        torch.testing.assert_close(actual, expected)


def test_old_blocks_are_evicted_from_the_cache():
    factory = shortlists.Shortlists(1000, 1)
    for _ in range(50):
        factory.cache_assignments(Rows(torch.randn(1, 100, 2)), np.zeros(100))
    assert len(factory.caches) <= 20
