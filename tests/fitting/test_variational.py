import math

import numpy as np
import pytest
import torch
from pyro.infer import MCMC, NUTS, Predictive
from pyro.infer.autoguide import init_to_value
from scipy import stats

import pyroem
from pyroem import MixtureModel, Prior, VariationalEM
from pyroem.problems.variational import Posterior
from pyroem.validation import validate
from tests.helpers import assert_same_mixture, fit_and_assert_monotone, make_blobs

X = make_blobs(900)[0]


def test_elbo_equals_the_log_evidence_for_one_component():
    x = X[:12, 0]
    fit = pyroem.fit(x, MixtureModel(1, prior=Prior(1, 0.5, 3, 2)), VariationalEM())
    log_evidence = stats.multivariate_t(np.ones(12), 2 / 3 * (np.eye(12) + 1 / 0.5), df=6).logpdf(x)
    assert fit.history[-1].item() == pytest.approx(log_evidence, rel=1e-10)


@pytest.mark.parametrize(("component_count", "dimension_count"), [(1, 1), (3, 1), (1, 10), (7, 2), (25, 3), (10, 40)])
def test_pruning_keeps_the_true_component_count(component_count, dimension_count, device):
    axis_count = min(dimension_count, 3)
    lattice_shape = (math.ceil(component_count ** (1 / axis_count)),) * axis_count
    lattice_points = np.array(np.unravel_index(np.arange(component_count), lattice_shape)).T
    means = 6.0 * lattice_points @ np.eye(axis_count, dimension_count)
    x = torch.tensor(make_blobs(150 * component_count, means)[0], device=device)
    max_component_count = 2 * component_count + 5
    fit = fit_and_assert_monotone(x, max_component_count, VariationalEM(), seed=0)
    assert (len(fit.mixture.weights), fit.converged) == (component_count, True)
    assert f"kept {component_count} of {max_component_count}" in repr(fit)
    for name in fit.values.keys() - {"variances"}:
        torch.testing.assert_close(fit.posterior[name].mean, fit.values[name])
    torch.testing.assert_close(
        fit.posterior["variances"].sample((4000,)).mean(0), fit.mixture.variances, rtol=0.02, atol=0
    )


def test_variances_of_narrow_distant_clusters_are_not_inflated():
    x = make_blobs(900, 1e4 * np.eye(3), [0.01, 0.01, 1])[0]
    assert_same_mixture(pyroem.fit(x, 8, VariationalEM()).mixture, pyroem.fit(x, 3).mixture, 0.02)


@pytest.mark.parametrize(
    ("x", "expected_count"),
    [
        (X.round(), 3),
        (X.repeat(2, 0), 3),
        (np.r_[X, np.full((90, 2), 12.0)], 4),
        (np.r_[X, [[900, 0]]], 4),
    ],
    ids=["rounded", "repeated", "a point mass", "an outlier"],
)
def test_component_count_on_irregular_data(x, expected_count):
    assert fit_and_assert_monotone(x, 10, VariationalEM(), seed=0).model.components == expected_count


def test_equal_rows_keep_one_component_and_warn_of_its_collapse():
    with pytest.warns(pyroem.CollapseWarning, match="All the rows are equal"):
        assert fit_and_assert_monotone(np.ones((30, 2)), 10, VariationalEM(), seed=0).model.components == 1


def test_weights_and_streams_match_repeated_rows():
    model, counts = MixtureModel(6, prior=Prior(0, 0.01, 1, 1, 0.1)), np.arange(900) % 3
    expected = pyroem.fit(X.repeat(counts, 0), model, VariationalEM())
    for options in ({"x": X, "sample_weight": counts}, {"x": np.array_split(X.repeat(counts, 0), 4)}):
        actual = pyroem.fit(model=model, optimizer=VariationalEM(), **options)
        assert actual.history[-1].item() == pytest.approx(expected.history[-1].item())


def test_fit_with_missing_values_matches_em():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.15, np.nan, X)
    actual = fit_and_assert_monotone(x, 6, VariationalEM(), missing="marginalize")
    expected = pyroem.fit(x, 3, missing="marginalize")
    assert_same_mixture(actual.mixture, expected.mixture, 0.02)


def test_posterior_matches_nuts_on_separated_clusters():
    x = torch.tensor(make_blobs(200, [[0], [9]], [1, 2])[0])
    fit = pyroem.fit(x, MixtureModel(2, prior=Prior(0, 0.01, 1, 1)), VariationalEM())
    kernel = NUTS(fit.model.marginal, init_strategy=init_to_value(values=fit.values), max_tree_depth=3)
    (mcmc := MCMC(kernel, 900, 150, disable_progbar=True)).run(x)
    torch.testing.assert_close(fit.posterior["means"].stddev, mcmc.get_samples()["means"].std(0), rtol=0.1, atol=0)
    assert Predictive(fit.model, guide=fit.guide, num_samples=3, return_sites=["obs"])(rows=5)["obs"].shape == (3, 5, 1)


def test_incorrect_elbo_fails_validation(monkeypatch):
    compute_original = Posterior.compute_kl_divergence
    monkeypatch.setattr(Posterior, "compute_kl_divergence", lambda *arguments: compute_original(*arguments) + 1)
    report = validate(VariationalEM(), problems=pyroem.validation.cases()[:2])
    for result in report.results:
        assert "not Pyro's ELBO" in result.failures


@pytest.mark.parametrize(
    "options",
    [
        {"x": X.reshape(3, 300, 2), "batched": True},
        {"labels": np.zeros(900, int)},
        {"model": MixtureModel(3, background=True)},
        {"model": MixtureModel(3, fixed={"variances": 1})},
    ],
)
def test_unsupported_options_raise(options):
    with pytest.raises(ValueError, match="VariationalEM does not combine"):
        pyroem.fit(**{"x": X, "model": 3, "optimizer": VariationalEM()} | options)
