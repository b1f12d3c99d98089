"""The settings of the search. Unless a comment says otherwise, benchmarks/search.py's seeds below 1,000 set them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class SearchConfig:
    # The subsample of each data set has the larger of two row counts, within a size for the whole batch.
    sample_row_count: int = 8192
    sample_rows_per_component: int = 128
    max_sample_size: int = 2**22  # numbers
    max_unsampled_cost: int = 2**23  # multiply-adds per pass, up to which all rows cost less than finding the rare ones
    min_projected_dims: int = 32

    # The driver.
    step_count: int = 12  # of a short run of EM, which is enough to tell which optimum a proposal leads to
    tolerance: float = 0.02  # nats per row divided by K for a short run, and nats in all for a converged one
    min_gain: float = 0.5  # nats for each row that a sampled row stands for, from which a proposal is progress
    max_attempt_count: int = 60  # batches of proposals in one search

    # Guided moves.
    estimate_error: float = 4.0  # the factor by which the estimates of a gain and a loss may together be wrong
    max_moved_share: float = 1 / 4  # of the components, in one split-merge move
    max_insertion_count: int = 1024  # candidates
    selection_bias: float = 4.0  # nats that the best of many insertion candidates gains by chance

    # The exchange and the random swap.
    max_overlap_log_ratio: float = 4.5  # equal clusters 3σ apart; clusters that overlap less have no competing optima
    swap_probabilities: tuple[float, ...] = (0.33, 0.3, 0.15, 0.22)  # guided insertion, split, nesting, insertion
    exchanged_insertion_count: int = 7
    max_swap_count: int = 48
    swaps_per_component: int = 16
    max_swap_cost: int = 4_500_000  # multiply-adds in one pass over all the swaps
    screening_rows_per_component: int = 64
    finalist_count: int = 4

    # The sparse regime, tuned on benchmarks/codebooks.py.
    max_seeded_count: int = 128  # components, from which k-means++ costs more than a tree
    annealing_pass_count: int = 10  # for start="tree"; the search takes twice as many
    local_round_count: int = 12
    idle_round_count: int = 2  # after which the local moves end
    min_local_gain: float = 0.05  # of what an average component's rows would gain by halving their variance
    coarse_tolerance_factor: float = 30  # by then, most of the components that will collapse have done so

    trimmed_weight: float = 0.25  # the share of the rows that a start for a dense background leaves out
    reinitialization_count: int = 4  # each costs a whole fit


class SearchContext(NamedTuple):
    config: SearchConfig
    rng: np.random.Generator
    has_dense_background: bool = False  # whether a background may hold many rows among the clusters
