"""A mixture of spherical Gaussians. The kernels score values if many rows share one mixture."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from pyroem.core import Parameters
from pyroem.data.frames import Columns, get_column_indices, to_columns
from pyroem.distributions import densities, quantiles
from pyroem.distributions.background import Background, append_background, compute_log_weights, split_background
from pyroem.distributions.common import expand_distribution, to_tensors
from pyroem.distributions.layout import (
    KernelLayout,
    compute_score_shape,
    flatten_parameters,
    get_columns,
    prepare_value,
)
from pyroem.distributions.normal import get_normal_moments
from pyroem.distributions.sampling import draw_samples
from pyroem.distributions.scoring import RowScorer, impute_missing_values
from pyroem.kernels import Score
from pyroem.kernels.operators import LOG_PROB, MARGINAL_LOG_PROB, MIN_LOG_WEIGHT
from pyroem.kernels.ranking import find_top_components
from pyroem.utils import checks
from pyroem.utils.arrays import get_compute_device, get_supported_dtype, to_float64, upload_fields
from pyroem.utils.private import forbids_custom_functions, is_traced, with_batch_shape

# For a batch at least this large, with fewer rows per mixture, `densities` was measured to be faster than the kernels.
_LARGE_BATCH_SIZE, _MIN_ROWS_PER_MIXTURE = 64, 16
_MIN_TRACED_COST = 2**18  # in multiply-adds; below it, an operator's overhead exceeds the cost of the formula


class SphericalMixture(TorchDistribution):
    """Σₖ weightₖ · N(meanₖ, varianceₖ·I), with the assignment summed out.

    Args:
        weights: shape (*batch, K); they sum to 1.
        means: shape (*batch, K, D).
        variances: shape (*batch, K), the variance of each coordinate.
        background: a `Background`, or None. It is part of the density and of samples. `weights`, `means`,
            `variances`, `responsibilities` and `predict` refer to the K clusters only.
        logits: an alternative to `weights`: their logarithms up to a constant, so that small weights do not underflow.
        columns: the D names of the coordinates, by which a data frame's columns are matched.

    The batch shapes broadcast. The methods follow torch's shape rules: a value has shape (*sample, *batch, D).
    """

    arg_constraints: ClassVar = {
        "weights": constraints.simplex,
        "means": constraints.independent(constraints.real, 2),
        "variances": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    _in_logs = False  # whether `_weights` holds logits

    def __init__(
        self,
        weights: Any = None,
        means: Any = None,
        variances: Any = None,
        background: Background | None = None,
        *,
        logits: Any = None,
        columns: Iterable[Any] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if (weights is None) == (logits is None) or means is None or variances is None:
            raise TypeError("SphericalMixture requires means, variances, and exactly one of weights and logits")
        self._in_logs = weights is None
        means, weights, variances, *background_fields = to_tensors(
            means, logits if weights is None else weights, variances, *background or ()
        )
        background = Background(*background_fields) if background_fields else None
        component_shape = means.shape[-2:-1]
        if (
            means.dim() < 2
            or weights.shape[-1:] != component_shape
            or variances.shape[-1:] not in (component_shape, (1,), ())
        ):
            raise ValueError(
                "weights, means and variances must have shapes (*batch, K), (*batch, K, D) and (*batch, K), not "
                f"{tuple(weights.shape)}, {tuple(means.shape)} and {tuple(variances.shape)}"
            )
        if background is not None and background.mean.shape[-1:] != means.shape[-1:]:
            raise ValueError(
                f"means has {means.shape[-1]} dimensions, but background.mean has shape {tuple(background.mean.shape)}"
            )
        # Parameters are not broadcast, here or in `expand`, so that scoring can detect which ones the rows share.
        self._weights, self._means, self._background = weights, means, background
        self._variances = variances.expand(*variances.shape[:-1], *component_shape)
        self.columns = None if columns is None else to_columns(columns)
        if self.columns is not None and not len(self.columns) == len(set(self.columns)) == means.shape[-1]:
            raise ValueError(f"columns must be {means.shape[-1]} distinct names, not {list(self.columns)}")
        super().__init__(self._parameter_batch_shape, torch.Size(means.shape[-1:]), validate_args=False)
        del self._validate_args
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args and not is_traced():
            self._validate_parameters()

    def _validate_parameters(self) -> None:
        """Check `arg_constraints` and the background, without broadcasting or exponentiating the logits."""
        weights, means, variances = (tensor.detach() for tensor in (self._weights, self._means, self._variances))
        if self._in_logs and not (weights.sum().isfinite() or weights.amax(-1).isfinite().all()):
            raise ValueError("logits must not be NaN or +inf, and at least one must be finite")
        if not self._in_logs and weights.numel():
            tolerance = max(1e-6, weights.shape[-1] ** 0.5 * torch.finfo(weights.dtype).eps)
            if not (weights.min() >= 0) & ((weights.sum(-1) - 1).abs().max() < tolerance):
                raise ValueError("weights must lie on the simplex: none may be negative, and they must sum to 1")
        if (means.sum().isnan() and means.isnan().any()) or (variances.numel() and not variances.min() > 0):
            raise ValueError("means must not be NaN, and variances must be positive")
        if self._background is not None:
            weight, mean, variance = self._background
            if not (((weight >= 0) & (weight <= 1)).all() and mean.isfinite().all() and (variance > 0).all()):
                raise ValueError("background must have a weight in [0, 1], a finite mean and a positive variance")

    @classmethod
    def from_components(cls, components: Parameters[Tensor], background: bool, columns: Columns | None = None) -> Self:
        """Create a mixture from `components`. If `background` is True, the last component is the background."""
        arguments = split_background(*components) if background else components
        mixture = cls(*arguments, columns=columns, validate_args=False)
        del mixture._validate_args  # restores the class default, so that values are still validated
        return mixture

    @classmethod
    def from_parameters(
        cls,
        parameters: Parameters[Any],
        batch_shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        background: bool = False,
        columns: Columns | None = None,
    ) -> Self:
        """Copy the flat float64 batch `parameters` into a mixture with `batch_shape`, `dtype` and `device`."""
        tensors = upload_fields(parameters, get_compute_device(device))
        components = Parameters(*(tensor.reshape(batch_shape + tensor.shape[1:]) for tensor in tensors))
        mixture = cls.from_components(components, background, columns).to(get_supported_dtype(device, dtype))
        return mixture.to(device, copy=True, memory_format=torch.contiguous_format)

    @property
    def components(self) -> Parameters[Tensor]:
        """The weights, means and variances of all components: the clusters, followed by the background.

        They have the batch shape from before any `expand`. Weights that are computed from logits are in float64.
        """
        weights = to_float64(self._weights).softmax(-1) if self._in_logs else self._weights
        background = self._background and self._background._replace(weight=self._background.weight.to(weights))
        return self._broadcast_components(append_background(weights, self._means, self._variances, background))

    def _broadcast_components(self, components: Parameters[Tensor]) -> Parameters[Tensor]:
        weights, means, variances = components
        if weights.shape == variances.shape == means.shape[:-1]:
            return Parameters(weights, means, variances)
        shape = self._parameter_batch_shape
        return Parameters(weights.expand(*shape, -1), means.expand(*shape, -1, -1), variances.expand(*shape, -1))

    @property
    def log_components(self) -> Parameters[Tensor]:
        """`components` with log-weights, and without broadcasting the parameters against each other."""
        weights = self._weights.to(torch.promote_types(self._weights.dtype, torch.float32))
        log_weights = weights.log_softmax(-1) if self._in_logs else compute_log_weights(weights)
        if self._background is None:
            return Parameters(log_weights, self._means, self._variances)
        return append_background(log_weights, self._means, self._variances, self._background, log_space=True)

    def with_components(self, components: Parameters[Tensor]) -> Self:
        """Return a mixture of `components`, with the same device, dtype, columns, validation and background status."""
        mixture = self.from_components(components, self._background is not None, self.columns).to(self._means)
        mixture._validate_args = self._validate_args
        return mixture

    def as_parameters(self) -> Parameters[Tensor]:
        """Return `components` as the flat float64 batch that the kernels take."""
        return flatten_parameters(*map(self._expand_parameter, self.components, (1, 2, 1)))

    @property
    def weights(self) -> Tensor:
        """The weights of the clusters, shape (*batch, K)."""
        return self._expand_parameter(self._weights.softmax(-1) if self._in_logs else self._weights, 1)

    @property
    def logits(self) -> Tensor:
        """The logarithms of `weights`, shape (*batch, K)."""
        return self._expand_parameter(self.clusters.log_components.weights, 1)

    @property
    def means(self) -> Tensor:
        """The means of the clusters, shape (*batch, K, D)."""
        return self._expand_parameter(self._means, 2)

    @property
    def variances(self) -> Tensor:
        """The variances of the clusters, shape (*batch, K)."""
        return self._expand_parameter(self._variances, 1)

    @property
    def background(self) -> Background | None:
        """The component that models outliers, or None. In a batch, its weight is 0 for a mixture without one."""
        return self._background and Background(*map(self._expand_parameter, self._background, (0, 1, 0)))

    @property
    def clusters(self) -> Self:
        """The mixture of the K clusters, without the background."""
        clusters = copy.copy(self)
        clusters._background = None
        return clusters

    def matching(self, columns: Columns | None) -> Self:
        """Return this mixture with its coordinates in the order of `columns`, unless either has no names.

        Raises:
            ValueError: if `columns` and `self.columns` hold different names.
        """
        if columns is None or self.columns in (None, columns):
            return self
        return self._select_coordinates(get_column_indices(self.columns or (), columns))

    @property
    def mean(self) -> Tensor:
        """The mean of the mixture, including the background, shape (*batch, D)."""
        weights, means, _ = self.components
        return self._expand_parameter((weights.to(means).unsqueeze(-1) * means).sum(-2), 1)

    @property
    def variance(self) -> Tensor:
        """The variance of each coordinate, including the background, shape (*batch, D)."""
        weights, means, variances = self.components
        second_moments = (means - self.mean.unsqueeze(-2)).square() + variances.unsqueeze(-1)
        return (weights.to(means).unsqueeze(-1) * second_moments).sum(-2)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:  # type: ignore[override]
        """Return this mixture with a larger `batch_shape`."""
        return expand_distribution(self, batch_shape)

    def unexpanded(self) -> Self:
        """Return this mixture with the batch shape from before any `expand`."""
        return with_batch_shape(self, self._parameter_batch_shape)

    def to(self, *args: Any, **options: Any) -> Self:
        """Return this mixture on another device or in another dtype. The arguments are those of `Tensor.to`."""
        return self._replace_parameters(lambda parameter, _: parameter.to(*args, **options))

    def detach(self) -> Self:
        """Return this mixture with its parameters detached from the autograd graph."""
        return self._replace_parameters(lambda parameter, _: parameter.detach())

    def __getitem__(self, index: Any) -> Self:
        """Index the batch, as a tensor of shape `batch_shape` would be indexed."""
        if not self.batch_shape:
            raise IndexError(
                "This mixture has no batch dimensions. To select components, index weights, means and variances."
            )
        index = index if isinstance(index, tuple) else (index,)

        def index_parameter(parameter: Tensor, event_ndim: int) -> Tensor:
            return self._expand_parameter(parameter, event_ndim)[(*index, *[slice(None)] * event_ndim)]

        return self._with_parameters(*self._map_parameters(index_parameter))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draw rows with torch's default generator, shape (*sample_shape, *batch, D)."""
        return self.sample_with_components(sample_shape)[0]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Raise NotImplementedError, since a mixture has no reparameterised samples."""
        raise NotImplementedError(
            "SphericalMixture has no rsample: a sample's component is a discrete draw, so the sample has no gradient "
            "with respect to the weights. Use sample() without gradients, compute_kl_bound(posterior) for a VAE's "
            "prior, or SphericalNormal(means, variances).rsample() and weight each component's loss by weights."
        )

    def sample_with_components(
        self, sample_shape: Any = (), generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw rows, and return them with their component indices (*sample_shape, *batch). The background's is -1."""
        shape = self.shape(torch.Size(sample_shape))
        samples, labels = draw_samples(self.as_parameters(), shape, self._means, generator)
        return samples, labels.masked_fill_(labels == self._weights.shape[-1], -1)

    def log_prob(self, value: Tensor, *, missing: str = "raise") -> Tensor:
        """Return log p(value), shape (*sample, *batch), differentiable to any order in `value` and the parameters.

        In every method that takes it, `missing="marginalize"` treats NaN as an unobserved coordinate.
        """
        value = self._prepare_value(value, missing)
        if not self._should_use_kernel(value):
            return self._expand_scores(
                densities.compute_log_prob(value, *self.log_components, missing=missing != "raise")
            )
        log_components = self.to(get_compute_device(value.device), torch.float64).log_components
        layout = KernelLayout(value, self._broadcast_components(log_components), self.batch_shape, missing)
        operator = LOG_PROB if missing == "raise" else MARGINAL_LOG_PROB
        return layout.restore_shape(operator(layout.block.values, *layout.parameters)[0])

    def compute_kl_bound(self, posterior: Distribution) -> Tensor:
        """Return an upper bound on KL(`posterior` ‖ this mixture), as a VAE needs for a mixture prior.

        The bound is −log Σₖ weightₖ·exp(−KL(posterior ‖ componentₖ)). It is exact for one component, and tight if
        the posterior overlaps only one. It is differentiable, and its shape is the broadcast of both batch shapes.

        Args:
            posterior: a `SphericalNormal`, an `Independent(Normal(...), 1)`, or a `Normal` whose last dimension is D.
        """
        mean, variance = get_normal_moments("posterior", posterior, self.event_shape[0])
        mean = self._prepare_value(mean, "raise")
        compute_score_shape(mean, self.batch_shape)
        return self._expand_scores(densities.compute_kl_bound(mean, variance.to(mean), *self.log_components))

    def responsibilities(self, value: Tensor, *, missing: str = "raise") -> Tensor:
        """Return p(cluster | value), shape (*sample, *batch, K). Differentiable."""
        return self.clusters._compute_scores("responsibilities", self._prepare_value(value, missing), missing)

    def log_responsibilities(self, value: Tensor, *, missing: str = "raise") -> Tensor:
        """Return log p(cluster | value). It and its gradient stay finite where a responsibility underflows to 0."""
        log_joint = self.clusters._compute_log_joint(self._prepare_value(value, missing), missing)
        return log_joint.log_softmax(0).movedim(0, -1)

    def predict(self, value: Tensor, *, missing: str = "raise") -> Tensor:
        """Return the index of the most probable cluster of `value`, shape (*sample, *batch)."""
        return self.clusters._compute_scores("component", self._prepare_value(value, missing), missing)

    def predict_top_k(self, value: Tensor, k: int, *, missing: str = "raise") -> tuple[Tensor, Tensor]:
        """Return the log-responsibilities of the `k` most probable clusters of `value`, and their indices.

        Both have shape (*sample, *batch, k), with the most probable first. The log-responsibilities are normalised
        over all K clusters. They take memory for all K only where they need a gradient.
        """
        k = checks.validate_integer("k", k, 1, self._weights.shape[-1])
        clusters, prepared = self.clusters, self._prepare_value(value, missing)
        if not clusters._can_score_by_kernel(prepared, is_differentiable=True):
            return tuple(self.log_responsibilities(value, missing=missing).topk(k))  # type: ignore[return-value]
        with torch.no_grad():
            layout = KernelLayout(prepared, clusters.components, self.batch_shape, missing)
            log_responsibilities, indices = find_top_components(layout.parameters, layout.block, k)
            return layout.restore_shape(log_responsibilities), layout.restore_shape(indices)

    def outliers(self, value: Tensor, *, missing: str = "raise") -> Tensor:
        """Return whether the background is the most probable component of `value`, shape (*sample, *batch).

        A mixture without a background has no outliers.
        """
        component_indices = self._compute_scores("component", self._prepare_value(value, missing), missing)
        return component_indices == self._weights.shape[-1]

    def impute(self, value: Tensor) -> Tensor:
        """Return `value` with each NaN replaced by its mean conditional on the row's observed coordinates.

        For a data frame, the result has the frame's column order.
        """
        mixture = self.matching(get_columns(value))
        value = mixture._prepare_value(value, "marginalize")
        responsibilities = mixture._compute_scores("responsibilities", value, "marginalize")
        return impute_missing_values(value, responsibilities, mixture.components.means)

    def marginal(self, dims: Sequence[int | str]) -> Self:
        """Return the marginal mixture of the coordinates `dims`, in that order: indices, or names in `columns`."""
        return self._select_coordinates(self._resolve_coordinates(dims))

    def condition(self, dims: Sequence[int | str], value: Tensor) -> Self:
        """Return the mixture of the other coordinates, conditional on `value` (*sample, *batch, len(dims)) at `dims`.

        Its batch shape is (*sample, *batch). Only the weights change, since a component's coordinates are independent.
        """
        observed_indices = self._resolve_coordinates(dims)
        free_indices = [index for index in range(self.event_shape[0]) if index not in observed_indices]
        if not free_indices:
            raise ValueError(f"dims must leave at least one coordinate free, but lists all {self.event_shape[0]}")
        observed, free = self._select_coordinates(observed_indices), self._select_coordinates(free_indices)
        log_joint = observed._compute_log_joint(observed._prepare_value(value, "raise"), "raise").movedim(0, -1)
        background = free._background and free._background._replace(weight=log_joint.softmax(-1)[..., -1])
        logits = log_joint[..., : self._weights.shape[-1]]
        return type(self)(None, free._means, free._variances, background, logits=logits, columns=free.columns)

    def cdf(self, value: Tensor) -> Tensor:
        """Return P(X ≤ value) for D = 1, shape (*sample, *batch). `value` has that shape, or (*sample, *batch, 1)."""
        return self._evaluate_univariate(quantiles.compute_cdf, value, squeeze_event_dim=True)

    def icdf(self, value: Tensor) -> Tensor:
        """Return the quantiles at the probabilities `value` (*sample, *batch) for D = 1, in the same shape."""
        return self._evaluate_univariate(quantiles.compute_quantiles, value, squeeze_event_dim=False)

    def _evaluate_univariate(self, function: Callable[..., Tensor], value: Any, *, squeeze_event_dim: bool) -> Tensor:
        """Evaluate `function(value, log_weights, means, scales)` in float64."""
        if self.event_shape != (1,):
            raise ValueError(f"cdf and icdf require D = 1, not {self.event_shape[0]}. Call marginal([index]) first.")
        template, value = to_tensors(self._means, value)
        log_weights, means, variances = self.to(get_compute_device(template.device), torch.float64).log_components
        if squeeze_event_dim and value.dim() > 1 and value.shape[-1] == 1:
            value = value[..., 0]
        value = to_float64(value).expand(torch.broadcast_shapes(value.shape, self.batch_shape))
        return function(value, log_weights, means[..., 0], variances.sqrt()).to(template)

    @property
    def _parameter_batch_shape(self) -> torch.Size:
        """The broadcast of the parameters' batch shapes, which `expand` does not change."""
        shapes = [self._weights.shape[:-1], self._means.shape[:-2], self._variances.shape[:-1]]
        if self._background is not None:
            shapes += [self._background.weight.shape, self._background.mean.shape[:-1], self._background.variance.shape]
        return torch.broadcast_shapes(*shapes) if any(shapes) else torch.Size()

    def _map_parameters(
        self, function: Callable[[Tensor, int], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Background | None]:
        """Apply `function(parameter, event_ndim)` to the weights, means, variances and background."""
        background = self._background and Background(*map(function, self._background, (0, 1, 0)))
        return function(self._weights, 1), function(self._means, 2), function(self._variances, 1), background

    def _replace_parameters(self, function: Callable[[Tensor, int], Tensor]) -> Self:
        """Return a copy with `_map_parameters(function)`, which must preserve the shapes."""
        mixture = copy.copy(self)
        mixture._weights, mixture._means, mixture._variances, mixture._background = self._map_parameters(function)
        return mixture

    def _with_parameters(
        self, weights: Tensor, means: Tensor, variances: Tensor, background: Background | None, **options: Any
    ) -> Self:
        """Return a mixture with these parameters, unvalidated. `weights` holds logits if `self._weights` does."""
        options = {"logits" if self._in_logs else "weights": weights, "columns": self.columns} | options
        mixture = type(self)(means=means, variances=variances, background=background, validate_args=False, **options)
        mixture._validate_args = self._validate_args
        return mixture

    def _resolve_coordinates(self, dims: Sequence[int | str]) -> list[int]:
        """Convert the indices or column names `dims` to distinct non-negative indices."""
        dim_count, names = self.event_shape[0], self.columns or ()
        requested = dims.tolist() if hasattr(dims, "tolist") else dims
        if not isinstance(requested, Sequence) or isinstance(requested, str):
            raise TypeError(f"dims must be a list of coordinates, such as [0, 2], not {dims!r}")
        indices = [names.index(dim) if isinstance(dim, str) and dim in names else dim for dim in requested]
        valid_indices = {
            index % dim_count for index in indices if type(index) is int and -dim_count <= index < dim_count
        }
        if not 0 < len(indices) == len(valid_indices):
            raise ValueError(
                f"dims must be distinct coordinates among {list(names or range(dim_count))[:20]}, not {list(requested)}"
            )
        return [int(index) % dim_count for index in indices]

    def _select_coordinates(self, indices: list[int]) -> Self:
        background = self._background and self._background._replace(mean=self._background.mean[..., indices])
        columns = self.columns and [self.columns[index] for index in indices]
        means = self._means[..., indices]
        mixture = self._with_parameters(self._weights, means, self._variances, background, columns=columns)
        return mixture.expand(self.batch_shape)

    def _prepare_value(self, value: Tensor, missing: str) -> Tensor:
        return prepare_value(value, self._means, self.columns, missing, check_finite=self._validate_args)

    def _should_use_kernel(self, value: Tensor) -> bool:
        """Whether a kernel can score `value`, and is faster than the functions in `densities`."""
        if forbids_custom_functions(value, self._weights, self._means, self._variances, *self._background or ()):
            return False
        score_count = math.prod(compute_score_shape(value, self.batch_shape))
        if is_traced():  # a compiler fuses a small formula, and `vmap` may hide many mixtures of one row each
            is_large = score_count * math.prod(self._means.shape[-2:]) >= _MIN_TRACED_COST
            return is_large and score_count >= _MIN_ROWS_PER_MIXTURE * math.prod(self._parameter_batch_shape)
        mixture_count = math.prod(self._parameter_batch_shape)
        return mixture_count < _LARGE_BATCH_SIZE or score_count >= _MIN_ROWS_PER_MIXTURE * mixture_count

    def _has_underflowing_weights(self) -> bool:
        return self._in_logs and not self.clusters.log_components.weights.min() > MIN_LOG_WEIGHT

    def _compute_scores(self, name: Score, value: Tensor, missing: str) -> Tensor:
        """Return the "component" or "responsibilities" of `value`, with the background as component K."""
        if not self._can_score_by_kernel(value, is_differentiable=name != "component"):
            log_joint = self._compute_log_joint(value, missing)
            return log_joint.argmax(0) if name == "component" else log_joint.softmax(0).movedim(0, -1)
        with torch.no_grad():
            layout = KernelLayout(value, self.components, self.batch_shape, missing)
            return layout.restore_shape(RowScorer(layout.parameters, layout.device).score_block(layout.block, name))

    def _can_score_by_kernel(self, value: Tensor, is_differentiable: bool) -> bool:
        """Whether a kernel, which has no gradient, may compute a score of `value`."""
        inputs = (value, self._weights, self._means, self._variances, *(self._background or ()))
        needs_grad = is_differentiable and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        return (
            not (needs_grad or is_traced()) and self._should_use_kernel(value) and not self._has_underflowing_weights()
        )

    def _compute_log_joint(self, value: Tensor, missing: str) -> Tensor:
        """Return log w + log N(value | μ, σ²) for each of `components`, shape (K, *sample, *batch)."""
        value = value[(None,) * (len(self.batch_shape) + 1 - value.dim())]
        return self._expand_scores(densities.compute_log_joint(value, *self.log_components, missing=missing != "raise"))

    def _expand_scores(self, scores: Tensor) -> Tensor:
        return scores.expand(torch.broadcast_shapes(scores.shape, self.batch_shape))

    def _expand_parameter(self, parameter: Tensor, event_ndim: int) -> Tensor:
        shape = self.batch_shape + parameter.shape[parameter.dim() - event_ndim :]
        return parameter if parameter.shape == shape else parameter.expand(shape)
