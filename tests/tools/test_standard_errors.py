import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

import pyroem
from pyroem import MixtureModel, Prior, compute_standard_errors
from tests.programs import hard_cases


def compute_numerical_errors(compute_objective, optimum, step=1e-4):
    """Invert a finite-difference Hessian in the natural parameters."""
    shifts = step * np.eye(len(optimum))
    hessian = [
        [sum(s * t * compute_objective(optimum + s * a + t * b) for s in (1, -1) for t in (1, -1)) for b in shifts]
        for a in shifts
    ]
    return np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / (2 * step) ** 2)))


def make_rows(seed=0, separation=2.5):
    rng = np.random.default_rng(seed)
    return np.r_[rng.normal(0, 1, (200, 2)), rng.normal(separation, 0.7, (100, 2))]


@pytest.mark.parametrize("is_tied", [False, True])
def test_separated_clusters_have_the_closed_form_errors_in_a_batch(is_tied, dtype, device):
    x = torch.tensor(np.stack([make_rows(0, 50), 1e-3 * make_rows(1, 50)]), dtype=dtype, device=device)
    fit = pyroem.fit(x, MixtureModel(2, is_tied), batched=True, seed=0)
    weights, _, variances = (fit.values[name] for name in ("weights", "means", "variances"))
    expected = {
        "weights": (weights * (1 - weights) / 300).sqrt(),
        "variances": variances * (1 / (300 if is_tied else 300 * weights)) ** 0.5,
        "means": (variances / (300 * weights)).sqrt()[..., None].expand(-1, -1, 2),
    }
    torch.testing.assert_close(compute_standard_errors(x, fit), expected, rtol=1e-3, atol=0)


def test_errors_with_a_prior_weights_labels_and_missing_values_match_finite_differences():
    x, rng = make_rows(), np.random.default_rng(1)
    x[rng.random(x.shape) < 0.1] = np.nan
    options = {
        "sample_weight": rng.integers(3, size=300),
        "labels": np.where(np.arange(300) % 50, -1, np.arange(300) // 200),
    }
    model = MixtureModel(2, prior=Prior([0, 0], 0.5, 3.0, 2.0, concentration=2.0), background=False)
    fit = pyroem.fit(x, model, pyroem.EM(tol=1e-12), missing="marginalize", seed=0, **options)

    def compute_objective(parameters):
        weights, variances, means = (
            np.r_[parameters[0], 1 - parameters[0]],
            parameters[1:3],
            parameters[3:].reshape(2, 2),
        )
        log_joint = np.log(weights) + np.nansum(stats.norm.logpdf(x[:, None], means, np.sqrt(variances)[:, None]), -1)
        log_joint[options["labels"][:, None] == [1, 0]] = -np.inf
        log_prior = stats.dirichlet.logpdf(weights, [2, 2]) + stats.invgamma.logpdf(variances, 3, scale=2).sum()
        log_prior += stats.norm.logpdf(means, 0, np.sqrt(variances / 0.5)[:, None]).sum()
        return options["sample_weight"] @ logsumexp(log_joint, 1) + log_prior

    def flatten(values):
        return np.r_[values["weights"][0], values["variances"], values["means"].flatten()]

    expected = compute_numerical_errors(compute_objective, flatten(fit.values))
    np.testing.assert_allclose(flatten(compute_standard_errors(x, fit, **options)), expected, rtol=2e-3)


def test_fixed_values_and_the_background_mean_have_no_error():
    x = np.r_[make_rows(0, 10), np.random.default_rng(0).uniform(-50, 50, (20, 2))]
    fit = pyroem.fit(x, MixtureModel(2, fixed={"means": {0: [0.0, 0.0]}}, background=True), seed=0)
    errors = compute_standard_errors(x, fit)
    assert {name: error.shape for name, error in errors.items()} == {n: v.shape for n, v in fit.values.items()}
    assert errors["means"][0].tolist() == errors["background_mean"].tolist() == [0, 0]
    weight = fit.values["background_weight"].item()
    assert errors["background_weight"].item() == pytest.approx((weight * (1 - weight) / 320) ** 0.5, rel=0.1)


def test_regression_errors_match_finite_differences(dtype):
    x, program, truth = hard_cases.make_quadratic_regressions(0)
    fit = pyroem.fit(x.to(dtype), program, start=truth)
    t, y = x.numpy().T

    def compute_objective(parameters):
        means = (t[:, None] ** np.arange(3)) @ parameters[3:].reshape(2, 3).T
        log_weights = np.log([parameters[0], 1 - parameters[0]])
        return logsumexp(log_weights + stats.norm.logpdf(y[:, None], means, parameters[1:3]), 1).sum()

    def flatten(values):
        return np.r_[values["weights"][0], values["scales"], values["coefficients"].flatten()].astype(float)

    expected = compute_numerical_errors(compute_objective, flatten(fit.values))
    np.testing.assert_allclose(flatten(compute_standard_errors(x.to(dtype), fit)), expected, rtol=5e-3)


def test_errors_follow_a_support_that_depends_on_another_site():
    x, program, truth = hard_cases.make_ordered_means(0)
    x = x + 10 * (torch.arange(300) >= 150)
    errors = compute_standard_errors(x, pyroem.fit(x, program, start=truth | {"high": 10.0}))
    assert [errors["low"].item(), errors["high"].item()] == pytest.approx([150**-0.5] * 2, rel=1e-3)


def test_zero_inflated_errors_match_finite_differences():
    x, program, truth = hard_cases.make_zero_inflated_counts(0)
    fit = pyroem.fit(x, program, start=truth)

    def compute_objective(parameters):
        gate, rate = parameters
        return np.log(gate * (x.numpy() == 0) + (1 - gate) * stats.poisson.pmf(x.numpy(), rate)).sum()

    expected = compute_numerical_errors(compute_objective, np.array([fit.values["gate"], fit.values["rate"]]))
    np.testing.assert_allclose([*compute_standard_errors(x, fit).values()], expected, rtol=1e-3)


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_singular_information_names_the_sites(combine):
    def program(x):
        means = pyro.param("means", torch.tensor([0.0, 3.0]))
        scale = combine(pyro.param("a", torch.tensor(0.3)), pyro.param("b", torch.tensor(1.2))).abs()
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(means[pyro.sample("z", dist.Categorical(torch.ones(2)))], scale), obs=x)

    x = make_rows()[:, 0]
    fit = pyroem.fit(x, program, start={"means": [0, 3], "a": 0.3, "b": 1.2})
    with pytest.raises(ValueError, match=r"singular.*\['a', 'b'\]"):
        compute_standard_errors(x, fit)


def test_fits_without_standard_errors_are_refused():
    x = make_rows()
    with pytest.raises(ValueError, match="not the data"):
        compute_standard_errors(x + 1, pyroem.fit(x, 2))
    with pytest.raises(ValueError, match="below a maximum"):
        compute_standard_errors(x, pyroem.fit(x, 2, pyroem.EM(0, 0), start="kmeans++"))
    with pytest.raises(ValueError, match="'variances' is at its lower bound"):
        compute_standard_errors(x, pyroem.fit(x, MixtureModel(2, min_variance=2.0)))
    with pytest.raises(TypeError, match="VariationalFit"):
        compute_standard_errors(x, pyroem.fit(x, 2, pyroem.VariationalEM()))
    twins = pyroem.SphericalMixture([0.5, 0.5], np.tile(x.mean(0), (2, 1)), [x.var(0).mean()] * 2)
    with pytest.raises(ValueError, match=r"singular.*'weights'"):
        compute_standard_errors(x, pyroem.fit(x, 2, start=twins))
