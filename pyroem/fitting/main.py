"""`fit`: validates its arguments, binds the model to the data, and runs the pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast, overload

import torch
from torch import Tensor

from pyroem.data.ragged import is_ragged
from pyroem.distributions import SphericalMixture
from pyroem.fitting.arguments import FitOptions, open_rows, validate_arguments
from pyroem.fitting.chunking import needs_chunking, solve_in_chunks
from pyroem.fitting.config import FitConfig, spawn_generators
from pyroem.fitting.implicit import with_gradients
from pyroem.fitting.online import fit_online
from pyroem.fitting.pipeline import emit_warnings, solve
from pyroem.fitting.program_arguments import bind_program
from pyroem.fitting.programs import ProgramFit, build_program_fit
from pyroem.fitting.progress import ProgressMonitor, Step
from pyroem.fitting.results import Fit, HardFit
from pyroem.fitting.variational import build_variational_fit
from pyroem.model import MixtureModel
from pyroem.model.evaluation import Program
from pyroem.optimizers import OnlineEM, Optimizer, Solution
from pyroem.problems import MixtureProblem, Problem, ProgramProblem, VariationalProblem
from pyroem.utils.private import disable_compilation


@overload
def fit(x: Any, model: MixtureModel | int, optimizer: Any = None, **options: Any) -> Fit: ...
@overload
def fit(x: Any, model: Program, optimizer: Any = None, **options: Any) -> ProgramFit: ...
@disable_compilation  # type: ignore[misc]
def fit(
    x: Any,
    model: MixtureModel | int | Program,
    optimizer: Optimizer | OnlineEM | None = None,
    *,
    start: str | SphericalMixture | Tensor | torch.nn.Module | Mapping[str, Tensor] = "auto",
    restarts: int = 1,
    batched: bool = False,
    sample_weight: Any = None,
    labels: Any = None,
    missing: str = "raise",
    differentiable: bool = False,
    group: Any = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Step], Any] | None = None,
) -> Fit | ProgramFit:
    """Fit a spherical Gaussian mixture.

    Args:
        x: rows of shape (N,) or (N, D): a tensor, array, DataFrame or list, which is never changed.
            Or a stream of batches, such as a `DataLoader`. A program also takes a tuple or dict of arrays.
        model: a `MixtureModel`, its number of components, or any Pyro program that takes x and holds a mixture.
        optimizer: `EM()`, the default, `GradientMAP()`, `HardEM()`, `VariationalEM()` or `OnlineEM()`.
        start: "search", "tree", "kmeans++", "spectral", "random", a mixture, an `nn.Mixture`, or means (K, D).
            "auto" is the search for EM or with a background, and k-means++ otherwise. A program also takes
            a dict of some or all of its `values`.
        restarts: how many starts to run, up to 10,000. The fit with the highest penalised score is kept.
        batched: x has shape (*batch, N, D), or is a list of data sets of any lengths. Each is fitted on its own.
        sample_weight: shape (N,), how many times each row counts. Rows of weight 0 are ignored.
        labels: shape (N,), each row's component where it is known, and -1 elsewhere.
        missing: "raise", or "marginalize" to take NaN for a value that was not observed.
        differentiable: let gradients flow from the fitted mixture and log-likelihood to x and `sample_weight`.
            Components that collapse are then moved even from a given start, so that a training loop keeps them.
        group: a `torch.distributed` process group. x is then this rank's shard.
        device: where to compute, if not where x is. Large data go there a block at a time.
        seed: makes the fit repeatable. By default it is drawn from torch's generator.
        progress: whether to show a bar. By default, a long fit does on a terminal or in a notebook.
        callback: called with a `Step` at the start and after every step.

    Returns:
        A `Fit`, whose `mixture` has weights (K,), means (K, D) and variances (K,), after any batch shape.
        For a program, a `ProgramFit`.

    Raises:
        TypeError, ValueError: for bad input, naming the cause.

    Warns:
        ConvergenceWarning: if the fit stopped short of the optimiser's `tol`.
        CollapseWarning: if it has a collapsed component.
    """
    options = FitOptions(restarts, batched, sample_weight, labels, missing, differentiable, group, device)
    model, config, is_program = validate_arguments(x, model, optimizer, start, options)
    # A start from the user draws nothing from torch's generator.
    *rngs, extra_rng = spawn_generators(0 if seed is None and config.is_warm else seed, restarts + 1)

    problem: Problem[Any, Any]
    if is_program:
        problem = bind_program(cast(Program, model), x, device, rngs[0], labels, start)
    else:
        model = cast(MixtureModel, model)
        source = open_rows(x, model, config, options)
        if isinstance(optimizer, OnlineEM):
            return fit_online(config, model, source, optimizer, [*rngs, extra_rng], progress, callback)
        if callback is None and needs_chunking(source, model, config):  # a callback sees the whole batch
            problem, solution = solve_in_chunks(source, model, config, rngs, progress)
            return _build_result(problem, solution, x, model, config, options)
        problem = (VariationalProblem if config.is_variational else MixtureProblem).from_source(model, source)

    with ProgressMonitor(problem, progress, callback) as monitor:
        problem, solution = solve(problem, config, rngs, monitor)  # initialise, search, optimise and diagnose
    return _build_result(problem, solution, x, model, config, options)


def _build_result(
    problem: Problem[Any, Any], solution: Solution[Any, Any], x: Any, model: Any, config: FitConfig, options: FitOptions
) -> Fit | ProgramFit:
    """The last stage of the pipeline, with the warnings."""
    match problem:
        case ProgramProblem():
            result: Fit | ProgramFit = build_program_fit(problem, solution, x)
        case VariationalProblem():
            result = build_variational_fit(problem, solution, model.components)
        case MixtureProblem() if config.is_hard:
            result = HardFit.of(problem, solution)
        case MixtureProblem() if options.differentiable:
            result = Fit.of(problem, with_gradients(problem, solution, x, options.sample_weight))
        case MixtureProblem():
            result = Fit.of(problem, solution)
    emit_warnings(problem, solution, config)
    if isinstance(result, Fit) and options.batched and is_ragged(x):
        return replace(result, lengths=problem.data.row_counts)
    return result
