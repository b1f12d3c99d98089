"""The mixtures in one run of a program, each with its assignments marginalised."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from pyro.distributions import Unit
from torch import Tensor

from pyroem.core import Rows, Statistics
from pyroem.core.e_step import compute_log_normal
from pyroem.distributions import densities
from pyroem.kernels import choose_kernel
from pyroem.programs.sites import Site, append_dims
from pyroem.utils.arrays import to_torch
from pyroem.utils.private import is_all_true, is_traced


class Expectation(NamedTuple):
    """The E-step result of one term, which is sufficient to evaluate its contribution to Q."""

    log_likelihood: Tensor  # float64
    responsibilities: Tensor  # (K, *rows) times the row weights; with `sums`, reduced to the mixture weights' shape
    sums: Statistics[Tensor] | None = None  # sufficient statistics, if all rows share the means and variances
    means: Tensor | None = None  # (K, D) the centres of `sums`


class Columns(NamedTuple):
    """The continuous values of a term's R rows, in C columns that are independent given the assignment."""

    values: Tensor  # (R, C) the mean of the values in each cell
    value_counts: Tensor  # (R, C) the number of unmasked values in each cell
    log_probs: Tensor  # (K, R, C)


class Term(ABC):
    """One mixture in a run of the program. A row is what has one assignment, so it may be a group of observations."""

    name: str
    shape: tuple[int, ...]  # of the rows
    weight: Tensor | float  # per row, from `poutine.scale` and `poutine.mask`
    component_count: int
    plates: frozenset[str]
    device: torch.device
    is_continuous = True  # whether any observed value is continuous
    has_background = False  # if True, the last component is the background
    labels: Tensor | None = None  # (*rows,) the component of each row, or -1

    @property
    @abstractmethod
    def rows(self) -> Tensor:
        """(*rows, D) the observed values."""

    @property
    @abstractmethod
    def has_shared_components(self) -> bool:
        """Whether all rows have the same components, although their weights may differ."""

    @property
    @abstractmethod
    def element_count(self) -> int:
        """The size of the term's largest temporaries, which is K times the number of observed values."""

    @abstractmethod
    def compute_columns(self) -> Columns:
        """Return the continuous values and their log-densities, for a term that `is_continuous`."""

    @abstractmethod
    def _compute_log_joint(self) -> Tensor: ...

    @property
    def row_key(self) -> frozenset[str] | str:
        """Equal for terms that observe the same rows."""
        return self.plates or self.name

    @property
    def row_weights(self) -> Tensor:
        """(*rows,) `weight` in float64."""
        return self.weight * torch.ones(self.shape, dtype=torch.float64, device=self.device)

    @functools.cached_property
    def log_joint(self) -> Tensor:
        """(K, *rows) log p(assignment, row). It is −∞ for a component that contradicts the row's label."""
        log_joint = self._compute_log_joint().expand(self.component_count, *self.shape)
        if self.labels is None:
            return log_joint
        components = append_dims(torch.arange(self.component_count, device=self.device), len(self.shape))
        return log_joint.where((self.labels < 0) | (self.labels == components), -math.inf)

    def log_prob(self) -> Tensor:
        """Return log p(row), shape (*rows,)."""
        return self.log_joint.logsumexp(0)

    def compute_log_likelihood(self) -> Tensor:
        """Return the weighted sum of log p(row), in float64. It has derivatives of every order."""
        return (self.log_joint.logsumexp(0) * self.weight).sum(dtype=torch.float64)

    def e_step(self) -> Expectation:
        """Compute the responsibilities and the log-likelihood at the term's parameters."""
        return Expectation(*self._compute_responsibilities(self.log_joint.detach()))

    def _compute_responsibilities(self, log_joint: Tensor) -> tuple[Tensor, Tensor]:
        responsibilities = log_joint.softmax(0)
        log_prob = log_joint.amax(0) - responsibilities.amax(0).log()
        return (log_prob * self.weight).sum(dtype=torch.float64), responsibilities * self.weight

    def summarize(self, expectation: Expectation) -> Expectation:
        """Return an equivalent `expectation` under which Q is cheaper to evaluate."""
        return expectation

    def compute_q(self, expectation: Expectation) -> Tensor:
        """Return the expected `log_joint` under `expectation`, summed over rows."""
        return _compute_weighted_sum(expectation.responsibilities, self.log_joint)

    def sum_to_rows(self, site: Site, values: Tensor) -> Tensor:
        """Sum `values` (L, *batch shape of `site`) over the observations of each row. The result broadcasts to them."""
        values = values.reshape(len(values), *[1] * (len(self.shape) + 1 - values.dim()), *values.shape[1:])
        shape = (1,) * (values.dim() - 1 - len(self.shape)) + self.shape
        values = values.sum_to_size(len(values), *map(min, shape, values.shape[1:]))
        return values.reshape(len(values), *values.shape[values.dim() - len(self.shape) :])


def _compute_weighted_sum(responsibilities: Tensor, log_values: Tensor) -> Tensor:
    """Return Σ responsibilities·log_values in float64, with 0·(−∞) taken as 0."""
    if not is_all_true(log_values.min() > -math.inf):
        log_values = log_values.where(responsibilities > 0, 0)
    return (responsibilities * log_values).sum(dtype=torch.float64)


class SphericalTerm(Term):
    """A site that observes a `SphericalMixture`. If all rows share the components, Q uses sufficient statistics."""

    def __init__(self, site: Site) -> None:
        self.name, self.mixture, self.plates = site.name, site.distribution, site.plates
        value, self.parts = site.value, self.mixture.log_components
        if value.shape[-1:] != self.mixture.event_shape:
            raise ValueError(
                f"The site {self.name!r} has {self.mixture.event_shape[0]} dimensions, but observes shape "
                f"{tuple(value.shape)}"
            )
        self.shape, self.device = site.element_shape, value.device
        self.weight = append_dims(site.scale, site.element_dims) if isinstance(site.scale, Tensor) else site.scale
        if site.mask is not None:
            value, self.weight = value.nan_to_num(0), self.weight * site.mask
        self.value = value.to(torch.promote_types(value.dtype, self.parts.means.dtype))
        self.component_count = self.parts.weights.shape[-1]
        self.has_background = self.mixture.background is not None

    @property
    def rows(self) -> Tensor:
        return self.value.expand(*self.shape, -1)

    @property
    def has_shared_components(self) -> bool:
        return self.parts.means[..., 0].numel() == self.parts.variances.numel() == self.component_count

    @property
    def element_count(self) -> int:
        return self.component_count * self.rows.numel()

    @property
    def is_summable(self) -> bool:
        return self.has_shared_components and not self.value.requires_grad and self.labels is None and not is_traced()

    def compute_columns(self) -> Columns:
        log_weights, means, variances = self.parts
        log_probs = densities.compute_log_joint(self.rows, torch.zeros_like(log_weights), means, variances)
        values = self.rows.mean(-1).reshape(-1, 1)
        log_probs = log_probs.reshape(self.component_count, -1, 1)
        return Columns(values, torch.full_like(values, self.rows.shape[-1]), log_probs)

    def _compute_log_joint(self) -> Tensor:
        return densities.compute_log_joint(self.rows, *self.parts)

    def log_prob(self) -> Tensor:
        return self.mixture.log_prob(self.rows)

    def e_step(self) -> Expectation:
        if not self.is_summable:
            return super().e_step()
        with torch.no_grad():
            if self.parts.weights.numel() > self.component_count:
                return self.summarize(Expectation(*self._compute_responsibilities(self._compute_log_joint())))
            log_weights, means, variances = (
                tensor.reshape(1, self.component_count, -1).double() for tensor in self.parts
            )
            rows = Rows(self.rows.reshape(1, -1, means.shape[-1]))
            if isinstance(self.weight, Tensor) or self.weight != 1:
                rows = rows._replace(weights=self.row_weights.to(rows.dtype).view(1, -1))
            kernel = choose_kernel(means.device, rows.values.shape[1], means.shape[-1], self.component_count)
            parameters = type(self.parts)(log_weights[..., 0].exp(), means, variances[..., 0])
            statistics = to_torch(kernel(parameters, means.device).compute_statistics(rows))
            counts = statistics.counts.view(-1, *[1] * len(self.shape))
            return Expectation(statistics.log_likelihood[0], counts, statistics, means[0])

    @torch.no_grad()
    def summarize(self, expectation: Expectation) -> Expectation:
        if not self.is_summable:
            return expectation
        weighted_responsibilities = expectation.responsibilities.reshape(self.component_count, -1).double()
        rows = self.rows.reshape(-1, self.rows.shape[-1])
        center = rows.mean(0).double()
        centered_rows = rows - center
        counts = weighted_responsibilities.sum(-1)
        offsets = weighted_responsibilities @ centered_rows
        squares = weighted_responsibilities @ torch.linalg.vecdot(centered_rows, centered_rows)
        statistics = Statistics(counts, counts, counts, offsets, squares)
        # Q and its gradient are faster if these counts have the memory layout of the mixture weights.
        weight_counts = torch.empty_like(densities.move_components_first(self.parts.weights, len(self.shape)))
        weight_counts.copy_(expectation.responsibilities.sum_to_size(weight_counts.shape))
        return Expectation(expectation.log_likelihood, weight_counts, statistics, center)

    def compute_q(self, expectation: Expectation) -> Tensor:
        if expectation.sums is None or expectation.means is None:
            return super().compute_q(expectation)
        log_weights, means, variances = self.parts
        statistics = expectation.sums.about(means.reshape(self.component_count, -1).double() - expectation.means)
        value_counts = means.shape[-1] * statistics.counts
        gaussian_term = compute_log_normal(statistics.squares, variances.flatten().double(), value_counts).sum()
        log_weights = densities.move_components_first(log_weights, len(self.shape))
        return gaussian_term + _compute_weighted_sum(expectation.responsibilities, log_weights)


class Factor(NamedTuple):
    """A site whose density depends on a term's assignment."""

    site: Site
    log_probs: Tensor  # (K, *batch, *elements)
    row_index: Tensor | None = None  # (*batch,) the flat index of each observation's row, if the site indexes the rows


class FactoredTerm(Term):
    """A mixture of any likelihood. Its joint density is `log_prior` (K, *rows) plus the `factors`."""

    def __init__(self, site: Site, shape: tuple[int, ...], log_prior: Tensor, factors: list[Factor]) -> None:
        self.name, self.plates, self.shape, self.device = site.name, site.plates, shape, log_prior.device
        self.log_prior, self.factors, self.component_count = log_prior, factors, len(log_prior)
        self.observed_factors = [factor for factor in factors if factor.site.is_observed]
        self.weight, self.is_continuous = site.scale, any(map(_is_continuous, self.observed_factors))
        if all(factor.site.mask is not None for factor in self.observed_factors):
            counts = torch.cat([self._count_elements(factor) for factor in self.observed_factors], -1)
            self.weight = self.weight * (counts.sum(-1) > 0).view(shape)

    def _compute_log_joint(self) -> Tensor:
        log_joint = self.log_prior
        for site, log_probs, _ in self.factors:
            log_joint = log_joint + self.sum_to_rows(site, site.sum_elements(log_probs))
        return log_joint

    def sum_to_rows(self, site: Site, values: Tensor) -> Tensor:
        row_index = next((factor.row_index for factor in self.factors if factor.site is site), None)
        if row_index is None:
            return super().sum_to_rows(site, values)
        sums = values.new_zeros(len(values), math.prod(self.shape))
        return sums.index_add(1, row_index.flatten(), values.flatten(1)).view(-1, *self.shape)

    @property
    def rows(self) -> Tensor:
        factors = [factor for factor in self.observed_factors if not isinstance(factor.site.distribution, Unit)]
        if not factors:
            raise TypeError(
                f"Only a pyro.factor depends on {self.name!r}, so there are no observed rows for initialisation. "
                "Pass the initial values of all sites as start."
            )
        # The continuous values alone decide whether a component has collapsed.
        factors = list(filter(_is_continuous, factors)) or factors
        return torch.cat([self._average_values(factor).flatten(1) for factor in factors], -1).view(*self.shape, -1)

    @property
    def has_shared_components(self) -> bool:
        row_dims = [dim - len(self.shape) for dim, size in enumerate(self.shape) if size > 1]
        return all(
            row_index is None and _is_constant(site.distribution, [dim - site.element_dims for dim in row_dims])
            for site, _, row_index in self.factors
        )

    @property
    def element_count(self) -> int:
        return sum(
            log_probs.numel() * max(1, site.distribution.event_shape.numel()) for site, log_probs, _ in self.factors
        )

    def compute_columns(self) -> Columns:
        parts = [
            Columns(
                self._average_values(factor).mean(-1),
                self._count_elements(factor) * factor.site.distribution.event_shape.numel(),
                self._arrange_by_row(factor, factor.log_probs),
            )
            for factor in filter(_is_continuous, self.observed_factors)
        ]
        return Columns(*(torch.cat(fields, -1) for fields in zip(*parts, strict=True)))

    def _arrange_by_row(self, factor: Factor, elements: Tensor) -> Tensor:
        """Reshape `elements` (L, *batch, *elements) to (L, R, C), and sum the observations that index one row."""
        row_count = math.prod(self.shape)
        if factor.row_index is not None:
            elements = elements.reshape(len(elements), factor.row_index.numel(), -1)
            sums = elements.new_zeros(len(elements), row_count, elements.shape[-1])
            return sums.index_add(1, factor.row_index.flatten(), elements)
        row_dims = [1 + dim for dim, size in enumerate(self.shape) if size > 1]
        return elements.movedim(row_dims, list(range(1, 1 + len(row_dims)))).reshape(len(elements), row_count, -1)

    def _count_elements(self, factor: Factor) -> Tensor:
        """(R, C) the number of unmasked elements in each cell."""
        ones = torch.ones(1, *factor.log_probs.shape[1:], dtype=factor.log_probs.dtype, device=self.device)
        return self._arrange_by_row(factor, ones if factor.site.mask is None else ones * factor.site.mask)[0]

    def _average_values(self, factor: Factor) -> Tensor:
        """(R, C, event size) the mean of the unmasked values in each cell, or in its column if the cell has none."""
        site, element_shape = factor.site, factor.log_probs.shape[1:]
        values = site.value.to(factor.log_probs.dtype).expand(element_shape + site.distribution.event_shape)
        values = values.reshape(*element_shape, -1).movedim(-1, 0)
        sums = self._arrange_by_row(factor, values if site.mask is None else values.where(site.mask, 0))
        counts = self._count_elements(factor)
        column_means = sums.sum(1, keepdim=True) / counts.sum(0).clamp_min(1)
        return (sums / counts).where(counts > 0, column_means).movedim(0, -1)


def _is_continuous(factor: Factor) -> bool:
    return bool(factor.site.value.numel()) and not factor.site.distribution.support.is_discrete


def _is_constant(distribution: Any, batch_dims: list[int]) -> bool:
    """Whether every parameter of `distribution` is broadcast along its `batch_dims`, which count from the right."""

    def is_broadcast(field: Any) -> bool:
        if isinstance(field, torch.distributions.Distribution):
            return _is_constant(field, batch_dims)
        rank = len(distribution.batch_shape)
        if not isinstance(field, Tensor) or field.dim() < rank:
            return True
        return all(dim < -rank or field.shape[rank + dim] == 1 or field.stride(rank + dim) == 0 for dim in batch_dims)

    return all(map(is_broadcast, vars(distribution).values()))
