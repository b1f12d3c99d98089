"""Compares fits with those of R's mclust. tests/fixtures/README.md describes the reference data."""

import json
from pathlib import Path

import numpy as np
import pytest

import pyroem
from tests import helpers

REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures" / "mclust.json").read_text())
OPTIMIZERS = {
    "unaccelerated": pyroem.EM(tol=1e-14, accelerate=False),
    "accelerated": pyroem.EM(tol=1e-14),
    "gradient": pyroem.GradientMAP(tol=1e-14),
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("entry", REFERENCE["fits"], ids=lambda entry: f"{entry['data']}-{entry['components']}")
def test_optimum_and_criteria_match_mclust(entry, optimizer_name):
    x, prior = np.array(REFERENCE["data"][entry["data"]], float), None
    if "prior" in entry:
        prior = pyroem.Prior.from_data(x, entry["components"])
        for key, value in entry["prior"].items():
            np.testing.assert_allclose(getattr(prior, key), value)
    model = pyroem.MixtureModel(entry["components"], entry["tied_variance"], prior)
    fit = pyroem.fit(x, model, OPTIMIZERS[optimizer_name], start=helpers.make_mixture(**entry["start"]))
    assert fit.converged
    assert fit.log_likelihood.item() == pytest.approx(entry["log_likelihood"], abs=1e-6)
    helpers.assert_same_mixture(fit.mixture, helpers.make_mixture(**entry["optimum"]), 1e-5)
    assert fit.bic.item() == pytest.approx(entry["free_parameters"] * np.log(len(x)) - 2 * entry["log_likelihood"])
    assert fit.aic.item() == pytest.approx(2 * entry["free_parameters"] - 2 * entry["log_likelihood"])
    max_responsibilities = helpers.compute_responsibilities(x, *helpers.get_parameter_arrays(fit.mixture)).max(1)
    assert fit.icl.item() == pytest.approx(fit.bic.item() - 2 * np.log(max_responsibilities).sum())
