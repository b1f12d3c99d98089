"""The kernel for fits to small CPU data. It needs no compilation, and minimizes the number of NumPy calls.

The log-joint and the statistics are linear in a row's features (x, ‖x‖², 1). The features are computed once, in
float64 and centered on the rows' mean. A pass is then a matrix product, a softmax and another matrix product.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.kernels.contract import KernelType, Score
from pyroem.kernels.torch import MAX_DIRECT_DIMS, TorchKernel, apply_labels, are_products_accurate, write_scores
from pyroem.utils.arrays import matmul, to_numpy

_MAX_ELEMENT_COUNT = 2**20  # limits the log-joints and features of all mixtures to 10 MB
_FEATURE_CACHE_SIZE = 3  # for the full data and the search's subsamples


class _CenteredFeatures(NamedTuple):
    features: np.ndarray  # (S, D + 2, N)
    center: np.ndarray  # (S, 1, D)


class _LogJointResult(NamedTuple):
    log_joint: np.ndarray  # (B, K, N)
    features: np.ndarray  # (B, D + 2, N), or (1, D + 2, N) if the mixtures share a data set
    centered_means: np.ndarray  # (B, K, D)


class NumPyKernel:
    """Falls back to `TorchKernel` for missing values, large batches, and means too distant for accurate products."""

    def __init__(
        self, get_features: Callable[[Tensor], _CenteredFeatures], parameters: Parameters, device: torch.device
    ) -> None:
        self.get_features, self.parameters, self.device = get_features, parameters, device

    @classmethod
    def with_feature_cache(cls) -> KernelType:
        """A `KernelType` whose kernels share a cache of features. The rows must not be modified while it is in use."""
        return functools.partial(cls, functools.lru_cache(_FEATURE_CACHE_SIZE)(_compute_features))

    @np.errstate(all="ignore")
    def compute_statistics(self, rows: Rows) -> Statistics:
        if (result := self._compute_log_joint(rows)) is None:
            return to_numpy(TorchKernel(self.parameters, self.device).compute_statistics(rows))
        log_joint, features, means = result
        max_log_joint = log_joint.max(1)
        log_joint -= max_log_joint[:, None]
        responsibilities = torch.from_numpy(log_joint).exp_().numpy()  # NumPy vectorises a float64 exp only on AVX-512
        normalizer = responsibilities.sum(1)
        entropy, scale = np.log(normalizer), 1 / normalizer
        if rows.weights is not None:
            row_weights = to_numpy(rows.gather_per_mixture().weights)
            entropy, max_log_joint, scale = entropy * row_weights, max_log_joint * row_weights, scale * row_weights
        responsibilities *= scale[:, None]
        feature_sums, entropy = _multiply(responsibilities, features.mT), entropy.sum(-1)
        first_moments, second_moments, counts = feature_sums[..., :-2], feature_sums[..., -2], feature_sums[..., -1]
        offsets = first_moments - counts[..., None] * means
        squares = second_moments - ((offsets + first_moments) * means).sum(-1)
        return Statistics(max_log_joint.sum(-1) + entropy, entropy, counts, offsets, squares)

    @np.errstate(all="ignore")
    def score_rows(self, rows: Rows, out: dict[Score, Tensor]) -> None:
        if (result := self._compute_log_joint(rows)) is None:
            TorchKernel(self.parameters, self.device).score_rows(rows, out)
        else:
            write_scores(out, slice(None), torch.from_numpy(result.log_joint))

    def _compute_log_joint(self, rows: Rows) -> _LogJointResult | None:
        """Return None if `rows` need the `TorchKernel` fallback."""
        weights, means, variances = self.parameters
        batch_size, component_count, dims = means.shape
        feature_count = dims * (batch_size if len(rows.values) > 1 else 1)
        if (
            rows.missing
            or not 0 < (batch_size * component_count + feature_count) * rows.values.shape[1] <= _MAX_ELEMENT_COUNT
        ):
            return None
        features, center = self.get_features(rows.values)
        if len(features) > 1 and rows.dataset_index is not None:
            dataset_index = rows.dataset_index.numpy() % len(features)
            features, center = features[dataset_index], center[dataset_index]
        means = means - center
        squared_mahalanobis = (means * means).sum(-1) / variances
        if not are_products_accurate(squared_mahalanobis.max(), dims, rows.dtype):
            return None
        bias, slope = np.log(weights) - dims / 2 * np.log(2 * math.pi * variances), -0.5 / variances
        if rows.dtype == torch.float64 and dims <= MAX_DIRECT_DIMS:
            differences = features[:, None, :dims] - means[..., None]
            log_joint = np.einsum("bkdn,bkdn->bkn", differences, differences)
            log_joint *= slope[..., None]
            log_joint += bias[..., None]
        else:
            coefficients = (means / variances[..., None], slope[..., None], (bias - squared_mahalanobis / 2)[..., None])
            log_joint = _multiply(np.concatenate(coefficients, -1), features)
        if rows.labels is not None:
            log_joint = apply_labels(torch.from_numpy(log_joint), rows.gather_per_mixture().labels).numpy()
        return _LogJointResult(log_joint, features, means)


def _multiply(matrices: np.ndarray, features: np.ndarray) -> np.ndarray:
    """`matrices @ features`. Mixtures that share a data set share one product."""
    return matmul(matrices.reshape(len(features), -1, matrices.shape[-1]), features).reshape(*matrices.shape[:2], -1)


def _compute_features(values: Tensor) -> _CenteredFeatures:
    dataset_count, row_count, dims = values.shape
    features = np.ones((dataset_count, dims + 2, row_count))
    centered = torch.from_numpy(features[:, :dims]).copy_(values.detach().mT).numpy()
    center = centered.sum(-1, keepdims=True) / row_count
    centered -= center
    features[:, dims] = np.einsum("sdn,sdn->sn", centered, centered)
    return _CenteredFeatures(features, center.mT)
