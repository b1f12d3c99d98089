"""`compare`: run several optimisers from the same initial parameters."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem import fitting
from pyroem.distributions import SphericalMixture
from pyroem.fitting import Fit, Step
from pyroem.fitting.config import spawn_generators
from pyroem.fitting.programs import ProgramFit
from pyroem.model import MixtureModel
from pyroem.model.evaluation import Program
from pyroem.optimizers import EM, GradientMAP, OnlineEM, Optimizer, as_optimizer, protocol
from pyroem.utils import checks
from pyroem.utils.formatting import format_table

# Runs that end this close have reached one optimum. Both are far above what a converged fit has left to gain.
_MAX_SHORTFALL, _MAX_SHORTFALL_PER_ROW = 0.1, 1e-5  # nats


@dataclass(frozen=True)
class Run:
    """One optimiser's fit from one start. `passes` and `seconds` have shape (steps + 1,), like `fit.history`.

    Attributes:
        score: the final log p(x, θ) less `fit.discount`, which ranks runs. For `HardEM` too it is that of the mixture.
    """

    fit: Fit
    passes: Tensor
    seconds: Tensor
    score: float


class Comparison(Mapping[str, Run]):
    """A mapping from optimiser name to its best `Run`. `repr` gives a table.

    Attributes:
        runs: each optimiser's runs, in the order of the starts.
    """

    def __init__(self, runs: dict[str, list[Run]]) -> None:
        self.runs = runs

    def __getitem__(self, name: str) -> Run:
        return max(self.runs[name], key=lambda run: run.score)

    def __iter__(self) -> Iterator[str]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def restarts(self) -> int:
        """The number of starts."""
        return len(next(iter(self.runs.values())))

    @property
    def shortfalls(self) -> dict[str, np.ndarray]:
        """The nats by which each run ends below the best of all, shape (restarts,). It is 0 at the same optimum."""
        best = max(self.values(), key=lambda run: run.score)
        tolerance = max(_MAX_SHORTFALL, _MAX_SHORTFALL_PER_ROW * best.fit.observations.item())
        gaps = {name: best.score - np.array([run.score for run in runs]) for name, runs in self.runs.items()}
        return {name: values * (values > tolerance) for name, values in gaps.items()}

    @property
    def table(self) -> list[dict[str, Any]]:
        """One dict per optimiser, as `pandas.DataFrame` takes them. `successes` reach the best optimum."""
        return [
            {
                "optimizer": name,
                "best_score": self[name].score,
                "successes": int((shortfalls == 0).sum()),
                "median_shortfall": float(np.median(shortfalls)),
                "median_passes": float(np.median([run.fit.passes for run in self.runs[name]])),
                "median_seconds": float(np.median([run.seconds[-1].item() for run in self.runs[name]])),
            }
            for name, shortfalls in self.shortfalls.items()
        ]

    def plot(self, ax: Any = None, against: str = "passes") -> Any:
        """`pyroem.plot.curves` for one start, and `pyroem.plot.restarts` for several."""
        from pyroem import plot  # deferred, because importing matplotlib is slow

        return (plot.curves if self.restarts == 1 else plot.restarts)(self, ax, against=against)

    def __repr__(self) -> str:
        if self.restarts > 1:
            header = (
                "optimiser",
                "best score",
                "reaches the best",
                "median shortfall",
                "median passes",
                "median seconds",
            )
            formats = "{}", "{:,.3f}", f"{{}}/{self.restarts}", "{:,.1f}", "{:,.0f}", "{:.3f}"
            return format_table(header, [tuple(map(str.format, formats, row.values())) for row in self.table])
        table_rows = [
            (
                name,
                f"{run.fit.history[-1]:,.3f}",
                run.fit.steps,
                run.fit.passes,
                f"{run.seconds[-1]:.3f}",
                run.fit.status,
            )
            for name, run in self.items()
        ]
        text = format_table(("optimiser", "objective", "steps", "passes", "seconds", "status"), table_rows)
        shortfalls = [values.item() for name, values in self.shortfalls.items() if self[name].fit.converged]
        if len(shortfalls) > 1 and np.ptp(shortfalls) > _MAX_SHORTFALL:
            text += (
                f"\nThe optimisers converged to different local optima, {np.ptp(shortfalls):,.1f} nats apart. "
                "One start does not rank them: pass restarts=20."
            )
        return text


def compare(
    x: Any,
    model: MixtureModel | int | Program,
    optimizers: Mapping[str, Optimizer] | Sequence[Optimizer] | None = None,
    *,
    start: str | SphericalMixture = "auto",
    restarts: int = 1,
    seed: int | None = None,
    **options: Any,
) -> Comparison:
    """Fit with each optimiser from the same initial parameters, by default from k-means++.

    Args:
        x, model, start, seed: as in `fit`.
        restarts: the number of starts. Every optimiser runs from each.
        optimizers: a dict by name, or a list. By default `EM()` and `GradientMAP()`. For `OnlineEM` and
            `MinibatchSVI`, the history is recomputed exactly on all rows.
        options: `sample_weight`, `labels`, `missing`, `device` or `progress`, as in `fit`.

    Times exclude initialisation, data validation, and one-time imports and compilation.
    """
    supported_options = {"sample_weight", "labels", "missing", "device", "progress"}
    if unsupported_options := options.keys() - supported_options:
        raise TypeError(
            f"compare does not accept {', '.join(sorted(unsupported_options))}. "
            f"Its options are {', '.join(sorted(supported_options))}."
        )
    named_optimizers = _name_optimizers([EM(), GradientMAP()] if optimizers is None else optimizers)
    if any(protocol.is_variational(optimizer) for optimizer in named_optimizers.values()):
        raise ValueError("optimizers must share one objective, but VariationalEM maximises the ELBO. Remove it.")
    checks.validate_integer("restarts", restarts, 1, checks.MAX_RESTARTS)
    if not isinstance(start, str):
        checks.require_single_start(restarts)
    seeds = (
        [seed, *(int(rng.integers(2**62)) for rng in spawn_generators(seed, restarts - 1))] if restarts > 1 else [seed]
    )
    with checks.suppress_warnings():
        initializer = "kmeans++" if isinstance(start, str) and start == "auto" else start
        fits = (fitting.fit(x, model, GradientMAP(max_iter=0), start=initializer, seed=s, **options) for s in seeds)
        starts = [fit.values if isinstance(fit, ProgramFit) else fit.mixture for fit in fits]
        options["seed"] = seed or 0  # makes an online fit's sample reproducible
        for optimizer in named_optimizers.values():  # warm-up, so that no timed run includes an import
            warm_up_optimizer = optimizer if isinstance(optimizer, OnlineEM) else _SingleStepOptimizer(optimizer)
            fitting.fit(x, model, warm_up_optimizer, start=starts[0], **options)
    # Some of many starts collapse, which their scores show.
    with checks.suppress_warnings(checks.CollapseWarning) if restarts > 1 else contextlib.nullcontext():
        runs = {
            name: [_time_fit(x, model, optimizer, parameters, options) for parameters in starts]
            for name, optimizer in named_optimizers.items()
        }
    return Comparison(runs)


class _SingleStepOptimizer:
    """Limits an optimiser to one step."""

    max_iter, tol = 1, 0.0

    def __init__(self, optimizer: Optimizer) -> None:
        self.init, self.step, self.is_hard = optimizer.init, optimizer.step, protocol.is_hard(optimizer)


def _name_optimizers(optimizers: Mapping[str, Optimizer] | Sequence[Optimizer]) -> dict[str, Optimizer]:
    """Validate `optimizers`. Those of a sequence are named by class, with a number if the class repeats."""
    if not optimizers:
        raise ValueError(f"optimizers must contain at least one optimiser, not {optimizers!r}")
    if isinstance(optimizers, Mapping):
        return {
            name: optimizer if isinstance(optimizer, OnlineEM) else as_optimizer(optimizer)
            for name, optimizer in optimizers.items()
        }
    class_names = [type(optimizer).__name__ for optimizer in optimizers]
    names = [
        name if class_names.count(name) == 1 else f"{name} {class_names[: index + 1].count(name)}"
        for index, name in enumerate(class_names)
    ]
    return _name_optimizers(dict(zip(names, optimizers, strict=True)))


def _time_fit(x: Any, model: Any, optimizer: Optimizer, initial_parameters: Any, options: dict[str, Any]) -> Run:
    """Fit with `optimizer`, recording the pass count and elapsed time at each step."""
    records: list[tuple[int, float]] = []
    online_steps: list[Step] = []

    def record_step(step: Step) -> None:
        records.append((step.passes, time.perf_counter()))
        if isinstance(optimizer, OnlineEM):
            online_steps.append(step)

    start_time = time.perf_counter()
    result = fitting.fit(x, model, optimizer, start=initial_parameters, callback=record_step, **options)
    pass_counts, timestamps = torch.tensor(records, dtype=torch.float64, device="cpu").T

    def evaluate(mixture: Any) -> Fit:
        with checks.suppress_warnings():
            return fitting.fit(x, model, EM(0, 0), start=mixture, **options)

    if not online_steps:
        scored = evaluate(result.mixture) if protocol.is_hard(optimizer) else result
        return Run(
            result, pass_counts.long(), timestamps - timestamps[0], (scored.history[-1] - scored.discount).item()
        )

    # An online fit's history is an estimate that begins after the warm-up fit, so evaluate each step on all rows.
    evaluations = [evaluate(mixture) for mixture in (initial_parameters, *(step.mixture for step in online_steps))]
    history = torch.cat([fit.history for fit in evaluations])
    result = replace(result, history=history, log_likelihood=evaluations[-1].log_likelihood)
    pass_fractions = pass_counts.new_tensor([0, *(step.rows / result.rows for step in online_steps)])
    seconds = torch.cat([timestamps.new_zeros(1), timestamps - start_time])
    return Run(result, pass_fractions, seconds, (history[-1] - evaluations[-1].discount).item())
