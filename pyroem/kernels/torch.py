"""The PyTorch kernel. It runs on any device, needs no compilation, and is differentiable to any order.

It computes in float64, which autocast and TF32 do not affect.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.core.e_step import compute_log_normal
from pyroem.kernels.contract import Cotangents, GradientSums, Score
from pyroem.utils.arrays import upload_fields
from pyroem.utils.private import is_traced

# Elements per temporary, sized to fit in the CPU cache or to saturate a GPU.
BLOCK_ELEMENT_COUNTS = {"cpu": 2**17, "cuda": 2**25}
# Direct differences were measured to be as fast as a matrix product up to this D, and up to this total element count.
MAX_DIRECT_DIMS = 3
MAX_DIRECT_ELEMENT_COUNT = 2**14
# Limits on ‖μ‖²/σ² for matrix products. In float64, the limit is per dimension, and keeps the error below 2e-12·D nats
# per row. In float32, it keeps the error below 2e-8 nats per row, which is less than float32's rounding error.
_FLOAT64_MAX_SQUARED_MAHALANOBIS = 1e4
_FLOAT32_MAX_SQUARED_MAHALANOBIS = 1e8
# The maximum error of matrix products in float64, in nats per row and dimension.
MAX_PRODUCT_ERROR = _FLOAT64_MAX_SQUARED_MAHALANOBIS * 2**-52


class TorchKernel:
    """Splits the rows into blocks, to bound the size of temporaries. `log_weights` replace weights that underflow."""

    def __init__(self, parameters: Parameters[Any], device: torch.device, log_weights: Tensor | None = None) -> None:
        self.input_parameters, self.parameters = parameters, upload_fields(parameters, device)
        self.log_weights = self.parameters.weights.log() if log_weights is None else log_weights

    def compute_statistics(self, rows: Rows) -> Statistics[Tensor]:
        return sum(self._compute_block_statistics(block) for _, block in self.iterate_blocks(rows))  # type: ignore[return-value]

    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        for row_slice, block in self.iterate_blocks(rows):
            write_scores(out, row_slice, self.compute_log_joint(block))

    def compute_gradient_sums(self, rows: Rows, cotangents: Cotangents, needs_rows: bool) -> GradientSums:
        """Run the backward pass of the E-step, for `rows` that have weights and no labels."""
        batch_size, (_, row_count, dims) = len(self.log_weights), rows.values.shape
        row_gradients = rows.values.new_empty(batch_size, row_count * needs_rows, dims)
        weight_gradients = self.log_weights.new_empty(batch_size, row_count)
        totals: list[Any] = [0, 0, 0]
        for row_slice, block in self.iterate_blocks(rows):
            sums = self._compute_block_gradient_sums(block, cotangents, needs_rows)
            totals = [total + term for total, term in zip(totals, sums[:3], strict=True)]
            row_gradients[:, row_slice], weight_gradients[:, row_slice] = sums[3:]
        return GradientSums._make([*totals, row_gradients, weight_gradients])

    def iterate_blocks(self, rows: Rows) -> Iterator[tuple[slice, Rows]]:
        """Yield each slice of `rows` and its block. A block has one data set, or one per mixture."""
        batch_size, component_count, dims = self.parameters.means.shape
        row_count = rows.values.shape[1]
        uses_differences = self._select_distance_method(rows) is Differences
        elements_per_row = batch_size * (component_count * dims if uses_differences else component_count + dims)
        block_size = max(1, BLOCK_ELEMENT_COUNTS["cpu" if rows.values.is_cpu else "cuda"] // elements_per_row)
        for start in range(0, row_count, block_size):
            row_slice = slice(start, min(start + block_size, row_count))
            yield row_slice, (rows if block_size >= row_count else rows.take(row_slice)).gather_per_mixture()

    def compute_log_joint(self, block: Rows, squared_distances: Tensor | None = None) -> Tensor:
        """log w + log N(x | μ, σ²), shape (B, K, N). It is −∞ where a row's label excludes the component."""
        _, means, variances = self.parameters
        if squared_distances is None:
            squared_distances = self._select_distance_method(block).from_rows(block, means).compute_squared_distances()
        dims = (~block.values.isnan()).sum(-1).unsqueeze(1).to(means) if block.missing else means.shape[-1]
        log_joint = self.log_weights[..., None] + compute_log_normal(squared_distances, variances[..., None], dims)
        return apply_labels(log_joint, block.labels)

    def _compute_block_statistics(self, block: Rows) -> Statistics[Tensor]:
        pairs = self._select_distance_method(block).from_rows(block, self.parameters.means)
        squared_distances = pairs.compute_squared_distances()
        log_joint = self.compute_log_joint(block, squared_distances)
        responsibilities = log_joint.softmax(1)
        entropy = responsibilities.amax(1).log_().neg_()
        log_marginal = log_joint.amax(1).add_(entropy)
        if (row_weights := block.get_informative_weights()) is not None:
            responsibilities *= row_weights.unsqueeze(1)
            entropy, log_marginal = entropy * row_weights, log_marginal * row_weights
        if block.missing:
            squared_distances += self.parameters.variances.unsqueeze(-1) * block.values.isnan().sum(-1).unsqueeze(1)
        return Statistics(
            log_likelihood=log_marginal.sum(-1),
            entropy=entropy.sum(-1),
            counts=responsibilities.sum(-1),
            offsets=pairs.compute_offsets(responsibilities),
            squares=(responsibilities * squared_distances).sum(-1),
        )

    def _compute_block_gradient_sums(self, block: Rows, cotangents: Cotangents, needs_rows: bool) -> GradientSums:
        assert block.weights is not None
        pairs = self._select_distance_method(block).from_rows(block, self.parameters.means)
        squared_distances, variances = pairs.compute_squared_distances(), self.parameters.variances[..., None]
        log_joint = self.compute_log_joint(block, squared_distances)
        max_log_joint, argmax = log_joint.max(1, keepdim=True)
        responsibilities, row_weights = log_joint.softmax(1), block.weights[:, None]
        entropy = -responsibilities.gather(1, argmax).log()
        likelihood_cotangent, entropy_cotangent = (cotangent[:, None, None] for cotangent in cotangents[:2])
        weight_gradients = likelihood_cotangent * (max_log_joint + entropy) + entropy_cotangent * entropy
        weighted, (a, b, c) = responsibilities * row_weights, cotangents[2:]
        logit_gradients = weighted * (likelihood_cotangent + entropy_cotangent)
        logit_gradients.scatter_add_(1, argmax, -entropy_cotangent * row_weights)
        if a is not None and b is not None and c is not None:
            values = pairs.compute_projections(b).add_(a[..., None]).addcmul_(squared_distances, c[..., None])
            mean_values = (responsibilities * values).sum(1, keepdim=True)
            logit_gradients.addcmul_(weighted, values.sub_(mean_values))
            weight_gradients += mean_values
        slopes = logit_gradients / -variances
        slopes = slopes if c is None else slopes.addcmul_(weighted, c[..., None], value=2)
        offsets = pairs.compute_offsets(slopes)
        row_gradients = pairs.compute_row_offsets(slopes) if needs_rows else offsets[:, :0]
        if b is not None:
            offsets = offsets + weighted.sum(-1, keepdim=True) * b
            row_gradients = row_gradients.baddbmm(weighted.mT, b) if needs_rows else row_gradients
        if block.missing:
            squared_distances += variances * block.values.isnan().sum(-1).unsqueeze(1)
        squares = (logit_gradients * squared_distances).sum(-1)
        return GradientSums(logit_gradients.sum(-1), squares, offsets, row_gradients, weight_gradients[:, 0])

    def _select_distance_method(self, rows: Rows) -> "type[Differences] | type[Products]":
        _, component_count, dims = self.parameters.means.shape
        if is_traced() or dims <= MAX_DIRECT_DIMS or rows.values.numel() * component_count < MAX_DIRECT_ELEMENT_COUNT:
            return Differences
        return self._select_accurate_method(rows)

    def _select_accurate_method(self, rows: Rows) -> "type[Differences] | type[Products]":
        is_accurate = are_products_accurate(self._max_squared_mahalanobis, rows.values.shape[-1], rows.dtype)
        return Products if is_accurate else Differences

    @functools.cached_property
    def _max_squared_mahalanobis(self) -> float:
        """The largest ‖μ − center‖²/σ². A fit's `input_parameters` are on the host, so it needs no synchronization."""
        _, means, variances = self.input_parameters
        return (((means - means.mean(1)[:, None]) ** 2).sum(-1) / variances).max().item()


class AsynchronousKernel(TorchKernel):
    """For parameters on a GPU. It reads none of their values on the host, unless the rows have missing values."""

    def _select_accurate_method(self, rows: Rows) -> "type[Differences] | type[Products]":
        return super()._select_accurate_method(rows) if rows.missing else AnchoredProducts


class Differences(NamedTuple):
    """Distances and offsets from x − μ for every row and component. This method is always accurate."""

    differences: Tensor  # (B, K, D, N)

    @classmethod
    def from_rows(cls, rows: Rows, means: Tensor) -> "Differences":
        columns = rows.values.mT.to(torch.float64, memory_format=torch.contiguous_format, copy=True).unsqueeze(1)
        differences = columns - means.unsqueeze(-1)
        return cls(differences.masked_fill(columns.isnan(), 0) if rows.missing else differences)

    def compute_squared_distances(self) -> Tensor:
        return (self.differences * self.differences).sum(2)

    def compute_offsets(self, responsibilities: Tensor) -> Tensor:
        return (self.differences * responsibilities.unsqueeze(2)).sum(-1)

    def compute_row_offsets(self, factors: Tensor) -> Tensor:
        """Σₖ factor·(x − μ), shape (B, N, D), for `factors` (B, K, N)."""
        return (self.differences * factors.unsqueeze(2)).sum(1).mT

    def compute_projections(self, directions: Tensor) -> Tensor:
        """direction·(x − μ), shape (B, K, N), for `directions` (B, K, D)."""
        return (self.differences * directions.unsqueeze(-1)).sum(2)


class Products(NamedTuple):
    """Distances and offsets from matrix products, centered on the average mean. See `are_products_accurate`."""

    rows: Tensor  # (B, N, D), 0 for a missing value
    means: Tensor  # (B, K, D)
    observed_mask: Tensor | None  # (B, N, D), or None if no value is missing

    @classmethod
    def from_rows(cls, rows: Rows, means: Tensor) -> "Products":
        center = means.detach().mean(1, keepdim=True)
        centered = rows.values - center
        if not rows.missing:
            return cls(centered, means - center, None)
        is_missing = rows.values.isnan()
        return cls(centered.masked_fill(is_missing, 0), means - center, (~is_missing).to(centered.dtype))

    def compute_squared_distances(self) -> Tensor:
        squares, mask = self.means * self.means, self.observed_mask
        squared_mean_norms = squares.sum(-1, keepdim=True) if mask is None else squares @ mask.mT
        squared_row_norms = torch.linalg.vecdot(self.rows, self.rows).unsqueeze(1)
        return torch.baddbmm(squared_row_norms + squared_mean_norms, self.means, self.rows.mT, alpha=-2)

    def compute_offsets(self, responsibilities: Tensor) -> Tensor:
        mask = self.observed_mask
        counts = responsibilities.sum(-1, keepdim=True) if mask is None else responsibilities @ mask
        return responsibilities @ self.rows - counts * self.means

    def compute_row_offsets(self, factors: Tensor) -> Tensor:
        offsets = torch.baddbmm(factors.sum(1).unsqueeze(-1) * self.rows, factors.mT, self.means, alpha=-1)
        return offsets if self.observed_mask is None else offsets * self.observed_mask

    def compute_projections(self, directions: Tensor) -> Tensor:
        """Requires rows without missing values."""
        return torch.baddbmm(-(directions * self.means).sum(-1, keepdim=True), directions, self.rows.mT)


class AnchoredProducts(Products):
    """`Products` with distances that are accurate for any clusters, at the cost of one more matrix product.

    With m the mean nearest to x, ‖x − μ‖² = ‖x − m‖² + 2·(x − m)·(m − μ) + ‖m − μ‖². No term is much larger than the
    sum, and the error of the product is that of rounding x.
    """

    def compute_squared_distances(self) -> Tensor:
        rows, means = self.rows, self.means
        if rows.shape[1] <= means.shape[1]:  # the table of ‖m − μ‖² would be larger than the result
            return _compute_direct_distances(means, rows)
        nearest = torch.baddbmm(means.square().sum(-1).unsqueeze(1), rows, means.mT, alpha=-2).argmin(-1, keepdim=True)
        residuals = rows - means.gather(1, nearest.expand_as(rows))
        products = residuals @ means.mT  # (B, N, K)
        distances = _compute_direct_distances(means, means).gather(1, nearest.expand_as(products))
        distances.sub_(products.sub_(products.gather(2, nearest)), alpha=2)
        return distances.add_(residuals.square().sum(-1, keepdim=True)).mT


def _compute_direct_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square_()


def are_products_accurate(max_squared_mahalanobis: float, dims: int, dtype: torch.dtype) -> bool:
    """Whether ‖x‖² − 2x·μ + ‖μ‖², computed in float64, is accurate enough for a result in `dtype`.

    Its error in nats is about 1e-16 times `max_squared_mahalanobis`, the largest ‖μ‖²/σ². That is large when clusters
    of small variance are far apart.
    """
    limit = _FLOAT64_MAX_SQUARED_MAHALANOBIS * dims if dtype == torch.float64 else _FLOAT32_MAX_SQUARED_MAHALANOBIS
    return max_squared_mahalanobis < limit


def apply_labels(log_joint: Tensor, labels: Tensor | None) -> Tensor:
    """Return `log_joint` (B, K, N) with −∞ for the components that a row's label excludes."""
    if labels is None:
        return log_joint
    labels, component_indices = labels.unsqueeze(1), torch.arange(log_joint.shape[1], device=log_joint.device)
    return log_joint.masked_fill((labels >= 0) & (labels != component_indices.unsqueeze(-1)), -math.inf)


def write_scores(out: dict[Score, Tensor], row_slice: slice, log_joint: Tensor) -> None:
    """Write the scores of the rows in `row_slice` to `out`, from their `log_joint` (B, K, N)."""
    if "log_prob" in out:
        # `logsumexp` is several times slower when most terms underflow.
        out["log_prob"][:, row_slice] = log_joint.amax(1) - log_joint.softmax(1).amax(1).log()
    if "component" in out:
        out["component"][:, row_slice] = log_joint.max(1).indices
    if "responsibilities" in out:
        out["responsibilities"][:, row_slice] = log_joint.softmax(1).mT
