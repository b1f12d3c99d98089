"""The pass rate of the default fit on outliers, point masses, rounding, duplicates and small clusters.

python -m benchmarks.real_data [CLASSIC] [--seeds 20] [--only TEXT]

CLASSIC is a .npz file of one-dimensional data sets: see docs/benchmarks.md.
"""

import argparse
import functools
import warnings
from pathlib import Path

import numpy as np

import pyroem
from benchmarks.common import print_header, print_row, time_call
from tests.real_data import CHECKS

# The highest log-likelihood of a nondegenerate fit over hundreds of restarts, for each (data set, K).
OPTIMA = {("acidity", 3): -178.75, ("acidity", 4): -175.76, ("galaxy", 4): -763.89, ("snapper", 3): -494.67}


def check_objective(x, model, expected, seed):
    actual = pyroem.fit(x, model, seed=seed).history[-1]
    assert abs(actual - expected) < 0.01, f"objective: actual {actual}, expected {expected} within 0.01"


def iterate_classic_checks(path):
    """Yield (name, check) pairs for the data sets in the .npz file at `path`."""
    datasets = np.load(path)
    for (name, component_count), expected in OPTIMA.items():
        yield (
            f"{name}, K={component_count}",
            functools.partial(check_objective, datasets[name], component_count, expected),
        )
    x = datasets["galaxy"]
    for component_count in (3, 4):
        model = pyroem.MixtureModel(component_count, prior=pyroem.Prior.from_data(x, component_count))
        expected = pyroem.fit(x, model, start="random", restarts=500, seed=0).history[-1]
        yield f"galaxy with a prior, K={component_count}", functools.partial(check_objective, x, model, expected)


def run_check(check, seed):
    """Return True if `check(seed)` raises no AssertionError and emits no warning."""
    with warnings.catch_warnings(record=True, action="always") as records:
        try:
            check(seed)
        except AssertionError:
            return False
    return not records


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classic", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    print_header("input", "passed (target 95%)", "median ms", "failed seeds")
    checks = CHECKS | dict(iterate_classic_checks(arguments.classic) if arguments.classic else ())
    for name, check in checks.items():
        if arguments.only in name:
            trials = [time_call(lambda: run_check(check, seed)) for seed in range(arguments.seeds)]
            seconds, outcomes = zip(*trials, strict=True)
            failed_seeds = " ".join(str(seed) for seed, has_passed in enumerate(outcomes) if not has_passed)
            print_row(name, f"{sum(outcomes)}/{len(outcomes)}", 1e3 * np.median(seconds), failed_seeds)
