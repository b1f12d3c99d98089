"""A Poisson scan statistic on hashed grids, which finds a faint, dense cluster in few dimensions."""

import numpy as np

from pyroem.core import Parameters
from pyroem.core.components import gather_components
from pyroem.data import Data
from pyroem.data.sampling import Assignment, get_row_weights, impute_column_means
from pyroem.diagnostics.distinct_rows import MIN_ROW_COUNT
from pyroem.utils.arrays import to_numpy

# Tuned on the dense clusters of tests/real_data.py.
_GRID_COUNTS = 7, 21  # the minimum and the maximum
_MAX_CELL_WIDTH, _MIN_WIDTH_RATIO = 0.7, 0.03  # in σ, and as a share of that
_MIN_CELL_ROWS = 30  # the widest cell is divided into at most N over this
_MIN_CELL_COUNT = 8  # that the rows must be able to fill
_CELL_SIGMAS = 2.5  # the width of a cell, in σ of the cluster that it detects best
_HASH_FACTORS = 40_503, 1, 1021, 92_821  # for the component, and for each of up to three columns


def can_scan(data: Data) -> bool:
    """Whether counting beats trying candidates: in up to three dimensions, with enough rows to fill cells."""
    return data.dims < len(_HASH_FACTORS) and data.row_count >= _MIN_CELL_COUNT * _MIN_CELL_ROWS


def find_overdense_cells(
    data: Data, parameters: Parameters, assignment: Assignment, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(B, M) a row in the most overdense cell of each grid, and the matching share of its component's variance.

    Each component has its own grids, in units of its σ. A cell is overdense if a Poisson count with the mixture's
    expectation would seldom be so high.
    """
    (log_prob, component), dims = assignment, data.dims
    batch_size, row_count = log_prob.shape
    weights = get_row_weights(data.block, batch_size)
    scales, values = gather_components(np.sqrt(parameters.variances), component), impute_column_means(data.block).values
    columns = [
        (to_numpy(values)[..., d] - gather_components(parameters.means[..., d], component)) / scales
        for d in range(dims)
    ]
    # Summed over a cell and divided by its volume, this is the ratio of its rows to the expected ones.
    terms = weights / data.total_weight[:, None] * np.exp((-log_prob - dims * np.log(scales)).clip(None, 50))

    slot_count = 2 ** row_count.bit_length()
    offsets, min_ratio = (
        slot_count * np.arange(batch_size),
        max(_MIN_WIDTH_RATIO, (_MIN_CELL_ROWS / row_count) ** (1 / dims)),
    )
    # Among fewer rows a cluster is fainter, and more grids cost little.
    grid_count = np.clip(_GRID_COUNTS[0] * 10_000**2 // (batch_size * row_count**2), *_GRID_COUNTS)
    widths, indices = _MAX_CELL_WIDTH * min_ratio ** np.linspace(0, 1, grid_count), []
    for width in widths:
        cells = component * _HASH_FACTORS[0]
        for column, factor in zip(columns, _HASH_FACTORS[1:], strict=False):
            cells += np.floor(column / width + rng.random()).astype(np.intp) * factor
        cells = (cells & (slot_count - 1)) + offsets[:, None]
        counts = np.bincount(cells[weights > 0], minlength=batch_size * slot_count)
        occupied = np.flatnonzero(counts >= MIN_ROW_COUNT - 1)
        ratios = np.maximum(np.bincount(cells.ravel(), terms.ravel(), len(counts))[occupied] / width**dims, 1)
        statistic = np.zeros(len(counts))
        statistic[occupied] = counts[occupied] * (np.log(ratios) - 1 + 1 / ratios)
        best_cells = statistic.reshape(batch_size, -1).argmax(-1) + offsets
        indices.append(_find_central_row((cells == best_cells[:, None]) & (weights > 0), columns))
    return np.stack(indices, 1), np.broadcast_to(np.square(widths / _CELL_SIGMAS), (batch_size, grid_count))


def _find_central_row(row_mask: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """(B,) of the rows in `row_mask` (B, N), the one nearest to their mean."""
    dataset, row = row_mask.nonzero()
    counts, squares = np.bincount(dataset), np.zeros(len(row))
    for column in columns:
        values = column[dataset, row]
        squares += np.square(values - (np.bincount(dataset, values) / counts)[dataset])
    order, indices = (-squares).argsort(), np.zeros(len(row_mask), np.intp)
    indices[dataset[order]] = row[order]  # the last assignment wins
    return indices
