"""Regression tests: seeded fits must match their recorded results, so that refactoring changes no result.

After an intended change of results, regenerate the fixture with `python -m tests.fitting.test_recorded_fits`.
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import pyroem
from tests.helpers import make_blobs

FIXTURE_PATH = Path(__file__).parents[1] / "fixtures" / "recorded_fits.json"


def build_fit_cases(library=pyroem):
    """Map each case name to a function that runs its fit. The cases cover each kernel, optimiser and initialiser."""
    rng, model_class = np.random.default_rng(0), library.MixtureModel
    x_small, true_labels = make_blobs(600, [[0, 0], [4, 0], [0, 4]], [1, 0.6, 1.3])
    x_large = make_blobs(60_000, rng.normal(0, 3, (12, 6)), dtype=np.float32)[0]
    x_wide = make_blobs(3000, 5 * np.eye(4, 200), dtype=np.float32)[0]
    x_missing = np.where(rng.random(x_small.shape) < 0.15, np.nan, x_small)
    labels = np.where(rng.random(600) < 0.1, true_labels, -1)
    prior, fixed = library.Prior([1, 1], 0.1, 3, 2, 2), {"means": {0: [0, 0]}, "weights": {1: 0.3}}
    x_noisy = np.r_[x_small, rng.uniform(-30, 30, (60, 2))]
    cases = {
        "small": (x_small, 3, {}),
        "large": (x_large, 12, {}),
        "wide": (x_wide, 4, {}),
        "spectral": (x_wide, 4, {"start": "spectral"}),
        "plain EM": (x_small, 3, {"optimizer": library.EM(20, 0, False), "start": "kmeans++"}),
        "restarts": (x_small, 3, {"start": "random", "restarts": 5}),
        "tied, with a prior": (x_small, model_class(3, True, prior), {}),
        "fixed": (x_small, model_class(3, fixed=fixed), {}),
        "gaps, labels and weights": (
            x_missing,
            3,
            {"missing": "marginalize", "labels": labels, "sample_weight": 1 + np.arange(600) % 3},
        ),
        "a far row": (np.r_[x_small, [[900, 0]]], 3, {}),
        "background": (x_noisy, model_class(3, True, prior, fixed=fixed, background=True), {}),
        "point mass": (np.r_[x_small, np.full((80, 2), 9.0)], 4, {}),
        "rounded": (x_small.round(), 3, {}),
        "batch": (x_small.reshape(3, 200, 2), 3, {"batched": True}),
        "stream": (np.array_split(x_large, 7), 12, {}),
        "online": (x_large, 12, {"optimizer": library.OnlineEM()}),
        "gradient": (x_small, model_class(3, prior=prior), {"optimizer": library.GradientMAP()}),
        "gradient, large": (x_large, 12, {"optimizer": library.GradientMAP(), "start": "search"}),
        "gradient, enumerated": (x_small, 3, {"optimizer": library.GradientMAP(enumerate=True)}),
    }
    return {
        name: functools.partial(library.fit, x, model, seed=0, **options) for name, (x, model, options) in cases.items()
    }


def summarize_fit(fit):
    """Return metrics that are invariant to the order of the components."""
    mixture = fit.mixture
    parameters = {"weights": mixture.weights, "scales": mixture.variances.sqrt(), "means": mixture.means.sum(-1)}
    metrics = {name: tensor.sort().values for name, tensor in parameters.items()}
    metrics["objective"] = fit.history[..., -1] / fit.observations
    return {name: values.double().flatten().numpy().round(9).tolist() for name, values in metrics.items()}


FIT_CASES = build_fit_cases()


@pytest.mark.parametrize("name", FIT_CASES)
def test_fit_matches_the_recorded_result(name):
    actual, expected = summarize_fit(FIT_CASES[name]()), json.loads(FIXTURE_PATH.read_text())[name]
    assert actual.pop("objective") == pytest.approx(expected.pop("objective"), abs=1e-6)
    for metric, expected_values in expected.items():
        assert actual[metric] == pytest.approx(expected_values, abs=1e-3), metric


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(summarize_fit(run_fit()))}" for name, run_fit in FIT_CASES.items()]
    FIXTURE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
