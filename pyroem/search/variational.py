"""The start of a variational fit: its prior, and the components that are left after pruning."""

import functools

from pyroem.core import Parameters
from pyroem.core.components import compute_lower_median, compute_overall_moments
from pyroem.distributions import SphericalMixture
from pyroem.initialization import initialize_from_mixture, initialize_kmeans_plus_plus
from pyroem.model import MixtureModel, Prior
from pyroem.optimizers.solution import Solution, select_best_solution
from pyroem.problems import MixtureProblem, VariationalProblem
from pyroem.search.background import plan_starts
from pyroem.search.config import SearchContext
from pyroem.search.dense import draw_search_sample, run_guided_moves
from pyroem.search.driver import run_search, run_short_em
from pyroem.search.moves.pruning import Pruning, estimate_elbo_penalty, run_coarse_em
from pyroem.search.screening import screen_fits
from pyroem.search.starts import INITIALIZERS, start_by_search
from pyroem.search.subsampling import remove_constraints

_POINT_MASS_RATIO = 1e-6  # of the median variance: a component below this sets no scale for the prior
_MAX_CONCENTRATION = 0.1


def find_variational_start(
    problem: VariationalProblem, start: str | SphericalMixture, contexts: list[SearchContext]
) -> tuple[Prior, Parameters]:
    """The prior, which is the model's if it has one, and the best of one pruned start for each of `contexts`."""
    model = problem.model
    plain = MixtureProblem(MixtureModel(model.components, model.tied_variance, None, model.min_variance), problem.data)

    def initialize(context: SearchContext) -> Parameters:
        if isinstance(start, SphericalMixture):
            return initialize_from_mixture(plain, start)
        if start in INITIALIZERS:
            return INITIALIZERS[start](plain, context).parameters
        # The subsample has the rows of lowest likelihood, so that rare clusters have a component to keep.
        sample = remove_constraints(draw_search_sample(plain, context)[0])
        seeded = run_short_em(sample, initialize_kmeans_plus_plus(sample, context.rng), context.config, 2).parameters
        if screen_fits(sample, seeded, context._replace(rng=context.rng.spawn(1)[0])) is None:
            return seeded
        # Contamination takes the seeds that clusters need. A background starts one more component for it.
        plan = plan_starts(plain, "auto", (start_by_search, start_by_search), [context])
        return (plan.plain_starts or plan.background_starts)[0]

    def prune(parameters: Parameters, context: SearchContext) -> Solution:
        current = run_coarse_em(problem.resize_for(parameters), parameters)
        return run_search(
            problem, current, [Pruning()], context, context.config.max_attempt_count + 8 * model.components
        )

    def search(parameters: Parameters, context: SearchContext) -> Solution:
        pruned = prune(parameters, context)
        if start not in ("auto", "search") or (count := pruned.parameters.weights.shape[1]) == 1:
            return pruned
        sample = remove_constraints(draw_search_sample(plain.with_component_count(count), context)[0])
        current = run_short_em(sample, pruned.parameters, context.config)
        moved = run_guided_moves(sample, current, context).parameters
        gain = run_coarse_em(problem.resize_for(moved), moved).score - pruned.score
        return prune(moved, context) if gain > estimate_elbo_penalty(problem, count) else pruned

    starts = [initialize(context) for context in contexts]
    prior = model.prior or _estimate_weak_prior(run_short_em(plain, starts[0], contexts[0].config, 0))
    problem = problem.with_prior(prior)
    return prior, functools.reduce(select_best_solution, map(search, starts, contexts)).parameters


def _estimate_weak_prior(start: Solution) -> Prior:
    """A prior with sparse weights, whose means range over the data, and whose variances are worth two rows.

    Its scale is that of the narrowest supported component of `start`, so that it inflates no tight cluster.
    """
    weights, _, variances = start.parameters
    is_valid = start.diagnosis.is_supported & (variances > _POINT_MASS_RATIO * compute_lower_median(variances))
    centers, spreads = compute_overall_moments(start.parameters)
    center, spread = centers[0, 0], spreads.item()
    scale = float(variances[is_valid].min()) if is_valid.any() else spread / weights.size
    return Prior(center, scale / spread, 1.0, scale, min(_MAX_CONCENTRATION, 1 / weights.size))
