"""Programs whose optimum is hard to reach. Each factory takes a seed, and returns x, the program and the true values.

The expected objective is the one that an optimiser reaches from the true values.
"""

import functools

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch.distributions import constraints


def sample_weights(component_count):
    return pyro.param("weights", torch.ones(component_count) / component_count, constraint=constraints.simplex)


def regression_model(x, component_count=2, degree=1):
    """Polynomial regressions of column 1 on column 0."""
    weights = sample_weights(component_count)
    coefficients = pyro.param("coefficients", torch.zeros(component_count, degree + 1))
    scales = pyro.param("scales", torch.ones(component_count), constraint=constraints.positive)
    design = x[:, :1] ** torch.arange(degree + 1, device=x.device)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.Normal((coefficients[z] * design).sum(-1), scales[z]), obs=x[:, 1])


def make_regressions(seed, coefficients, scales, weights, row_count, limits):
    rng, coefficients = np.random.default_rng(seed), np.array(coefficients, float)
    z, t = rng.choice(len(weights), row_count, p=weights), rng.uniform(*limits, row_count)
    y = rng.normal((coefficients[z] * t[:, None] ** np.arange(coefficients.shape[1])).sum(-1), np.array(scales)[z])
    program = functools.partial(regression_model, component_count=len(weights), degree=coefficients.shape[1] - 1)
    return torch.tensor(np.c_[t, y]), program, {"weights": weights, "coefficients": coefficients, "scales": scales}


def make_quadratic_regressions(seed):
    """Simulated like flexmix's NPreg."""
    return make_regressions(seed, [[0, 5, 0], [15, 10, -1]], [3, 3], [0.5, 0.5], 200, (0, 10))


def make_crossing_lines(seed, row_count=200):
    return make_regressions(seed, [[0, 2], [0, -2]], [0.3, 0.3], [0.5, 0.5], row_count, (-3, 3))


def make_four_lines(seed):
    coefficients = [[0, 2], [1, -2], [-1, 0.3], [3, 0.8]]
    return make_regressions(seed, coefficients, [0.3, 0.2, 0.4, 0.2], [0.35, 0.3, 0.25, 0.1], 400, (-3, 3))


def ordered_model(x):
    low = pyro.sample("low", dist.Uniform(-20.0, 20.0))
    high = pyro.sample("high", dist.Uniform(low, 20.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.ones(2)))
        pyro.sample("obs", dist.Normal(torch.stack([low, high])[z], 1.0), obs=x)


def make_ordered_means(seed):
    x = np.random.default_rng(seed).normal(np.repeat([-5, 0], 150))
    return torch.tensor(x).float(), ordered_model, {"low": -5.0, "high": 0.0}


def zero_inflated_model(x, counts=1.0):
    gate = pyro.sample("gate", dist.Uniform(0.0, 1.0))
    rate = pyro.param("rate", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=counts):
        z = pyro.sample("z", dist.Bernoulli(gate))
        pyro.sample("obs", dist.Poisson((1 - z) * rate), obs=x)


def make_zero_inflated_counts(seed):
    rng = np.random.default_rng(seed)
    return (
        torch.tensor(rng.poisson(2.5, 500) * (rng.random(500) > 0.3)),
        zero_inflated_model,
        {"gate": 0.3, "rate": 2.5},
    )


def poisson_gaussian_model(x):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    mean, scale = pyro.sample("mean", dist.Normal(3.0, 2.0)), pyro.sample("scale", dist.LogNormal(2.0, 1.0))
    rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        components = dist.Poisson(rate, validate_args=False), dist.Normal(mean, scale)
        pyro.sample("obs", dist.MaskedMixture(z == 1, *components, validate_args=False), obs=x)


def make_log_counts(seed):
    """The Gaussian can collapse onto the rows whose count is 1."""
    rng = np.random.default_rng(seed)
    x = np.log2(np.r_[1 + rng.poisson(1, 400), (2 ** rng.normal(9, 1, 200)).round()])
    return torch.tensor(x), poisson_gaussian_model, {"weights": [2 / 3, 1 / 3], "mean": 9, "scale": 1, "rate": 0.8}


def latent_class_model(x, component_count=3, level_counts=(3, 2, 2, 3)):
    weights = sample_weights(component_count)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(weights))
        for item, level_count in enumerate(level_counts):
            initial_value = torch.ones(component_count, level_count) / level_count
            probabilities = pyro.param(f"item {item}", initial_value, constraint=constraints.simplex)
            pyro.sample(f"answer {item}", dist.Categorical(probabilities[z]), obs=x[:, item])


def make_latent_classes(seed, row_count=600):
    rng = np.random.default_rng(seed)
    items = [
        [[0.85, 0.1, 0.05], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]],
        [[0.9, 0.1], [0.2, 0.8], [0.8, 0.2]],
        [[0.9, 0.1], [0.85, 0.15], [0.1, 0.9]],
        [[0.8, 0.1, 0.1], [0.1, 0.2, 0.7], [0.2, 0.7, 0.1]],
    ]
    z = rng.choice(3, row_count, p=(weights := [0.5, 0.3, 0.2]))
    x = np.stack([rng.multinomial(1, np.array(item)[z]).argmax(-1) for item in items], 1)
    return torch.tensor(x), latent_class_model, {"weights": weights} | {f"item {i}": p for i, p in enumerate(items)}


def count_model(x, component_count=2):
    """Poisson regressions, with x as a tuple."""
    t, counts = x
    weights, coefficients = sample_weights(component_count), pyro.param("coefficients", torch.zeros(component_count, 2))
    rates = (coefficients[:, 0] + coefficients[:, 1] * t[:, None]).exp()
    with pyro.plate("rows", len(counts)):
        pyro.sample("counts", dist.MixtureSameFamily(dist.Categorical(weights), dist.Poisson(rates)), obs=counts)


def make_count_regressions(seed, row_count=300):
    rng, coefficients = np.random.default_rng(seed), np.array([[2, 1], [2, -0.8]])
    z, t = rng.integers(2, size=row_count), rng.uniform(-2, 2, row_count)
    counts = rng.poisson(np.exp(coefficients[z, 0] + coefficients[z, 1] * t))
    return (t, counts), count_model, {"weights": [0.5, 0.5], "coefficients": coefficients}


def grouped_model(x, component_count=2, group_count=22):
    """One line for all the rows of a group, with x as a dict."""
    weights, slopes = sample_weights(component_count), pyro.param("slopes", torch.zeros(component_count))
    scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
    with pyro.plate("groups", group_count):
        z = pyro.sample("z", dist.Categorical(weights))
    with pyro.plate("rows", len(x["y"])):
        pyro.sample("y", dist.Normal(slopes[z[x["group"]]] * x["t"], scale), obs=x["y"])


def make_groups(seed):
    rng = np.random.default_rng(seed)
    group, t, slopes = rng.integers(22, size=150), rng.normal(size=150), np.array([1.0, -0.5])
    x = {"group": group, "t": t, "y": rng.normal(slopes[group % 2] * t)}
    return x, grouped_model, {"weights": [0.5, 0.5], "slopes": slopes, "scale": 1}


def disjoint_support_model(x):
    """A Gaussian, and a Gamma that has density 0 on the negative rows."""
    weight, mean = pyro.sample("weight", dist.Beta(1.0, 1.0)), pyro.param("mean", torch.tensor(0.0))
    shape, rate = pyro.param("gamma", torch.ones(2), constraint=constraints.positive)
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(weight))
        pyro.sample("obs", dist.MaskedMixture(z.bool(), dist.Normal(mean, 1.0), dist.Gamma(shape, rate)), obs=x)


def make_disjoint_supports(seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=300), rng.gamma(8, 0.5, 150)]
    return torch.tensor(x), disjoint_support_model, {"weight": 1 / 3, "mean": 0, "gamma": [8, 2]}


FACTORIES = (
    make_quadratic_regressions,
    make_crossing_lines,
    make_four_lines,
    make_ordered_means,
    make_zero_inflated_counts,
    make_log_counts,
    make_latent_classes,
    make_count_regressions,
    make_groups,
    make_disjoint_supports,
)
