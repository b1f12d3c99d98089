"""Fits with many components, compared with 25 k-means iterations on all rows by faiss and, if installed, SuperKMeans.

python -m benchmarks.codebooks [--components 256 1024 4096] [--scaling] [EMBEDDINGS.npy ...]

Each file holds at least 110,000 rows, such as a text encoder's token states. The quantisation error is the mean squared
distance from up to 100,000 held-out rows to their nearest mean, relative to the best baseline's. Each time is one run.
"""

import argparse
from pathlib import Path

import faiss
import numpy as np
import torch
from sklearn.datasets import load_sample_images

import pyroem
from benchmarks.common import (
    import_optional,
    make_blobs,
    make_sklearn_mixture,
    print_header,
    print_row,
    time_call,
    wait_for_idle_threads,
)

superkmeans = import_optional("superkmeans")

SPLIT_ROW_COUNT = 100_000  # in each of the training and held-out splits
BASELINE_ITERATION_COUNT = 25


def sample_image_patches(row_count, patch_size):
    """Return flattened square patches from distinct positions in scikit-learn's two sample images."""
    images = np.stack(load_sample_images().images)
    windows = np.lib.stride_tricks.sliding_window_view(images, (patch_size, patch_size), (1, 2))
    indices = np.random.default_rng(0).choice(np.prod(windows.shape[:3]), row_count, replace=False)
    return windows[np.unravel_index(indices, windows.shape[:3])].reshape(row_count, -1).astype(np.float32) / 255


def sample_tanh_manifold(row_count, dimension_count=256, latent_count=16):
    """Return tanh of a random linear map of `latent_count` Gaussian variables, plus N(0, 0.05²) noise."""
    rng = np.random.default_rng(0)
    latents = rng.standard_normal((row_count, latent_count), np.float32)
    projection = rng.standard_normal((latent_count, dimension_count), np.float32)
    noise = 0.05 * rng.standard_normal((row_count, dimension_count), np.float32)
    return np.tanh(latents @ projection / latent_count**0.5) + noise


def compute_quantization_error(means, x):
    distances = [torch.cdist(chunk, torch.as_tensor(means)).amin(1) for chunk in torch.as_tensor(x).split(10_000)]
    return torch.cat(distances).square().mean().item()


def run_faiss(x, component_count):
    options = {"niter": BASELINE_ITERATION_COUNT, "max_points_per_centroid": len(x), "min_points_per_centroid": 1}
    model = faiss.Kmeans(x.shape[1], component_count, **options)
    model.train(x)
    return model.centroids


def run_superkmeans(x, component_count):
    options = {
        "iters": BASELINE_ITERATION_COUNT,
        "sampling_fraction": 1,
        "max_points_per_cluster": len(x),
        "early_termination": False,
    }
    return superkmeans.SuperKMeans(component_count, x.shape[1], hierarchical=False, **options).train(x)


def format_with_limit(value, limit, is_enforced=True, digit_count=2):
    """Format `value`, and mark it MISSED if `is_enforced` and it exceeds `limit`."""
    return f"{value:.{digit_count}f}" + (f" (MISSED {limit:g})" if is_enforced and value > limit else "")


def benchmark_dataset(name, dataset, component_count, max_step_count=4):
    """Print one table row. `max_step_count` limits the EM steps that follow `start="tree"`."""
    x, held_out = dataset[:SPLIT_ROW_COUNT], dataset[SPLIT_ROW_COUNT : 2 * SPLIT_ROW_COUNT]
    has_targets = component_count >= 800
    baselines = [run_faiss, run_superkmeans] if superkmeans else [run_faiss]
    baseline_runs = [time_call(lambda: run_baseline(x, component_count)) for run_baseline in baselines]
    baseline_seconds = [seconds for seconds, _ in baseline_runs]
    baseline_errors = [compute_quantization_error(means, held_out) for _, means in baseline_runs]
    min_seconds, min_error = min(baseline_seconds), min(baseline_errors)

    tied_model = pyroem.MixtureModel(component_count, True)
    wait_for_idle_threads()
    for step_count in range(max_step_count + 1):
        seconds, fit = time_call(lambda: pyroem.fit(x, tied_model, pyroem.EM(step_count, 0), start="tree", seed=0))
        error_ratio = compute_quantization_error(fit.mixture.means, held_out) / min_error
        if error_ratio <= 1:
            tree_cell = f"{format_with_limit(seconds / min_seconds, 0.5, has_targets)}, {step_count} steps"
            break
    else:
        tree_cell = f"not reached: {error_ratio:.3f}"

    tied_seconds, tied_fit = time_call(lambda: pyroem.fit(x, tied_model, seed=0))
    untied_seconds, untied_fit = time_call(lambda: pyroem.fit(x, component_count, seed=0))
    for fit in (tied_fit, untied_fit):
        assert fit.converged, f"the fit of {name} with K={component_count} has status {fit.status!r}, not 'converged'"
    tied_error = compute_quantization_error(tied_fit.mixture.means, held_out)
    print_row(
        f"{name}, {x.shape[1]}, {component_count:,}",
        baseline_seconds[1] if superkmeans else "not installed",
        baseline_seconds[0],
        tree_cell,
        format_with_limit(tied_seconds / min_seconds, 5, has_targets, 1),
        format_with_limit(untied_seconds / min_seconds, 5, has_targets, 1),
        format_with_limit(tied_error / min_error, 1, has_targets, 3),
        format_with_limit(tied_error / baseline_errors[0], 0.95, has_targets and name == "patches", 3),
        f"{untied_fit.log_prob(held_out).mean():.2f}",
    )


def benchmark_scaling():
    print_header("500,000 rows, D", "K = 1,024, seconds", "K = 4,096", "ratio")
    for name, x in (("patches", sample_image_patches(500_000, 4)), ("blobs", make_blobs(500_000, 32, 4096)[0])):
        for is_tied in (True, False):
            seconds = [
                time_call(lambda: pyroem.fit(x, pyroem.MixtureModel(k, is_tied), seed=0))[0] for k in (1024, 4096)
            ]
            ratio_cell = format_with_limit(seconds[1] / seconds[0], 2, digit_count=1)
            print_row(f"{name}, {x.shape[1]}{', tied' * is_tied}", *seconds, ratio_cell)

    print_header("200,000 rows of 5 clusters in D = 3, K = 200", "seconds", "nats per row")
    x = make_blobs(200_000, 3, 5)[0]
    seconds, fit = time_call(lambda: pyroem.fit(x, 200, seed=0))
    baseline_seconds, baseline = time_call(lambda: make_sklearn_mixture(200).fit(x))
    print_row("scikit-learn's default", baseline_seconds, f"{baseline.score(x):.4f}")
    seconds_cell = format_with_limit(seconds, baseline_seconds, digit_count=1)
    print_row(f"pyroem, {fit.status}", seconds_cell, f"{fit.log_likelihood / len(x):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", nargs="*", type=Path)
    parser.add_argument("--components", nargs="*", type=int, default=[256, 1024, 4096])
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    for start in ("kmeans++", "auto"):  # compiles the kernels
        pyroem.fit(make_blobs(20_000, 32, 128)[0], 128, start=start)
    if arguments.scaling:
        benchmark_scaling()
        return
    print_header(
        *("data, D, K", "SuperKMeans, s", "faiss, s", "tree: relative time to the baseline's error", "default, tied"),
        *("default", "tied error", "relative to faiss", "held-out nats per row"),
    )
    row_count = 2 * SPLIT_ROW_COUNT
    for component_count in arguments.components:
        datasets = [
            ("patches", sample_image_patches(row_count, 4)),
            ("patches", sample_image_patches(row_count, 8)),
            ("curved", sample_tanh_manifold(row_count)),
            ("blobs", make_blobs(row_count, 32, component_count)[0]),
            *((path.stem, np.load(path)) for path in arguments.embeddings),
        ]
        for name, dataset in datasets:
            benchmark_dataset(name, dataset, component_count)


if __name__ == "__main__":
    main()
