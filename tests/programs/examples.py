"""Typical user programs. Each factory returns the data, the program, and a function that asserts on fitted values."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import config_enumerate
from scipy import optimize, stats
from scipy.special import logsumexp
from torch.distributions import constraints

from pyroem import SphericalMixture

MEANS = torch.tensor([[0.0, 0.0], [5.0, 0.0], [0.0, 5.0]])


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected).double(), atol=tolerance, rtol=0)


def assert_means_match(actual, expected=MEANS):
    """Assert that the means match up to a permutation, and return the index in `actual` of each `expected` mean."""
    order = torch.cdist(expected, actual).argmin(1)
    assert_close(actual[order], expected, 0.25)
    return order


def sample_components(component_count=3, dims=2):
    means = pyro.sample("means", dist.Normal(0.0, 10.0).expand([component_count, dims]).to_event(2))
    return means, pyro.sample("variances", dist.LogNormal(0.0, 1.0).expand([component_count]).to_event(1))


def make_tutorial():
    """Two components with a shared scale, on five values. The expected estimates are those of Pyro's tutorial."""

    @config_enumerate
    def model(data):
        weights = pyro.sample("weights", dist.Dirichlet(0.5 * torch.ones(2)))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 2.0))
        with pyro.plate("components", 2):
            locs = pyro.sample("locs", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(data)):
            assignment = pyro.sample("assignment", dist.Categorical(weights))
            pyro.sample("obs", dist.Normal(locs[assignment], scale), obs=data)

    def assert_values(values):
        order = values["locs"].argsort()
        assert_close(values["weights"][order], [0.375, 0.625], 1e-3)
        assert_close(values["locs"][order], [0.4990, 10.9845], 1e-3)
        assert_close(values["scale"], 0.6514, 1e-3)

    return torch.tensor([0.0, 1.0, 10.0, 11.0, 12.0]), model, assert_values


def make_hyperpriors():
    """A latent concentration and a shared prior mean, compared with SciPy's optimum of the same density."""
    x = SphericalMixture([0.5, 0.3, 0.2], MEANS + 20, 1.0).sample((600,))

    def model(x):
        concentration = pyro.sample("concentration", dist.Gamma(6.0, 2.0))
        weights = pyro.sample("weights", dist.Dirichlet(concentration.expand(3)))
        center = pyro.sample("center", dist.Normal(0.0, 50.0).expand([2]).to_event(1))
        with pyro.plate("components", 3):
            means = pyro.sample("means", dist.Normal(center, 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(weights, means, 1.0), obs=x)

    def compute_loss(parameters):
        concentration = np.exp(parameters[0])
        weights = np.exp(parameters[1:4] - logsumexp(parameters[1:4]))
        center, means = parameters[4:6], parameters[6:].reshape(3, 2)
        log_joint = np.log(weights) + stats.norm.logpdf(x.double().numpy()[:, None], means).sum(-1)
        log_prior = stats.gamma.logpdf(concentration, 6, scale=0.5)
        log_prior += stats.dirichlet.logpdf(weights, [concentration] * 3)
        log_prior += stats.norm.logpdf(center, 0, 50).sum() + stats.norm.logpdf(means, center).sum()
        return -logsumexp(log_joint, 1).sum() - log_prior

    def assert_values(values):
        optimum = optimize.minimize(compute_loss, np.r_[1, 0, 0, 0, 20, 20, (MEANS + 20).flatten().double()]).x
        assert_close(values["concentration"], np.exp(optimum[0]), 0.03)
        assert_close(values["center"], optimum[4:6], 0.02)
        assert_close(values["means"][assert_means_match(values["means"], MEANS + 20)], optimum[6:].reshape(3, 2), 5e-3)

    return x, model, assert_values


def make_stick_breaking():
    def model(x):
        with pyro.plate("sticks", 2):
            breaks = pyro.sample("breaks", dist.Beta(1.0, 2.0))
        weights = torch.cat([breaks, torch.ones(1)]) * torch.cat([torch.ones(1), (1 - breaks).cumprod(-1)])
        mixture = SphericalMixture(weights, *sample_components())
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", mixture, obs=x)

    def assert_values(values):
        first, second = values["breaks"]
        weights = torch.stack([first, (1 - first) * second, (1 - first) * (1 - second)])
        assert_close(weights[assert_means_match(values["means"])], [0.2, 0.5, 0.3], 0.04)

    return SphericalMixture([0.2, 0.5, 0.3], MEANS, 1.0).sample((2000,)), model, assert_values


def make_group_weights(row_count=3000):
    group = torch.randint(3, (row_count,))
    true_weights = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.3, 0.4, 0.3]])

    def model(x):
        means, variances = sample_components()
        with pyro.plate("groups", 3):
            weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(weights[group], means, variances), obs=x)

    def assert_values(values):
        assert_close(values["weights"][:, assert_means_match(values["means"])], true_weights, 0.06)

    return SphericalMixture(true_weights[group], MEANS, 1.0).sample(), model, assert_values


def make_site_per_group():
    x, _, _ = make_group_weights()

    def model(x):
        means, variances = sample_components()
        for index, group_rows in enumerate(x.split(1000)):
            weights = pyro.sample(f"weights {index}", dist.Dirichlet(torch.ones(3)))
            pyro.sample(
                f"obs {index}", SphericalMixture(weights, means, variances).expand([1000]).to_event(0), obs=group_rows
            )

    return x, model, lambda values: assert_means_match(values["means"])


def make_covariates():
    features, slopes = torch.randn(4000, 2), torch.tensor([[1.0, -1.0, 0.0], [0.0, 1.0, -1.0]])

    def model(x):
        logits = features @ pyro.param("slopes", torch.zeros(2, 3))
        means = pyro.param("means", lambda: torch.randn(3, 2))
        variance = pyro.param("variance", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(logits=logits, means=means, variances=variance), obs=x)

    def assert_values(values):
        actual = values["slopes"][:, assert_means_match(values["means"])]
        assert_close(actual - actual.mean(1, keepdim=True), slopes, 0.15)
        assert_close(values["variance"], 1.0, 0.07)

    return SphericalMixture(logits=features @ slopes, means=MEANS, variances=1.0).sample(), model, assert_values


def make_measurement_variance():
    noise_variances, true_variances = 2 * torch.rand(5000, 1), torch.tensor([0.3, 0.6, 1.0])

    def model(x):
        means, variances = sample_components()
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(weights, means, variances + noise_variances), obs=x)

    def assert_values(values):
        assert_close(values["variances"][assert_means_match(values["means"])], true_variances, 0.2)

    return SphericalMixture([1 / 3] * 3, MEANS, true_variances + noise_variances).sample(), model, assert_values


def make_evenly_spaced_means():
    """Data at scale 1e-3, far from the priors' scale, with components that are not exchangeable."""

    def model(x):
        first_mean = pyro.sample("first_mean", dist.Normal(0.0, 10.0))
        spacing = pyro.sample("spacing", dist.HalfNormal(10.0))
        scale = pyro.sample("scale", dist.HalfCauchy(1.0))
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(5)))
        means = (first_mean + spacing * torch.arange(5))[:, None]
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(weights, means, scale**2), obs=x)

    def assert_values(values):
        assert_close(1e3 * torch.stack([values["first_mean"], values["spacing"], values["scale"]]), [100, 4, 1], 0.15)

    true_means = 100 + 4.0 * torch.arange(5)[:, None]
    return 1e-3 * SphericalMixture([0.1, 0.3, 0.15, 0.25, 0.2], true_means, 1.0).sample((2000,)), model, assert_values


def make_circular_means():
    def compute_means(radius, phase):
        angles = phase + 2 * torch.pi * torch.arange(6) / 6
        return radius * torch.stack([angles.cos(), angles.sin()], -1)

    def model(x):
        radius, phase = pyro.sample("radius", dist.LogNormal(0.0, 1.0)), pyro.param("phase", torch.tensor(0.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", SphericalMixture(torch.ones(6) / 6, compute_means(radius, phase), 1.0), obs=x)

    def assert_values(values):
        assert_means_match(compute_means(values["radius"], values["phase"]), compute_means(6.0, 0.5))

    x = SphericalMixture(torch.ones(6) / 6, compute_means(6.0, 0.5), 1.0).sample((1500,))
    return x, model, assert_values


def make_student_t():
    def model(x):
        means, variances = sample_components()
        degrees_of_freedom = pyro.sample("degrees_of_freedom", dist.Gamma(2.0, 0.1))
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            scales = variances[z].sqrt()[..., None]
            pyro.sample("obs", dist.StudentT(degrees_of_freedom, means[z], scales).to_event(1), obs=x)

    def assert_values(values):
        assert_means_match(values["means"], 2 * MEANS)
        assert_close(values["degrees_of_freedom"], 3.0, 0.6)

    return 2 * MEANS[torch.randint(3, (2000,))] + dist.StudentT(3.0).sample((2000, 2)), model, assert_values


def make_two_mixtures():
    """An observed `SphericalMixture`, and an enumerated Poisson mixture."""
    counts = torch.poisson(torch.tensor([2.0, 15.0])[(torch.rand(1500) < 0.3).long()])

    def model(x):
        mixture = SphericalMixture(torch.ones(3) / 3, *sample_components())
        rates = pyro.sample("rates", dist.Gamma(1.0, 0.1).expand([2]).to_event(1))
        probability = pyro.sample("probability", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", mixture, obs=x)
            assignment = pyro.sample("assignment", dist.Bernoulli(probability)).long()
            pyro.sample("counts", dist.Poisson(rates[assignment]), obs=counts)

    def assert_values(values):
        assert_means_match(values["means"])
        assert_close(values["rates"].sort().values, [2, 15], 0.6)

    return SphericalMixture([1 / 3] * 3, MEANS, 1.0).sample((1500,)), model, assert_values


def make_column_plate():
    def model(x):
        means, variances = sample_components()
        with pyro.plate("rows", len(x), dim=-2):
            z = pyro.sample("z", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
            with pyro.plate("columns", 2, dim=-1):
                pyro.sample("obs", dist.Normal(means[z.squeeze(-1)], variances[z].sqrt()), obs=x)

    x = SphericalMixture([1 / 3] * 3, MEANS, 1.0).sample((1500,))
    return x, model, lambda values: assert_means_match(values["means"])


FACTORIES = (
    make_tutorial,
    make_hyperpriors,
    make_stick_breaking,
    make_group_weights,
    make_site_per_group,
    make_covariates,
    make_measurement_variance,
    make_evenly_spaced_means,
    make_circular_means,
    make_student_t,
    make_two_mixtures,
    make_column_plate,
)
