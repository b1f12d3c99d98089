"""Timing, synthetic data and Markdown table output for the benchmarks."""

import importlib
import time
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import distributions as td

import pyroem

warnings.filterwarnings("ignore")  # many fits stop at max_iter deliberately


def import_optional(name: str) -> ModuleType | None:
    """Import a baseline library that has no release for some Python versions. On failure, report it and return None."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"{name} is excluded from the comparison: {error}", flush=True)
        return None


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the elapsed seconds and the result of `function()`."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def wait_for_idle_threads() -> None:
    """Sleep until the previous library's worker threads have stopped spin-waiting."""
    time.sleep(0.15)


def measure_min_time(function: Callable[[], Any], min_total_seconds: float = 1.0) -> float:
    """Return the minimum seconds per call of `function`, repeated for `min_total_seconds` after one warm-up call.

    If the warm-up call takes over 20 seconds, return its time instead.
    """
    warm_up_seconds, _ = time_call(function)
    if warm_up_seconds > 20:
        return warm_up_seconds
    wait_for_idle_threads()
    durations = [time_call(function)[0]]
    while sum(durations) < min_total_seconds:
        durations.append(time_call(function)[0])
    return min(durations)


def measure_step_time(run_steps: Callable[[int], Any], step_count: int) -> float:
    """Return the marginal seconds per step of `run_steps`, which excludes the setup time of a fit."""
    return (measure_min_time(lambda: run_steps(1 + step_count)) - measure_min_time(lambda: run_steps(1))) / step_count


def make_blobs(
    row_count: int,
    dimension_count: int,
    component_count: int,
    mean_scale: float = 3.0,
    seed: int = 0,
    dtype: Any = np.float32,
) -> Any:
    """Return rows (N, D), labels (N,) and means (K, D) of unit-variance clusters with means from N(0, mean_scale²)."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, mean_scale, (component_count, dimension_count)).astype(dtype)
    labels = rng.integers(component_count, size=row_count)
    return means[labels] + rng.standard_normal((row_count, dimension_count), dtype=dtype), labels, means


def make_perturbed_mixture(means: np.ndarray, seed: int = 1) -> pyroem.SphericalMixture:
    """Return an initial mixture whose means are `means` plus N(0, 0.5²) noise in each coordinate."""
    perturbed_means = means + np.random.default_rng(seed).normal(0, 0.5, means.shape).astype(means.dtype)
    return pyroem.SphericalMixture([1 / len(means)] * len(means), torch.from_numpy(perturbed_means), [1.5] * len(means))


def make_sklearn_mixture(component_count: int, start: pyroem.SphericalMixture | None = None, **options: Any) -> Any:
    """Return an unfitted spherical `GaussianMixture`, initialised from `start` unless that is None."""
    from sklearn.mixture import GaussianMixture  # `make gpu` imports this module without scikit-learn

    if start is not None:
        weights = start.weights.double().numpy()
        options |= {
            "weights_init": (weights / weights.sum()).astype(start.means.numpy().dtype),
            "means_init": start.means.numpy(),
            "precisions_init": 1 / start.variances.numpy(),
            "init_params": "random_from_data",
        }
    return GaussianMixture(component_count, covariance_type="spherical", **options)


def make_torch_mixture(weights: torch.Tensor, means: torch.Tensor, variances: torch.Tensor) -> td.Distribution:
    return td.MixtureSameFamily(td.Categorical(weights), td.Independent(td.Normal(means, variances.sqrt()[:, None]), 1))


def print_header(*column_names: str) -> None:
    print("\n| " + " | ".join(column_names) + " |\n" + "|---" * len(column_names) + "|", flush=True)


def print_row(*cells: Any) -> None:
    def format_cell(cell: Any) -> str:
        return cell if isinstance(cell, str) else f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}"

    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


def format_speedup(speedup: float, target: float | None) -> str:
    """Format `speedup` with its `target`, if any, and mark it MISSED if it is below the target."""
    suffix = "" if target is None else f" (target {target:g}x{'' if speedup >= target else ', MISSED'})"
    return f"{speedup:.1f}x{suffix}"
