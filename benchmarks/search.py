"""How often the default fit reaches the optimum that EM reaches from the true parameters, on generated data.

python -m benchmarks.search [--seeds 20] [--first-seed 1000] [--only TEXT]

tests/families.py defines the families. Each seed draws new parameters and new rows. Tune on seeds below 1,000, and
report those from 1,000.
"""

import argparse
import zlib

import numpy as np

import pyroem
from benchmarks.common import print_header, print_row, time_call
from tests.families import FAMILIES, compute_shortfall, draw_dataset

MAX_SHORTFALL = 1.0  # nats


def run_trial(name, seed):
    """Return the run time of the default fit in seconds, and its shortfall in nats."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    x, true_mixture = draw_dataset(FAMILIES[name](rng), rng)
    seconds, fit = time_call(lambda: pyroem.fit(x, len(true_mixture.weights), seed=seed))
    return seconds, compute_shortfall(fit, x, true_mixture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    for component_count in (3, 128):  # compiles the kernels
        pyroem.fit(np.random.default_rng(0).normal(size=(20_000, 32)), component_count, pyroem.EM(2, 0))
    print_header("family", "within 1 nat (target 95%)", "worst shortfall, nats", "median ms", "mean ms")
    seeds, success_count, trial_count = range(arguments.first_seed, arguments.first_seed + arguments.seeds), 0, 0
    for name in FAMILIES:
        if arguments.only in name:
            seconds, shortfalls = np.transpose([run_trial(name, seed) for seed in seeds])
            family_success_count = int((shortfalls < MAX_SHORTFALL).sum())
            success_count, trial_count = success_count + family_success_count, trial_count + len(seeds)
            worst_shortfall = f"{max(shortfalls.max(), 0):,.1f}"
            print_row(
                name,
                f"{family_success_count}/{len(seeds)}",
                worst_shortfall,
                1e3 * np.median(seconds),
                1e3 * seconds.mean(),
            )
    print_row("all", f"{success_count}/{trial_count}", "", "", "")


if __name__ == "__main__":
    main()
