"""`select`: how many components."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from pyroem.core import Parameters
from pyroem.data import open_source
from pyroem.diagnostics import estimate_location_scale
from pyroem.fitting import Fit
from pyroem.fitting.config import FitConfig, spawn_generators
from pyroem.fitting.pipeline import emit_warnings, optimize, solve
from pyroem.fitting.program_arguments import bind_program
from pyroem.fitting.programs import ProgramFit, build_program_fit
from pyroem.model import MixtureModel, Prior
from pyroem.model.evaluation import Program
from pyroem.optimizers import EM, Solution
from pyroem.problems.mixture import MixtureProblem, require_counts
from pyroem.search import SearchConfig, SearchContext
from pyroem.search.dense import draw_search_sample
from pyroem.search.moves.resize import duplicate_clusters
from pyroem.search.sweep import sweep_component_counts, sweep_with_background
from pyroem.utils import checks
from pyroem.utils.arrays import disable_autograd_and_autocast
from pyroem.utils.formatting import format_table

CRITERIA = ("bic", "aic", "icl")
_MAX_EXCESS = 12.0  # a fit whose criterion is this near the best is run to convergence
_ROUGH_STEP_COUNT = 3  # on all the rows, for a start that was found on a subsample


@dataclass(frozen=True, repr=False)
class Selection:
    """What `select` returns. It prints as a table.

    Attributes:
        best: the fit with the lowest score, fully converged. A score is the criterion of the bounded
            log-likelihood, which gives a spike little for being narrow.
        fits: every fit, by number of components. Those far from the best get only a few steps of EM.
            If they have not converged, they print as "rough" and their criteria are upper bounds.
        component_counts: the number of components of each of `fits`.
        at_edge: whether the best is the largest K tried, or the smallest and above 1.
    """

    best: Fit | ProgramFit
    fits: tuple[Fit | ProgramFit, ...]
    criterion: str
    at_edge: bool
    component_counts: tuple[int, ...]

    @property
    def table(self) -> list[dict[str, Any]]:
        """One dict per fit, as `pandas.DataFrame` takes them."""
        return [
            {
                "components": count,
                **({"tied_variance": fit.model.tied_variance} if isinstance(fit, Fit) else {}),
                **{name: float(getattr(fit, name)) for name in ("log_likelihood", *CRITERIA)},
                "score": _compute_score(fit, self.criterion),
                "converged": fit.converged,
                "collapsed": bool(fit.collapsed.any()),
                **({"background": fit.model.background} if isinstance(fit, Fit) else {}),
            }
            for count, fit in zip(self.component_counts, self.fits, strict=True)
        ]

    def plot(self, ax: Any = None) -> Any:
        """See `pyroem.plot.selection`."""
        from pyroem import plot  # matplotlib takes long to load

        return plot.selection(self, ax)

    def __repr__(self) -> str:
        def format_row(fit: Fit | ProgramFit, entry: dict[str, Any]) -> tuple[Any, ...]:
            figures = [f"{entry[name]:,.1f}" for name in ("log_likelihood", *CRITERIA, "score")]
            notes = entry | {"rough": not entry["converged"], "best": fit is self.best}
            note = ", ".join(filter(notes.get, ("background", "collapsed", "rough", "best")))
            kind = ["tied" if entry["tied_variance"] else "separate"] if "tied_variance" in entry else []
            return entry["components"], *kind, *figures, note

        titles = "K", *["variances"] * isinstance(self.best, Fit), "log-likelihood", "BIC", "AIC", "ICL", "score", ""
        text = format_table(titles, map(format_row, self.fits, self.table))
        text += f"\nscore: the {self.criterion.upper()} plus a penalty for near-singular components. Lower is better."
        if not all(fit.converged for fit in self.fits):
            text += "\nrough: too far from the best to be run to convergence."
        return text + "\nThe best K is at the edge of the range: try beyond it." * self.at_edge


def select(
    x: Any,
    components: Iterable[int],
    *,
    program: Callable[[int], Program] | None = None,
    criterion: str = "bic",
    tied_variance: bool | Literal["both"] = False,
    prior: Prior | None = None,
    min_variance: float | None = None,
    background: bool | Literal["auto"] = "auto",
    sample_weight: Any = None,
    missing: str = "raise",
    device: torch.device | str | None = None,
    seed: int | None = None,
) -> Selection:
    """Fit each number of components by EM, starting from its neighbours, and pick the best.

    Args:
        components: the numbers to try, such as `range(1, 21)`.
        program: a function that takes a number of components, and returns a Pyro program. Each is fitted as by `fit`.
        criterion: "bic", "aic" or "icl".
        tied_variance: False, True, or "both" to try the two side by side.

    The other arguments are those of `MixtureModel` and `fit`.

    Raises:
        ValueError: if every component of the best fit has collapsed.

    Warns:
        EdgeWarning: if the best K is at the edge of the range.
        CollapseWarning: if the best fit has a collapsed component.
    """
    checks.validate_choice("criterion", criterion, CRITERIA)
    sizes = checks.validate_component_counts(components)
    if program is not None:
        is_used = {"tied_variance": tied_variance, "background": background != "auto", "missing": missing != "raise"}
        optional = {"prior": prior, "min_variance": min_variance, "sample_weight": sample_weight}
        if conflicts := [*filter(is_used.get, is_used), *(name for name in optional if optional[name] is not None)]:
            raise ValueError(f"program does not combine with {', '.join(conflicts)}. Write that into the program.")
        return _choose_best([_fit_program(x, program, size, criterion, device, seed) for size in sizes], criterion)
    models = [
        MixtureModel(sizes[-1], tied, prior, min_variance, background=background)
        for tied in ((False, True) if tied_variance == "both" else (tied_variance,))
    ]
    source = open_source(x, sample_weight, missing=missing, device=device)
    largest = MixtureProblem.from_source(models[0], source)
    require_counts(
        "select", largest.data.total_weight, largest.data.row_count, largest.model.free_parameters(source.dims)
    )
    context = SearchContext(SearchConfig(), spawn_generators(seed, 1)[0], has_dense_background=background is True)

    def run_fit(problem: MixtureProblem, start: Parameters, config: FitConfig) -> _Entry:
        with disable_autograd_and_autocast(source.device):
            solution = optimize(problem, [start], config, [context])
        fit = Fit.of(problem, solution)
        return _Entry(problem, solution, fit, _compute_score(fit, criterion), fit.model.components)

    entries = []
    for model in models:
        with disable_autograd_and_autocast(source.device):
            plain = largest.with_model(model.with_background(False))
            sample, _ = draw_search_sample(plain, context)
            starts = _find_starts(plain, sample, sizes, model.background, criterion, context)
        step_count = 1 if sample.data.row_count == largest.data.row_count else _ROUGH_STEP_COUNT
        rough_config = FitConfig(EM(step_count, accelerate=False), start="kmeans++")
        entries += [run_fit(problem, start, rough_config) for problem, start in starts]

    # Convergence can change the order, so the next candidate is chosen anew each time.
    pending, best_score, config = set(range(len(entries))), math.inf, FitConfig(EM())
    while pending and entries[index := min(pending, key=lambda i: entries[i].score)].score <= best_score + _MAX_EXCESS:
        entries[index] = run_fit(entries[index].problem, entries[index].solution.parameters, config)
        best_score = min(best_score, entries[index].score)
        pending.remove(index)

    # K components can represent any mixture of fewer, so a fit below its predecessor restarts from that.
    for index in range(1, len(entries)):
        smaller, larger = entries[index - 1], entries[index]
        is_nested = index % len(sizes) and smaller.problem.has_background == larger.problem.has_background
        is_lower = larger.solution.history[0, -1] < smaller.solution.history[0, -1] and larger.score > best_score
        if is_nested and is_lower and not smaller.fit.collapsed.any():
            start = duplicate_clusters(larger.problem, smaller.solution.parameters)
            entries[index] = run_fit(larger.problem, start, rough_config if index in pending else config)

    return _choose_best(entries, criterion)


def _fit_program(
    x: Any, build_program: Callable[[int], Program], size: int, criterion: str, device: Any, seed: int | None
) -> "_Entry":
    hint = "program must take a number of components and return a Pyro program"
    if not callable(build_program) or not callable(program := build_program(size)):
        raise TypeError(f"{hint}, as lambda k: functools.partial(model, k=k) does, but is {build_program!r}")
    (rng,) = spawn_generators(seed, 1)
    problem, solution = solve(bind_program(program, x, device, rng), FitConfig(EM()), [rng])
    fit = build_program_fit(problem, solution, x)
    return _Entry(problem, solution, fit, _compute_score(fit, criterion), size)


def _choose_best(entries: list["_Entry"], criterion: str) -> Selection:
    """Return the selection of the entry with the lowest score, and emit that fit's warnings."""
    problem, solution, best, _, size = min(entries, key=lambda entry: entry.score)
    if best.collapsed.all():
        raise ValueError(
            "Every fit has a collapsed component: the data have too few distinct rows for these numbers of "
            "components. Try fewer, or pass min_variance or a Prior."
        )
    emit_warnings(problem, solution, FitConfig(EM()))
    sizes, fits = zip(*sorted(((e.size, e.fit) for e in entries), key=lambda pair: pair[0]), strict=True)
    at_edge = sizes[0] < sizes[-1] and (size == sizes[-1] or size == sizes[0] > 1)
    if at_edge:
        checks.warn(
            f"The best K, {size}, is at the edge of the range: a better one may lie beyond it.", checks.EdgeWarning
        )
    return Selection(best, fits, criterion, at_edge, sizes)


class _Entry(NamedTuple):
    problem: Any  # a `MixtureProblem` or a `ProgramProblem`
    solution: Solution[Any, Any]
    fit: Fit | ProgramFit
    score: float
    size: int  # the number of components


def _compute_score(fit: Fit | ProgramFit, criterion: str) -> float:
    """The criterion of the penalised log-likelihood. That of a collapsed fit is penalised already."""
    return float(getattr(fit, criterion) + 2 * fit.discount * ~fit.collapsed.any())


def _find_starts(
    problem: MixtureProblem,
    sample: MixtureProblem,
    sizes: list[int],
    background: bool | str,
    criterion: str,
    context: SearchContext,
) -> list[tuple[MixtureProblem, Parameters]]:
    """For each size, the problem with or without a background and its start, found on the rows of `sample`."""

    def penalize(size: int) -> float:
        per_parameter = 1 if criterion == "aic" else math.log(problem.data.total_weight.item()) / 2
        return per_parameter * problem.model.resized(size).free_parameters(problem.data.dims)

    if background is True:
        problem = problem.with_background(estimate_location_scale(problem.data))
        sample = sample.with_background(problem.anchor)
    solutions = sweep_component_counts(sample, sizes, penalize, context)
    starts = {size: (problem.with_component_count(size), solutions[size].parameters) for size in sizes}
    if background == "auto":
        best = solutions[max(sizes, key=lambda size: solutions[size].score.item() - penalize(size))]
        anchor, candidates = sweep_with_background(problem, sample, solutions, best, penalize, context)
        for size, parameters in candidates.items():
            starts[size] = problem.with_background(anchor).with_component_count(size), parameters
    return list(starts.values())
