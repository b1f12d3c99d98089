"""The default fit against EM from the true parameters, on families with many close optima."""

import numpy as np
import pytest

import pyroem
from tests.families import FAMILIES, MARRON_WAND, Truth, compute_shortfall, draw_dataset


def draw_spectral_lines(rng):
    return Truth(20_000, np.r_[0.6, [0.08] * 5], np.r_[0, rng.uniform(-2, 2, 5)], np.r_[1, [0.03] * 5])


CASES = {
    "claw": lambda rng: Truth(10_000, *np.transpose(MARRON_WAND["claw"])),
    "spectral lines": draw_spectral_lines,
    **{name: FAMILIES[name] for name in ("concentric", "peak train", "overlapping", "nested, D ≤ 6")},
}


@pytest.mark.parametrize("name", CASES)
def test_the_default_fit_misses_the_optimum_at_most_once_in_five_seeds(name):
    shortfalls = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, true_mixture = draw_dataset(CASES[name](rng), rng)
        shortfalls.append(compute_shortfall(pyroem.fit(x, len(true_mixture.weights), seed=seed), x, true_mixture))
    assert sorted(shortfalls)[-2] < 1, shortfalls


@pytest.mark.parametrize("seed", range(6))
def test_select_finds_two_concentric_components(seed):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, 5700), rng.normal(0, 2, 300)]
    assert pyroem.select(x, range(1, 6), seed=seed).best.model.components == 2


@pytest.mark.parametrize("component_counts", [range(1, 6), [1, 2, 3, 6, 10]])
@pytest.mark.parametrize("seed", range(4))
def test_the_log_likelihood_in_a_selection_does_not_fall_with_more_components(component_counts, seed):
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=(600, 2)), rng.normal(4, 0.5, (400, 2))]
    log_likelihoods = [row["log_likelihood"] for row in pyroem.select(x, component_counts, seed=seed).table]
    np.testing.assert_array_less(-1e-6, np.diff(log_likelihoods))
