"""The coverage of `bootstrap`'s 95% intervals for a cluster of few rows, and their width beside plain percentiles.

python -m benchmarks.coverage [--datasets 300]
"""

import argparse

import numpy as np
import torch

import pyroem
from benchmarks.common import print_header, print_row

MIN_COVERAGE = 0.9
# The cluster's row count, D, and its distance in standard deviations from a cluster of 100 rows.
CASES = [
    (5, 1, 30),
    (5, 2, 30),
    (5, 10, 30),
    (12, 1, 30),
    (12, 2, 30),
    (12, 2, 5),
    (60, 1, 30),
    (60, 2, 4),
    (600, 2, 30),
]


def measure_coverage(row_count: int, dims: int, distance: float, dataset_count: int) -> list[str]:
    """Return the coverage and the median relative width of the intervals, for the mean and then the variance."""
    rng = np.random.default_rng([row_count, dims, 1000])
    means = torch.zeros(2, dims, dtype=torch.float64)
    means[1, 0] = distance
    truth = pyroem.SphericalMixture([100 / (100 + row_count), row_count / (100 + row_count)], means, [1.0, 1.0])
    x = means[[0] * 100 + [1] * row_count] + torch.from_numpy(rng.normal(size=(dataset_count, 100 + row_count, dims)))
    fit = pyroem.fit(x, 2, start=truth, batched=True)
    is_valid = ~fit.collapsed.any(-1)
    result = pyroem.bootstrap(x[is_valid], fit[is_valid], 200, seed=0)
    cells = []
    for name in ("means", "variances"):
        estimate, true_value = getattr(result, name), getattr(truth, name)
        coverage = ((estimate.lower <= true_value) & (true_value <= estimate.upper))[:, 1].double().mean()
        lower, upper = np.quantile(getattr(result.replicates, name).numpy(), [0.025, 0.975], 0, method="weibull")
        width = np.median(((estimate.upper - estimate.lower).numpy() / (upper - lower))[:, 1])
        cells += [f"{coverage:.0%}{'' if coverage >= MIN_COVERAGE else ' (MISSED)'}", f"{width:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=300)
    dataset_count = parser.parse_args().datasets
    target = f"covered (target {MIN_COVERAGE:.0%})"
    print_header("rows", "D", "distance", f"mean {target}", "relative width", f"variance {target}", "relative width")
    for case in CASES:
        print_row(*case, *measure_coverage(*case, dataset_count))


if __name__ == "__main__":
    main()
