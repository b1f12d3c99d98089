"""A `MixtureModel` bound to data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pyroem import kernels
from pyroem.core import Constraints, Parameters, Statistics
from pyroem.core.constraints import build_constraints
from pyroem.core.m_step import PosteriorSums, PriorPseudoCounts, compute_posterior_sums, maximize_q
from pyroem.data import Data, Source
from pyroem.diagnostics import Diagnosis, RobustLocationScale, diagnose
from pyroem.diagnostics.messages import format_collapse
from pyroem.distributions import SphericalMixture
from pyroem.model import MixtureModel
from pyroem.model.evaluation import compute_log_prior
from pyroem.problems.mixture_objective import MixtureObjective
from pyroem.problems.protocol import MIN_TOLERANCE, Problem, State
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy, to_torch

_MAX_STANDARD_ERRORS = 0.02  # see `MixtureProblem.get_tolerance`


@dataclass(frozen=True)
class MixtureProblem(Problem):
    """B mixtures of one model, each to be fitted to one of the data sets. The objective is log p(x, θ).

    With an `anchor`, each mixture has a background, which is the last of its K + 1 components.
    """

    model: MixtureModel
    data: Data
    anchor: RobustLocationScale | None = None
    allows_sparse: bool = True
    has_float64_means: bool = False  # whatever the rows' precision
    on_progress: Callable[["MixtureProblem", State], None] | None = None  # called with a search's best state so far

    @classmethod
    def from_source(cls, model: MixtureModel, source: Source, copies: int = 1) -> Self:
        """Validate the rows against the model. The result has no background, whatever `model.background` is."""
        if model.prior is not None:
            model.prior.require_mode()
        data = Data.from_source(source, model.components, copies)
        model.require_dims(data.dims)
        if model.prior is not None or model.overridden():
            require_counts("A prior", data.total_weight, data.row_count, model.free_parameters(data.dims))
        return cls(model.with_background(False), data)

    def evaluate(self, parameters: Parameters) -> State:
        return self.build_state(parameters, self.data.compute_statistics(parameters))

    def m_step(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """The parameters that maximise Q, from the `statistics` of an E-step at `parameters`."""
        return maximize_q(self.compute_posterior_sums(statistics, parameters), parameters, self.constraints)

    def build_state(self, parameters: Parameters, statistics: Statistics) -> State:
        """As `evaluate`, from statistics that are already computed."""
        objective = statistics.log_likelihood
        if not self.is_conjugate:
            mixtures = (to_torch(Parameters(*fields), self.model_device) for fields in zip(*parameters, strict=True))
            objective = objective + [compute_log_prior(self.model, mixture).item() for mixture in mixtures]
        elif self.model.prior is not None:
            objective = objective + to_numpy(self.model.log_prior(*to_torch(parameters)))
        return State(parameters, objective, statistics)

    def compute_posterior_sums(self, statistics: Statistics, parameters: Parameters) -> PosteriorSums:
        return compute_posterior_sums(statistics, parameters, self._pseudo_counts)

    def build_objective(self, enumerate_assignments: bool = False) -> MixtureObjective:
        return MixtureObjective(self, enumerate_assignments)

    def diagnose(self, parameters: Parameters, statistics: Statistics, has_rows: bool = True) -> Diagnosis:
        has_min_variance = self.model.min_variance is not None
        return diagnose(self.data, parameters, statistics, self.constraints, self.anchor, has_min_variance, has_rows)

    def format_collapse(
        self, parameters: Parameters, statistics: Statistics, diagnosis: Diagnosis, is_warm: bool
    ) -> str:
        return format_collapse(self.model, self.data, parameters, statistics.counts, diagnosis, is_warm)

    def get_tolerance(self, tol: float | None) -> float:
        """A gain of g nats moves P parameters by √(2g/P) standard errors, in the root mean square.

        In the sparse regime the default lets that be 2%. It falls steeply with fewer components, which converge
        cheaply, down to `MIN_TOLERANCE`.
        """
        if tol is not None:
            return tol
        nats = _MAX_STANDARD_ERRORS**2 / 2 * self.model.free_parameters(self.data.dims)
        scale = min(1, self.model.components / kernels.estimate_break_even_count(self.data.dims)) ** 4
        return max(MIN_TOLERANCE, scale * nats / max(self.data.row_count, self.data.total_weight.max()))

    def report_progress(self, parameters: Parameters, objective: np.ndarray) -> None:
        if self.on_progress is not None:
            self.on_progress(self, State(parameters, objective))

    def build_mixture(self, parameters: Parameters) -> SphericalMixture:
        source, has_background = self.data.source, parameters.weights.shape[1] > self.model.components
        return SphericalMixture.from_parameters(
            parameters, source.batch_shape, source.dtype, source.output_device, has_background, source.columns
        )

    def build_values(self, parameters: Parameters) -> dict[str, Tensor]:
        return self.model.site_values(self.build_mixture(parameters))

    @functools.cached_property
    def _pseudo_counts(self) -> PriorPseudoCounts | None:
        return to_numpy(self.model.imaginary_rows(self.data.dims))

    @functools.cached_property
    def constraints(self) -> Constraints:
        floor, center, cluster_count = self.variance_floor, None, self.model.components
        if self.anchor is not None:
            center, spread = (self.data.gather_per_mixture(field)[:, None] for field in self.anchor)
            # A background that could be narrow would become one more cluster, or collapse.
            floor = np.concatenate([floor.repeat(cluster_count, 1), np.maximum(spread / 2, floor)], 1)
        dtype = self.data.source.dtype
        constraints = build_constraints(self.model, cluster_count, floor, torch.finfo(dtype).tiny, center)
        is_exact = self.has_float64_means or dtype == torch.float64
        return constraints if is_exact else constraints._replace(mean_dtype=np.float32)

    @property
    def variance_floor(self) -> np.ndarray:
        """(B, 1) the minimum variance of a cluster. `model.min_variance` replaces the quantisation floor."""
        floor = self.data.quantization_variance if self.model.min_variance is None else self.model.min_variance
        return np.maximum(self.data.gather_per_mixture(self.data.summary.variance_floor)[:, None], floor)

    @functools.cached_property
    def is_conjugate(self) -> bool:
        """Whether the M-step has a closed form, as it has unless a subclass changes the model."""
        return not self.model.overridden()

    @property
    def model_device(self) -> torch.device:
        """Where the model runs. The host is fastest, but a subclass may hold tensors on the rows' device."""
        return torch.device("cpu") if self.is_conjugate else self.data.source.device

    @functools.cached_property
    def is_sparse(self) -> bool:
        """Whether it is one mixture in the sparse regime."""
        data = self.data
        is_allowed = self.allows_sparse and data.batch_size == 1
        return is_allowed and kernels.is_sparse_regime(data.row_count, data.dims, self.model.components)

    @property
    def is_batchable(self) -> bool:
        return not self.is_sparse

    @property
    def has_background(self) -> bool:
        return self.anchor is not None

    @property
    def background_mean(self) -> np.ndarray:
        """(B, 1, D)."""
        assert self.anchor is not None
        return self.data.gather_per_mixture(self.anchor.center)[:, None]

    def select_mixtures(self, index: np.ndarray) -> Self:
        return self.with_data(self.data.select_mixtures(index))

    def extract_datasets(self, index: np.ndarray) -> Self:
        """The problem of the data sets at the ascending `index` alone. Their rows are copied."""
        if len(index) == self.data.batch_size:
            return self
        return replace(self, data=self.data.extract_datasets(index), anchor=batches.take(self.anchor, index))

    def with_data(self, data: Data) -> Self:
        return self if data is self.data else replace(self, data=data)

    def with_model(self, model: MixtureModel) -> Self:
        return replace(self, model=model)

    def with_background(self, anchor: RobustLocationScale | None) -> Self:
        """The same problem with a background at `anchor`, or with none."""
        return replace(self, model=self.model.with_background(anchor is not None), anchor=anchor)

    def with_component_count(self, cluster_count: int) -> Self:
        """With that many clusters, and nothing fixed or overridden."""
        return self.with_model(self.model.resized(cluster_count))

    def count_clusters(self, parameters: Parameters) -> int:
        """Those of `parameters`, which may differ from the model's."""
        return parameters.weights.shape[1] - self.has_background

    def resize_for(self, parameters: Parameters) -> Self:
        """The problem with as many clusters as `parameters` has."""
        cluster_count = self.count_clusters(parameters)
        return self if cluster_count == self.model.components else self.with_component_count(cluster_count)

    def project(self, parameters: Parameters) -> Parameters:
        """Project a mixture of any size onto the constraints. Its variances may differ though the model ties them."""
        (weights, _, variances), constraints = parameters, self.resize_for(parameters).constraints
        if constraints.is_tied:
            variances = constraints.pool_variances(weights * variances) / constraints.pool_variances(weights)
        return constraints.project(parameters._replace(variances=variances))

    def append_clusters(self, parameters: Parameters, clusters: Parameters) -> Parameters:
        """With `clusters` after the others, and before a background. The result is not yet projected."""
        end = self.count_clusters(parameters)
        fields = zip(parameters, clusters, strict=True)
        return Parameters(*(np.concatenate([old[:, :end], new, old[:, end:]], 1) for old, new in fields))


def require_counts(subject: str, total_weight: np.ndarray | Tensor, row_count: int, parameter_count: int) -> None:
    """Raise ValueError for row weights that look normalised, where a result depends on their total."""
    if (min_total := float(total_weight.min())) < min(parameter_count, row_count):
        raise ValueError(
            f"{subject} treats row weights as counts, but they sum to {min_total:.4g}, less than the model's "
            f"{parameter_count} parameters. Scale them to sum to the number of observations."
        )
