"""Small-sample corrections of the bootstrap's intervals for a cluster's mean and variance.

Resampling n rows underestimates their spread, and ignores that the spread is itself an estimate. So each estimator's
variance gets back the part that resampling a Gaussian cluster misses on average, and the interval comes from the t
or χ² pivot with the cluster's own degrees of freedom. Both corrections vanish as n grows.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from pyroem.core import Parameters
from pyroem.problems import MixtureProblem


class ClusterSizes(NamedTuple):
    """The amount of data behind each cluster's estimates, with a prior's pseudo-counts. Fields have shape (B, K)."""

    row_counts: np.ndarray  # n, behind the mean
    value_counts: np.ndarray  # n·D, behind the variance; summed over the clusters if that is tied
    degrees_of_freedom: np.ndarray  # ν: `value_counts` less the estimated coordinates of the means
    unbiased_variances: np.ndarray
    is_mean_free: np.ndarray  # (B, K, D)
    is_variance_free: np.ndarray

    @classmethod
    def from_parameters(cls, problem: MixtureProblem, parameters: Parameters) -> Self:
        """Make one pass over the data of `problem` at its fitted `parameters`."""
        sums = problem.compute_posterior_sums(problem.data.compute_statistics(parameters), parameters)
        constraints, clusters = problem.constraints, np.s_[:, : problem.model.components]
        is_mean_free, is_variance_free = (
            np.broadcast_to(fixed is None or fixed.free > 0, values.shape)[clusters]
            for fixed, values in zip(
                (constraints.fixed_means, constraints.fixed_variances), parameters[1:], strict=True
            )
        )
        counts = np.stack([sums.degrees_of_freedom[clusters], is_mean_free.sum(-1)])
        value_counts, estimated_counts = counts.sum(-1, keepdims=True) if constraints.is_tied else counts
        degrees_of_freedom = np.where(is_variance_free, np.maximum(value_counts - estimated_counts, 0), np.inf)
        variances = parameters.variances[clusters] * np.where(is_variance_free, value_counts / degrees_of_freedom, 1)
        row_counts = np.maximum(sums.mean_counts[clusters], 1)
        return cls(row_counts, value_counts, degrees_of_freedom, variances, is_mean_free, is_variance_free)

    def compute_mean_margins(self, standard_errors: np.ndarray, level: float) -> np.ndarray:
        """Return the distance (B, K, D) by which to move each end of the means' percentile intervals outward."""
        counts, quantile = self.row_counts[..., None], (1 + level) / 2
        # Of the mean's variance σ²/n, Dirichlet weights miss this share. The rest has n − 1 degrees of freedom.
        missed_share = 2 / (counts + 1)
        variances = standard_errors**2 + missed_share * self.unbiased_variances[..., None] / counts
        relative_errors = (counts - 1) ** 0.5 / (counts + 1) + missed_share / self.degrees_of_freedom[..., None] ** 0.5
        half_widths = special.stdtrit(relative_errors**-2, quantile) * variances**0.5
        margins = np.where(np.isinf(variances), np.inf, half_widths - special.ndtri(quantile) * standard_errors)
        return np.where(self.is_mean_free, margins, 0)

    def compute_variance_bounds(self, log_standard_errors: np.ndarray, level: float) -> np.ndarray:
        """Return the variances' lower and upper bounds (2, B, K), from the standard errors of their logarithms."""
        dims, freedom = self.is_mean_free.shape[-1], self.degrees_of_freedom
        # For Gaussian rows log σ² has variance 2/ν, of which Dirichlet weights show `resampled` on average.
        resampled = 2 * (freedom - dims) / ((freedom + 2) * (self.value_counts + dims))
        effective_freedom = 2 / (log_standard_errors**2 + 2 / freedom - resampled)  # Satterthwaite's
        tail_probabilities = np.array([1 - level, 1 + level])[:, None, None] / 2
        factors = effective_freedom / special.chdtri(effective_freedom, tail_probabilities)
        bounds = self.unbiased_variances * np.where(self.is_variance_free, factors, 1)
        return np.where(freedom > 0, bounds, np.array([0, np.inf])[:, None, None])
