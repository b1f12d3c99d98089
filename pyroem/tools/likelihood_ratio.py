"""`likelihood_ratio_test`: is a larger number of components needed?"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.data import open_source
from pyroem.data.source import concatenate_blocks
from pyroem.fitting import Fit, fit
from pyroem.fitting.config import spawn_generators
from pyroem.initialization import anchor_background, initialize_from_mixture
from pyroem.model import MixtureModel, Prior
from pyroem.optimizers import EM, loop
from pyroem.problems import MixtureProblem
from pyroem.search import SearchConfig, SearchContext
from pyroem.search.driver import run_short_em, select_best_start
from pyroem.search.moves.resize import propose_extra_component
from pyroem.tools.selection import select
from pyroem.utils import checks
from pyroem.utils.arrays import disable_autograd_and_autocast

_TOLERANCE = 0.05  # nats in all
_MAX_CHUNK_DATASET_COUNT, _MAX_CHUNK_SIZE = 1024, 2**22


@dataclass(frozen=True, repr=False)
class LikelihoodRatioTest:
    """What `likelihood_ratio_test` returns.

    Attributes:
        statistic: twice what the larger mixture gains, in the penalised score, so that a spike counts for little.
        replicates: shape (R,), the same for data drawn from `null`.
        p_value: the share of the replicates and the data together whose statistic is at least the data's.
        null: the fit of the smaller mixture.
        alternative: the larger number of components.
    """

    statistic: float
    replicates: Tensor
    p_value: float
    null: Fit
    alternative: int

    def __repr__(self) -> str:
        return (
            f"{self.null.model.components} against {self.alternative} components: statistic {self.statistic:.2f}, "
            f"p = {self.p_value:.3g} from {len(self.replicates)} replicates"
        )


def likelihood_ratio_test(
    x: Any,
    null: int,
    alternative: int | None = None,
    replicates: int = 999,
    *,
    tied_variance: bool = False,
    prior: Prior | None = None,
    min_variance: float | None = None,
    seed: int | None = None,
) -> LikelihoodRatioTest:
    """The parametric bootstrap of one number of components against a larger one (McLachlan, 1987).

    The data and the replicates are fitted together, by the same search: a new component splits an old one, or
    is inserted at the densest or the least likely rows, or all are seeded again. Replicates of rounded data are
    rounded alike, and if both numbers need a background, all the fits have one.

    Args:
        x: complete rows of shape (N,) or (N, D), which fit in memory.
        null, alternative: the two numbers of components. By default the second is one more.
        tied_variance, prior, min_variance: as `MixtureModel` takes them.

    Raises:
        ValueError: if the smaller fit has a collapsed component, so that nothing can be drawn from it.
    """
    replicates = checks.validate_integer("replicates", replicates, 1, checks.MAX_REPLICATES)
    null = checks.validate_integer("null", null, 1, checks.MAX_COMPONENTS)
    alternative = null + 1 if alternative is None else alternative
    alternative = checks.validate_integer("alternative", alternative, null + 1, checks.MAX_COMPONENTS)
    (rng,) = spawn_generators(seed, 1)
    source = open_source(x)
    options = {"tied_variance": tied_variance, "prior": prior, "min_variance": min_variance}
    smaller, is_outlier = _fit_null(x, null, alternative, int(rng.integers(2**62)), options)
    rows = concatenate_blocks(list(source.iterate_blocks()), source.device)
    if smaller.collapsed.any() or rows.weights is not None or rows.labels is not None:
        raise ValueError(
            f"The test needs rows without weights or labels, to which {null} components fit without a collapse"
        )

    generator, step = torch.Generator().manual_seed(int(rng.integers(2**62))), smaller.grid.item()
    chunk_length = max(1, min(_MAX_CHUNK_DATASET_COUNT, _MAX_CHUNK_SIZE // rows.values.numel()))
    statistics: list[np.ndarray] = []
    for chunk in torch.arange(replicates + 1).tensor_split(math.ceil((replicates + 1) / chunk_length)):
        datasets = (
            smaller.mixture.to("cpu").sample_with_components((len(chunk), smaller.rows), generator)[0].to(source.device)
        )
        if step:
            origin = rows.values[0].median(0).values
            datasets = origin + step * ((datasets - origin) / step).round()
        if not statistics:
            # Outliers are evidence of no cluster, so draws from the null take their place.
            datasets[0] = datasets[0].where(is_outlier.to(source.device)[:, None], rows.values[0])
        with disable_autograd_and_autocast(source.device):
            statistics.append(_compute_statistics(datasets, smaller, alternative, rng))
    all_statistics = torch.from_numpy(np.concatenate(statistics))
    p_value = (all_statistics >= all_statistics[0]).double().mean().item()
    return LikelihoodRatioTest(all_statistics[0].item(), all_statistics[1:], p_value, smaller, alternative)


def _fit_null(x: Any, null: int, alternative: int, seed: int, options: dict[str, Any]) -> tuple[Fit, Tensor]:
    """The smaller fit, and (N,) the rows that are outliers under both numbers of components."""
    with checks.suppress_warnings(checks.CollapseWarning), checks.suppress_warnings(checks.EdgeWarning):
        smaller = fit(x, MixtureModel(null, **options), seed=seed)
        larger = select(x, (null, alternative), seed=seed, **options).fits[1] if smaller.model.background else smaller
        assert isinstance(larger, Fit)
        if smaller.model.background and not larger.model.background:  # its background holds the extra cluster
            smaller = fit(x, MixtureModel(null, background=False, **options), seed=seed)
    return smaller, larger.outliers(x)


def _compute_statistics(datasets: Tensor, smaller: Fit, alternative: int, rng: np.random.Generator) -> np.ndarray:
    """(S,) for data sets (S, N, D)."""
    problem = MixtureProblem.from_source(smaller.model, open_source(datasets, batched=True))
    if smaller.mixture.background is not None:
        problem = anchor_background(problem, smaller.mixture)

    # A spare component converges slowly, and what it gains late does not separate the hypotheses.
    config = SearchConfig(tolerance=_TOLERANCE * alternative / smaller.rows)
    context, step_count = SearchContext(config, rng), config.step_count // 2
    null = grown = run_short_em(problem, initialize_from_mixture(problem, smaller.mixture), config, step_count + 2)
    for _ in range(alternative - smaller.model.components):
        best = select_best_start(
            problem, propose_extra_component(problem, grown, context), config, step_count
        ).parameters
        grown = loop.run_optimizer(EM(16, _TOLERANCE / smaller.rows), problem.resize_for(best), best)
    return 2 * (grown.score - null.score).clip(0)
