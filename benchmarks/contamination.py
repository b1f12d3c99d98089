"""Whether the default fit finds three clusters, as the share and the distance of their contamination grow.

python -m benchmarks.contamination [--seeds 2] [--first-seed 1000]
"""

import argparse
import itertools
import warnings

import numpy as np

import pyroem
from benchmarks.common import print_header, print_row
from tests.families import CONTAMINATIONS, compute_mean_error, draw_contaminated_clusters

DIMS, OUTLIER_COUNTS, DISTANCES = (1, 2, 10, 128), (1, 10, 50, 200, 500), (10, 30, 1e3, 1e6)
MAX_ERROR = 1.0  # σ


def count_successes(kind, distance, outlier_count, seeds):
    success_count = 0
    for dims, seed in itertools.product(DIMS, seeds):
        x, means = draw_contaminated_clusters(np.random.default_rng(seed), kind, dims, outlier_count, distance)
        success_count += compute_mean_error(pyroem.fit(x, 3, seed=seed), means) < MAX_ERROR
    return f"{success_count}/{len(DIMS) * len(seeds)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pyroem.CollapseWarning)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print_header("contamination", "distance, σ", *(f"{count} of 2,000 rows" for count in OUTLIER_COUNTS))
    for kind, distance in itertools.product(CONTAMINATIONS, DISTANCES):
        print_row(
            kind, f"{distance:,.0f}", *(count_successes(kind, distance, count, seeds) for count in OUTLIER_COUNTS)
        )


if __name__ == "__main__":
    main()
