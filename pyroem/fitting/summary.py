"""The text that `repr` returns for a `Fit`."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from pyroem.fitting.results import Fit


def format_fit(fit: "Fit", max_component_count: int = 10) -> str:
    """Format one fit as a table, abbreviated above `max_component_count` components, or a batch as one line."""
    mixture, background = fit.mixture, fit.mixture.background
    component_count, dims = mixture.means.shape[-2:]
    title = f"{component_count} component{'s' * (component_count != 1)} on {fit.rows:,} rows of D={dims}"
    if mixture.batch_shape:
        status_counts = Counter(np.ravel(fit.status).tolist())
        details = ", ".join(f"{count} {status}" for status, count in status_counts.items())
        if background is not None:
            details += f"; {int(background.weight.count_nonzero())} with a background"
        return f"Fits of {title}, in a batch of {tuple(mixture.batch_shape)}: {details}"

    lines = [
        f"Fit of {title}: {fit.status} after {fit.steps} steps ({fit.passes} passes)",
        f"log-likelihood {fit.log_likelihood:,.2f} ({fit.log_likelihood / fit.observations:.5g} per row)",
        f"{'':>4}{'weight':>8}{'σ':>11}  mean",
    ]
    listed_count = component_count if component_count <= max_component_count else max_component_count - 2
    for k in range(listed_count):
        note = "collapsed" if fit.collapsed[k] else ""
        lines.append(_format_component(k, mixture.weights[k], mixture.means[k], mixture.variances[k], note))
    if component_count > listed_count:
        collapsed_count = int(fit.collapsed[listed_count:].sum())
        lines.append(f"   … and {component_count - listed_count} more, {collapsed_count} of them collapsed")
    if background is not None:
        note = f"background, with {background.weight.item() * fit.observations.item():,.1f} of the rows"
        lines.append(_format_component("", background.weight, background.mean, background.variance, note))
    return "\n".join(lines)


def format_vector(values: Tensor, max_count: int, digit_count: int = 4) -> str:
    """Format the first `max_count` elements of `values` (n,), with an ellipsis if there are more."""
    items = [f"{value:.{digit_count}g}" for value in values[:max_count].tolist()]
    return ", ".join([*items, "…"] if len(values) > max_count else items)


def _format_component(
    label: int | str, weight: Tensor, mean: Tensor, variance: Tensor, note: str, max_dims: int = 4
) -> str:
    weight, mean, sigma = weight.detach(), mean.detach(), variance.detach().sqrt()
    max_standardized_mean = float(mean[:max_dims].abs().max() / sigma)
    digit_count = max(4, len(f"{max_standardized_mean:.0f}") + 1)  # resolves σ/10
    if digit_count > -math.log10(torch.finfo(mean.dtype).eps):  # σ is rounding error, as for a point mass
        digit_count = 4
    return f"{label:>4}{weight:>8.3f}{sigma:>11.4g}  ({format_vector(mean, max_dims, digit_count)})  {note}".rstrip()
