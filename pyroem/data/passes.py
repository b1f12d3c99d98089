"""`Data`: validated rows, and the passes that a batch of mixtures makes over them."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.data.source import InMemorySource, Source, concatenate_blocks
from pyroem.data.summary import DataSummary, iterate_validated_chunks, validate_and_summarize
from pyroem.kernels import KernelType, Score, SparseKernelFactory, allocate_scores, choose_kernel
from pyroem.kernels.classification import compute_hard_statistics
from pyroem.utils.arrays import download_fields, to_numpy, to_torch
from pyroem.utils.batches import map_leaves
from pyroem.utils.checks import MAX_COMPONENTS


def run_on_all_ranks[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a collective function of `Data`, so that a call within `Data.run_on_rank_zero` reaches every rank."""

    @functools.wraps(function)
    def broadcast_and_call(data: "Data", *arguments: Any) -> Result:
        with data.source.broadcast_request((broadcast_and_call, data.dataset_index, arguments)):
            return function(data, *arguments)

    return broadcast_and_call


@dataclass
class RowCounter:
    """Counts the rows read, once for each mixture that reads them."""

    row_count: int = 0


@dataclass(frozen=True)
class Data:
    """S data sets, read by a batch of B mixtures. Subsamples and subsets share the `counter` of their origin."""

    source: Source
    summary: DataSummary
    kernel: KernelType
    counter: RowCounter
    dataset_index: np.ndarray | None = None  # (B,) the data set of each mixture; None means one mixture per data set

    @classmethod
    def from_source(cls, source: Source, component_count: int, mixtures_per_dataset: int = 1) -> Self:
        """Validate every value of `source`, and choose the kernel."""
        source, summary = validate_and_summarize(source, component_count)
        rows_per_pass = summary.row_count * len(summary.total_weight) * mixtures_per_dataset
        kernel = choose_kernel(source.device, rows_per_pass, source.dims, component_count, repeated=True)
        return cls(source, summary, kernel, RowCounter())

    @property
    def row_count(self) -> int:
        """N, the number of rows in each data set."""
        return self.summary.row_count

    @functools.cached_property
    def row_counts(self) -> np.ndarray:
        """(B,) the number of rows in each mixture's data set, without the padding that `row_count` includes."""
        row_counts = self.summary.row_counts
        return self.gather_per_mixture(np.array([self.row_count]) if row_counts is None else row_counts)

    @property
    def dims(self) -> int:
        """D, the number of columns."""
        return self.source.dims

    @property
    def batch_size(self) -> int:
        """B, the number of mixtures."""
        return len(self.total_weight)

    @functools.cached_property
    def total_weight(self) -> np.ndarray:
        """(B,) the sum of the row weights in each mixture's data set."""
        return self.gather_per_mixture(self.summary.total_weight)

    @functools.cached_property
    def quantization_variance(self) -> np.ndarray:
        """(B, 1) the variance h²/12 of rounding to the step h of the grid that all values lie on, or 0."""
        return self.gather_per_mixture(self.summary.quantization_step**2 / 12)[:, None]

    def compute_quantization_variances(self, parameters: Parameters) -> np.ndarray:
        """Return h²/12 for the step h of each component's values in each column. It broadcasts to (B, K, D)."""
        if (column_steps := self.summary.column_steps) is None:
            return self.quantization_variance[..., None]
        column_steps = column_steps.take(self.gather_per_mixture(np.arange(len(column_steps.steps))))
        return column_steps.compute_component_steps(parameters.means, parameters.variances) ** 2 / 12

    @property
    def eps(self) -> float:
        """The machine epsilon of the rows' dtype."""
        return torch.finfo(self.source.dtype).eps

    @property
    def block(self) -> Rows:
        """The first block, which holds all rows if `source.is_one_block()`, as for a subsample."""
        return next(self.source.iterate_blocks())

    def gather_per_mixture(self, values: np.ndarray) -> np.ndarray:
        """Map per-data-set `values` (S, ...) to (B, ...). Data set s reads entry s modulo `len(values)`."""
        indices = np.arange(len(self.summary.total_weight)) if self.dataset_index is None else self.dataset_index
        return values[indices % len(values)]

    def count_passes(self) -> int:
        """Return the rows read so far, in units of full passes over the data, rounded up."""
        return math.ceil(self.counter.row_count / (self.row_count * len(self.summary.total_weight)))

    def select_mixtures(self, indices: np.ndarray) -> Self:
        """Return the data of the mixtures at `indices`, which may repeat. No rows are copied."""
        return replace(self, dataset_index=indices if self.dataset_index is None else self.dataset_index[indices])

    def extract_datasets(self, indices: np.ndarray) -> Self:
        """Return an in-memory copy of the data sets at `indices`."""
        selected = self.select_mixtures(indices)
        blocks = [selected.attach_dataset_index(block).gather_per_mixture() for block in self.source.iterate_blocks()]
        source = InMemorySource(concatenate_blocks(blocks, self.source.device), (len(indices),))
        return replace(self, source=source, summary=self.summary.take(indices))

    def replace_rows(self, block: Rows) -> Self:
        """Return a copy that reads `block`, which must have the same total weight as the data."""
        row_counts = self.summary.row_counts
        summary = self.summary._replace(
            row_count=block.values.shape[1],
            row_counts=row_counts if row_counts is None else row_counts.clip(None, block.values.shape[1]),
            preceding_weight=np.zeros_like(self.summary.preceding_weight),
            is_weighted=block.weights is not None,
            has_labels=block.labels is not None,
            # Projected rows have other columns.
            column_steps=self.summary.column_steps if block.values.shape[-1] == self.dims else None,
        )
        return replace(self, source=InMemorySource(block, summary.total_weight.shape), summary=summary)

    def restore_weightless_rows(self) -> Self:
        """Return the data with the rows of weight zero back at their indices. Raises ValueError if one is invalid."""
        source = self.source.unfiltered or self.source
        if self.source.unfiltered is None and self.summary.row_counts is None:
            return self
        row_count = sum(chunk.values.shape[1] for chunk in iterate_validated_chunks(source, MAX_COMPONENTS, 0))
        summary = self.summary._replace(row_count=row_count, row_counts=self.row_counts, is_weighted=True)
        return replace(self, source=source, summary=summary)

    def attach_dataset_index(self, block: Rows) -> Rows:
        """Return `block` with the index of the data set that each mixture reads."""
        return block if self.dataset_index is None else block._replace(dataset_index=self._dataset_index_on_device)

    @functools.cached_property
    def _dataset_index_on_device(self) -> Tensor:
        return to_torch(self.dataset_index, self.source.device)

    @run_on_all_ranks
    def compute_statistics(self, parameters: Parameters) -> Statistics:
        """Run the E-step, with one transfer of `parameters` to the device and one of the statistics to the host."""
        self.counter.row_count += self.row_count * len(parameters.weights)
        kernel = self.kernel(parameters, self.source.device)
        return self._sum_over_blocks(
            lambda block: kernel.compute_statistics(self.attach_dataset_index(block)),
            self.source.iterate_blocks(),
            download_fields,
        )

    @run_on_all_ranks
    def compute_hard_statistics(self, parameters: Parameters) -> Statistics:
        """Run the E-step with each row given wholly to its most probable component."""
        self.counter.row_count += self.row_count * len(parameters.weights)
        return self._sum_over_blocks(
            lambda block: compute_hard_statistics(self.kernel, parameters, self.attach_dataset_index(block)),
            self.source.iterate_blocks(),
            download_fields,
        )

    @run_on_all_ranks
    def compute_log_likelihood(self, parameters: Parameters) -> np.ndarray:
        """Return the E-step's log-likelihood (B,) alone, at about half of its cost."""

        def sum_log_prob(block: Rows) -> Tensor:
            (log_prob,) = self.score_rows(block, parameters, "log_prob")
            without_columns = self.attach_dataset_index(block._replace(values=block.values[..., :0]))
            if (weights := without_columns.gather_per_mixture().weights) is not None:
                log_prob = (log_prob * weights).where(weights > 0, 0)
            return log_prob.sum(-1, dtype=torch.float64)

        return self._sum_over_blocks(sum_log_prob, self.source.iterate_blocks(), to_numpy)

    @run_on_all_ranks
    def compute_sparse_statistics(self, parameters: Parameters, is_active: np.ndarray) -> Statistics:
        """Run a sparse E-step, on the tiles whose candidate list has a component with `is_active` (K,) set.

        Each tile is evaluated against its candidate components only.
        """
        sparse_kernel = None
        if isinstance(self.kernel, SparseKernelFactory):
            sparse_kernel = self.kernel.create_sparse_kernel(is_active)
        kernel = (sparse_kernel or self.kernel)(parameters, self.source.device)
        blocks = self.source.iterate_blocks() if sparse_kernel else ()
        statistics = self._sum_over_blocks(kernel.compute_statistics, blocks, download_fields)
        self.counter.row_count += round(self.row_count * (statistics.counts.sum() / self.total_weight.item()))
        return statistics

    def score_rows(self, block: Rows, parameters: Parameters, *names: Score) -> list[Tensor]:
        """Return one tensor of per-row scores of `block` for each of `names`."""
        self.counter.row_count += block.values.shape[1] * len(parameters.weights)
        scores = allocate_scores(names, block, parameters)
        self.kernel(parameters, self.source.device).score_rows(self.attach_dataset_index(block), scores)
        return list(scores.values())

    @run_on_all_ranks
    def sum_over_chunks(self, function: Callable[..., Any], elements_per_row: int, *arguments: Any) -> Any:
        """Return the sum of `function(data, chunk, *arguments)` over one pass, as NumPy arrays.

        `elements_per_row` is the size of the temporaries of `function`, which limits the chunk size.
        """
        chunks = self.source.iterate_chunks(elements_per_row)
        return self._sum_over_blocks(lambda chunk: function(self, chunk, *arguments), chunks, to_numpy)

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 and broadcast its result, since rounding could make each rank's result differ."""

        def handle_request(collective: Callable[..., Any], dataset_index: np.ndarray | None, arguments: Any) -> None:
            collective(replace(self, dataset_index=dataset_index), *arguments)

        return self.source.run_on_rank_zero(function, handle_request)

    def _sum_over_blocks(
        self, function: Callable[[Rows], Any], blocks: Iterable[Rows], to_host: Callable[[Any], Any]
    ) -> Any:
        local_sum = sum(map(function, blocks))
        if isinstance(local_sum, int):
            # A rank without blocks contributes zeros. Evaluating a dummy row gives their shapes.
            dummy_row = torch.zeros(1, 1, self.dims, dtype=self.source.dtype, device=self.source.device)
            zeros = map_leaves(np.zeros_like, to_host(function(Rows(dummy_row, missing=self.source.missing))))
            return self.source.all_reduce_sum(zeros)
        return self.source.all_reduce_sum(to_host(local_sum))
