"""Complete default fits compared with scikit-learn's, by log-likelihood and run time.

python -m benchmarks.fits [DATA_DIRECTORY] [--seeds 20]

DATA_DIRECTORY holds data sets as NAME.npz, with rows X and labels y: see docs/benchmarks.md.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_rand_score

import pyroem
from benchmarks.common import (
    format_speedup,
    make_sklearn_mixture,
    measure_min_time,
    print_header,
    print_row,
    time_call,
    wait_for_idle_threads,
)


def has_zero_centroid_index(means, true_means):
    """Return whether nearest-neighbour matching of `means` and `true_means` covers every mean, in both directions."""
    squared_distances = ((means[:, None] - true_means) ** 2).sum(-1)
    return len(set(squared_distances.argmin(0))) == len(set(squared_distances.argmin(1))) == len(true_means)


def time_seeds(run_fit, seed_count):
    """Return the mean seconds and the results of `run_fit(seed)` for each seed below `seed_count`."""
    seconds, results = zip(*(time_call(lambda: run_fit(seed)) for seed in range(seed_count)), strict=True)
    return np.mean(seconds), results


def benchmark_standard_datasets(data_directory, seed_count):
    print_header(
        "data set", "centroid index 0", "nats per row above n_init=10", "ms", "against n_init=10", "against default"
    )
    speedups = []
    for path in sorted(data_directory.glob("*.npz")):
        archive = np.load(path)
        x, labels = archive["X"].astype(np.float64), archive["y"]
        component_count, is_large = int(labels.max()) + 1, len(x) > 50_000
        true_means = np.array([x[labels == k].mean(0) for k in range(component_count)])
        measure_min_time(lambda: pyroem.fit(x, component_count), 0)  # warm-up
        seconds, fits = time_seeds(lambda seed: pyroem.fit(x, component_count, seed=seed), seed_count)
        multistart_seconds, baselines = time_seeds(
            lambda seed: make_sklearn_mixture(component_count, n_init=10, random_state=seed).fit(x),
            1 if is_large else seed_count,
        )
        default_seconds, _ = time_seeds(lambda seed: make_sklearn_mixture(component_count, random_state=seed).fit(x), 3)
        success_count = sum(has_zero_centroid_index(fit.mixture.means.numpy(), true_means) for fit in fits)
        baseline_score = np.mean([baseline.score(x) for baseline in baselines])
        gain = np.mean([fit.log_likelihood / len(x) for fit in fits]) - baseline_score
        speedups.append(multistart_seconds / seconds)
        print_row(
            path.stem,
            f"{success_count}/{seed_count}",
            f"{gain:+.1e}",
            1e3 * seconds,
            format_speedup(speedups[-1], None),
            format_speedup(default_seconds / seconds, 5 if is_large else None),
        )
    print_row("geometric mean", "", "", "", format_speedup(np.exp(np.log(speedups).mean()), 5), "")

    x = np.load(data_directory / "s1.npz")["X"].astype(np.float64)
    seconds = measure_min_time(lambda: pyroem.select(x, range(1, 31), seed=0))
    baseline_seconds = measure_min_time(
        lambda: [make_sklearn_mixture(k, random_state=0).fit(x).bic(x) for k in range(1, 31)]
    )
    print(f"\nK from 1 to 30 on s1: {1e3 * seconds:.0f} ms, {format_speedup(baseline_seconds / seconds, 5)}")


def benchmark_high_dimensions(seed_count):
    pyroem.fit(np.random.default_rng(0).normal(size=(5000, 1000)).astype(np.float32), 2)  # compiles the kernels
    print_header("separation", "start", "adjusted Rand index", "scikit-learn's", "ms", "speed-up")
    for separation in (6, 8):
        results = {"auto": [], "spectral": [], None: []}  # by `start`; None is scikit-learn
        for seed in range(seed_count):
            rng = np.random.default_rng(seed)
            labels = rng.integers(10, size=5000)
            means = np.linalg.qr(rng.normal(size=(1000, 10))).Q.T * separation / 2**0.5
            x = (means[labels] + rng.normal(size=(5000, 1000))).astype(np.float32)
            for start, trials in results.items():
                baseline = make_sklearn_mixture(10, random_state=seed)
                wait_for_idle_threads()
                seconds, fit = time_call(
                    lambda: pyroem.fit(x, 10, start=start, seed=seed) if start else baseline.fit(x)
                )
                trials.append((adjusted_rand_score(labels, fit.predict(x)), seconds))
        baseline_rand_index, baseline_seconds = np.mean(results.pop(None), 0)
        for start, trials in results.items():
            rand_index, seconds = np.mean(trials, 0)
            speedup_cell = format_speedup(baseline_seconds / seconds, 3)
            print_row(f"{separation}σ", start, rand_index, baseline_rand_index, 1e3 * seconds, speedup_cell)


def benchmark_acceleration():
    print_header("D, K", "unaccelerated EM", "accelerated", "pass ratio")
    pass_ratios = []
    for name, means in {
        "1, 2 (2.07σ apart)": np.array([[0], [2.07]]),
        "1, 2 (1.5σ apart)": np.array([[0], [1.5]]),
        "2, 5": np.random.default_rng(0).normal(0, 1.5, (5, 2)),
        "8, 10": np.random.default_rng(0).normal(0, 0.8, (10, 8)),
    }.items():
        rng = np.random.default_rng(1)
        x = means[rng.integers(len(means), size=20_000)] + rng.normal(size=(20_000, means.shape[1]))
        start = pyroem.fit(x, len(means), pyroem.EM(0, 0), start="kmeans++", seed=0).mixture
        optimizers = pyroem.EM(5000, 0, False), pyroem.EM()
        histories = [pyroem.fit(x, len(means), optimizer, start=start).history for optimizer in optimizers]
        target_objective = histories[0][-1] - 1e-7 * len(x)
        unaccelerated_count, accelerated_count = (1 + int((history < target_objective).sum()) for history in histories)
        pass_ratios.append(unaccelerated_count / accelerated_count)
        print_row(name, unaccelerated_count, accelerated_count, format_speedup(pass_ratios[-1], None))
    print_row("geometric mean", "", "", format_speedup(np.exp(np.log(pass_ratios).mean()), 10))


def benchmark_batched_fits():
    print_header("1,000 data sets of 400 x 2, K=3", "ms", "against a scikit-learn loop")
    rng = np.random.default_rng(0)
    layouts = {
        "means 5σ apart": 5 * np.eye(3, 2) * np.ones((1000, 1, 1)),
        "random means, some coinciding": rng.normal(0, 4, (1000, 3, 2)),
    }
    for name, means in layouts.items():
        x = (means[:, rng.integers(3, size=400)] + rng.normal(size=(1000, 400, 2))).astype(np.float32)
        seconds = measure_min_time(lambda: pyroem.fit(x, 3, start="kmeans++", batched=True, seed=0))
        baseline_seconds = measure_min_time(
            lambda: [make_sklearn_mixture(3, random_state=0).fit(dataset) for dataset in x], 0
        )
        print_row(name, 1e3 * seconds, format_speedup(baseline_seconds / seconds, 20))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.data_directory:
        benchmark_standard_datasets(arguments.data_directory, arguments.seeds)
    benchmark_high_dimensions(min(arguments.seeds, 10))
    benchmark_acceleration()
    benchmark_batched_fits()
