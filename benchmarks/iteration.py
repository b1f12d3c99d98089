"""One EM iteration compared with scikit-learn, torchgmm and pomegranate, and one gradient step with Pyro's SVI.

python -m benchmarks.iteration [--between]
"""

import argparse
import functools
import logging

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from pyro.infer import SVI, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta

import pyroem
from benchmarks.common import (
    format_speedup,
    import_optional,
    make_blobs,
    make_perturbed_mixture,
    make_sklearn_mixture,
    measure_min_time,
    measure_step_time,
    print_header,
    print_row,
)

torchgmm = import_optional("torchgmm.bayes")

# The target speed-up over the fastest baseline for each (N, D, K).
TARGET_SPEEDUPS = {
    (1_000, 2, 3): 3,
    (1_000_000, 2, 8): 40,
    (200_000, 16, 32): 15,
    (100_000, 128, 64): 6,
    (50_000, 768, 100): 5,
    (100_000, 32, 1024): 15,
}
INTERMEDIATE_SHAPES = [
    (5_000, 2, 10),
    (5_100, 2, 10),
    (5_000, 70, 7),
    (30_000, 1, 2),
    (300_000, 7, 5),
    (20_000, 300, 9),
    (10_000, 2_000, 3),
]


def run_pyroem(x, start, step_count, accelerate=False):
    return pyroem.fit(x, len(start.weights), pyroem.EM(step_count, 0, accelerate), start=start).mixture.means.numpy()


def run_sklearn(x, start, step_count):
    return make_sklearn_mixture(len(start.weights), start, max_iter=step_count, tol=0, reg_covar=0).fit(x).means_


def run_torchgmm(x, start, step_count):
    """torchgmm accepts only initial means, and estimates the initial weights and variances from them."""
    options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "accelerator": "cpu"}
    model = torchgmm.GaussianMixture(
        len(start.weights),
        covariance_type="spherical",
        init_means=start.means,
        convergence_tolerance=0,
        trainer_params={"max_epochs": step_count, **options},
    )
    return model.fit(torch.from_numpy(x)).model_.means.numpy()


def run_pomegranate(x, start, step_count):
    """pomegranate has no working spherical covariance, so this uses diagonal components."""
    components = [
        Normal(mean.clone(), variance.repeat(len(mean)), covariance_type="diag")
        for mean, variance in zip(start.means, start.variances, strict=True)
    ]
    model = GeneralMixtureModel(components, priors=start.weights.clone(), check_data=False)
    for _ in range(step_count):
        model.summarize(torch.from_numpy(x))
        model.from_summaries()
    return torch.stack([component.means for component in model.distributions]).numpy()


def benchmark_em_steps(target_speedups, mean_scale=3.0):
    logging.disable(logging.WARNING)
    print_header(
        "N, D, K", "scikit-learn", "torchgmm", "pomegranate", "pyroem", "speed-up", "float64", "accelerated", "error, σ"
    )
    for (row_count, dimension_count, component_count), target in target_speedups.items():
        x, _, means = make_blobs(row_count, dimension_count, component_count, mean_scale)
        start = make_perturbed_mixture(means)
        step_count = 50 if row_count * component_count < 1e5 else 4
        is_enabled = {run_sklearn: True, run_torchgmm: torchgmm, run_pomegranate: x.size * component_count < 2e8}
        baselines = [run for run in is_enabled if is_enabled[run]]
        baseline_ms = {run: 1e3 * measure_step_time(functools.partial(run, x, start), step_count) for run in baselines}
        float32_ms, float64_ms, accelerated_ms = (
            1e3 * measure_step_time(functools.partial(run_pyroem, data, start, accelerate=accelerate), 2 * step_count)
            for data, accelerate in ((x, False), (x.astype(np.float64), False), (x, True))
        )
        actual_means = run_pyroem(x, start, 3)
        baseline_means = [run_sklearn(x.astype(np.float64), start.to(torch.float64), 3)]
        baseline_means += [run(x, start, 3) for run in baselines[1:]]
        errors = [np.abs(expected_means - actual_means).max() for expected_means in baseline_means]
        assert errors[0] < 1e-4, f"the means differ from scikit-learn's by {errors[0]} after 3 steps, expected < 1e-4"
        print_row(
            f"{row_count:,}, {dimension_count}, {component_count}",
            *(baseline_ms.get(run, "–") for run in is_enabled),
            float32_ms,
            format_speedup(min(baseline_ms.values()) / float32_ms, target),
            float64_ms,
            accelerated_ms,
            ", ".join(f"{error:.0e}" for error in errors),
        )


def make_svi_step(x, component_count):
    """Return `SVI.step` for a standard enumerated Pyro mixture with an `AutoDelta` guide."""

    @config_enumerate
    def model():
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(component_count)))
        with pyro.plate("components", component_count):
            means = pyro.sample("means", dist.Normal(torch.zeros(x.shape[1]), 10.0).to_event(1))
            scales = pyro.sample("scales", dist.LogNormal(0.0, 2.0))
        with pyro.plate("rows", len(x)):
            assignment = pyro.sample("assignment", dist.Categorical(weights))
            pyro.sample("obs", dist.Normal(means[assignment], scales[assignment].unsqueeze(-1)).to_event(1), obs=x)

    pyro.clear_param_store()
    guide = AutoDelta(pyro.poutine.block(model, expose=["weights", "means", "scales"]))
    return SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), TraceEnum_ELBO(max_plate_nesting=1)).step


def benchmark_gradient_steps():
    print_header("N, D, K", "Pyro SVI step", "L-BFGS step", "speed-up")
    for row_count, dimension_count, component_count in ((200_000, 2, 8), (1_000_000, 2, 8), (200_000, 16, 32)):
        # The clusters overlap, so that the fit does not converge before the last timed step.
        x, _, means = make_blobs(row_count, dimension_count, component_count, mean_scale=3 / dimension_count**0.5)

        def run_gradient(step_count):
            optimizer = pyroem.GradientMAP(None, step_count, 0)
            return pyroem.fit(x, component_count, optimizer, start=make_perturbed_mixture(means))

        svi_ms = 1e3 * measure_min_time(make_svi_step(torch.from_numpy(x), component_count))
        step_ms = 1e3 * measure_step_time(run_gradient, 20)
        shape_cell = f"{row_count:,}, {dimension_count}, {component_count}"
        print_row(shape_cell, svi_ms, step_ms, format_speedup(svi_ms / step_ms, 100))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--between", action="store_true", help="intermediate shapes, and fully overlapping clusters")
    print("Milliseconds. The error is the maximum difference between pyroem's means and each baseline's after 3 steps.")
    if parser.parse_args().between:
        benchmark_em_steps(dict.fromkeys(INTERMEDIATE_SHAPES, 3))
        benchmark_em_steps(dict.fromkeys(list(TARGET_SPEEDUPS)[2:], 3), mean_scale=0.02)
    else:
        benchmark_em_steps(TARGET_SPEEDUPS)
        benchmark_gradient_steps()
