"""Which data sets get a background, where the model leaves that open, and the starts of both kinds of fit."""

from typing import NamedTuple

import numpy as np

from pyroem.core import Parameters
from pyroem.diagnostics import RobustLocationScale, estimate_location_scale
from pyroem.diagnostics.outliers import detect_outliers
from pyroem.distributions import SphericalMixture
from pyroem.initialization import anchor_background, append_background, initialize_from_mixture
from pyroem.problems import MixtureProblem
from pyroem.search.config import SearchContext
from pyroem.search.contamination import prefers_background
from pyroem.search.dense import draw_search_sample
from pyroem.search.driver import run_short_em
from pyroem.search.screening import screen_fits
from pyroem.search.starts import Initializer, Start, get_reference_initializer, start_by_search
from pyroem.search.subsampling import draw_sample_with_rare_rows, remove_overrides
from pyroem.utils import batches


class Plan(NamedTuple):
    """The starts of a fit, one for each restart."""

    plain_starts: list[Parameters]  # of all the data sets; empty if every one gets a background
    anchor: RobustLocationScale | None = None  # of all the data sets, if any gets a background
    background_index: np.ndarray = np.zeros(0, int)  # those that do
    background_starts: list[Parameters] = []  # noqa: RUF012
    is_dense: bool = False  # see `SearchContext.has_dense_background`


def plan_starts(
    problem: MixtureProblem,
    background: bool | str,
    initializers: tuple[Initializer, Initializer],
    contexts: list[SearchContext],
) -> Plan:
    """A start for each of `contexts`. The first initialiser is for fits without a background, and the second with."""
    (initialize, initialize_with_background), size = initializers, problem.data.batch_size
    if background is True:
        problem = problem.with_background(estimate_location_scale(problem.data))
        starts = [initialize_with_background(problem, c._replace(has_dense_background=True)) for c in contexts]
        return Plan([], problem.anchor, np.arange(size), [start.parameters for start in starts])

    first, plan, reference = initialize(problem, contexts[0]), Plan([]), get_reference_initializer(problem)
    reference = start_by_search if initialize is start_by_search else reference
    # A subclass's own program may know nothing of a background.
    if background == "auto" and not problem.model.has_own_program():
        # A separate generator leaves the plain fit the same as with background=False.
        context = contexts[0]._replace(rng=contexts[0].rng.spawn(1)[0])
        screened = first
        if initialize is not initialize_with_background:  # clutter among the clusters shows only after some steps
            screened = first._replace(
                parameters=run_short_em(remove_overrides(first.sample), first.parameters, context.config).parameters
            )
        plan = _plan_background(problem, screened, initialize is reference, reference, context)
    if len(plan.background_index) < size:
        plan = plan._replace(
            plain_starts=[first.parameters, *(initialize(problem, c).parameters for c in contexts[1:])]
        )
    if plan.anchor is None:
        return plan
    subset = problem.with_background(plan.anchor).extract_datasets(plan.background_index)
    starts_so_far = plan.background_starts * (initialize_with_background is reference)
    contexts = [context._replace(has_dense_background=plan.is_dense) for context in contexts]
    others = [initialize_with_background(subset, context).parameters for context in contexts[len(starts_so_far) :]]
    return plan._replace(background_starts=starts_so_far + others)


def plan_from_mixture(
    problem: MixtureProblem, background: bool | str, mixture: SphericalMixture, context: SearchContext
) -> Plan:
    """The user's own start, whose background decides "auto"."""
    plain, needs_background = (
        initialize_from_mixture(problem, mixture),
        np.full(problem.data.batch_size, background is True),
    )
    if background == "auto" and mixture.background is not None:
        needs_background |= mixture.background.weight.numpy(force=True).ravel() > 0
    if not needs_background.any():
        return Plan([plain])
    problem, index = anchor_background(problem, mixture), np.flatnonzero(needs_background)
    if mixture.background is None:
        sample, _ = draw_search_sample(problem, context._replace(rng=np.random.default_rng(0)))
        start = append_background(sample, plain, detect_outliers(sample.data, plain))
    else:
        start = initialize_from_mixture(problem, mixture)
    return Plan([] if needs_background.all() else [plain], problem.anchor, index, [batches.take(start, index)])


def _plan_background(
    problem: MixtureProblem, start: Start, is_reference: bool, reference: Initializer, context: SearchContext
) -> Plan:
    """The data sets whose contamination is better left to a background, with the `reference` initialiser's start."""
    parameters, sample = start
    if not is_reference and sample.data.row_count != problem.data.row_count:
        sample, _ = draw_sample_with_rare_rows(problem, context, lambda _: start.parameters, 1 / 4)
    if (screening := screen_fits(sample, parameters, context)) is None:
        return Plan([])
    index = screening.dataset_index
    if not is_reference:  # a poor start can look contaminated, and can miss contamination
        parameters, sample = reference(problem.extract_datasets(index), context)
        if (screening := screen_fits(sample, parameters, context)) is None:
            return Plan([])
        index = index[screening.dataset_index]

    anchor, is_dense = estimate_location_scale(problem.data), not screening.is_outlier.any(-1).all()
    subset = problem.with_background(anchor).extract_datasets(index)
    sample = remove_overrides(sample.extract_datasets(screening.dataset_index).with_background(subset.anchor))
    candidate = reference(subset, context._replace(has_dense_background=is_dense)).parameters
    refined = run_short_em(sample, candidate, context.config)
    if not (is_preferred := prefers_background(sample, screening.plain, refined, screening.is_outlier)).any():
        return Plan([])
    return Plan([], anchor, index[is_preferred], [batches.take(candidate, is_preferred)], is_dense)
