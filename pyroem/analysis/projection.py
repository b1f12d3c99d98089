"""Chandrasekaran and Kingravi's (2007) claims on concentration and spectral projection."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroem.analysis.experiments import Findings, Setting
from pyroem.core.e_step import compute_log_normal
from pyroem.distributions import SphericalMixture
from pyroem.kernels.e_step import e_step


def concentration(setting: Setting) -> Findings:
    """Measure whether squared distances to the mean lie in σ²d ± σ²√(d·log m), for m rows in d dimensions.

    For another component's mean at distance Δ, the interval's centre increases by Δ² and its half-width by
    2Δσ(d·log m)^¼. The bound is tested on the average over rows, which estimates the expectation, and on single rows.
    """
    truth = setting.truth()
    width_factor = math.sqrt(setting.dims * math.log(setting.rows))

    def run_trial(x: Tensor, labels: Tensor) -> dict[str, Any]:
        measurements = {}
        variances = truth.variances[labels]
        for name, means in (("own", truth.means[labels]), ("other", truth.means.roll(1, 0)[labels])):
            mean_distances = (means - truth.means[labels]).norm(dim=-1)
            deviations = (x - means).square().sum(-1) - variances * setting.dims - mean_distances.square()
            half_widths = variances * width_factor + 2 * mean_distances * (variances * width_factor).sqrt()
            measurements[f"{name} mean: average inside"] = deviations.mean().abs() <= half_widths.mean()
            measurements[f"{name} mean: rows outside"] = (deviations.abs() > half_widths).double().mean()
            measurements[f"{name} mean: every row inside"] = (deviations.abs() <= half_widths).all()
        return measurements

    return Findings(run_trial(x, labels) for x, labels, _ in setting.samples())


def subspace(setting: Setting) -> Findings:
    """Measure how far projection onto the data's top K singular vectors moves the true means."""
    means = setting.truth().means

    def run_trial(x: Tensor) -> dict[str, Any]:
        basis = _compute_singular_vectors(x, setting.components)
        return {
            "distance in σ": (means - means @ basis @ basis.T).norm(dim=-1).mean() / setting.sigma,
            "separation kept": (torch.pdist(means @ basis) / torch.pdist(means)).mean(),
        }

    return Findings(run_trial(x) for x, _, _ in setting.samples())


class _StepMetrics(NamedTuple):
    true_responsibilities: Tensor  # each row's responsibility for the component that generated it
    R: Tensor
    S: Tensor
    unnormalized_S: Tensor  # without the density's normalising constant, as in the paper's proof


def first_step(setting: Setting) -> Findings:
    """Measure the effect of spectral projection on EM's first step, from perturbed means and equal weights.

    With α the mean of the responsibilities r, R = Σ r·log α, S = Σ r·log pₖ(x) and Q = R + S. Changes
    are in nats per row.
    """
    truth = setting.truth()

    def measure_step(x: Tensor, labels: Tensor, means: Tensor) -> _StepMetrics:
        mixture = SphericalMixture(truth.weights, means, truth.variances)
        statistics = e_step(x, mixture)
        weights = statistics.counts / len(x)
        unnormalized = -(statistics.squares / truth.variances).sum() / (2 * len(x))
        log_normalizer = (weights * compute_log_normal(x.new_zeros(()), truth.variances, x.shape[1])).sum()
        return _StepMetrics(
            true_responsibilities=mixture.responsibilities(x).gather(1, labels.unsqueeze(1)),
            R=torch.xlogy(weights, weights).sum(),
            S=unnormalized + log_normalizer,
            unnormalized_S=unnormalized,
        )

    def run_trial(x: Tensor, labels: Tensor, generator: torch.Generator) -> dict[str, Any]:
        directions = torch.nn.functional.normalize(torch.empty_like(truth.means).normal_(generator=generator), dim=-1)
        means = truth.means + setting.guess_error * setting.sigma * directions
        basis = _compute_singular_vectors(x, setting.components)
        before, after = measure_step(x, labels, means), measure_step(x @ basis, labels, means @ basis)
        changes = {
            "responsibility": (after.true_responsibilities - before.true_responsibilities).mean(),
            "R": after.R - before.R,
            "S": after.S - before.S,
            "S without its constant": after.unnormalized_S - before.unnormalized_S,
            "Q": after.R + after.S - before.R - before.S,
        }
        return {
            "responsibility before": before.true_responsibilities.mean(),
            "responsibility after": after.true_responsibilities.mean(),
            "rows not lowered": (after.true_responsibilities >= before.true_responsibilities).double().mean(),
            **{f"change of {name}": change for name, change in changes.items()},
            **{f"{name} rises": change > 0 for name, change in changes.items()},
        }

    return Findings(run_trial(*sample) for sample in setting.samples())


def _compute_singular_vectors(x: Tensor, rank: int) -> Tensor:
    """Return the exact top right singular vectors of x, shape (D, `rank`). As in the paper, x is not centred."""
    return torch.linalg.eigh(x.T @ x).eigenvectors[:, -rank:]
