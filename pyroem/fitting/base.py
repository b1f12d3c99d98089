"""`BaseFit`: what the results of the plain model and of a program have in common."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.problems.mixture import require_counts
from pyroem.programs import Guide
from pyroem.programs.latents import LatentVariable


@dataclass(frozen=True, eq=False, repr=False)
class BaseFit(ABC):
    """The optimisation history and the information criteria of a `Fit` or a `ProgramFit`.

    Attributes:
        log_likelihood: at the fitted values, summed over rows, in float64.
        history: shape (steps + 1,), the objective log p(x, θ) at the initial parameters and after each step. In a
            batch, a fit that has stopped repeats its last value.
        status: "converged", "max_iter" or "failed"; in a batch, nested lists of them.
        collapsed: shape (K,), whether each component is empty or has collapsed onto a few rows.
        discount: the degeneracy penalty in nats, which the penalised log-likelihood subtracts for variances that are
            smaller than the rows support.
        grid: the detected quantisation step of the rows, or 0.
        passes: the number of passes over the data, including initialisation. A pass over a subsample counts as the
            fraction of the rows that it reads.
        observations: the number of rows, or the sum of their weights.
        entropy: −Σ log max r over the responsibilities r, which measures the uncertainty of the assignments.
        rows: the number of rows; for a list of data sets, the maximum.
    """

    log_likelihood: Tensor
    history: Tensor
    status: Any
    collapsed: Tensor
    discount: Tensor
    grid: Tensor
    passes: int
    observations: Tensor
    entropy: Tensor
    rows: int

    @property
    @abstractmethod
    def values(self) -> dict[str, Tensor]:
        """Each latent site and `pyro.param` by name, for `poutine.condition` or `init_to_value`."""

    @property
    @abstractmethod
    def unknowns(self) -> dict[str, LatentVariable]:
        """The latent sites, with their supports."""

    @property
    @abstractmethod
    def free_parameters(self) -> int:
        """The number of free parameters."""

    @functools.cached_property
    def guide(self) -> Guide:
        """A point mass at `values`, for `Predictive`, `infer_discrete` and further SVI."""
        return Guide(self.unknowns, self.values)

    @property
    def converged(self) -> Any:
        """Whether `status` is "converged": a bool, or in a batch a boolean tensor."""
        is_converged = np.asarray(self.status) == "converged"
        return torch.from_numpy(is_converged).to(self.collapsed.device) if is_converged.ndim else bool(is_converged)

    @property
    def steps(self) -> int:
        """The number of optimiser steps; in a batch, the maximum."""
        return self.history.shape[-1] - 1

    @property
    def bic(self) -> Tensor:
        """−2·log-likelihood + parameters·log(observations). Lower is better.

        In `bic`, `aic` and `icl`, a collapsed fit has `discount` subtracted from its log-likelihood.
        """
        return self._compute_criterion("BIC", self.observations.log())

    @property
    def aic(self) -> Tensor:
        """−2·log-likelihood + 2·parameters. Lower is better."""
        return self._compute_criterion("AIC", 2)

    @property
    def icl(self) -> Tensor:
        """BIC + 2·entropy, which favours components that do not overlap. Lower is better."""
        return self.bic + 2 * self.entropy

    def _compute_criterion(self, name: str, parameter_penalty: Tensor | float) -> Tensor:
        require_counts(name, self.observations, self._get_min_row_count(), self.free_parameters)
        log_likelihood = self.log_likelihood - self.discount * self.collapsed.any(-1)
        return parameter_penalty * self._count_parameters() - 2 * log_likelihood

    def _get_min_row_count(self) -> int:
        return self.rows

    def _count_parameters(self) -> Tensor | int:
        return self.free_parameters
