"""Fits of Pyro programs: their speed targets, their rate of success, and the coverage of their intervals.

python -m benchmarks.programs [speed] [svi] [log_prob] [optima] [coverage] [--seeds 20] [--reference programs.npz]

The default section is speed. The reference file has the arrays npreg (flexmix), nodata (mixtools) and gss82 (poLCA).
Without it, only simulated data are used.
"""

import argparse
import functools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_value

import pyroem
from benchmarks.common import format_speedup, measure_min_time, print_header, print_row, time_call
from tests.programs import hard_cases

GROUP_COUNT, COMPONENT_COUNT, DIMENSION_COUNT = 5, 6, 4


def make_grouped_problem(row_count, seed):
    """Return rows with per-group weights, a program that observes a mixture, and its enumerated equivalent."""
    torch.manual_seed(seed)
    group_indices = torch.randint(GROUP_COUNT, (row_count,))
    true_weights = dist.Dirichlet(torch.ones(COMPONENT_COUNT)).sample((GROUP_COUNT,))
    true_means = 3 * torch.randn(COMPONENT_COUNT, DIMENSION_COUNT)
    x = pyroem.SphericalMixture(true_weights[group_indices], true_means, 1.0).sample()

    def sample_parameters():
        means = pyro.sample("means", dist.Normal(0.0, 10.0).expand([COMPONENT_COUNT, DIMENSION_COUNT]).to_event(2))
        scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0).expand([COMPONENT_COUNT]).to_event(1))
        weights = pyro.sample("weights", dist.Dirichlet(torch.full((GROUP_COUNT, COMPONENT_COUNT), 2.0)).to_event(1))
        return weights[group_indices], means, scales

    def observe_mixture(x):
        weights, means, scales = sample_parameters()
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", pyroem.SphericalMixture(weights, means, scales**2), obs=x)

    def enumerate_assignments(x):
        weights, means, scales = sample_parameters()
        with pyro.plate("rows", len(x)):
            assignment = pyro.sample("assignment", dist.Categorical(weights), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.Normal(means[assignment], scales[assignment].unsqueeze(-1)).to_event(1), obs=x)

    return x, observe_mixture, enumerate_assignments


def make_svi(x, program, step_count):
    """Return SVI with means initialised at random rows. Its learning rate decays from 0.2 to 0.002 in `step_count`."""
    pyro.clear_param_store()
    values = {
        "means": x[torch.randperm(len(x))[:COMPONENT_COUNT]],
        "scales": torch.ones(COMPONENT_COUNT),
        "weights": torch.full((GROUP_COUNT, COMPONENT_COUNT), 1 / COMPONENT_COUNT),
    }
    guide = AutoDelta(pyro.poutine.block(program, expose=list(values)), init_loc_fn=init_to_value(values=values))
    decay = 0.01 ** (1 / step_count)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": decay, "betas": (0.8, 0.99), "clip_norm": 1e9})
    return SVI(program, guide, optimizer, TraceEnum_ELBO(max_plate_nesting=1))


def benchmark_grouped_fits(seed_count, svi_step_count=200):
    print_header("100,000 rows in groups: a converged fit, in SVI steps", "best", "median", "worst")
    max_medians = {"observed, EM": 16, "observed, GradientMAP": 15, "enumerated, EM": 45, "enumerated, GradientMAP": 43}
    costs_by_name = {}
    for seed in range(min(seed_count, 5)):
        x, mixture_program, enumerated_program = make_grouped_problem(100_000, seed)
        svi = make_svi(x, enumerated_program, svi_step_count)
        svi_step_seconds = measure_min_time(lambda: svi.step(x), 0.5)
        for name, program in (("observed", mixture_program), ("enumerated", enumerated_program)):
            for optimizer in (pyroem.EM(), pyroem.GradientMAP()):
                seconds, _ = time_call(lambda: pyroem.fit(x, program, optimizer, seed=seed))
                costs_by_name.setdefault(f"{name}, {type(optimizer).__name__}", []).append(seconds / svi_step_seconds)
    for name, costs in costs_by_name.items():
        print_row(name, min(costs), format_limit(np.median(costs), max_medians[name]), max(costs))


def benchmark_against_svi(seed_count, svi_run_count=5, svi_step_count=200):
    title = f"2,000 rows: nats above the best of {svi_run_count} SVI runs, over {seed_count} seeds"
    print_header(title, "minimum", "median", "maximum")
    gains = []
    for seed in range(seed_count):
        x, mixture_program, enumerated_program = make_grouped_problem(2000, seed)
        svi_runs = (make_svi(x, enumerated_program, svi_step_count) for _ in range(svi_run_count))
        best_elbo = max(-[svi.step(x) for _ in range(svi_step_count)][-1] for svi in svi_runs)
        gains.append(pyroem.fit(x, mixture_program, seed=seed).history[-1].item() - best_elbo)
    print_row("EM", min(gains), np.median(gains), max(gains))


def iterate_baseline_log_probs(x, logits, means, variances):
    """Yield functions that compute log p(x) in PyTorch: by differences and, for (K, D) `means`, by a matrix product."""

    def compute_log_prob(squared_distances):
        log_densities = -squared_distances / (2 * variances) - x.shape[-1] / 2 * (2 * math.pi * variances).log()
        return (logits.log_softmax(-1) + log_densities).logsumexp(-1)

    yield lambda: compute_log_prob((x[:, None] - means).square().sum(-1))
    if means.dim() == 2:
        yield lambda: compute_log_prob(x.square().sum(-1, keepdim=True) - 2 * x @ means.T + means.square().sum(-1))


def benchmark_log_prob():
    shapes = (256, 2, 5), (100_000, 4, 6), (20_000, 32, 32)
    print_header("log_prob and backward, against the fastest PyTorch baseline, at N, D, K", *map(str, shapes))
    for per_row_names in ("weights", "variances", "weights, means and variances"):
        speedup_cells = []
        for row_count, dimension_count, component_count in shapes:
            parameter_shapes = {
                "weights": (component_count,),
                "means": (component_count, dimension_count),
                "variances": (component_count,),
            }
            logits, means, variances = (
                torch.rand((row_count,) * (name in per_row_names) + shape) + 1
                for name, shape in parameter_shapes.items()
            )
            leaves = [tensor.requires_grad_() for tensor in (logits, 3 * means, variances)]
            x = torch.randn(row_count, dimension_count)

            def time_forward_and_backward(compute_log_prob):
                return measure_min_time(lambda: torch.autograd.grad(compute_log_prob().sum(), leaves), 0.3)

            seconds = time_forward_and_backward(
                lambda: pyroem.SphericalMixture(None, *leaves[1:], logits=leaves[0]).log_prob(x)
            )
            baseline_seconds = min(map(time_forward_and_backward, iterate_baseline_log_probs(x, *leaves)))
            speedup_cells.append(format_speedup(baseline_seconds / seconds, 1 if row_count >= 10_000 else None))
        print_row(f"per-row {per_row_names}", *speedup_cells)


def load_reference_cases(path):
    """Return x, the program and the published log-likelihood of each data set in the file at `path`, if any."""
    if path is None:
        return {}
    arrays = np.load(path)
    return {
        "npreg": (arrays["npreg"], functools.partial(hard_cases.regression_model, degree=2), -642.53),
        "nodata": (arrays["nodata"][:, [1, 0]], hard_cases.regression_model, -82.60),
        "gss82": (torch.tensor(arrays["gss82"]), hard_cases.latent_class_model, -2754.545),
    }


def format_limit(value, limit):
    return f"{value:.3g} (target at most {limit:g}{'' if value <= limit else ', MISSED'})"


def benchmark_speed(references):
    def time_fit(x, program, optimizer=None, **options):
        return measure_min_time(lambda: pyroem.fit(x, program, optimizer, seed=0, **options), 0.5)

    x, program, _ = references.get("npreg") or hard_cases.make_quadratic_regressions(0)
    print_header("Two quadratic regressions on 200 rows", "")
    print_row("seconds for the default fit", format_limit(seconds := time_fit(x, program), 1))
    print_row("20 restarts, in default fits", format_limit(time_fit(x, program, restarts=20) / seconds, 3))

    print_header("EM against GradientMAP", "from the default start", "from the k-means++ start")
    for make_case in (
        hard_cases.make_crossing_lines,
        hard_cases.make_latent_classes,
        hard_cases.make_count_regressions,
    ):
        for row_count in (300, 5000):
            case, cells = make_case(0, row_count)[:2], []
            for start in ("auto", "kmeans++"):
                em, gradient = (
                    time_call(lambda: pyroem.fit(*case, optimizer, start=start, seed=0))[0]
                    for optimizer in (pyroem.EM(), pyroem.GradientMAP())
                )
                cells.append(format_speedup(gradient / em, 1))
            print_row(f"{make_case.__name__.removeprefix('make_')}, {row_count:,} rows", *cells)

    print_header("Beside a loop of single fits", "seconds", "speed-up")
    fit, rng = pyroem.fit(x, program, seed=0), np.random.default_rng(0)
    resamples = [x[rng.integers(len(x), size=len(x))] for _ in range(10)]
    loop_seconds = 50 * time_call(lambda: [pyroem.fit(rows, program, start=fit.values) for rows in resamples])[0]
    for name, call in (("compute_standard_errors", pyroem.compute_standard_errors), ("bootstrap", pyroem.bootstrap)):
        seconds = measure_min_time(lambda: call(x, fit), 0.5)
        print_row(f"{name}, against 500 refits", seconds, format_speedup(loop_seconds / seconds, None))
    programs = {count: functools.partial(program, component_count=count) for count in range(1, 5)}
    seconds = time_call(lambda: pyroem.select(x, programs, program=programs.get, seed=0))[0]
    loop_seconds = time_call(lambda: [pyroem.fit(x, each, seed=0) for each in programs.values()])[0]
    print_row("select, against 4 fits", seconds, format_speedup(loop_seconds / seconds, None))


def benchmark_optima(references, seed_count):
    def load_case(name, seed):
        if name in references:
            return references[name]
        x, program, truth = getattr(hard_cases, f"make_{name}")(seed)
        return x, program, pyroem.fit(x, program, start=truth).history[-1].item()

    print_header(f"Of {seed_count} seeds, those within 0.02 nats of the optimum (target 95%)", "EM", "GradientMAP")
    for name in (*references, *(make_case.__name__.removeprefix("make_") for make_case in hard_cases.FACTORIES)):
        counts = np.zeros(2, int)
        for seed in range(seed_count):
            x, program, optimum = load_case(name, seed)
            fits = (pyroem.fit(x, program, optimizer, seed=seed) for optimizer in (pyroem.EM(), pyroem.GradientMAP()))
            counts += [fit.converged and fit.history[-1].item() > optimum - 0.02 for fit in fits]
        print_row(name, *map(str, counts))


def benchmark_coverage(dataset_count):
    print_header(f"Coverage of 95% intervals over {dataset_count} data sets", "1.96 standard errors", "bootstrap")
    for make_case in (hard_cases.make_quadratic_regressions, hard_cases.make_zero_inflated_counts):
        is_covered = {}
        for seed in range(dataset_count):
            x, program, truth = make_case(seed)
            fit = pyroem.fit(x, program, start=truth)
            errors, intervals = pyroem.compute_standard_errors(x, fit), pyroem.bootstrap(x, fit, 200, seed=seed)
            for name, (value, _, lower, upper) in intervals.items():
                expected = torch.tensor(truth[name])
                pair = (value - expected).abs() < 1.96 * errors[name], (lower < expected) & (expected < upper)
                is_covered.setdefault(name, []).append([mask.double().mean().item() for mask in pair])
        for name, fractions in is_covered.items():
            print_row(name, *(f"{fraction:.0%}" for fraction in np.mean(fractions, 0)))


if __name__ == "__main__":
    sections = {
        "speed": lambda: (benchmark_speed(references), benchmark_grouped_fits(arguments.seeds)),
        "svi": lambda: benchmark_against_svi(arguments.seeds),
        "log_prob": benchmark_log_prob,
        "optima": lambda: benchmark_optima(references, arguments.seeds),
        "coverage": lambda: benchmark_coverage(5 * arguments.seeds),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--reference", help="the path of programs.npz")
    arguments = parser.parse_args()
    references = load_reference_cases(arguments.reference)
    for section in arguments.sections or ["speed"]:
        sections[section]()
