"""The kernel for fits with large K. For each block of rows, it caches the components that are near each tile."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.kernels import is_screening_faster
from pyroem.kernels.contract import Kernel, KernelType, Score, SparseKernelFactory, allocate_scores
from pyroem.kernels.numba import NumbaKernel, nearest, simd, sparse, threads, to_contiguous_array
from pyroem.kernels.numba.screening import ProjectedMeans
from pyroem.kernels.numba.tiles import allocate_scratch
from pyroem.utils.arrays import to_numpy, to_torch

# These constants were tuned on the image patches, embeddings and curved surface of benchmarks/codebooks.py.
_SHORTLIST_MARGIN = 14  # a component is shortlisted if its logit is within this many nats of a row's maximum
_MAX_SHORTLIST_FRACTION = (
    0.4  # the maximum mean shortlist length, as a fraction of K. Above it, dense passes are as fast.
)
_MIN_SINGLE_VECTOR_DIMS = 24  # below this D, a tile has four vectors of rows, which amortizes updates of the sums
_DIRECTION_COUNTS, _HIGH_DIMS = (64, 128), 320  # screening directions for D < _HIGH_DIMS, and for larger D
_CENTER_MEAN_COUNT = 99  # screening is centered on the median of this many means, those of the largest weights
_MIN_ROW_COUNT = 2048  # the minimum row count of a block that uses shortlists
_PROBE_TILE_COUNT = 32  # tiles sampled to estimate the mean shortlist length
_ASSIGNMENT_MARGIN = 0.25  # nats, where only the most likely component is needed
_TEMPERED_MARGIN = 3  # nats, after the division by the temperature
_RETRY_INTERVAL = 16  # dense passes before shortlists that were too long are tried again
_MAX_ENTRY_COUNT = 2**24  # in the shortlists of all blocks, which is 32 MB
_INDEX_DTYPE = np.uint16  # of component indices
_EMPTY_LISTS = np.empty((0, 0), np.int32)


class Tempering(NamedTuple):
    """The settings of an approximate pass."""

    temperature: float  # divides the logits
    margin: float  # replaces `_SHORTLIST_MARGIN`, and components beyond it are left out


@dataclass
class BlockCache:
    """The cached state of one block of rows. It affects the speed of an exact pass, but never its result."""

    ranks: np.ndarray  # (2, N) each row's two most likely components, as of its last evaluation
    order: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # (N,) row indices, in tile order
    spans: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # (T, 2) slices of `stored_lists`
    stored_lists: np.ndarray = field(default_factory=lambda: np.empty(0, _INDEX_DTYPE))  # concatenated shortlists
    retry_countdown: int = 0  # the number of dense passes before shortlists are tried again
    ranked_parameters: Parameters | None = None  # the mixture of the last exact pass
    get_ranked_values: Callable[[], Tensor | None] = lambda: None  # a weak reference to the rows of that pass

    def find_slice_start(self, rows: Rows) -> int | None:
        """The start index of `rows` in the block, or None unless they are a view of the last exact pass's rows."""
        if (values := self.get_ranked_values()) is None or self.ranked_parameters is None or rows.labels is not None:
            return None
        start, remainder = divmod(rows.values.data_ptr() - values.data_ptr(), values[0, 0].nbytes)
        return start if 0 <= start < values.shape[1] and not remainder and values.is_contiguous() else None

    def is_ranked_by(self, parameters: Parameters) -> bool:
        """Whether `ranks` was computed for `parameters`."""
        if self.ranked_parameters is None:
            return False
        pairs = zip(self.ranked_parameters[::-1], parameters[::-1], strict=True)
        return all(cached is current or np.array_equal(cached, current) for cached, current in pairs)


class Shortlists(SparseKernelFactory):
    """The shortlists of one fit to about `row_count` rows. If B > 1 or K < `min_component_count`, kernels are dense."""

    def __init__(self, row_count: int, min_component_count: int) -> None:
        self.row_count, self.min_component_count = row_count, min_component_count
        self.caches: dict[bytes, BlockCache] = {}
        self._axes: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, parameters: Parameters, device: torch.device) -> Kernel:
        batch_size, component_count = parameters.weights.shape
        if batch_size == 1 and self.min_component_count <= component_count <= np.iinfo(_INDEX_DTYPE).max:
            return ShortlistKernel(self, None, parameters, device)
        return NumbaKernel(parameters, device)

    def create_sparse_kernel(self, active_mask: np.ndarray) -> KernelType | None:
        has_shortlists = any(cache.retry_countdown == 0 and len(cache.spans) for cache in self.caches.values())
        return functools.partial(ShortlistKernel, self, active_mask) if has_shortlists else None

    def rank_components(self, rows: Rows, parameters: Parameters) -> np.ndarray:
        if self.get_cache(rows) is None:
            self.cache_assignments(rows, np.zeros(rows.values.shape[1]))
        cache = self.caches[_compute_cache_key(rows)]
        if cache.find_slice_start(rows) is None or not cache.is_ranked_by(parameters):
            ShortlistKernel(self, None, parameters, rows.values.device).rebuild_shortlists(rows, cache, {})
        return cache.ranks.copy()

    def compute_tempered_statistics(
        self, rows: Rows, parameters: Parameters, temperature: float, rebuild: bool
    ) -> Statistics:
        kernel, cache = self(parameters, rows.values.device), self.caches[_compute_cache_key(rows)]
        if not isinstance(kernel, ShortlistKernel):
            return kernel.compute_statistics(rows)
        tempering = Tempering(temperature, _TEMPERED_MARGIN)
        if rebuild:
            return kernel.rebuild_shortlists(rows, cache, {}, tempering=tempering)
        return kernel.run_pass(rows, cache, np.flatnonzero(np.diff(cache.spans)), tempering=tempering)

    def list_nearest_means(self, rows: Rows, parameters: Parameters, margin: float) -> np.ndarray:
        if (kernel := self._create_screening_kernel(rows, parameters)) is None:
            return nearest.list_nearest_means(rows, parameters.means[0])
        cache, lists = (
            self.caches[_compute_cache_key(rows)],
            np.empty((rows.values.shape[1], nearest.LIST_LENGTH), np.int32),
        )
        kernel.sort_rows(cache)
        kernel.run_pass(rows, cache, np.arange(len(cache.spans)), {}, Tempering(1, margin), lists)
        self.cache_assignments(rows, lists[:, :2].T)
        return lists

    def _create_screening_kernel(self, rows: Rows, parameters: Parameters) -> "ShortlistKernel | None":
        """None if a dense pass would find each row's most likely component sooner."""
        kernel = self(parameters, rows.values.device)
        is_faster = is_screening_faster(rows.values.shape[-1], parameters.weights.shape[1]) and not rows.missing
        return kernel if is_faster and isinstance(kernel, ShortlistKernel) and self.get_cache(rows) else None

    def find_assignments(self, rows: Rows, parameters: Parameters) -> np.ndarray:
        if (kernel := self._create_screening_kernel(rows, parameters)) is None:
            scores = allocate_scores(("component",), rows, parameters)
            NumbaKernel(parameters, rows.values.device).score_rows(rows, scores)
            if len(parameters.weights) == 1 and is_screening_faster(rows.values.shape[-1], parameters.weights.size):
                self.cache_assignments(rows, to_numpy(scores["component"]))
            return to_numpy(scores["component"])
        cache = self.caches[_compute_cache_key(rows)]
        kernel.rebuild_shortlists(rows, cache, {}, tempering=Tempering(1, _ASSIGNMENT_MARGIN))
        # A tile breaks ties by its own order, so the rows of identical components are given to the first.
        fields = np.column_stack([kernel.weights, kernel.variances, kernel.means])
        keys = fields.view(f"V{fields[0].nbytes}")[:, 0]
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return first_indices[inverse][cache.ranks[:1]]

    def get_cache(self, rows: Rows) -> BlockCache | None:
        return self.caches.get(_compute_cache_key(rows))

    def cache_assignments(self, rows: Rows, assignments: np.ndarray) -> None:
        self.caches[_compute_cache_key(rows)] = BlockCache(ranks := np.empty((2, assignments.shape[-1]), _INDEX_DTYPE))
        ranks[:] = assignments
        # Evict the oldest blocks, because a shuffled stream never repeats one.
        max_cached_row_count = 2 * max(self.row_count, ranks.shape[1])
        while sum(cache.ranks.shape[1] for cache in self.caches.values()) > max_cached_row_count:
            del self.caches[next(iter(self.caches))]

    def get_axes(self, weights: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A center (D,) and approximate principal axes (M, D) of `means`. They are cached until D changes."""
        dims = means.shape[1]
        if self._axes is None or len(self._axes[0]) != dims:
            center = np.median(means[weights.argsort()[-_CENTER_MEAN_COUNT:]], 0)
            direction_count = min(dims, _DIRECTION_COUNTS[dims >= _HIGH_DIMS])
            centered = torch.nn.functional.normalize(to_torch(means - center))  # so that no outlier dominates an axis
            basis = to_torch(np.random.default_rng(0).standard_normal((dims, direction_count)))
            for _ in range(2):
                basis = torch.linalg.qr(centered.T @ (centered @ basis)).Q
            coordinates = centered @ basis
            axes = basis @ torch.linalg.eigh(coordinates.T @ coordinates).eigenvectors.flip(-1)
            self._axes = center, to_numpy(axes.T)
        return self._axes


class ShortlistKernel:
    """The kernel of one mixture. It runs sparse passes if it has an `active_mask` (K,), and otherwise exact ones."""

    def __init__(
        self, shortlists: Shortlists, active_mask: np.ndarray | None, parameters: Parameters, device: torch.device
    ) -> None:
        self.shortlists, self.active_mask = shortlists, active_mask
        self.dense_kernel = NumbaKernel(parameters, device)
        self.weights, self.means, self.variances = (parameter[0] for parameter in self.dense_kernel.parameters)
        self._prepared_means: dict[tuple[np.dtype, bool], tuple[np.ndarray, ProjectedMeans]] = {}

    def compute_statistics(self, rows: Rows) -> Statistics:
        cache = self.shortlists.get_cache(rows)
        # A block that is too small for shortlists is read in full, even in a sparse pass.
        if self.active_mask is not None and rows.values.shape[1] >= _MIN_ROW_COUNT:
            cache = cache if cache and not cache.retry_countdown else BlockCache(np.empty((2, 0), _INDEX_DTYPE))
            tile_indices = sparse.find_active_tiles(self.active_mask, cache.spans, cache.stored_lists)
            return self.run_pass(rows, cache, tile_indices)
        if cache is None or not self._should_use_shortlists(rows, cache):
            return self._compute_dense_statistics(rows, cache)
        return self.rebuild_shortlists(rows, cache, {})

    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        if out.keys() == {"component"} and self._copy_cached_assignments(rows, out["component"]):
            return
        cache = self.shortlists.get_cache(rows)
        if "responsibilities" in out or rows.missing or cache is None or not self._should_use_shortlists(rows, cache):
            self.dense_kernel.score_rows(rows, out)
        else:
            self.rebuild_shortlists(rows, cache, out)

    def _copy_cached_assignments(self, rows: Rows, assignments: Tensor) -> bool:
        """Fill `assignments` (1, N) if `rows` is a slice of a cached block. Returns whether it was."""
        parameters = self.dense_kernel.parameters
        for cache in self.shortlists.caches.values():
            if not cache.retry_countdown and (start := cache.find_slice_start(rows)) is not None:
                if not cache.is_ranked_by(parameters):
                    block = Rows(cache.get_ranked_values(), missing=rows.missing)  # type: ignore[arg-type]
                    self.rebuild_shortlists(block, cache, {})
                cache.ranked_parameters = parameters  # so that `is_ranked_by` compares by identity for the next slice
                to_numpy(assignments)[0] = cache.ranks[0, start : start + rows.values.shape[1]]
                return True
        return False

    def rebuild_shortlists(
        self,
        rows: Rows,
        cache: BlockCache,
        out: dict[Score, Tensor],
        stride: int = 1,
        tempering: Tempering | None = None,
    ) -> Statistics:
        """Rebuild the shortlists and ranks of every `stride`-th tile. The pass is exact if `tempering` is None."""
        row_count, component_count = rows.values.shape[1], len(self.weights)
        self.sort_rows(cache)
        tile_count = len(cache.spans)
        max_entry_count = max(row_count, _MAX_ENTRY_COUNT * row_count // self.shortlists.row_count)
        cache.stored_lists = np.empty(min(2 * tile_count * component_count, max_entry_count), _INDEX_DTYPE)

        tile_indices = np.arange(0, tile_count, stride)
        statistics = self.run_pass(rows, cache, tile_indices, out, tempering)

        lengths = np.diff(cache.spans[tile_indices])  # 0 for a shortlist that did not fit in `stored_lists`
        is_sparse = np.where(lengths, lengths, component_count).mean() <= _MAX_SHORTLIST_FRACTION * component_count
        cache.retry_countdown = 0 if is_sparse or tempering else _RETRY_INTERVAL
        are_ranks_exact = stride == 1 and rows.labels is None and not tempering
        cache.ranked_parameters = self.dense_kernel.parameters if are_ranks_exact else None
        cache.get_ranked_values = weakref.ref(rows.values)
        if "component" in out:
            to_numpy(out["component"])[0] = cache.ranks[0]
        return statistics

    def sort_rows(self, cache: BlockCache) -> None:
        """Group the rows into tiles by their two most likely components. The tiles' shortlists are then empty."""
        order = np.arange(cache.ranks.shape[1], dtype=np.int32)
        cache.order = sparse.sort_by_key(cache.ranks[0], sparse.sort_by_key(cache.ranks[1], order))
        cache.spans = np.zeros((math.ceil(len(order) / self._tile_size), 2), np.int64)

    def _should_use_shortlists(self, rows: Rows, cache: BlockCache) -> bool:
        """For a block without shortlists, this first measures their length on a sample of tiles."""
        if cache.retry_countdown == 0 and not len(cache.spans):
            stride = 1 + rows.values.shape[1] // (self._tile_size * _PROBE_TILE_COUNT)
            self.rebuild_shortlists(rows, cache, {}, stride)
        return cache.retry_countdown == 0

    def _compute_dense_statistics(self, rows: Rows, cache: BlockCache | None) -> Statistics:
        """Run a dense pass. If the next pass will try shortlists, also cache the assignments that initialize them."""
        row_count = rows.values.shape[1]
        if row_count < _MIN_ROW_COUNT or (cache is not None and cache.retry_countdown > 1):
            if cache is not None:
                cache.retry_countdown -= 1
            return self.dense_kernel.compute_statistics(rows)
        assignments = torch.empty(1, row_count, dtype=torch.int64, device="cpu")
        statistics = self.dense_kernel.compute_statistics(rows, {"component": assignments})
        self.shortlists.cache_assignments(rows, to_numpy(assignments[0]))
        return statistics

    @property
    def _tile_size(self) -> int:
        return simd.NARROW_LANE_COUNT * (4 if self.means.shape[1] < _MIN_SINGLE_VECTOR_DIMS else 1)

    def _prepare_means(self, dtype: np.dtype, use_screening: bool) -> tuple[np.ndarray, ProjectedMeans]:
        """The means in `dtype`, and their projections. The result is cached for all blocks of a pass."""
        key = dtype, use_screening
        if key not in self._prepared_means:
            means = allocate_scratch(*self.means.shape, np.empty(0, dtype))
            means[:] = self.means
            if use_screening:
                projected_means = ProjectedMeans.from_means(means, *self.shortlists.get_axes(self.weights, self.means))
            else:
                projected_means = ProjectedMeans.without_bound(means)
            self._prepared_means[key] = means, projected_means
        return self._prepared_means[key]

    def run_pass(
        self,
        rows: Rows,
        cache: BlockCache,
        tile_indices: np.ndarray,
        out: dict[Score, Tensor] | None = None,
        tempering: Tempering | None = None,
        nearest_lists: np.ndarray = _EMPTY_LISTS,
    ) -> Statistics:
        """Run a sparse pass over `tile_indices` if `out` is None, and otherwise one that rebuilds their shortlists."""
        component_count, dims = self.means.shape
        values = to_contiguous_array(rows.values[0])
        dtype, rebuild = values.dtype, out is not None
        means, projected_means = self._prepare_means(dtype, use_screening=rebuild and not rows.missing)
        row_weights = np.empty(0, dtype) if rows.weights is None else to_contiguous_array(rows.weights[0])
        labels = np.empty(0, np.int64) if rows.labels is None else to_contiguous_array(rows.labels[0])

        # The margins are differences of base-2 logits.
        negligible_margin = math.log2(component_count / np.finfo(dtype).eps)
        shortlist_margin = _SHORTLIST_MARGIN / math.log(2)
        if tempering:
            negligible_margin = shortlist_margin = tempering.margin / math.log(2)
        mean_row_weight = row_weights.mean() if row_weights.size else 1
        min_responsibility = mean_row_weight * 2.0 ** -(negligible_margin if rebuild else shortlist_margin)

        task_count = max(1, min(torch.get_num_threads(), len(tile_indices) // sparse.TILES_PER_CHUNK))
        lane_count = simd.VECTOR_BYTES // dtype.itemsize
        log_prob = to_contiguous_array(out["log_prob"][0]) if out and "log_prob" in out else np.empty(0, dtype)
        sums = np.zeros((task_count, 2 + 2 * component_count))
        offsets = np.zeros((task_count, component_count, -(-dims // lane_count) * lane_count))
        arguments = (
            *(self._tile_size, values, row_weights, labels, rows.missing or None, self.weights, means, self.variances),
            *(cache.order, tile_indices, cache.spans, cache.stored_lists, rebuild, projected_means),
            *(
                float(tempering.temperature if tempering else 1),
                negligible_margin,
                shortlist_margin,
                float(min_responsibility),
            ),
            *(cache.ranks, log_prob, nearest_lists, sums, offsets),
        )
        threads.run_tasks(sparse.run_pass, task_count, arguments, signature_key=(dtype, rows.missing))
        totals, counts, squares = np.split(sums.sum(0, keepdims=True), [2, 2 + component_count], 1)
        return Statistics(totals[:, 0], totals[:, 1], counts, offsets[..., :dims].sum(0, keepdims=True), squares)


def _compute_cache_key(rows: Rows) -> bytes:
    """Identify a block by its row count and its first, middle and last rows."""
    row_count = rows.values.shape[1]
    return row_count.to_bytes(8) + to_numpy(rows.values[0])[[0, row_count // 2, -1]].tobytes()
