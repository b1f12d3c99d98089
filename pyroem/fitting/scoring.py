"""Per-row results of a mixture for a `Source`, computed one chunk at a time and without gradients."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyroem.core import Parameters, Rows
from pyroem.data import Source
from pyroem.data.summary import iterate_validated_chunks
from pyroem.distributions import SphericalMixture
from pyroem.distributions.scoring import RowScorer, impute_missing_values
from pyroem.kernels import Score, TorchKernel
from pyroem.kernels.ranking import find_top_components
from pyroem.utils import checks
from pyroem.utils.arrays import get_supported_dtype


def score_rows(mixture: SphericalMixture, source: Source, name: Score) -> Tensor:
    """Return the score `name` of each row on `source.input_device`: (*batch, N), or (*batch, N, K) responsibilities.

    Only "log_prob" includes the background.
    """
    return _score_all_components(mixture if name == "log_prob" else mixture.clusters, source, name)


def compute_log_responsibilities(mixture: SphericalMixture, source: Source) -> Tensor:
    """Return log p(cluster | row), shape (*batch, N, K)."""

    def write_logs(scorer: RowScorer, chunk: Rows, out: Tensor) -> None:
        kernel = TorchKernel(scorer.parameters, scorer.device)
        for row_slice, block in kernel.iterate_blocks(chunk):
            out[:, row_slice] = kernel.compute_log_joint(block).log_softmax(1).mT

    with require_row_order(source):
        return _map_chunks(mixture.clusters, source, mixture.weights.shape[-1:], source.dtype, write_logs)


def rank_clusters(mixture: SphericalMixture, source: Source, count: int) -> Tensor:
    """Return (*batch, N, 2, count): each row's largest log-responsibilities, and their indices as floats."""

    def write_ranks(scorer: RowScorer, chunk: Rows, out: Tensor) -> None:
        out[:, :, 0], out[:, :, 1] = find_top_components(scorer.parameters, chunk, count)

    with require_row_order(source):
        return _map_chunks(mixture.clusters, source, (2, count), source.dtype, write_ranks)


def predict_outliers(mixture: SphericalMixture, source: Source) -> Tensor:
    """Return whether the background is each row's most probable component, shape (*batch, N)."""
    return _score_all_components(mixture, source, "component") == mixture.weights.shape[-1]


def impute_rows(mixture: SphericalMixture, source: Source) -> Tensor:
    """Return the rows (*batch, N, D), with each NaN replaced by its mean conditional on the row's observed values."""

    def write_imputed_rows(scorer: RowScorer, chunk: Rows, out: Tensor) -> None:
        responsibilities = scorer.score_block(chunk, "responsibilities")
        out.copy_(impute_missing_values(chunk.values, responsibilities, scorer.parameters.means.unsqueeze(1)))

    with require_row_order(source):
        return _map_chunks(mixture, source, (source.dims,), source.dtype, write_imputed_rows)


@contextlib.contextmanager
def require_row_order(source: Source, warn_only: bool = False) -> Iterator[None]:
    """Guard a pass with per-row results: raise ValueError if `source` shuffles its rows.

    With `warn_only`, the sum of the results is meaningful in any order, so warn instead.
    """
    if warn_only or not source.is_shuffled:
        yield
    if not source.is_reordered():
        return
    message = (
        "x shuffles its rows, so the results cannot be matched to rows. "
        "Set shuffle=False and in_order=True, or use a fixed order."
    )
    if not warn_only:
        raise ValueError(message)
    checks.warn(f"{message} The sum and mean of the results are unaffected.", UserWarning)


def _score_all_components(mixture: SphericalMixture, source: Source, name: Score) -> Tensor:
    row_shape = mixture.weights.shape[-1:] if name == "responsibilities" else ()
    dtype = torch.int64 if name == "component" else source.dtype
    with require_row_order(source, warn_only=name == "log_prob"):
        return _map_chunks(
            mixture, source, row_shape, dtype, lambda scorer, chunk, out: scorer.score_block(chunk, name, out)
        )


def _map_chunks(
    mixture: SphericalMixture,
    source: Source,
    row_shape: tuple[int, ...],
    dtype: torch.dtype,
    write_results: Callable[[RowScorer, Rows, Tensor], object],
) -> Tensor:
    """Return the results (*batch, N, *row_shape) that `write_results(scorer, chunk, out)` writes for each chunk."""
    parameters = Parameters(*(tensor.detach() for tensor in mixture.matching(source.columns).as_parameters()))
    batch_size, component_count = parameters.weights.shape
    row_count, result_device = source.get_row_count(), source.input_device
    scorer = RowScorer(parameters, source.device, row_count)
    shape = (batch_size, row_count or 0, *row_shape)
    checks.require_memory("The result", math.prod(shape) * dtype.itemsize, result_device)
    results = torch.empty(shape, dtype=get_supported_dtype(result_device, dtype), device=result_device)
    stream_results = []  # a stream's row count is unknown, so its results are concatenated at the end
    row_offset = 0
    for chunk in iterate_validated_chunks(source, component_count, batch_size * component_count // 4):
        chunk_size = chunk.values.shape[1]
        if row_count is None:
            out = results.new_empty(batch_size, chunk_size, *row_shape)
            stream_results.append(out)
        else:
            out = results[:, row_offset : row_offset + chunk_size]
        buffer = out if result_device == source.device else torch.empty_like(out, dtype=dtype, device=source.device)
        write_results(scorer, chunk, buffer)
        if buffer is not out:
            out.copy_(buffer)
        row_offset += chunk_size
    if stream_results:
        results = torch.cat(stream_results, 1)
    return results.view(*mixture.batch_shape, row_offset, *row_shape)
