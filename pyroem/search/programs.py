"""The search for a program's start: many initial responsibilities, refined as one batch and ranked by the score."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.initialization import programs as initializers
from pyroem.initialization.programs import MixtureFitter, PlainStart, weight_responsibilities
from pyroem.optimizers import newton
from pyroem.problems import Position, ProgramProblem
from pyroem.programs.binding import get_tensors
from pyroem.programs.density import Density
from pyroem.programs.terms import SphericalTerm, Term
from pyroem.utils import batches
from pyroem.utils.arrays import to_numpy

# Tuned on the programs of benchmarks/programs.py, so that each reaches its optimum in 19 of 20 seeds or more.
_RANDOM_START_COUNT, _MIN_RANDOM_START_COUNT = 15, 8  # the first is for each component after the first
_STARTS_PER_RESTART = 1
_MAX_SEARCH_ELEMENT_COUNT = 2**16  # in one run for all the random starts
_Q_STEP_COUNT, _Q_TOLERANCE = 100, 5e-3  # the tolerance is in nats per row
_SCREENING_STEP_COUNT, _FINAL_STEP_COUNT = 15, 100
_STARTS_PER_FINALIST = 4
_MIN_GAIN = 0.01  # nats per step, below which a candidate has converged
_MIN_ROUND_GAIN = 0.5  # nats, from which a round of swaps is progress
_MAX_ROUND_COUNT = 6


class Candidate(NamedTuple):
    position: Position  # of one copy
    score: float


def needs_random_starts(problem: ProgramProblem, terms: list[Term]) -> bool:
    """Whether the plain search may not suit the components.

    It is made for spherical Gaussians that all rows share. Other shared continuous components are left to it only if
    random starts would cost several fits.
    """
    is_large = problem.element_count * _MIN_RANDOM_START_COUNT > _MAX_SEARCH_ELEMENT_COUNT
    return not all(
        term.component_count == 1
        or (term.has_shared_components and term.is_continuous and (is_large or isinstance(term, SphericalTerm)))
        for term in terms
    )


def maximize_q(
    problem: ProgramProblem, density: Density, responsibilities: list[list[Tensor]], start: Position
) -> Position:
    """Return a position for each entry of `responsibilities`, by ascent from the one position `start`."""
    q = problem.with_responsibilities(density, responsibilities)
    starts = batches.take(start, np.zeros(len(responsibilities), int))
    return newton.ascend(q, starts, _Q_STEP_COUNT, _Q_TOLERANCE * problem.data.total_weight.item()).parameters


def start_from_plain_fits(problem: ProgramProblem, density: Density, starts: Iterable[PlainStart]) -> Position:
    """Return the best position that `starts` lead to. It stops at the first one that reaches its target."""
    best, best_objective = problem.initial_position, -np.inf
    for responsibilities, target in starts:
        position, objective, statistics, *_ = problem.evaluate(
            maximize_q(problem, density, [responsibilities], problem.initial_position)
        )
        assert statistics is not None
        if objective > best_objective:
            best, best_objective = position, objective.item()
        if objective > -np.inf and statistics.log_likelihood > target:
            break
    return best


def search_program(problem: ProgramProblem, fit_mixture: MixtureFitter, rngs: list[np.random.Generator]) -> Position:
    """Return the best position found. Each generator after the first adds starts to the same batch."""
    density, rng = problem.compute_density(problem.initial_position), rngs[0]
    terms = density.terms
    max_count = _RANDOM_START_COUNT * min(max(term.component_count for term in terms) - 1, 3)
    start_count = int(np.clip(_MAX_SEARCH_ELEMENT_COUNT // problem.element_count, _MIN_RANDOM_START_COUNT, max_count))
    subset_size = 1 + len(problem.bound.is_bounded) // sum(t.component_count * t.rows.shape[-1] for t in terms)
    features = [_list_features(problem, term) for term in terms]

    def draw_start(index: int, rng: np.random.Generator) -> list[Tensor]:
        def draw(term: Term, features: np.ndarray) -> np.ndarray:
            if index % 3 == 0:
                return initializers.draw_subsets(term, subset_size, rng)
            return (
                initializers.draw_quantiles(term, features, rng)
                if index % 3 == 1
                else initializers.draw_partition(term, rng)
            )

        return [
            weight_responsibilities(term, draw(term, columns)) for term, columns in zip(terms, features, strict=True)
        ]

    plain_starts = initializers.iterate_plain_starts(terms, fit_mixture, rng, has_random_orders=False)
    starts = [start.responsibilities for start in plain_starts]
    starts += [draw_start(index, rng) for index in range(start_count)]
    starts += [draw_start(index, other) for index, other in enumerate(rngs[1:] * _STARTS_PER_RESTART)]
    if problem.bound.labels is not None:  # from the labelled rows alone
        starts.append([weight_responsibilities(term, torch.zeros_like(term.log_joint)) for term in terms])
    positions = maximize_q(problem, density, starts, problem.initial_position)
    best = select_best_candidate(problem, batches.concatenate([positions, problem.initial_position]))

    # With more components, few starts are right in all of them, so the best one is changed a part at a time.
    for _ in range(_MAX_ROUND_COUNT * any(term.component_count > 2 for term in terms)):
        density = problem.compute_density(best.position)
        swaps = [_draw_swap(density.terms, features, subset_size, rng) for _ in range(start_count)]
        previous, best = (
            best,
            select_best_candidate(problem, maximize_q(problem, density, swaps, problem.initial_position), best),
        )
        if not best.score > previous.score + _MIN_ROUND_GAIN:
            break
    return best.position


def select_best_candidate(problem: ProgramProblem, starts: Position, incumbent: Candidate | None = None) -> Candidate:
    """Refine `starts` by EM, and return the one with the highest penalised score, or `incumbent` if that is better."""
    screened = newton.ascend(problem.with_copies(len(starts.coordinates)), starts, _SCREENING_STEP_COUNT, _MIN_GAIN)
    finalists = _rank_candidates(
        problem, screened.parameters, screened.objective, len(screened.objective) // _STARTS_PER_FINALIST + 1
    )
    starts = batches.concatenate([finalist.position for finalist in finalists])
    refined = newton.ascend(problem.with_copies(len(finalists)), starts, _FINAL_STEP_COUNT, _MIN_GAIN)
    (best,) = _rank_candidates(problem, refined.parameters, refined.objective, 1)
    return best if incumbent is None or best.score > incumbent.score else incumbent


def _rank_candidates(
    problem: ProgramProblem, positions: Position, objectives: np.ndarray, count: int
) -> list[Candidate]:
    """Return the `count` best. A penalty is never negative, so the worse candidates need no diagnosis."""
    ranked: list[Candidate] = []
    for index in np.argsort(-objectives, kind="stable"):
        if len(ranked) >= count and ranked[count - 1].score >= objectives[index]:
            break
        position = batches.take(positions, [index])
        # Where there is no maximum, the objective shows only how many steps were taken.
        has_score = objectives[index] > -np.inf and problem.find_unbounded_variable(position) is None
        score = problem.compute_score(objectives[[index]], problem.diagnose(position)).item() if has_score else -np.inf
        ranked = sorted([*ranked, Candidate(position, score)], key=lambda candidate: -candidate.score)
    return ranked[:count]


def _draw_swap(
    terms: list[Term], features: list[np.ndarray], subset_size: int, rng: np.random.Generator
) -> list[Tensor]:
    """Remove a random component of each term, and give its index to a part of another's rows or to a few rows."""
    responsibilities = []
    for term, columns in zip(terms, features, strict=True):
        log_joint = term.log_joint.reshape(term.component_count, -1).clone()
        if term.component_count > 2:
            removed, source = rng.choice(term.component_count, 2, replace=False)
            log_joint[removed] = -torch.inf
        values = to_numpy(log_joint.softmax(0).nan_to_num(0).double())
        if term.component_count > 2:
            values[removed] = values[source] * initializers.draw_part(values[source], columns, subset_size, rng)
            values[source] -= values[removed]
        responsibilities.append(weight_responsibilities(term, values))
    return responsibilities


def _list_features(problem: ProgramProblem, term: Term) -> np.ndarray:
    """(R, F) the term's values, and the columns of x with as many rows, which may be covariates."""
    row_count = term.row_weights.numel()
    tensors = [term.rows, *(tensor for tensor in get_tensors(problem.bound.x) if tensor.shape[:1] == (row_count,))]
    return np.nan_to_num(np.concatenate([to_numpy(tensor.double().reshape(row_count, -1)) for tensor in tensors], 1))
