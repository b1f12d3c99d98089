"""`Fit`: a fitted mixture, its optimisation history, and methods that score new rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyroem.data import Source, open_source
from pyroem.data.frames import Columns, get_column_indices
from pyroem.data.ragged import RaggedSource, group_by_length, is_ragged
from pyroem.distributions import SphericalMixture
from pyroem.distributions.layout import get_columns
from pyroem.fitting import scoring
from pyroem.fitting.base import BaseFit
from pyroem.fitting.summary import format_fit
from pyroem.model import MixtureModel
from pyroem.optimizers.solution import STATUSES, Solution
from pyroem.problems import MixtureProblem
from pyroem.programs.latents import LatentVariable, find_latent_sites
from pyroem.utils import checks
from pyroem.utils.arrays import to_numpy, to_torch


def _accept_ragged_batches(method: Callable[..., Tensor]) -> Callable[..., Any]:
    """Decorate a scoring `method`, so that a batch of fits maps a list of data sets of any lengths to a list."""

    @functools.wraps(method)
    def score_rows(fit: "Fit", x: Any, *arguments: Any) -> Any:
        if not (fit.discount.dim() and is_ragged(x)):
            return method(fit, x, *arguments)
        is_imputing = method.__name__ == "impute"
        source = fit.open(x, "marginalize" if is_imputing else None)
        scores: dict[int, Tensor] = {}
        assert isinstance(source, RaggedSource)
        for indices in group_by_length(source.lengths):
            scores |= dict(zip(indices, method(fit[indices], source.take_datasets(indices), *arguments), strict=True))
        results = [scores[index][:length] for index, length in enumerate(source.lengths)]
        if is_imputing and (columns := source.columns):  # each frame gets its own column order back
            pairs = zip(results, x, strict=True)
            return [rows[:, get_column_indices(columns, get_columns(frame) or columns)] for rows, frame in pairs]
        return results

    return score_rows


@dataclass(frozen=True, eq=False, repr=False)
class Fit(BaseFit):
    """The result of `pyroem.fit`. With `batched=True`, every tensor has the batch shape as its leading dimensions.

    It has the attributes of `BaseFit` too.

    Attributes:
        mixture: the fitted distribution, with the data's device and dtype.
        model: the fitted model. Its `background` is True or False.
        lengths: the number of rows of each data set in a list or with padding, or None.
        missing: the argument of `fit`. It also applies to the methods that score rows.
    """

    mixture: SphericalMixture
    model: MixtureModel
    missing: str
    lengths: np.ndarray | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, problem: MixtureProblem, solution: Solution) -> Self:
        """Convert `solution` to a fit with the batch shape, dtype and device of the data of `problem`."""
        source = problem.data.source

        def to_batch_tensor(values: np.ndarray) -> Tensor:
            tensor = to_torch(values.reshape(source.batch_shape + values.shape[1:]), source.device)
            return tensor.clone(memory_format=torch.contiguous_format)

        mixture = problem.build_mixture(solution.parameters)
        model = problem.model.to(source.output_device)
        if mixture.background is not None and not source.batch_shape:
            model = model.with_background(True, mixture.background.mean.detach().to("cpu", copy=True))
        return cls(
            mixture=mixture,
            model=model,
            log_likelihood=to_batch_tensor(solution.statistics.log_likelihood),
            history=to_torch(solution.history, source.device).reshape(*source.batch_shape, -1).contiguous(),
            status=np.array(STATUSES)[solution.status].reshape(source.batch_shape).tolist(),
            collapsed=to_batch_tensor(solution.diagnosis.is_collapsed[:, : model.components]),
            discount=to_batch_tensor(solution.diagnosis.penalty),
            grid=to_batch_tensor(problem.data.summary.quantization_step),
            passes=problem.data.count_passes(),
            observations=to_batch_tensor(problem.data.total_weight),
            entropy=to_batch_tensor(solution.statistics.entropy),
            rows=problem.data.row_count,
            missing="marginalize" if source.missing else "raise",
            lengths=problem.data.summary.row_counts,
        )

    @property
    def values(self) -> dict[str, Tensor]:
        """Each latent site and `pyro.param` by name, for `poutine.condition` or `init_to_value`."""
        return self.model.site_values(self.mixture)

    @property
    def unknowns(self) -> dict[str, LatentVariable]:
        """The latent sites, with their supports."""
        if self.mixture.batch_shape:
            raise ValueError(
                f"A guide requires a single fit, but this one has batch shape {tuple(self.mixture.batch_shape)}. "
                "Select one with fit[index]."
            )
        return find_latent_sites(self.model, self.mixture.means)

    def __getitem__(self, index: Any) -> "Fit":
        """Index the batch dimensions. `passes` and the length of `history` remain those of the whole batch."""
        if not self.mixture.batch_shape:
            raise IndexError(f"Cannot select index {index!r}: this fit has no batch dimensions. Use batched=True.")
        mixture, model = self.mixture[index], self.model
        index = index if isinstance(index, tuple) else (index,)
        scalar_names = "log_likelihood", "discount", "grid", "observations", "entropy"
        fields = {name: getattr(self, name)[index] for name in scalar_names}
        fields |= {name: getattr(self, name)[(*index, slice(None))] for name in ("collapsed", "history")}
        all_indices = torch.arange(self.discount.numel(), device=self.discount.device).view_as(self.discount)
        flat_indices = to_numpy(all_indices[index])
        if not mixture.batch_shape and (background := mixture.background) is not None:
            has_background = bool(background.weight > 0)
            mixture = mixture if has_background else mixture.clusters
            model = model.with_background(has_background, background.mean.detach().to("cpu", copy=True))
        if self.lengths is not None:
            lengths = self.lengths[flat_indices]
            fields |= {"lengths": lengths, "rows": int(lengths.max(initial=0))}
        status = np.ravel(self.status)[flat_indices].tolist()
        return replace(self, mixture=mixture, model=model, status=status, **fields)

    @property
    def columns(self) -> Columns | None:
        """The names of the fitted columns, or None if the data had none."""
        return self.mixture.columns

    @property
    def free_parameters(self) -> int:
        """The number of free parameters, counted as in mclust."""
        return self.model.free_parameters(self.mixture.event_shape[0])

    @_accept_ragged_batches
    def log_prob(self, x: Any) -> Tensor:
        """log p(x) of each row, shape (N,). x is any input that `fit` accepts."""
        source = self.open(x)
        if self._needs_autograd(x):
            return self._score_with_autograd(SphericalMixture.log_prob, x, source)
        return scoring.score_rows(self.mixture, source, "log_prob")

    @_accept_ragged_batches
    def responsibilities(self, x: Any) -> Tensor:
        """p(component | row), shape (N, K)."""
        source = self.open(x)
        if self._needs_autograd(x):
            return self._score_with_autograd(SphericalMixture.responsibilities, x, source)
        return scoring.score_rows(self.mixture, source, "responsibilities")

    @_accept_ragged_batches
    def log_responsibilities(self, x: Any) -> Tensor:
        """log p(component | row), shape (N, K). It stays finite where a responsibility underflows to 0."""
        source = self.open(x)
        if self._needs_autograd(x):
            return self._score_with_autograd(SphericalMixture.log_responsibilities, x, source)
        return scoring.compute_log_responsibilities(self.mixture, source)

    def predict_top_k(self, x: Any, k: int) -> tuple[Tensor, Tensor]:
        """The log-responsibilities (N, k) of each row's `k` most probable clusters, best first, and their indices.

        For a list of data sets, both are lists.
        """
        packed = self._rank_clusters(x, checks.validate_integer("k", k, 1, self.model.components))
        if isinstance(packed, list):
            return [rows[:, 0] for rows in packed], [rows[:, 1].long() for rows in packed]  # type: ignore[return-value]
        return packed[..., 0, :].contiguous(), packed[..., 1, :].long()

    @_accept_ragged_batches
    def _rank_clusters(self, x: Any, k: int) -> Tensor:
        source = self.open(x)
        if not self._needs_autograd(x):
            return scoring.rank_clusters(self.mixture, source, k)
        return torch.stack(self._score_with_autograd(SphericalMixture.log_responsibilities, x, source).topk(k), -2)

    @_accept_ragged_batches
    def predict(self, x: Any) -> Tensor:
        """The index of the most probable cluster of each row, shape (N,)."""
        return scoring.score_rows(self.mixture, self.open(x), "component")

    @_accept_ragged_batches
    def outliers(self, x: Any) -> Tensor:
        """Whether each row's most probable component is the background, shape (N,). All False if there is none."""
        return scoring.predict_outliers(self.mixture, self.open(x))

    @_accept_ragged_batches
    def impute(self, x: Any) -> Tensor:
        """The rows, shape (N, D), with each NaN replaced by its conditional mean given the row's observed values."""
        return scoring.impute_rows(self.mixture, self.open(x, "marginalize"))

    def open(self, x: Any, missing: str | None = None) -> Source:
        """Open x as a `Source`, and validate its columns, dimensions and batch shape against the fit's."""
        means, batch_shape = self.mixture.means, self.mixture.batch_shape
        source = open_source(
            x, batched=bool(batch_shape), missing=missing or self.missing, device=means.device, precision=means.dtype
        )
        self.mixture.matching(source.columns)
        if source.dims != means.shape[-1]:
            hint = ". Pass a single row with shape (1, D)." if source.dims == 1 else ""
            raise ValueError(
                f"The mixture has {means.shape[-1]} dimensions, but the rows of x have {source.dims}{hint}"
            )
        if source.batch_shape != batch_shape:
            raise ValueError(f"The fit has batch shape {tuple(batch_shape)}, but x has {source.batch_shape}")
        return source

    def _get_min_row_count(self) -> int:
        return self.rows if self.lengths is None else self.lengths.min()

    def _count_parameters(self) -> Tensor | int:
        """Return the parameter count of each fit. In a batch, a background of weight 0 does not count."""
        if (background := self.mixture.background) is None:
            return self.free_parameters
        return self.free_parameters - 2 * (background.weight == 0).to(self.discount.device)

    def _needs_autograd(self, x: Any) -> bool:
        inputs = (x, self.mixture.weights, self.mixture.means, self.mixture.variances)
        return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)

    def _score_with_autograd(self, method: Any, x: Any, source: Source) -> Tensor:
        """Apply `method` of `SphericalMixture` to all the rows at once, so that the result is differentiable."""
        with scoring.require_row_order(source, warn_only=method is SphericalMixture.log_prob):
            values = x if isinstance(x, Tensor) else torch.cat([block.values for block in source.iterate_blocks()], 1)
        values = values.to(source.output_device).reshape(*source.batch_shape, -1, source.dims).movedim(-2, 0)
        scores = method(self.mixture.matching(source.columns), values, missing=self.missing)
        return scores.movedim(0, len(source.batch_shape)).to(source.input_device)

    def __repr__(self) -> str:
        return format_fit(self)


class HardFit(Fit):
    """The `Fit` of `HardEM`. Its `history` is the classification likelihood, and it is no optimum of the mixture's."""
