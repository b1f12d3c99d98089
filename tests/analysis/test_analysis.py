import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import pyroem
from pyroem import analysis
from pyroem.analysis import Setting
from tests import helpers

X = helpers.make_blobs(300, [[0, 0], [3, 0], [0, 3]])[0]
INITIAL_MIXTURE = helpers.make_mixture([[1, 1], [2, -1], [-1, 2]], [1, 2, 3])


def test_log_likelihood_gain_equals_q_gain_plus_kl(optimizer):
    mixtures = []
    fit = pyroem.fit(X, 3, optimizer, start=INITIAL_MIXTURE, callback=lambda step: mixtures.append(step.mixture))
    for old, new, expected_gain in zip(mixtures, mixtures[1:], fit.history.diff().tolist(), strict=False):
        actual = analysis.decompose(X, old, new)
        old_parameters, new_parameters = map(helpers.get_parameter_arrays, (old, new))
        responsibilities = helpers.compute_responsibilities(X, *old_parameters)
        expected_kl = special.rel_entr(responsibilities, helpers.compute_responsibilities(X, *new_parameters)).sum()
        expected_q = (responsibilities * helpers.compute_log_joint(X, *new_parameters)).sum()
        assert actual.kl >= 0
        assert actual.kl.item() == pytest.approx(expected_kl, abs=1e-9)
        assert actual.new.R.item() == pytest.approx((responsibilities * np.log(new_parameters[0])).sum())
        assert sum(actual.new).item() == pytest.approx(expected_q)
        assert (actual.q_gain + actual.kl).item() == pytest.approx(expected_gain, abs=1e-9)
        assert actual.gain.item() == pytest.approx(expected_gain, abs=1e-9)


def test_lower_bound_is_tight_at_the_old_mixture_and_maximal_at_the_em_step():
    new = pyroem.fit(X, 3, pyroem.EM(1, 0), start=INITIAL_MIXTURE).mixture
    positions, log_likelihood, bound = analysis.lower_bound(X, INITIAL_MIXTURE, new)
    assert (bound - log_likelihood).max().item() <= 1e-9
    assert positions[(log_likelihood - bound).argmin()].item() == pytest.approx(0, abs=1e-6)
    assert positions[bound.argmax()].item() == pytest.approx(1)
    expected = helpers.compute_log_prob(X, *helpers.get_parameter_arrays(INITIAL_MIXTURE)).sum()
    assert log_likelihood[20].item() == pytest.approx(expected)


def test_fraction_outside_the_concentration_bound_matches_chi_square_tails():
    findings = analysis.concentration(Setting(components=3, sigma=2, trials=30))
    half_width = math.sqrt(50 * math.log(2000))
    expected = stats.chi2.sf(50 + half_width, 50) + stats.chi2.cdf(50 - half_width, 50)
    tolerance = 4 * findings.standard_error("own mean: rows outside")
    assert findings.mean("own mean: rows outside") == pytest.approx(expected, abs=tolerance)
    assert findings.mean("own mean: average inside") == 1
    assert findings.mean("own mean: every row inside") == 0


def test_subspace_distance_matches_random_matrix_theory():
    spike_eigenvalue, aspect_ratio = 4**2 / 4, 200 / 2000  # of the spiked covariance model
    cosine_squared = (1 - aspect_ratio / spike_eigenvalue**2) / (1 + aspect_ratio / spike_eigenvalue)
    findings = analysis.subspace(Setting(dims=200, trials=10))
    assert findings.mean("distance in σ") == pytest.approx(math.sqrt(8 * (1 - cosine_squared)), rel=0.05)


@pytest.mark.parametrize("sigma", [0.1, 1])
def test_projection_changes_s_by_the_entropy_of_the_dropped_dimensions(sigma):
    findings = analysis.first_step(Setting(sigma=sigma, guess_error=0, trials=5))
    assert findings.mean("change of S") == pytest.approx(48 * stats.norm(0, sigma).entropy(), abs=0.2)
    assert "rows not lowered" in repr(findings)


@pytest.mark.parametrize("learn", ["all", "means"])
@pytest.mark.parametrize(
    "truth", [Setting(dims=1).truth(), Setting(3, 2, sigma_ratio=1.5).truth()], ids=["symmetric", "asymmetric"]
)
def test_convergence_map_matches_individual_fits(truth, learn):
    x, optimizer = truth.sample((300,)), pyroem.EM(200, 1e-6, accelerate=False)
    actual = analysis.convergence_map(truth, x, grid=[-3, 0.5, 2], learn=learn, optimizer=optimizer)
    fixed = {"weights": truth.weights, "variances": truth.variances} if learn == "means" else None
    model = pyroem.MixtureModel(len(truth.weights), fixed=fixed)
    for i, j in [(0, 1), (2, 0), (1, 2)]:
        means = truth.means.clone()
        means[:2, 0] = truth.means[:2, 0].mean() + actual.grid[[i, j]]
        initial_mixture = pyroem.SphericalMixture(truth.weights, means, truth.variances)
        expected = pyroem.fit(x, model, pyroem.EM(int(actual.steps[i, j]), 0, False), start=initial_mixture)
        torch.testing.assert_close(actual.mixture.means[i, j], expected.mixture.means)


def test_only_equal_initial_means_fail_with_fixed_weights_and_variances(optimizer):
    truth = Setting(dims=1, separation=analysis.separation_for(0.15)).truth()
    assert stats.norm.cdf(truth.means[0, 0]) == pytest.approx(0.15)
    result = analysis.convergence_map(truth, grid=6, learn="means", optimizer=optimizer)
    torch.testing.assert_close(result.found, ~torch.eye(6, dtype=torch.bool))
    assert result.shares()["equal means"] == pytest.approx(1 / 6)


def test_success_rate_of_random_starts_increases_with_max_iter():
    setting = Setting(dims=1, rows=500, separation=2.5)
    success_rates = {
        max_iter: analysis.random_starts(setting, optimizer=pyroem.EM(max_iter, 1e-6, False)).mean("found")
        for max_iter in (10, 1000)
    }
    assert success_rates[10] < 0.5
    assert success_rates[1000] > 0.9
