"""EM's ascent property: a change of log-likelihood is the change of Q plus a non-negative KL divergence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroem.core import Rows
from pyroem.data import open_source
from pyroem.data.summary import validate_rows
from pyroem.distributions import SphericalMixture
from pyroem.kernels import TorchKernel


class Q(NamedTuple):
    """Q = R + S, under the old mixture's responsibilities r."""

    R: Tensor  # Σ r·log w
    S: Tensor  # Σ r·log N(x | μ, σ²)


class Decomposition(NamedTuple):
    """`gain = q_gain + kl`, each summed over rows in float64, with the mixtures' batch shape."""

    gain: Tensor  # of the log-likelihood
    kl: Tensor  # KL(old responsibilities ‖ new)
    old: Q
    new: Q

    @property
    def r_gain(self) -> Tensor:
        """The contribution of the weights to `q_gain`."""
        return self.new.R - self.old.R

    @property
    def s_gain(self) -> Tensor:
        """The contribution of the means and variances to `q_gain`."""
        return self.new.S - self.old.S

    @property
    def q_gain(self) -> Tensor:
        """The gain of Q, which the M-step maximises."""
        return self.r_gain + self.s_gain


@torch.no_grad()
def decompose(
    x: Any,
    old: SphericalMixture,
    new: SphericalMixture,
    *,
    sample_weight: Any = None,
    labels: Any = None,
    missing: str = "raise",
) -> Decomposition:
    """Decompose the change of log-likelihood of x, shape (N,) or (N, D), from `old` to `new`.

    The other arguments are those of `fit`. The mixtures' batch shapes broadcast.
    """
    source = open_source(x, sample_weight, labels, missing=missing, device=old.means.device, precision=torch.float64)
    component_count, dims = old.means.shape[-2:]
    if new.means.shape[-2:] != (component_count, dims) or source.dims != dims:
        raise ValueError(
            f"old.means and new.means must both have shape (K, {source.dims}), "
            f"not {(component_count, dims)} and {tuple(new.means.shape[-2:])}"
        )
    batch_shape = torch.broadcast_shapes(old.batch_shape, new.batch_shape)
    if (old.background is None) != (new.background is None):
        name = "new" if old.background is None else "old"
        raise ValueError(f"Both old and new must have a background, or neither, but only {name} has one")
    columns = source.columns or old.columns
    old_kernel, new_kernel = (
        TorchKernel(mixture.matching(columns).expand(batch_shape).as_parameters(), source.device)
        for mixture in (old, new)
    )
    sums = old_kernel.parameters.means.new_zeros(6, batch_shape.numel())
    row_offset = 0
    for chunk in source.iterate_chunks(batch_shape.numel() * component_count * dims):
        validate_rows(source, chunk, row_offset, component_count)
        row_offset += chunk.values.shape[1]
        terms = _compute_row_terms(chunk, old_kernel, new_kernel)
        weights = chunk.get_informative_weights()
        sums += (terms if weights is None else terms * weights).sum(-1)
    gain, kl, *q_terms = sums.view(6, *batch_shape)
    return Decomposition(gain, kl, Q(*q_terms[:2]), Q(*q_terms[2:]))


def _compute_row_terms(rows: Rows, old_kernel: TorchKernel, new_kernel: TorchKernel) -> Tensor:
    """Return (6, B, N): each row's log-likelihood gain, KL divergence, old R and S, and new R and S."""
    old_log_joint, new_log_joint = old_kernel.compute_log_joint(rows), new_kernel.compute_log_joint(rows)
    responsibilities = old_log_joint.softmax(1)

    def compute_expectation(values: Tensor) -> Tensor:
        return torch.where(responsibilities > 0, responsibilities * values, 0).sum(1)

    q_terms = []
    for kernel, log_joint in ((old_kernel, old_log_joint), (new_kernel, new_log_joint)):
        log_weights = kernel.parameters.weights.log().unsqueeze(-1)
        q_terms += [compute_expectation(log_weights), compute_expectation(log_joint - log_weights)]
    kl = compute_expectation(old_log_joint.log_softmax(1) - new_log_joint.log_softmax(1)).clamp_min(0)
    return torch.stack([new_log_joint.logsumexp(1) - old_log_joint.logsumexp(1), kl, *q_terms])
