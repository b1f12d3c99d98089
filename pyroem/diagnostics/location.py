"""A location and a scale of the data that outliers do not move."""

from typing import NamedTuple

import numpy as np

from pyroem.data import Data
from pyroem.data.sampling import draw_subsample, get_row_weights
from pyroem.utils.arrays import to_numpy

_SAMPLE_ROW_COUNT = 2048  # puts the median within 0.03σ
_MAX_SAMPLE_SIZE, _MIN_SAMPLE_ROW_COUNT = 2**21, 32  # the numbers in a sample of wide rows, which bound the memory
_BLOCK_SIZE = 2**18  # numbers in the columns that are sorted together


class RobustLocationScale(NamedTuple):
    """It anchors the background of each of S data sets."""

    center: np.ndarray  # (S, D) the median of each column, which is the background's mean
    spread: np.ndarray  # (S,) the median of ‖x − center‖²/D


def estimate_location_scale(data: Data) -> RobustLocationScale:
    """It depends on the data alone, and on no seed."""
    row_count = max(_MIN_SAMPLE_ROW_COUNT, min(_SAMPLE_ROW_COUNT, _MAX_SAMPLE_SIZE // data.dims))
    rows = draw_subsample(data, row_count, np.random.default_rng(0)).block
    return compute_location_scale(to_numpy(rows.values), get_row_weights(rows, data.batch_size))


def compute_location_scale(values: np.ndarray, weights: np.ndarray) -> RobustLocationScale:
    """Of rows (S, N, D). Rows equal to the centre are left out of the spread, so that a point mass cannot zero it."""
    centers, square_sums, observed_counts = [], np.zeros(weights.shape), np.zeros(weights.shape)
    width = max(1, _BLOCK_SIZE // weights.size)
    for start in range(0, values.shape[-1], width):
        columns = values[..., start : start + width].astype(np.float64)
        centers.append(compute_median(columns.mT, weights[:, None]))
        square_sums += np.nansum(np.square(columns - centers[-1][:, None]), -1)
        observed_counts += (~np.isnan(columns)).sum(-1)
    center, squares = np.concatenate(centers, -1), square_sums / observed_counts
    return RobustLocationScale(center, compute_median(squares, weights * (squares > 0)))


def compute_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted lower median along the last axis, of the values that are not NaN, or 0 if there are none."""
    weights = weights * ~np.isnan(values)
    if (weights == weights[..., :1]).all():
        return np.nan_to_num(np.sort(values)[..., (values.shape[-1] - 1) // 2])
    order = values.argsort()
    cumulative = np.take_along_axis(weights, order, -1).cumsum(-1)
    rank = (cumulative < cumulative[..., -1:] / 2 * (1 - 1e-9)).sum(-1, keepdims=True)
    return np.nan_to_num(np.take_along_axis(values, np.take_along_axis(order, rank, -1), -1)[..., 0])
