"""The configuration and the results of an experiment."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyroem.distributions import SphericalMixture
from pyroem.utils import checks
from pyroem.utils.formatting import format_table


@dataclass(frozen=True)
class Setting:
    """An experiment's configuration: a true mixture with equal weights, and the sampling parameters.

    Each mean lies on a separate coordinate axis. If `dims` < `components`, all lie on one line.

    Args:
        separation: the distance between neighbouring means, in σ. See `separation_for`.
        sigma_ratio: the ratio of the last component's σ to the first's.
        guess_error: the distance of each initial mean from the true mean, in σ.
    """

    components: int = 2
    dims: int = 50
    rows: int = 2000
    separation: float = 4.0
    sigma: float = 1.0
    sigma_ratio: float = 1.0
    guess_error: float = 2.0
    trials: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        min_values = {"components": 2, "dims": 1, "rows": self.components, "trials": 1, "seed": 0}
        for name, min_value in min_values.items():
            checks.validate_integer(name, getattr(self, name), min_value)
        for name in ("separation", "sigma", "sigma_ratio", "guess_error"):
            checks.validate_positive(name, getattr(self, name), allow_zero=name == "guess_error")

    def truth(self) -> SphericalMixture:
        """Return the true mixture, in float64, with means of shape (components, dims)."""
        indices = torch.arange(self.components, dtype=torch.float64, device="cpu")
        axes = torch.eye(self.components, self.dims, dtype=torch.float64, device="cpu")
        means = axes / math.sqrt(2) if self.dims >= self.components else (indices - indices.mean()).outer(axes[0])
        scales = self.sigma * self.sigma_ratio ** (indices / indices[-1])
        weights = torch.ones_like(indices) / self.components
        return SphericalMixture(weights, means * self.separation * self.sigma, scales**2)

    def samples(self) -> Iterator[tuple[Tensor, Tensor, torch.Generator]]:
        """Yield each trial's rows, their true component labels, and a generator for any further sampling."""
        truth, generator = self.truth(), torch.Generator().manual_seed(self.seed)
        return ((*truth.sample_with_components((self.rows,), generator), generator) for _ in range(self.trials))


def separation_for(overlap: float) -> float:
    """Return the Δ/σ at which two equal components have the Bayes error rate `overlap` = Φ(−Δ/2σ)."""
    if not 0 < overlap < 0.5:
        raise ValueError(f"overlap must be strictly between 0 and 0.5, not {overlap}")
    return -2 * statistics.NormalDist().inv_cdf(overlap)


class Findings(Mapping[str, Tensor]):
    """Measurements by name, each of shape (trials,). `repr` shows their means and standard errors."""

    def __init__(self, trials: Iterable[Mapping[str, Any]]) -> None:
        trials = list(trials)
        self._values = {
            name: torch.tensor([float(trial[name]) for trial in trials], dtype=torch.float64, device="cpu")
            for name in trials[0]
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def mean(self, name: str) -> float:
        """Return the mean of the measurement `name` over the trials."""
        return float(self[name].mean())

    def standard_error(self, name: str) -> float:
        """Return the standard error of `mean(name)`."""
        trial_count = len(self[name])
        return float(self[name].std()) / math.sqrt(trial_count) if trial_count > 1 else math.nan

    def __repr__(self) -> str:
        table_rows = [(name, f"{self.mean(name):.4g}", f"{self.standard_error(name):.2g}") for name in self]
        return format_table(("", "mean", "standard error"), table_rows)


def vary(
    experiment: Callable[[Setting], Findings], setting: Setting, name: str, values: Iterable[Any]
) -> dict[Any, Findings]:
    """Run `experiment` once for each of `values`, assigned to the field `name` of `setting`."""
    return {value: experiment(dataclasses.replace(setting, **{name: value})) for value in values}
