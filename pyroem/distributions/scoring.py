"""Per-row results of a batch of mixtures, shared by the methods of `SphericalMixture` and those of `Fit`."""

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.kernels import Kernel, KernelType, Score, allocate_scores, choose_kernel
from pyroem.utils.arrays import to_float64


class RowScorer:
    """Scores blocks of rows on `device` with the fastest kernel, without gradients.

    Args:
        parameters: a flat float64 batch of B mixtures.
        row_count: the rows per mixture in all blocks together. If None, the kernel is chosen for each block.
    """

    def __init__(self, parameters: Parameters[Tensor], device: torch.device, row_count: int | None = None) -> None:
        self.parameters, self.device, self.row_count = parameters, device, row_count
        self._kernels: dict[KernelType, Kernel] = {}

    def score_block(self, block: Rows, name: Score, out: Tensor | None = None) -> Tensor:
        """Return the score `name` of each row, shape (B, N) or (B, N, K). It is written to `out` if that is passed."""
        batch_size, component_count, dims = self.parameters.means.shape
        row_count = batch_size * (self.row_count or block.values.shape[1])
        kernel_type = choose_kernel(self.device, row_count, dims, component_count)
        if kernel_type not in self._kernels:
            self._kernels[kernel_type] = kernel_type(self.parameters, self.device)
        scores = allocate_scores((name,), block, self.parameters) if out is None else {name: out}
        self._kernels[kernel_type].score_rows(block, scores)
        return scores[name]


def impute_missing_values(values: Tensor, responsibilities: Tensor, means: Tensor) -> Tensor:
    """Replace each NaN in `values` (..., D) by its conditional mean, which is computed in float64.

    The leading dimensions broadcast with those of `responsibilities` (..., K) and `means` (..., K, D).
    """
    conditional_means = torch.einsum("...k,...kd->...d", to_float64(responsibilities), to_float64(means))
    return torch.where(values.isnan(), conditional_means.to(values), values)
