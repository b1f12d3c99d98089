"""The time of a batch of data sets of unequal lengths, beside that of fitting its parts apart.

python -m benchmarks.batches [--scale 1]
"""

import argparse
import functools

import numpy as np

import pyroem
from benchmarks.common import format_speedup, make_blobs, measure_min_time, print_header, print_row


def fit_batches(batches: list[list[np.ndarray]]) -> None:
    for datasets in batches:
        pyroem.fit(datasets, 3, batched=True, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of data sets")
    dataset_count = int(200 * parser.parse_args().scale)
    # Each case has the lengths of each part, and the least speed-up of one batch over the parts apart.
    cases = {
        "200 of 50 rows, and one of 50,000": ([[50] * dataset_count, [50_000]], 0.8),
        "200 of 30 to 1,000 rows": (np.linspace(30, 1000, dataset_count, dtype=int)[:, None].tolist(), None),
    }
    print_header("data sets", "one batch, s", "apart, s", "speed-up")
    for name, (lengths, target) in cases.items():
        parts = [[make_blobs(count, 2, 3, 8, seed + count)[0] for seed, count in enumerate(part)] for part in lengths]
        whole = [dataset for part in parts for dataset in part]
        together, apart = (measure_min_time(functools.partial(fit_batches, x)) for x in ([whole], parts))
        print_row(name, together, apart, format_speedup(apart / together, target))


if __name__ == "__main__":
    main()
