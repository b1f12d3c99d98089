"""The two CUDA kernels compared with a reference EM step in PyTorch, both eager and compiled.

python -m benchmarks.gpu [--bandwidth 3350] [--teraflops 67]

The hardware limits default to an H100 SXM's, in GB/s and float32 TFLOP/s. `--device cpu --shrink 500` only checks
that this script runs.
"""

import argparse
import math
import os

import torch

import pyroem
from benchmarks.common import (
    format_speedup,
    make_blobs,
    make_perturbed_mixture,
    measure_min_time,
    measure_step_time,
    print_header,
    print_row,
)

# The target milliseconds per EM step for each (N, D, K).
TARGET_MS = {
    (20_000, 32, 16): 0.2,
    (1_000_000, 32, 32): 0.4,
    (1_000_000, 32, 1024): 4,
    (10_000_000, 2, 8): None,
    (200_000, 768, 100): None,
}


def run_reference_step(x, weights, means, variances):
    """Return the parameters after one EM step, computed with unfused matrix products."""
    squared_norms = x.square().sum(1, keepdim=True)
    squared_distances = squared_norms - 2 * x @ means.T + means.square().sum(1)
    log_coefficients = weights.log() - x.shape[1] / 2 * (2 * math.pi * variances).log()
    responsibilities = (log_coefficients - squared_distances / (2 * variances)).softmax(1)
    counts = responsibilities.sum(0)
    means = responsibilities.T @ x / counts[:, None]
    variances = ((responsibilities.T @ squared_norms)[:, 0] / counts - means.square().sum(1)) / x.shape[1]
    return counts / len(x), means, variances


def benchmark_shape(shape, arguments):
    row_count, dimension_count, component_count = shape
    x, _, means = make_blobs(max(row_count // arguments.shrink, 16 * component_count), dimension_count, component_count)
    x = torch.from_numpy(x).to(arguments.device)
    start = make_perturbed_mixture(means).to(arguments.device)

    def run_baseline(run_step, step_count):
        parameters = start.weights, start.means, start.variances
        for _ in range(step_count):
            parameters = run_step(x, *parameters)
        return parameters[1].cpu()

    def run_em(step_count):
        optimizer = pyroem.EM(step_count, 0, accelerate=False)
        return pyroem.fit(x, component_count, optimizer, start=start).mixture.means.cpu()

    def run_gradient(step_count):
        optimizer = pyroem.GradientMAP(None, step_count, 0)
        return pyroem.fit(x, component_count, optimizer, start=start).mixture.means.cpu()

    run_compiled_step = torch.compile(run_reference_step, backend="eager" if arguments.device == "cpu" else "inductor")
    eager_ms = 1e3 * measure_step_time(lambda step_count: run_baseline(run_reference_step, step_count), 32)
    compiled_ms = 1e3 * measure_step_time(lambda step_count: run_baseline(run_compiled_step, step_count), 32)
    memory_seconds = x.nbytes / (arguments.bandwidth * 1e9)
    compute_seconds = 4 * x.numel() * component_count / (arguments.teraflops * 1e12)
    roofline_ms = 1e3 * max(memory_seconds, compute_seconds)
    has_targets = row_count >= 1e6
    for kernel_name, triton_flag in (("PyTorch", "0"), ("Triton", "1")):
        os.environ["PYROEM_TRITON"] = triton_flag
        torch.testing.assert_close(run_em(2), run_baseline(run_reference_step, 2), atol=1e-2, rtol=0)
        em_step_ms = 1e3 * measure_step_time(run_em, 32)
        gradient_step_ms = 1e3 * measure_step_time(run_gradient, 3)
        fit_ms = 1e3 * measure_min_time(lambda: pyroem.fit(x, component_count, seed=0).mixture.means.cpu(), 0)
        print_row(
            f"{len(x):,}, {dimension_count}, {component_count}",
            kernel_name,
            em_step_ms,
            TARGET_MS[shape] or "–",
            format_speedup(eager_ms / em_step_ms, 5 if has_targets else None),
            format_speedup(compiled_ms / em_step_ms, 2 if has_targets else None),
            gradient_step_ms,
            fit_ms,
            f"{em_step_ms / roofline_ms:.1f}x",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--bandwidth", type=float, default=3350)
    parser.add_argument("--teraflops", type=float, default=67)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if arguments.device != "cpu" else "CPU", "in float32, milliseconds")
    print_header(
        "N, D, K",
        "kernel",
        "EM step",
        "target",
        "against eager",
        "against compiled",
        "gradient step",
        "default fit",
        "EM step / roofline",
    )
    for shape in TARGET_MS:
        benchmark_shape(shape, arguments)
