"""The interface that every kernel implements."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.utils import checks

PAIR_COST = 8
"""The overhead of one (row, component) pair in a pass, in multiply-adds. The pair's total cost is D + `PAIR_COST`."""

Score = Literal["log_prob", "component", "responsibilities"]
"""The name of a per-row output. `component` is the index of the largest responsibility."""


class Cotangents(NamedTuple):
    """The gradient of a loss with respect to each sum of `Statistics`. The last three are all None if they are 0."""

    log_likelihood: Tensor  # (B,) λ
    entropy: Tensor  # (B,) η
    counts: Tensor | None = None  # (B, K) a
    offsets: Tensor | None = None  # (B, K, D) b
    squares: Tensor | None = None  # (B, K) c


class GradientSums(NamedTuple):
    """The result of the E-step's backward pass, which the Numba and PyTorch kernels implement.

    With g = a + b·(x − μ) + c·‖x − μ‖², the gradient with respect to a logit is
    t = u·(r·(g − Σₖ r·g + λ + η) − η·[r is the row's maximum]), and that with respect to x − μ is p·(x − μ) + u·r·b,
    with the slope p = 2·u·r·c − t/σ².
    """

    logits: Tensor  # (B, K) Σ t
    squares: Tensor  # (B, K) Σ t·‖x − μ‖², to which a missing coordinate adds t·σ²
    offsets: Tensor  # (B, K, D) Σ p·(x − μ) + u·r·b
    rows: Tensor  # (B, N, D) the gradient with respect to x, or (B, 0, D) if it was not requested
    row_weights: Tensor  # (B, N) the gradient with respect to u


class Kernel(Protocol):
    """A batch of mixtures, prepared for any number of blocks of rows. Its memory use is independent of N."""

    def compute_statistics(self, rows: Rows) -> Statistics[Any]:
        """The E-step, weighted by `rows.get_informative_weights()`. Host kernels return arrays, and others tensors."""

    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        """Fill each tensor of `out`, which has the shapes that `allocate_scores` gives."""


KernelType = Callable[[Parameters[Any], torch.device], Kernel]
"""Creates a kernel from array or tensor parameters and the rows' device. Means must be exact in `Rows.dtype`."""


class SparseKernelFactory(ABC):
    """A `KernelType` for large K, which caches a shortlist of candidate components for each tile of rows.

    Calling it creates an exact kernel, whose passes rebuild the shortlists. The other methods require B = S = 1.
    """

    @abstractmethod
    def __call__(self, parameters: Parameters[Any], device: torch.device) -> Kernel: ...

    @abstractmethod
    def create_sparse_kernel(self, active_mask: np.ndarray) -> KernelType | None:
        """Kernels that read only the tiles that list a component in `active_mask` (K,). None if no tile has a list."""

    @abstractmethod
    def compute_tempered_statistics(
        self, rows: Rows, parameters: Parameters, temperature: float, rebuild: bool
    ) -> Statistics:
        """An approximate E-step with the logits divided by `temperature`, on `rows` that have cached assignments.

        `rebuild` rebuilds the shortlists, and must be True in the first call.
        """

    @abstractmethod
    def list_nearest_means(self, rows: Rows, parameters: Parameters, margin: float) -> np.ndarray:
        """Indices (N, 4) of each row's nearest means, for equal weights and a tied variance.

        A mean whose logit is over `margin` nats below the row's maximum may be replaced by another.
        """

    @abstractmethod
    def find_assignments(self, rows: Rows, parameters: Parameters) -> np.ndarray:
        """Indices (B, N) of each row's most likely component."""

    @abstractmethod
    def rank_components(self, rows: Rows, parameters: Parameters) -> np.ndarray:
        """Indices (2, N) of each row's most likely component, and of the second most likely unless it is negligible."""

    @abstractmethod
    def cache_assignments(self, rows: Rows, assignments: np.ndarray) -> None:
        """Store an estimate of each row's one (N,) or two (2, N) most likely components, to speed up the next pass."""


def allocate_scores(names: tuple[Score, ...], rows: Rows, parameters: Parameters[Any]) -> dict[Score, Tensor]:
    """Allocate output buffers: (B, N, K) for responsibilities, and (B, N) for the other scores."""
    batch_size, component_count = parameters.weights.shape
    shape = (batch_size, rows.values.shape[1], component_count)
    if "responsibilities" in names:
        checks.require_memory("The responsibilities", math.prod(shape) * rows.dtype.itemsize, rows.values.device)
    return {
        name: rows.values.new_empty(
            shape if name == "responsibilities" else shape[:2], dtype=torch.int64 if name == "component" else rows.dtype
        )
        for name in names
    }


@contextlib.contextmanager
def use_contiguous_buffers(out: dict[Score, Tensor]) -> Iterator[dict[Score, Tensor]]:
    """Yield contiguous buffers for `out`, which compiled kernels require. Temporary ones are copied back on exit."""
    buffers = {name: tensor.contiguous() for name, tensor in out.items()}
    yield buffers
    for name, tensor in out.items():
        if buffers[name] is not tensor:
            tensor.copy_(buffers[name])
