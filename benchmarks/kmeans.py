"""`fit_kmeans` and `predict_top_k`, beside faiss and scikit-learn's `KMeans`.

python -m benchmarks.kmeans [--seed 1] [--only TEXT] [EMBEDDINGS.npy ...]

faiss takes 25 iterations on all the rows, and scikit-learn its defaults. Each time is one run on 100,000 rows.
"""

import argparse
from pathlib import Path

from sklearn.cluster import KMeans  # isort: skip (after faiss, it would call faiss's OpenBLAS, which warns in a loop)

import faiss
import numpy as np
import torch

import pyroem
from benchmarks.codebooks import format_with_limit, run_faiss, sample_image_patches, sample_tanh_manifold
from benchmarks.common import make_blobs, print_header, print_row, time_call, wait_for_idle_threads

ROW_COUNT = 100_000


def compute_squared_error(means, x):
    codes = faiss.knn(x, np.asarray(means, np.float32), 1)[1][:, 0]
    return np.square(x - np.asarray(means, float)[codes]).sum(-1).mean()


def iterate_datasets(rng, paths):
    """Yield each name, a function that makes the rows, and K."""
    for dims, count in ((1, 16), (1, 256), (2, 256), (8, 256), (32, 16)):
        yield f"normal, {dims}, {count}", lambda dims=dims: rng.normal(size=(ROW_COUNT, dims)), count
        yield f"t₃, {dims}, {count}", lambda dims=dims: rng.standard_t(3, (ROW_COUNT, dims)), count
    yield "blobs, 32, 256", lambda: make_blobs(ROW_COUNT, 32, 256)[0], 256
    yield "patches, 3, 64", lambda: sample_image_patches(ROW_COUNT, 1), 64
    yield "patches, 48, 256", lambda: sample_image_patches(ROW_COUNT, 4), 256
    yield "patches, 12, 4096", lambda: sample_image_patches(ROW_COUNT, 2), 4096
    yield "curved, 256, 256", lambda: sample_tanh_manifold(ROW_COUNT), 256
    yield "patches, 768, 64", lambda: sample_image_patches(ROW_COUNT, 16), 64
    for path in paths:
        yield f"{path.stem}, 256", lambda path=path: np.load(path)[:ROW_COUNT], 256


def benchmark_dataset(name, x, count, seed):
    peers = [
        time_call(lambda: run_faiss(x, count)),
        time_call(lambda: KMeans(count, random_state=seed).fit(x).cluster_centers_),
    ]
    (faster_seconds, faster_means), errors = (
        min(peers, key=lambda run: run[0]),
        [compute_squared_error(means, x) for _, means in peers],
    )
    wait_for_idle_threads()
    seconds, fit = time_call(lambda: pyroem.fit_kmeans(x, count, seed=seed))
    error_ratio = compute_squared_error(fit.mixture.means, x) / min(errors)
    quick_cell, target = "not reached", compute_squared_error(faster_means, x)
    for step_count in (0, 1, 2, 4, 8, 16, 32):
        quick_seconds, quick = time_call(
            lambda: pyroem.fit_kmeans(x, count, start="tree", max_iter=step_count, tol=0, seed=seed)
        )
        if compute_squared_error(quick.mixture.means, x) <= target:
            quick_cell = f"{format_with_limit(quick_seconds / faster_seconds, 0.5)}, {step_count} steps"
            break
    print_row(name, peers[0][0], peers[1][0], seconds, format_with_limit(error_ratio, 1, digit_count=4), quick_cell)


def benchmark_product_quantizer(rng, seed, set_count=16, dims=8):
    x = rng.standard_normal((ROW_COUNT, set_count * dims), np.float32)
    subvectors = np.ascontiguousarray(x.reshape(ROW_COUNT, set_count, dims).swapaxes(0, 1))
    quantizer = faiss.ProductQuantizer(x.shape[1], set_count, 8)
    peer_seconds, _ = time_call(lambda: quantizer.train(x))
    peer_error = sum(
        map(compute_squared_error, faiss.vector_to_array(quantizer.centroids).reshape(set_count, -1, dims), subvectors)
    )
    print_header("product quantiser", "faiss, s", "relative time", "relative error")
    wait_for_idle_threads()
    for name, options in (("default", {}), ("tree", {"start": "tree", "max_iter": 0, "tol": 0})):
        seconds, fit = time_call(lambda: pyroem.fit_kmeans(subvectors, 256, batched=True, seed=seed, **options))
        error_ratio = sum(map(compute_squared_error, fit.mixture.means, subvectors)) / peer_error
        print_row(
            name,
            peer_seconds,
            format_with_limit(seconds / peer_seconds, 0.5),
            format_with_limit(error_ratio, 1, digit_count=4),
        )


def benchmark_top_k(rng, k=8):
    print_header("predict_top_k: D, K", "faiss, s", "relative time")
    for dims, count in ((2, 256), (8, 256), (32, 1024), (128, 1024), (768, 1024)):
        x, means = (rng.standard_normal((size, dims), np.float32) for size in (ROW_COUNT // 2, count))
        mixture = pyroem.SphericalMixture(torch.full((count,), 1 / count), torch.tensor(means), torch.ones(count))
        peer_seconds = min(time_call(lambda: faiss.knn(x, means, k))[0] for _ in range(3))
        wait_for_idle_threads()
        seconds = min(time_call(lambda: mixture.predict_top_k(torch.from_numpy(x), k))[0] for _ in range(3))
        print_row(f"{dims}, {count:,}", peer_seconds, format_with_limit(seconds / peer_seconds, 1))


def measure_scanned_share(means, x, queries, nearest, recall=0.9):
    """The share of the rows that an inverted index on `means` scans, at that recall of the `nearest` row."""
    codes = faiss.knn(x, means, 1)[1][:, 0]
    probes = faiss.knn(queries, means, len(means))[1]
    recalls = (probes == codes[nearest, None]).cumsum(1).mean(0)
    shares = np.bincount(codes, minlength=len(means))[probes].cumsum(1).mean(0) / len(x)
    return np.interp(recall, np.r_[0, recalls], np.r_[0, shares])


def benchmark_index(paths, seed, count=256, query_count=5000):
    print_header("inverted index", "rows scanned at a recall of 0.9, relative to faiss")
    datasets = {"patches": sample_image_patches(ROW_COUNT, 4), "curved": sample_tanh_manifold(ROW_COUNT)}
    for name, dataset in (datasets | {path.stem: np.load(path)[:ROW_COUNT] for path in paths}).items():
        queries, x = np.split(dataset, [query_count])
        nearest = faiss.knn(queries, x, 1)[1][:, 0]
        codebooks = pyroem.fit_kmeans(x, count, seed=seed).mixture.means.numpy(), run_faiss(x, count)
        actual, baseline = (measure_scanned_share(means, x, queries, nearest) for means in codebooks)
        print_row(name, format_with_limit(actual / baseline, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    pyroem.fit_kmeans(make_blobs(20_000, 1, 16)[0], 16)  # these compile the kernels
    for start in ("auto", "tree"):
        pyroem.fit_kmeans(make_blobs(20_000, 32, 128)[0], 128, start=start)
    print_header(
        "data, D, K",
        "faiss, s",
        "scikit-learn, s",
        "fit_kmeans, s",
        "error, relative to the better",
        "tree: relative time to the faster's error",
    )
    for name, make_rows, count in iterate_datasets(rng, arguments.embeddings):
        if arguments.only in name:
            benchmark_dataset(name, make_rows().astype(np.float32), count, arguments.seed)
    if arguments.only in "product quantiser":
        benchmark_product_quantizer(rng, arguments.seed)
    if arguments.only in "predict_top_k":
        benchmark_top_k(rng)
    if arguments.only in "inverted index":
        benchmark_index(arguments.embeddings, arguments.seed)


if __name__ == "__main__":
    main()
