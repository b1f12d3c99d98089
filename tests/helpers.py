"""Test data, shared assertions, and NumPy reference formulas that share no code with the package."""

import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from scipy.stats import norm

import pyroem
from pyroem.optimizers import loop
from tests import fake_cuda

needs_cuda = pytest.mark.skipif(not (torch.cuda.is_available() or fake_cuda.is_installed()), reason="no CUDA device")


def run_python(code, **options):
    """Run `code` in a new interpreter and return its standard output. `options` are passed to `subprocess.run`."""
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_blobs(row_count=600, means=((0, 0), (7, 0), (0, 7)), scales=1.0, seed=0, dtype=np.float64):
    """Return rows (N, D) and labels (N,) from equally weighted Gaussians with standard deviations `scales`."""
    rng, means = np.random.default_rng(seed), np.asarray(means, float)
    labels = rng.integers(len(means), size=row_count)
    noise = rng.normal(size=(row_count, means.shape[1])) * np.broadcast_to(scales, len(means))[labels, None]
    return (means[labels] + noise).astype(dtype), labels


def make_mixture(means, variances=1.0, weights=None, dtype=torch.float64):
    means = torch.as_tensor(np.asarray(means), dtype=dtype)
    return pyroem.SphericalMixture([1 / len(means)] * len(means) if weights is None else weights, means, variances)


def get_parameter_arrays(mixture):
    """Return the weights, means and variances of `mixture` as float64 arrays."""
    return [tensor.detach().cpu().double().numpy() for tensor in (mixture.weights, mixture.means, mixture.variances)]


def compute_log_joint(x, weights, means, variances):
    """Return log p(x, z) with shape (N, K). NaN marks a missing value, which is marginalised."""
    log_densities = norm.logpdf(np.asarray(x, float)[:, None], means, np.sqrt(variances)[:, None])
    return np.log(weights) + np.nansum(log_densities, -1)


def compute_log_prob(x, *parameters):
    return logsumexp(compute_log_joint(x, *parameters), 1)


def compute_responsibilities(x, *parameters):
    return np.exp(compute_log_joint(x, *parameters) - compute_log_prob(x, *parameters)[:, None])


def take_em_step(x, *parameters):
    """Return the weights, means and variances after one maximum-likelihood EM step from `parameters`."""
    x = np.asarray(x, float)
    responsibilities = compute_responsibilities(x, *parameters)
    counts = responsibilities.sum(0)
    means = responsibilities.T @ x / counts[:, None]
    variances = (responsibilities * ((x[:, None] - means) ** 2).mean(-1)).sum(0) / counts
    return responsibilities.mean(0), means, variances


def match_components(mixture, means):
    """Return the weights, means and variances of `mixture`, permuted to minimise the squared distance to `means`."""
    parameters = get_parameter_arrays(mixture)
    squared_distances = ((np.asarray(means, float)[:, None] - parameters[1]) ** 2).sum(-1)
    order = linear_sum_assignment(squared_distances)[1]
    return [parameter[order] for parameter in parameters]


def assert_same_mixture(actual, expected, tolerance=1e-6):
    """Assert equality up to component order. `tolerance` is absolute for weights, in σ for means, and else relative."""
    expected_weights, expected_means, expected_variances = get_parameter_arrays(expected)
    actual_weights, actual_means, actual_variances = match_components(actual, expected_means)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=tolerance, rtol=0)
    mean_errors = (actual_means - expected_means) / np.sqrt(expected_variances)[:, None]
    np.testing.assert_allclose(mean_errors, 0, atol=tolerance, err_msg="actual minus expected means, in σ")
    np.testing.assert_allclose(actual_variances, expected_variances, rtol=tolerance)


class LaplaceMeans(pyroem.MixtureModel):
    """A model with a non-conjugate Laplace(-5, 0.2) prior on the means."""

    def means_prior(self, like, variances):
        return dist.Laplace(like - 5, 0.2).expand((self.components, len(like))).to_event(2)


class _MonotonicityChecker:
    """Wraps `optimizer` and checks the objective of each proposal, before the loop can roll the proposal back."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.max_iter, self.tol, self.init = optimizer.max_iter, optimizer.tol, optimizer.init
        self.max_magnitude = 0

    def step(self, problem, state):
        proposal = self.optimizer.step(problem, state)
        assert np.isfinite(proposal.objective).all(), f"the objective is {proposal.objective}, expected finite values"
        self.max_magnitude = max(self.max_magnitude, abs(state.objective).max(), abs(proposal.objective).max())
        change = proposal.objective - state.objective
        min_change = -4 * problem.data.eps * self.max_magnitude
        assert change.min() >= min_change, f"the objective changed by {change}, expected at least {min_change}"
        return proposal


def fit_and_assert_monotone(*arguments, **options):
    """Call `pyroem.fit`, and assert that no proposal decreases the objective by more than the rounding error."""
    solve = loop.solve
    with mock.patch.object(loop, "solve", lambda optimizer, *args: solve(_MonotonicityChecker(optimizer), *args)):
        return pyroem.fit(*arguments, **options)
