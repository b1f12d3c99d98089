"""Estimation of the quantisation step, which `Fit.grid` reports."""

import numpy as np
import pytest

import pyroem

RNG = np.random.default_rng(0)
NORMAL_SAMPLES = RNG.normal(size=(3000, 2))


@pytest.mark.parametrize(
    ("x", "expected_step"),
    [
        pytest.param(NORMAL_SAMPLES, 0, id="continuous"),
        pytest.param(NORMAL_SAMPLES.round(), 1, id="integers"),
        pytest.param((NORMAL_SAMPLES / 2).round(), 1, id="scale of half a step"),
        pytest.param((NORMAL_SAMPLES + 100).round(1).astype(np.float32), 0.1, id="float32 decimals"),
        pytest.param(1.8 * NORMAL_SAMPLES.round() + 32.3, 1.8, id="affine transform"),
        pytest.param(np.r_[NORMAL_SAMPLES[:300].round(), [[0.137, 0.137]]], 1, id="an imputed row"),
        pytest.param((NORMAL_SAMPLES.round() * 2.54).round(1), 2.5, id="rounded twice"),
        pytest.param(
            np.c_[NORMAL_SAMPLES[:, 0].round(), NORMAL_SAMPLES[:, 1].round(1)], 0.1, id="different step per column"
        ),
        pytest.param(np.c_[NORMAL_SAMPLES[:, 0].round(), NORMAL_SAMPLES[:, 1]], 0, id="one continuous column"),
        pytest.param(np.c_[np.full(3000, 0.3), NORMAL_SAMPLES.round()], 1, id="a constant column"),
        pytest.param(np.tile(np.arange(10), 5000), 1, id="periodic"),
        pytest.param(np.array_split(np.sort(RNG.normal(size=(900_000, 1)).round(), 0), 9), 1, id="a sorted stream"),
        pytest.param(RNG.random((500, 20)) < 0.3, 0, id="binary"),
        pytest.param(RNG.poisson(0.05, (2000, 20)), 0, id="sparse counts"),
        pytest.param(np.repeat([0, 5, 10], 100), 0, id="three point masses"),
    ],
)
def test_quantization_step_is_detected(x, expected_step):
    assert pyroem.fit(x, 1).grid.item() == pytest.approx(expected_step, rel=1e-3)


def test_quantization_step_is_detected_in_a_weighted_histogram():
    values, counts = np.unique(NORMAL_SAMPLES[:, 0].round(), return_counts=True)
    selection = pyroem.select(np.r_[values, 0.37], range(1, 5), sample_weight=np.r_[counts, 0], seed=0)
    assert (selection.best.grid, selection.best.model.components) == (1, 1)


def test_quantization_step_sets_the_default_variance_floor(optimizer):
    x = np.r_[4 * NORMAL_SAMPLES[:, 0], np.full(500, 40)].round()
    assert pyroem.fit(x, 2, optimizer, seed=0).mixture.variances.min() == pytest.approx(1 / 12)
    assert pyroem.fit(x, pyroem.MixtureModel(2, min_variance=1e-4), optimizer, seed=0).mixture.variances.min() == 1e-4
