"""Sampling from a batch of mixtures."""

import math

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters
from pyroem.utils import checks
from pyroem.utils.arrays import get_supported_dtype

_BLOCK_ELEMENTS = 2**19  # scaled and shifted at a time, so that they stay in the CPU cache


def draw_samples(
    parameters: Parameters[Tensor], shape: torch.Size, template: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Return samples of `shape` (*sample, *batch, D) from the flat batch `parameters`, and their component indices.

    The samples have the dtype and device of `template`.
    """
    checks.require_memory("The sample", shape.numel() * template.itemsize, template.device)
    samples = _draw_standard_normal(shape, template, generator)
    labels = samples.new_empty(shape[:-1], dtype=torch.int64)
    weights, means, variances = (parameter.detach() for parameter in parameters)
    batch_size, component_count, dims = means.shape
    cumulative_weights = weights.cumsum(-1).to(samples.device, get_supported_dtype(samples.device, torch.float64))
    means, scales = means.to(samples).flatten(0, 1), variances.sqrt().to(samples).view(-1, 1)
    component_offsets = torch.arange(batch_size, device=samples.device) * component_count
    block_size = max(1, _BLOCK_ELEMENTS // (batch_size * dims))
    blocks = samples.view(-1, batch_size, dims).split(block_size)
    for block, block_labels in zip(blocks, labels.view(-1, batch_size).split(block_size), strict=True):
        uniform = cumulative_weights.new_empty(batch_size, len(block)).uniform_(generator=generator)
        positions = uniform * cumulative_weights[:, -1:]
        block_labels.copy_(
            torch.searchsorted(cumulative_weights, positions, right=True).clamp_max_(component_count - 1).T
        )
        indices = (block_labels + component_offsets).flatten()
        block.view(-1, dims).mul_(scales.index_select(0, indices)).add_(means.index_select(0, indices))
    return samples, labels


def _draw_standard_normal(shape: torch.Size, template: Tensor, generator: torch.Generator | None) -> Tensor:
    min_numpy_elements = 2**12  # the measured break-even point for the cost of creating a NumPy generator
    if template.dtype != torch.float64 or template.device.type != "cpu" or shape.numel() < min_numpy_elements:
        return template.new_empty(shape).normal_(generator=generator)
    # In float64, inverse transform sampling from NumPy is several times faster. `generator` determines its seed.
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    uniform = torch.from_numpy(np.random.Generator(np.random.SFC64(seed)).random(shape))
    return uniform.sub_(0.5 - 2**-54).mul_(2).erfinv_().mul_(math.sqrt(2))  # erfinv's argument is in (−1, 1)
