"""An out-of-core fit of a memory-mapped file, one pass of online EM, and the all-reduce overhead of a distributed fit.

python -m benchmarks.scale [--gigabytes 4]

This writes a temporary file of `--gigabytes`. It reads private memory from /proc, so it requires Linux.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed

import pyroem
from benchmarks.common import make_blobs, make_perturbed_mixture, time_call


def read_private_memory_mb():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def benchmark_out_of_core(temporary_directory, gigabytes):
    true_mixture = make_perturbed_mixture(make_blobs(1, 16, 32)[2])
    path = temporary_directory / "rows.npy"
    output_map = np.lib.format.open_memmap(path, "w+", np.float32, (int(gigabytes * 1e9) // 64, 16))
    for chunk in np.array_split(output_map, 400):
        chunk[:] = true_mixture.sample((len(chunk),))
    output_map.flush()
    x_mapped, memory_samples = np.load(path, mmap_mode="r"), []
    pyroem.fit(x_mapped[:100_000], 32)  # warm-up
    mapped_seconds, _ = time_call(
        lambda: pyroem.fit(x_mapped, 32, seed=0, callback=lambda _: memory_samples.append(read_private_memory_mb()))
    )
    x_in_memory = np.array(x_mapped)
    in_memory_seconds, _ = time_call(lambda: pyroem.fit(x_in_memory, 32, seed=0))
    print(
        f"{gigabytes} GB mapped: {mapped_seconds:.1f} s, {in_memory_seconds / mapped_seconds:.0%} of in-memory speed "
        f"(target 80%), {max(memory_samples):.0f} MB of private memory including torch (target 500)"
    )


def benchmark_online_em():
    x, labels, _ = make_blobs(4_000_000, 8, 16, mean_scale=1.2)
    batch_seconds, batch_fit = time_call(lambda: pyroem.fit(x, 16, seed=0))
    for order, rows, target in (("shuffled", x, 1e-3), ("sorted", x[labels.argsort()], 0.05)):
        seconds, online_fit = time_call(
            lambda: pyroem.fit(iter(np.array_split(rows, 400)), 16, pyroem.OnlineEM(), seed=0)
        )
        shortfall = (batch_fit.log_likelihood - online_fit.log_prob(x).sum(dtype=torch.float64)) / len(x)
        print(
            f"Online, 4M {order} rows: {shortfall:.1e} nats per row below EM (target {target:g}), "
            f"{seconds:.1f} s against {batch_seconds:.1f} s"
        )


def benchmark_all_reduce(rank, temporary_directory):
    """Run one rank of a two-process fit. The ranks rendezvous through a file in `temporary_directory`."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{temporary_directory}/store", world_size=2, rank=rank)
    x, _, means = make_blobs(2_000_000, 16, 32)
    timestamps, message = [], torch.zeros(32 * 18 + 3, dtype=torch.float64)
    options = {
        "start": make_perturbed_mixture(means),
        "group": distributed.group.WORLD,
        "callback": lambda _: timestamps.append(time.perf_counter()),
    }
    pyroem.fit(x, 32, pyroem.EM(40, 0, False), **options)
    pass_seconds = np.median(np.diff(timestamps))
    all_reduce_seconds = np.median([time_call(lambda: distributed.all_reduce(message))[0] for _ in range(200)])
    if rank == 0:
        print(
            f"4M rows on 2 ranks: a pass takes {1e3 * pass_seconds:.1f} ms, of which the all-reduce takes "
            f"{1e3 * all_reduce_seconds:.2f} ms, or {all_reduce_seconds / pass_seconds:.1%} (target 5%)"
        )
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_out_of_core(Path(temporary_directory), parser.parse_args().gigabytes)
        benchmark_online_em()
        torch.multiprocessing.spawn(benchmark_all_reduce, (temporary_directory,), nprocs=2)
