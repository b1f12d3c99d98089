import numpy as np
import pytest
import torch

import pyroem
from tests import helpers
from tests.helpers import make_blobs

OVERLAPPING_MEANS = [
    [[0], [2.07]],
    [[0], [1.5]],
    np.random.default_rng(0).normal(0, 1.5, (5, 2)),
    np.random.default_rng(0).normal(0, 0.8, (10, 8)),
]


@pytest.mark.parametrize("row_count", [300, 20_000])
def test_steps_match_the_reference_implementation(row_count, dtype, device):
    x = torch.tensor(make_blobs(row_count, [[0, 0], [3, 0], [0, 3]])[0], dtype=dtype, device=device)
    start, steps = helpers.make_mixture([[1, 1], [2, 0], [-1, 4]], [1, 2, 3]), []
    fit = pyroem.fit(x, 3, pyroem.EM(5, 0, accelerate=False), start=start, callback=steps.append)
    assert (fit.status, len(fit.history)) == ("max_iter", 6)
    assert (fit.mixture.means.dtype, fit.mixture.means.device) == (dtype, device)
    expected, tolerance = helpers.get_parameter_arrays(start), 30 * torch.finfo(dtype).eps + 1e-13
    for index, step in enumerate(steps):
        assert (step.index, step.objective) == (index, fit.history[index])
        assert step.objective.item() == pytest.approx(helpers.compute_log_prob(x.cpu(), *expected).sum(), rel=tolerance)
        for actual_array, expected_array in zip(helpers.get_parameter_arrays(step.mixture), expected, strict=True):
            np.testing.assert_allclose(actual_array, expected_array, atol=tolerance)
        expected = helpers.take_em_step(x.cpu(), *expected)
    assert fit.log_likelihood == fit.history[-1]


def test_acceleration_reduces_the_pass_count_tenfold_on_overlapping_clusters():
    pass_ratios = []
    for means in OVERLAPPING_MEANS:
        # Initialise near the true means: otherwise the two optimisers can converge to different local optima.
        x = make_blobs(10_000, means)[0]
        start = helpers.make_mixture(means + np.random.default_rng(1).normal(0, 0.4, np.shape(means)), 2.0)
        accelerated, unaccelerated = (
            helpers.fit_and_assert_monotone(x, len(means), pyroem.EM(20_000, accelerate=accelerate), start=start)
            for accelerate in (True, False)
        )
        assert accelerated.log_likelihood >= unaccelerated.log_likelihood - 1e-5 * len(x)
        pass_ratios.append(unaccelerated.passes / accelerated.passes)
    assert np.exp(np.log(pass_ratios).mean()) > 10


@pytest.mark.parametrize("seed", range(8))
def test_acceleration_adds_few_passes_on_separated_clusters(seed):
    x = make_blobs(2000, np.random.default_rng(seed).normal(0, 5, (4, 3)), seed=seed)[0]
    accelerated, unaccelerated = (
        pyroem.fit(x, 4, pyroem.EM(accelerate=accelerate), start="kmeans++", seed=0) for accelerate in (True, False)
    )
    assert accelerated.passes <= 1.2 * unaccelerated.passes


@pytest.mark.parametrize("means", OVERLAPPING_MEANS, ids=range(4))
def test_converged_fit_gains_little_from_more_steps(means, optimizer, dtype):
    x = torch.tensor(make_blobs(10_000, means, seed=1)[0], dtype=dtype)
    fit = pyroem.fit(x, len(means), optimizer)
    resumed_fit = pyroem.fit(x.double(), len(means), pyroem.EM(2000, 0, accelerate=False), start=fit.mixture)
    assert fit.converged
    assert resumed_fit.history[-1] - resumed_fit.history[0] < 1e-6 * len(x)


def test_reaching_max_iter_warns(optimizer):
    with pytest.warns(pyroem.ConvergenceWarning, match="max_iter=2"):
        fit = pyroem.fit(make_blobs(500, [[0], [2]])[0], 2, type(optimizer)(max_iter=2))
    assert (fit.status, fit.converged, fit.steps) == ("max_iter", False, 2)


def test_zero_tolerance_runs_max_iter_steps(optimizer, dtype):
    fit = helpers.fit_and_assert_monotone(
        torch.tensor(make_blobs()[0], dtype=dtype), 3, type(optimizer)(max_iter=200, tol=0)
    )
    assert (fit.status, fit.steps) == ("max_iter", 200)


@pytest.mark.parametrize("dimension_count", [2, 5, 20])
@pytest.mark.parametrize("offset", [30, 130])
def test_rounding_error_is_not_reported_as_failure(dimension_count, offset):
    means = np.outer([-offset - 1, -offset + 1, offset - 1, offset + 1], np.eye(dimension_count)[0])
    fit = pyroem.fit(
        make_blobs(1500, means)[0], 4, pyroem.EM(1500, 0, accelerate=False), start=helpers.make_mixture(means)
    )
    assert fit.status == "max_iter"
    assert fit.history.diff().min() > -1e-11 * 1500


def test_step_that_decreases_the_objective_is_rolled_back():
    class DivergingEM(pyroem.EM):
        def step(self, problem, state):
            return problem.evaluate(state.parameters._replace(means=state.parameters.means + 5))

    start = helpers.make_mixture([[0, 0], [7, 0], [0, 7]])
    with pytest.warns(pyroem.ConvergenceWarning, match="failed"):
        fit = pyroem.fit(make_blobs()[0], 3, DivergingEM(), start=start)
    assert fit.status == "failed"
    assert fit.history[0] == fit.history[-1] == fit.log_likelihood
    helpers.assert_same_mixture(fit.mixture, start, 1e-15)


def test_extrapolation_works_with_a_variance_at_the_floor():
    x = np.r_[np.random.default_rng(0).normal(size=(4000, 2)), np.full((50, 2), 0.5)].astype(np.float32)
    means = torch.tensor(np.r_[x[:6], x[-1:]])
    start = pyroem.SphericalMixture(torch.full((7,), 1 / 7), means, torch.tensor([1.0] * 6 + [0.01]))
    fit = pyroem.fit(x, 7, pyroem.EM(120, 0), start=start)
    assert fit.mixture.variances[-1] < 1e-10
    assert (fit.history.diff()[20:] == 0).double().mean() < 0.15  # a rejected step repeats the objective
