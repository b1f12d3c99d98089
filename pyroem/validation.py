"""The validation suite: checks that an optimiser is monotone, and converges to an optimum that another confirms.

Each proposal is re-evaluated in float64 by the enumerated Pyro model, before the loop could roll it back. The
optimiser's reported history is not used.

    python -m pyroem.validation [--device cuda] [--dtype float64]
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from torch import Tensor

from pyroem.core import Parameters
from pyroem.core.e_step import compute_log_normal
from pyroem.data.source import concatenate_blocks
from pyroem.distributions import SphericalMixture
from pyroem.fitting import Fit, fit
from pyroem.fitting.programs import ProgramFit
from pyroem.fitting.variational import VariationalFit
from pyroem.kernels import TorchKernel
from pyroem.model import MixtureModel, Prior
from pyroem.model.evaluation import Program, block_pyro_handlers, compute_enumerated_log_likelihood, compute_log_prior
from pyroem.optimizers import EM, GradientMAP, HardEM, Optimizer, VariationalEM, as_optimizer, protocol
from pyroem.problems import MixtureProblem, Problem, State, VariationalProblem, coordinates
from pyroem.programs.tracing import substitute_module_parameters
from pyroem.utils import checks
from pyroem.utils.arrays import fork_generators, to_numpy, to_torch
from pyroem.utils.batches import map_leaves
from pyroem.utils.formatting import format_table

_MAX_REMAINING_GAIN = 1e-5  # nats per row: 1,000 times the default tolerance, and far below the gap between optima
_REFERENCE_RELATIVE_ERROR = 1e-13  # of the objective, evaluated in float64


@dataclass(frozen=True)
class Case:
    """A problem to validate on.

    Attributes:
        x: shape (N,) or (N, D).
        model: a `MixtureModel`, or a program.
        options: `fit`'s `sample_weight` (integers), `labels` and `missing`.
    """

    name: str
    x: np.ndarray
    model: MixtureModel | Program
    options: dict[str, Any] = field(default_factory=dict)


class Result(NamedTuple):
    """The result of one optimiser on one case. Objective differences are in nats per row."""

    optimizer: str
    case: str
    steps: int
    rise: float  # the total increase of the objective
    worst_drop: float  # the largest decrease in one step
    left: float  # the remaining gain, which a second optimiser obtains from the final parameters
    failures: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """The suite's results. It prints as a table."""

    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return not any(result.failures for result in self.results)

    def __repr__(self) -> str:
        lines = [
            (
                f"{result.optimizer}: {result.case}",
                result.steps,
                f"{result.rise:.2e}",
                f"{result.worst_drop:z.0e}",
                f"{result.left:.0e}",
                ", ".join(result.failures) or "ok",
            )
            for result in self.results
        ]
        passed_count = sum(not result.failures for result in self.results)
        summary = f"{passed_count} of {len(lines)} checks hold. Values are in nats per row."
        return format_table(("case", "steps", "rise", "worst drop", "left", "status"), lines) + "\n" + summary


def cases(seed: int = 0) -> list[Case]:
    """Small problems that differ in dimension, overlap, units, prior and kind of data."""
    rng = np.random.default_rng(seed)

    def sample_blobs(row_count: int, dims: int, component_count: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        means = rng.normal(0, spacing / 8 / dims**0.5, (component_count, dims))
        means[:, 0] += spacing * np.arange(component_count)
        labels = rng.choice(component_count, row_count, p=rng.dirichlet(np.full(component_count, 20)))
        noise = rng.normal(size=(row_count, dims)) * rng.uniform(0.7, 1.3, component_count)[labels, None]
        return means[labels] + noise, labels

    x, labels = sample_blobs(400, 3, 3, 4)
    x_with_missing = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    x_with_background = np.r_[x, rng.spawn(1)[0].uniform(-15, 25, (40, 3))]
    prior = Prior(x.mean(0), 0.5, 3.0, 2.0, concentration=2.0)
    return [
        Case("separated", sample_blobs(300, 2, 3, 6)[0], MixtureModel(3)),
        Case("overlapping", sample_blobs(600, 1, 2, 3.5)[0], MixtureModel(2)),
        Case("20 dimensions", sample_blobs(300, 20, 3, 6)[0], MixtureModel(3)),
        Case("small units, offset", 1e-6 * (sample_blobs(300, 2, 2, 4)[0] + 50), MixtureModel(2)),
        Case("tied variance", sample_blobs(400, 2, 4, 4)[0], MixtureModel(4, tied_variance=True)),
        Case("prior", x, MixtureModel(3, prior=prior)),
        Case("tied, with a prior", x, MixtureModel(3, tied_variance=True, prior=prior)),
        Case("variance floor", x, MixtureModel(3, min_variance=1.2)),
        Case(
            "fixed parameters",
            x,
            MixtureModel(3, fixed={"means": {0: [0, 0, 0]}, "weights": {1: 0.3}, "variances": {2: 1}}),
        ),
        Case("row weights", x, MixtureModel(3), {"sample_weight": rng.integers(0, 4, len(x))}),
        Case("labels", x, MixtureModel(3), {"labels": np.where(rng.random(len(x)) < 0.1, labels, -1)}),
        Case("missing values", x_with_missing, MixtureModel(3), {"missing": "marginalize"}),
        Case("outlier", np.r_[x, [[300, 0, 0]]], MixtureModel(3)),
        Case("background", x_with_background, MixtureModel(3, background=True)),
        Case(
            "background, tied, with a prior",
            x_with_background,
            MixtureModel(3, tied_variance=True, prior=prior, fixed={"weights": {1: 0.3}}, background=True),
        ),
    ]


def validate(
    optimizers: Optimizer | Mapping[str, Optimizer] | None = None,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    problems: list[Case] | None = None,
    seed: int = 0,
) -> Report:
    """Run optimisers from k-means++ initialisations, and check each run.

    A run fails if a step lowers the objective by more than the rounding error, if the objective does not increase, or
    if a second optimiser gains more than 1e-5 nats per row from the final parameters. That optimiser is `EM` for
    `GradientMAP`, and otherwise `GradientMAP`. Each step of plain EM must also increase Q, and maximise it. A run
    also fails if the optimiser raises, or proposes parameters that the model forbids, such as unnormalised weights.

    Args:
        optimizers: one optimiser, or a mapping from names to optimisers. The default is plain EM, accelerated EM and
            gradient MAP, plus variational EM and hard EM on the default problems. The ELBO must equal Pyro's estimate.
            Hard EM is held to the classification likelihood, and only another run of it may be the second optimiser.
        problems: the default is `cases(seed)`.
    """
    if optimizers is None:
        optimizers = {"plain EM": EM(accelerate=False), "EM": EM(), "gradient MAP": GradientMAP()}
        optimizers |= {} if problems else {"variational EM": VariationalEM(), "hard EM": HardEM()}
    if not isinstance(optimizers, Mapping):
        optimizers = {type(optimizers).__name__: optimizers}
    results = []
    with checks.suppress_warnings(), np.errstate(all="ignore"):
        for name, optimizer in optimizers.items():
            for case in problems or [case for case in cases(seed) if _is_case_supported(optimizer, case)]:
                x = torch.as_tensor(case.x, dtype=dtype, device=device)
                results.append(_validate_run(name, as_optimizer(optimizer), case, x, seed))
    return Report(tuple(results))


def _is_case_supported(optimizer: Optimizer, case: Case) -> bool:
    """`VariationalEM` rejects fixed values, a background and labels, and Pyro's ELBO rejects missing values."""
    assert isinstance(case.model, MixtureModel)
    needs_map = case.model.fixed or case.model.background is True or case.options.keys() - {"sample_weight"}
    return not (protocol.is_variational(optimizer) and needs_map)


class _RecordingOptimizer:
    """Wraps an optimiser, and records its problem and every proposal."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.max_iter, self.tol = optimizer, optimizer.max_iter, optimizer.tol
        self.is_variational = protocol.is_variational(optimizer)
        self.is_hard = protocol.is_hard(optimizer)
        self.proposals: list[Parameters] = []

    def init(self, problem: Problem, start: Parameters) -> State:
        self.problem = problem
        self.proposals = [start]
        return self.optimizer.init(problem, start)

    def step(self, problem: Problem, state: State) -> State:
        state = self.optimizer.step(problem, state)
        self.proposals.append(map_leaves(np.copy, state.parameters))
        return state

    def find_violations(self, rtol: float = 1e-5) -> list[str]:
        """Name the parameters that a finite proposal put outside the model's constraints, by more than `rtol`."""
        if type(problem := self.problem) is not MixtureProblem:
            return []
        shapes = [np.shape(values) for values in self.proposals[0]]
        names = {
            name: None
            for proposal in self.proposals
            if [np.shape(values) for values in proposal] == shapes and all(np.isfinite(x).all() for x in proposal)
            for name, values, projected in zip(Parameters._fields, proposal, problem.project(proposal), strict=True)
            if not np.allclose(values, projected, rtol, atol=np.finfo(np.float32).tiny)
        }
        return [f"infeasible {name}" for name in names]


def _validate_run(name: str, optimizer: Optimizer, case: Case, x: Tensor, seed: int) -> Result:
    """A faulty optimiser gives a failed `Result`, so that the other results are not lost. An invalid `case` raises."""
    recorder, failures = _RecordingOptimizer(optimizer), []
    try:
        result = fit(x, case.model, recorder, start="kmeans++", seed=seed, **case.options)
        if not (failures := recorder.find_violations()):
            return _check_fit(name, case, x, result, recorder)
    except Exception as error:
        if not recorder.proposals:
            raise
        failures = [*recorder.find_violations(), f"raised {type(error).__name__}: {error}"]
    return Result(name, case.name, len(recorder.proposals) - 1, np.nan, np.nan, np.nan, tuple(failures))


def _check_fit(name: str, case: Case, x: Tensor, result: Fit | ProgramFit, recorder: _RecordingOptimizer) -> Result:
    optimizer, problem, proposals = recorder.optimizer, recorder.problem, recorder.proposals
    if isinstance(result, VariationalFit):
        assert isinstance(problem, VariationalProblem)
        return _validate_variational_run(name, case, x, result, problem, proposals)
    second_type = HardEM if recorder.is_hard else EM if isinstance(optimizer, GradientMAP) else GradientMAP
    second_optimizer = second_type(tol=1e-10)
    refit = fit(x, case.model, second_optimizer, start=result.values, **case.options)
    # The rounding error has one term for the optimiser, in the rows' dtype, and one for the reference objective.
    if isinstance(result, ProgramFit):
        site_values = [*map(problem.build_values, proposals), result.values, refit.values]
        *history, final_value, refit_value = (_compute_program_objective(result, x, values) for values in site_values)
        reference_ulps = 4  # Pyro sums the objective in the program's dtype
        rounding_error = problem.data.eps * (problem.data.dims + reference_ulps * max(1, abs(history[0])))
    else:
        assert isinstance(problem, MixtureProblem)
        assert refit.mixture is not None
        build_objective = _build_classification_objective if recorder.is_hard else _build_reference_objective
        compute_objective = build_objective(case, result.model, x.double().view(len(x), -1))
        mixtures = [
            SphericalMixture.from_parameters(proposal, (), torch.float64, x.device, problem.has_background)
            for proposal in proposals
        ]
        mixtures += [_to_normalized_float64(result.mixture), _to_normalized_float64(refit.mixture)]
        *history, final_value, refit_value = map(compute_objective, mixtures)
        rounding_error = _compute_rounding_error(problem, history[0])
    total_gain = history[-1] - history[0]
    max_decrease = np.max(-np.diff(history), initial=0)
    remaining_gain = refit_value - final_value
    is_optimal = abs(remaining_gain) <= _MAX_REMAINING_GAIN
    can_start_optimal = isinstance(result, ProgramFit) or recorder.is_hard
    has_failed = {
        "dropped": not max_decrease <= rounding_error,
        "did not rise": not (total_gain > 10 * rounding_error or (can_start_optimal and is_optimal)),
        "not at an optimum": not is_optimal,
        "failed": result.status == "failed",
    }
    is_plain_em = isinstance(optimizer, EM) and not optimizer.accelerate
    if is_plain_em and isinstance(problem, MixtureProblem) and problem.is_conjugate:
        gain_pairs = [_compute_q_gains(problem, old, new) for old, new in itertools.pairwise(proposals)]
        q_gains, remaining_q_gains = np.array(gain_pairs).reshape(-1, 2).T
        has_failed["lowered Q"] = not (q_gains >= -rounding_error).all()
        has_failed["did not maximise Q"] = not (remaining_q_gains <= rounding_error).all()
    failures = tuple(check for check in has_failed if has_failed[check])
    return Result(name, case.name, len(history) - 1, total_gain, max_decrease, remaining_gain, failures)


def _validate_variational_run(
    name: str, case: Case, x: Tensor, result: VariationalFit, problem: VariationalProblem, proposals: list[Parameters]
) -> Result:
    """Evaluate each proposal with torch's KL divergences, and the last also with Pyro's estimate under the guide."""
    x = x.double().view(len(x), -1)
    x = x.repeat_interleave(torch.as_tensor(case.options.get("sample_weight", 1), device=x.device), 0)
    float64_fit = replace(result, mixture=result.mixture.to(torch.float64))
    statistics = problem.evaluate(proposals[-1]).statistics
    assert statistics is not None
    *history, next_value = (
        _compute_elbo(replace(float64_fit, factors=problem.to_posterior(parameters)), x) / len(x)
        for parameters in (*proposals, problem.m_step(statistics, proposals[-1]))
    )
    with fork_generators(0, x.device), block_pyro_handlers():
        elbo = TraceEnum_ELBO(num_particles=4, max_plate_nesting=1, vectorize_particles=True)
        estimates = np.array([-elbo.loss(result.model, float64_fit.guide, x) / len(x) for _ in range(8)])
    elbo_error = abs(estimates.mean() - result.history[-1].item() / len(x))
    max_decrease = np.max(-np.diff(history), initial=0)
    remaining_gain = next_value - history[-1]
    has_failed = {
        "dropped": not max_decrease <= _compute_rounding_error(problem, history[0]),
        "not at an optimum": not remaining_gain <= _MAX_REMAINING_GAIN,
        "not Pyro's ELBO": not elbo_error <= 3 * estimates.std() + _MAX_REMAINING_GAIN,
        "failed": result.status == "failed",
    }
    failures = tuple(check for check in has_failed if has_failed[check])
    return Result(name, case.name, len(history) - 1, history[-1] - history[0], max_decrease, remaining_gain, failures)


def _compute_rounding_error(problem: MixtureProblem, objective: float) -> float:
    """The tolerance for a float64 reference `objective`. Both are in nats per row."""
    return problem.data.eps * problem.data.dims + _REFERENCE_RELATIVE_ERROR * max(1, abs(objective))


def _compute_elbo(result: VariationalFit, x: Tensor) -> float:
    """The ELBO, from the expectations and KL divergences of the posterior's factors."""
    concentration, mean, strength, shape, scale = (factor[0] for factor in to_torch(result.factors, x.device))
    prior = result.model.prior
    assert prior is not None
    precisions, dims = dist.Gamma(shape, scale), x.shape[-1]
    log_joint = (
        concentration.digamma()
        - concentration.sum().digamma()
        + dims / 2 * (shape.digamma() - (2 * torch.pi * scale).log())
    )
    log_joint = log_joint - (precisions.mean * (x[:, None] - mean).square().sum(-1) + dims / strength) / 2
    # The KL divergence of the means is linear in the precision, so it is evaluated at the expected precision.
    std = precisions.mean.rsqrt()[:, None]
    posterior_prior_pairs = (
        (dist.Dirichlet(concentration), dist.Dirichlet(torch.full_like(concentration, prior.concentration))),
        (precisions, dist.Gamma(x.new_tensor(prior.variance_shape), x.new_tensor(prior.variance_scale))),
        (
            dist.Normal(mean, std / strength.sqrt()[:, None]),
            dist.Normal(prior.mean.to(x), std / prior.mean_strength**0.5),
        ),
    )
    kl_divergence = sum(torch.distributions.kl_divergence(*pair).sum() for pair in posterior_prior_pairs)
    return (log_joint.logsumexp(-1).sum() - kl_divergence).item()


def _compute_q_gains(problem: MixtureProblem, old: Parameters, new: Parameters) -> tuple[float, float]:
    """Q's gain in nats per row from `old` to `new`, and from one further gradient step. It does not use the M-step."""
    cpu = torch.device("cpu")
    rows = concatenate_blocks(list(problem.data.source.iterate_blocks()), cpu)
    x, weights = rows.values[:, None].double(), rows.get_informative_weights()
    _, old_means, old_variances = to_torch(old)
    responsibilities = TorchKernel(old, cpu).compute_log_joint(rows).softmax(1) * (1 if weights is None else weights)
    # A missing value is latent, like the assignment, so Q takes its expectation under the old component.
    imputed_x = torch.where(x.isnan(), old_means[:, :, None], x)
    missing_variance = old_variances[..., None] * x.isnan().sum(-1)

    def compute_q(parameters: Parameters[Tensor]) -> Tensor:
        squared_distances = (imputed_x - parameters.means[:, :, None]).square().sum(-1) + missing_variance
        log_normal = compute_log_normal(squared_distances, parameters.variances[..., None], x.shape[-1])
        log_joint = parameters.weights[..., None].log() + log_normal
        q = (responsibilities * log_joint).sum() + problem.model.log_prior(*parameters)
        return q / problem.data.total_weight.item()

    with torch.enable_grad():
        leaves = Parameters(*(tensor.requires_grad_() for tensor in to_torch(new)))
        new_q = compute_q(leaves)
        derivatives = to_numpy(Parameters(*torch.autograd.grad(new_q, leaves)))
    gradient = coordinates.compute_gradient(problem.constraints, new, derivatives)
    information = coordinates.compute_information(problem.constraints, new, new.weights)
    next_parameters = coordinates.apply_change(problem.constraints, new, gradient / information / 2)
    return (new_q - compute_q(to_torch(old))).item(), (compute_q(to_torch(next_parameters)) - new_q).item()


def _to_normalized_float64(mixture: SphericalMixture) -> SphericalMixture:
    weights = mixture.weights.double()
    return SphericalMixture(
        weights / weights.sum(), mixture.means.double(), mixture.variances.double(), mixture.background
    )


@torch.no_grad()
def _compute_program_objective(result: ProgramFit, x: Tensor, values: dict[str, Tensor]) -> float:
    """log p(x, θ) per row, using only `TraceEnum_ELBO`."""
    is_stored = {name: v.event_dims is None and v.module_parameter is None for name, v in result.unknowns.items()}
    parameters = {name: value for name, value in values.items() if is_stored[name]}
    program = config_enumerate(poutine.condition(result.model, values))
    elbo = TraceEnum_ELBO(max_plate_nesting=result.structure.plate_dims, strict_enumeration_warning=False)
    with block_pyro_handlers(), pyro.get_param_store().scope(), substitute_module_parameters(result.unknowns, values):
        for name, value in parameters.items():
            pyro.param(name, value)
        return -elbo.loss(program, lambda _: None, x) / len(x)


def _build_reference_objective(case: Case, model: MixtureModel, x: Tensor) -> Callable[[SphericalMixture], float]:
    """A function that computes log p(x, θ) per row, using only the enumerated model.

    Weighted rows are repeated, and a label conditions the assignment. Rows with the same pattern of missing values
    are evaluated together, on their observed columns.
    """
    repeats = torch.as_tensor(case.options.get("sample_weight", np.ones(len(x), int)), device=x.device)
    labels = torch.as_tensor(case.options.get("labels", np.full(len(x), -1)), device=x.device)
    x, labels = x.repeat_interleave(repeats, 0), labels.repeat_interleave(repeats)
    row_patterns = torch.cat([~x.isnan(), (labels >= 0).unsqueeze(-1)], 1)
    patterns, pattern_indices = row_patterns.unique(dim=0, return_inverse=True)
    likelihood_model = MixtureModel(model.components, background=model.background)
    prior_model = model.fixing({})

    def compute_objective(mixture: SphericalMixture) -> float:
        sites = likelihood_model.site_values(mixture)
        if not all(value.isfinite().all() for value in sites.values()) or (mixture.variances <= 0).any():
            return -np.inf
        objective = 0.0
        if prior_model.prior is not None or prior_model.overridden():
            objective += float(compute_log_prior(prior_model, mixture.components))
        for index, pattern in enumerate(patterns):
            row_mask, is_observed, has_label = pattern_indices == index, pattern[:-1], pattern[-1]
            if is_observed.any():
                program = poutine.condition(likelihood_model, {"assignment": labels[row_mask]} if has_label else {})
                means = {name: sites[name][..., is_observed] for name in sites.keys() & {"means", "background_mean"}}
                observed_x = x[row_mask][:, is_observed]
                objective += float(compute_enumerated_log_likelihood(program, sites | means, observed_x))
            elif has_label:
                objective += float(mixture.as_parameters().weights[0, labels[row_mask]].log().sum())
        return objective / len(x)

    return compute_objective


def _build_classification_objective(case: Case, model: MixtureModel, x: Tensor) -> Callable[[SphericalMixture], float]:
    """As `_build_reference_objective`, with every row labelled by its most probable component."""
    labels = torch.as_tensor(case.options.get("labels", np.full(len(x), -1)), device=x.device)

    def compute_objective(mixture: SphericalMixture) -> float:
        weights, means, variances = (field[0] for field in mixture.as_parameters())
        squared_distances = (x[:, None] - means).square().nansum(-1)
        log_joint = weights.log() + compute_log_normal(
            squared_distances, variances, (~x.isnan()).sum(-1, keepdim=True).to(x)
        )
        options = case.options | {"labels": labels.where(labels >= 0, log_joint.argmax(-1))}
        return _build_reference_objective(replace(case, options=options), model, x)(mixture)

    return compute_objective


def main() -> None:
    """Print the report of the default optimisers, and exit with status 1 if any check fails."""
    parser = argparse.ArgumentParser(prog="python -m pyroem.validation", description="Validate pyroem's optimisers.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float64"))
    parser.add_argument("--seed", default=0, type=int)
    arguments = parser.parse_args()
    report = validate(device=arguments.device, dtype=getattr(torch, arguments.dtype), seed=arguments.seed)
    print(report)
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
