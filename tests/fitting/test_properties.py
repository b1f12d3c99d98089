"""Property tests on seeded random problems, and on all pairs of features."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

import pyroem
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs


def make_random_problem(seed):
    """Return rows (N, D), labels (N,), true means (K, D), and the generator for further draws."""
    rng = np.random.default_rng(seed)
    dimension_count, component_count = rng.choice([2, 3, 9, 40]), rng.integers(2, 6)
    axes = np.eye(dimension_count)
    means = 7 * rng.permutation(np.r_[axes, -axes, np.zeros((1, dimension_count))])[:component_count]
    x, labels = make_blobs(rng.choice([400, 15_000]), means, rng.uniform(0.6, 1.2, component_count), seed)
    return x, labels, means, rng


@pytest.mark.parametrize("seed", range(8))
def test_fit_is_equivariant_to_permutation_rotation_scale_and_shift(seed):
    x, _, means, rng = make_random_problem(seed)
    rotation, scale = ortho_group.rvs(x.shape[1], random_state=rng), 10 ** rng.uniform(-6, 6)
    shift = scale * rng.normal(0, 1e3, x.shape[1])
    original_fit = pyroem.fit(x, len(means), seed=seed)
    transformed_fit = pyroem.fit(scale * rng.permutation(x) @ rotation + shift, len(means), seed=seed + 1)
    weights, fitted_means, variances = helpers.get_parameter_arrays(original_fit.mixture)
    expected = helpers.make_mixture(scale * fitted_means @ rotation + shift, scale**2 * variances, weights)
    assert_same_mixture(transformed_fit.mixture, expected, 1e-3)
    expected_log_likelihood = original_fit.log_likelihood.item() - x.size * np.log(scale)
    assert transformed_fit.log_likelihood.item() == pytest.approx(expected_log_likelihood, abs=1e-3)


FEATURES = ["weights", "labels", "missing", "prior", "tied", "min_variance", "fixed"]
FEATURES += ["restarts", "gradient", "spectral", "float32", "extra_component", "batched", "stream"]


@pytest.mark.parametrize(
    ("seed", "pair"),
    [(seed, pair) for seed, pair in enumerate(itertools.combinations(FEATURES, 2)) if pair != ("batched", "stream")],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else "",
)
def test_features_work_in_pairs(seed, pair):
    x, true_labels, means, rng = make_random_problem(seed)
    x = x.astype(np.float32) if "float32" in pair else x
    weights = rng.integers(0, 3, len(x)) if "weights" in pair else np.ones(len(x), int)
    labels = np.where(rng.random(len(x)) < 0.05 * ("labels" in pair), true_labels, -1)
    x[rng.random(x.shape) < 0.1 * ("missing" in pair)] = np.nan
    model = pyroem.MixtureModel(
        len(means) + ("extra_component" in pair),
        tied_variance="tied" in pair,
        prior=pyroem.Prior(0, 0.1, 2, 1, 2) if "prior" in pair else None,
        min_variance=0.8 if "min_variance" in pair else None,
        fixed={"means": {1: means[1]}} if "fixed" in pair else None,
    )
    inputs = {"x": x}
    if "weights" in pair:
        inputs["sample_weight"] = weights
    if "labels" in pair:
        inputs["labels"] = labels
    if "stream" in pair:
        slices = [slice(offset, offset + 170) for offset in range(0, len(x), 170)]
        inputs = {"x": [{name: array[row_slice] for name, array in inputs.items()} for row_slice in slices]}
    if "batched" in pair:
        inputs |= {"x": np.stack([x, x]), "batched": True}
    with warnings.catch_warnings(action="ignore", category=pyroem.CollapseWarning):
        fit = helpers.fit_and_assert_monotone(
            model=model,
            optimizer=pyroem.GradientMAP() if "gradient" in pair else None,
            start="spectral" if "spectral" in pair else "auto",
            restarts=1 + ("restarts" in pair),
            missing="marginalize" if "missing" in pair else "raise",
            seed=seed,
            **inputs,
        )

    parameters = [array[-1] if "batched" in pair else array for array in helpers.get_parameter_arrays(fit.mixture)]
    log_joint = helpers.compute_log_joint(x, *parameters)
    log_prob = helpers.compute_log_prob(x, *parameters)
    expected = weights @ np.where(labels < 0, log_prob, log_joint[np.arange(len(x)), labels])
    assert fit.log_likelihood.flatten()[-1].item() == pytest.approx(expected, rel=1e-6)
    if "gradient" not in pair:
        assert torch.cdist(torch.tensor(means), torch.tensor(parameters[1])).amin(1).max() < 1.5
