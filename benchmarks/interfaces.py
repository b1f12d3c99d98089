"""Each public call on small, medium and large inputs, compared with the fastest baseline that implements it.

python -m benchmarks.interfaces
"""

import io
import subprocess
import sys
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import pyroem
from benchmarks.common import (
    format_speedup,
    make_blobs,
    make_perturbed_mixture,
    make_sklearn_mixture,
    make_torch_mixture,
    measure_min_time,
    print_header,
    print_row,
    time_call,
)
from pyroem.sklearn import SphericalGaussianMixture

SHAPES = [(300, 3, 3), (10_000, 5, 6), (60_000, 24, 12), (600_000, 11, 20)]  # N, D, K


def build_calls(row_count, dimension_count, component_count, dtype):
    """Map each call's name to a pair of functions: pyroem's and the baseline's."""
    mean_scale = 8 / dimension_count**0.5
    x = make_blobs(row_count, dimension_count, component_count, mean_scale, seed=row_count, dtype=dtype)[0]
    tensor, frame = torch.from_numpy(x), pd.DataFrame(x)
    fit = pyroem.fit(x, component_count, seed=0)
    baseline = make_sklearn_mixture(component_count, random_state=0).fit(x)
    estimator = SphericalGaussianMixture(component_count, random_state=0).fit(x)
    module = pyroem.nn.Mixture.from_fit(fit)
    parameters = [
        parameter.clone().requires_grad_()
        for parameter in (fit.mixture.weights, fit.mixture.means, fit.mixture.variances)
    ]
    tensor_with_grad, chunks = tensor.clone().requires_grad_(), list(tensor.split(4096))

    def make_fit_call(*arguments, data=x, **options):
        return lambda: [pyroem.fit(data, component_count, *arguments, seed=seed, **options) for seed in range(3)]

    def run_estimator_fits():
        return [SphericalGaussianMixture(component_count, random_state=seed).fit(x) for seed in range(3)]

    def run_baseline_fits():
        return [make_sklearn_mixture(component_count, random_state=seed).fit(x) for seed in range(3)]

    def make_backward_call(make_mixture, value):
        return lambda: make_mixture(*parameters).log_prob(value).sum().backward()

    return {
        "fit": (make_fit_call(), run_baseline_fits),
        "fit, kmeans++": (make_fit_call(start="kmeans++"), run_baseline_fits),
        "fit, spectral": (make_fit_call(start="spectral"), run_baseline_fits),
        "fit, gradient": (make_fit_call(pyroem.GradientMAP()), run_baseline_fits),
        "fit, DataFrame": (make_fit_call(data=frame), run_baseline_fits),
        "fit, stream": (make_fit_call(data=chunks), run_baseline_fits),
        "estimator fit": (run_estimator_fits, run_baseline_fits),
        "log_prob": (lambda: fit.log_prob(x), lambda: baseline.score_samples(x)),
        "mixture.log_prob": (lambda: fit.mixture.log_prob(tensor), lambda: baseline.score_samples(x)),
        "predict": (lambda: fit.predict(x), lambda: baseline.predict(x)),
        "estimator predict": (lambda: estimator.predict(x), lambda: baseline.predict(x)),
        "responsibilities": (lambda: fit.responsibilities(x), lambda: baseline.predict_proba(x)),
        "backward to parameters": (
            make_backward_call(pyroem.SphericalMixture, tensor),
            make_backward_call(make_torch_mixture, tensor),
        ),
        "backward to rows too": (
            make_backward_call(pyroem.SphericalMixture, tensor_with_grad),
            make_backward_call(make_torch_mixture, tensor_with_grad),
        ),
        "module step": (lambda: module(tensor).mean().backward(), make_backward_call(make_torch_mixture, tensor)),
        "sample": (lambda: fit.mixture.sample((row_count,)), lambda: baseline.sample(row_count)),
    }


def benchmark_public_calls():
    table, baseline_seconds = {}, {}
    for dtype in (np.float32, np.float64):
        for shape in SHAPES:
            for name, (run_pyroem, run_baseline) in build_calls(*shape, dtype).items():
                if run_baseline not in baseline_seconds:
                    baseline_seconds[run_baseline] = measure_min_time(run_baseline, 0.2)
                speedup = baseline_seconds[run_baseline] / measure_min_time(run_pyroem, 0.2)
                table.setdefault(name, {}).setdefault(shape, []).append(f"{speedup:.1f}")
    print("Speed-up over the baseline, in float32 / float64:")
    print_header("call", *("{:,}, {}, {}".format(*shape) for shape in SHAPES))
    for name, cells in table.items():
        print_row(name, *(" / ".join(cell) for cell in cells.values()))


def measure_min_step_time(start, options):
    """Return the minimum seconds between callbacks in 15 EM steps from `start`."""
    timestamps = []
    pyroem.fit(
        model=len(start.weights),
        optimizer=pyroem.EM(15, 0, accelerate=False),
        start=start,
        callback=lambda _: timestamps.append(time.perf_counter()),
        **options,
    )
    return np.diff(timestamps).min()


def benchmark_feature_overhead():
    print_header("N, D, K", "base ms", "with weights (at most 1.2x)", "with labels (1.2x)", "with 20% missing (2x)")
    for shape in ((1_000_000, 2, 8), (200_000, 16, 32), (100_000, 128, 64)):
        x, labels, means = make_blobs(*shape)
        rng = np.random.default_rng(0)
        variants = [
            {"x": x},
            {"x": x, "sample_weight": rng.integers(1, 4, len(x))},
            {"x": x, "labels": np.where(rng.random(len(x)) < 0.1, labels, -1)},
            {"x": np.where(rng.random(x.shape) < 0.2, np.float32("nan"), x), "missing": "marginalize"},
        ]
        # Interleave the variants, because their differences are smaller than the timing drift of a shared machine.
        durations = [
            [measure_min_step_time(make_perturbed_mixture(means), options) for options in variants] for _ in range(8)
        ]
        base_seconds, *variant_seconds = np.min(durations, 0)
        ratio_cells = (f"{seconds / base_seconds:.2f}x" for seconds in variant_seconds)
        print_row("{:,}, {}, {}".format(*shape), 1e3 * base_seconds, *ratio_cells)


def benchmark_resampling_and_sweeps():
    print_header("job", "ms", "against a scikit-learn loop")
    for row_count in (400, 5000):
        x, rng = make_blobs(row_count, 2, 3, mean_scale=4, seed=3)[0], np.random.default_rng(0)
        fit = pyroem.fit(x, 3, seed=0)

        def fit_baseline_replicate():
            return make_sklearn_mixture(3, fit.mixture, tol=1e-5).fit(x[rng.integers(row_count, size=row_count)])

        seconds = measure_min_time(lambda: pyroem.bootstrap(x, fit, 500, seed=0))
        baseline_seconds = measure_min_time(lambda: [fit_baseline_replicate() for _ in range(500)], 0)
        speedup_cell = format_speedup(baseline_seconds / seconds, 20)
        print_row(f"bootstrap, 500 replicates of {row_count:,} x 2", 1e3 * seconds, speedup_cell)

    x = make_blobs(50_000, 7, 9, seed=5)[0]
    seconds = measure_min_time(lambda: pyroem.select(x, range(1, 16), seed=0))
    baseline_seconds = measure_min_time(
        lambda: [make_sklearn_mixture(k, random_state=0).fit(x).bic(x) for k in range(1, 16)], 0
    )
    print_row("select, K from 1 to 15 on 50,000 x 7", 1e3 * seconds, format_speedup(baseline_seconds / seconds, 3))

    overlaps = (0.02, 0.07, 0.075, 0.08, 0.09, 0.10, 0.11, 0.15)
    separations = [pyroem.analysis.separation_for(overlap) for overlap in overlaps]
    true_mixtures = [pyroem.analysis.Setting(dims=1, separation=separation).truth() for separation in separations]
    seconds, maps = time_call(lambda: [pyroem.analysis.convergence_map(mixture) for mixture in true_mixtures])
    start_time = time.perf_counter()
    for mixture, convergence_map in zip(true_mixtures, maps, strict=True):
        x = mixture.sample((1000,)).numpy()
        for means in rng.choice(convergence_map.grid.numpy(), (20, 2, 1)):
            start = pyroem.SphericalMixture(mixture.weights, means, mixture.variances)
            make_sklearn_mixture(2, start, tol=1e-6, max_iter=500).fit(x)
    baseline_seconds = (time.perf_counter() - start_time) / 20 * 101**2
    print_row(
        "eight convergence maps of 101 x 101 starts (the loop is extrapolated from 20 starts per map)",
        1e3 * seconds,
        format_speedup(baseline_seconds / seconds, 50),
    )


def benchmark_startup_and_plotting():
    print_header("in a new process", "seconds")
    for name, code in {
        "import torch, pyro": "import torch, pyro",
        "import pyroem": "import pyroem",
        "and a small fit": "import pyroem, torch; pyroem.fit(torch.randn(1000, 2), 1)",
        "and a large fit, kernel cached": "import pyroem, torch; pyroem.fit(torch.randn(10**5, 2), 1)",
        "and a large fit, compiling": "import os, tempfile; cache = tempfile.TemporaryDirectory(); "
        "os.environ['NUMBA_CACHE_DIR'] = cache.name; import pyroem, torch; pyroem.fit(torch.randn(10**5, 2), 1)",
    }.items():
        print_row(name, measure_min_time(lambda: subprocess.run([sys.executable, "-c", code], check=True), 8))
    x = make_blobs(1_000_000, 2, 8)[0]
    fit = pyroem.fit(x, 8, seed=0)
    print_row(
        "(plotting a mixture over 1M rows)",
        measure_min_time(lambda: (pyroem.plot.mixture(fit, x).figure.savefig(io.BytesIO()), plt.close())),
    )


if __name__ == "__main__":
    benchmark_public_calls()
    benchmark_feature_overhead()
    benchmark_resampling_and_sweeps()
    benchmark_startup_and_plotting()
