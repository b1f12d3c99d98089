"""The data types of EM: a mixture's parameters, a block of rows, and the E-step's sufficient statistics."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from typing_extensions import TypeVar

from pyroem.utils.arrays import vecdot

# A type parameter with a default needs Python 3.13 syntax, and the package must parse on 3.12.
Array = TypeVar("Array", np.ndarray, Tensor, default=np.ndarray)
"""The array type of a formula that works on both NumPy arrays and tensors. Inside a fit it is `np.ndarray`."""


class Parameters(NamedTuple, Generic[Array]):
    """A batch of mixtures, in float64. A background is the last component."""

    weights: Array  # (B, K)
    means: Array  # (B, K, D)
    variances: Array  # (B, K)


class MixtureLike(Protocol):
    """What `e_step` and `m_step` use of a `SphericalMixture`."""

    @property
    def components(self) -> Parameters[Tensor]:
        """The parameters of the clusters, followed by those of the background."""

    @property
    def means(self) -> Tensor:
        """The means of the clusters only."""

    @property
    def background(self) -> object | None: ...

    def with_components(self, components: Parameters[Tensor]) -> Self: ...

    def to(self, dtype: torch.dtype, /) -> Self: ...


MixtureType = TypeVar("MixtureType", bound=MixtureLike, default=Any)
"""The class of the mixture passed to `e_step`, which `m_step` returns."""


class Statistics(NamedTuple, Generic[Array, MixtureType]):
    """Float64 sums over rows x with weights u and responsibilities r, centered on the E-step's means μ.

    Centering avoids cancellation when the data have a large offset. Statistics of one mixture add with `+`, and
    scale with `*`.

    Attributes:
        log_likelihood: Σ u·log p(x), shape (*batch,).
        entropy: −Σ u·log max r, which ICL adds to BIC, shape (*batch,).
        counts: Σ u·r, shape (*batch, K).
        offsets: Σ u·r·(x − μ), shape (*batch, K, D). A missing coordinate adds 0.
        squares: Σ u·r·‖x − μ‖², shape (*batch, K). A missing coordinate adds σ².
        mixture: the mixture passed to `e_step`. Inside a fit it is None.
    """

    log_likelihood: Array
    entropy: Array
    counts: Array
    offsets: Array
    squares: Array
    mixture: MixtureType | None = None

    def __add__(self, other: "Statistics[Array, MixtureType]") -> "Statistics[Array, MixtureType]":  # type: ignore[override]
        if not isinstance(other, Statistics):
            return NotImplemented
        left, right = self.mixture, other.mixture
        if left is not right and not (left and right and all(map(torch.equal, left.components, right.components))):
            raise ValueError("Cannot add the statistics of different mixtures. Pass the same mixture to each e_step.")
        return Statistics(*map(operator.add, self[:-1], other[:-1]))._replace(mixture=left)

    def __radd__(self, other: int) -> "Statistics[Array, MixtureType]":
        """Support the built-in `sum`, whose initial value is 0."""
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float) -> "Statistics[Array, MixtureType]":  # type: ignore[override]
        return Statistics(*map(operator.mul, self[:-1], itertools.repeat(factor)))._replace(mixture=self.mixture)

    def __rmul__(self, factor: float) -> "Statistics[Array, MixtureType]":  # type: ignore[override]
        return self * factor

    def about(self, shift: Array) -> "Statistics[Array, MixtureType]":
        """Re-center the sums on μ + `shift`, of shape (*batch, K, D), with the responsibilities unchanged."""
        offsets = self.offsets - self.counts[..., None] * shift
        squares = self.squares - vecdot(shift, self.offsets) - vecdot(shift, offsets)
        return self._replace(offsets=offsets, squares=squares)


class Rows(NamedTuple):
    """A block of rows. Data set s indexes each field at s modulo the field's length, so data sets can share a field."""

    values: Tensor  # (S, N, D)
    weights: Tensor | None = None  # (S, N) frequency weights, in `dtype`
    labels: Tensor | None = None  # (S, N) the index of the row's component, or -1 if it is unknown
    missing: bool = False  # whether NaN marks a missing value
    dataset_index: Tensor | None = None  # (B,) the data set of each mixture; by default, mixture b reads data set b

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a fit to these rows: that of `values`, promoted to at least float32."""
        return torch.promote_types(self.values.dtype, torch.float32)

    def get_informative_weights(self) -> Tensor | None:
        """The row weights, with 0 for a row that has neither an observed value nor a label."""
        if not self.missing:
            return self.weights
        is_informative = ~self.values.isnan().all(-1)
        if self.labels is not None:
            is_informative = is_informative | (self.labels >= 0)
        return is_informative.to(self.dtype) if self.weights is None else self.weights * is_informative

    def take(self, index: slice | Tensor) -> "Rows":
        """Select the rows at `index` from every data set."""
        return self.map(lambda field: field[:, index])

    def gather_per_mixture(self) -> "Rows":
        """Apply `dataset_index`, so that each field has length 1 (shared) or one entry per mixture."""
        if (dataset_index := self.dataset_index) is None:
            return self
        gathered = self.map(lambda field: field if len(field) == 1 else field[dataset_index % len(field)])
        return gathered._replace(dataset_index=None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        """Apply `function` to `values`, `weights` and `labels`."""
        weights, labels = (None if field is None else function(field) for field in (self.weights, self.labels))
        return Rows(function(self.values), weights, labels, self.missing, self.dataset_index)
