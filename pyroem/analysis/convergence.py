"""Basins of attraction: the initial means from which a fit converges to the true means."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.analysis.experiments import Findings, Setting
from pyroem.core import Parameters
from pyroem.core.components import compute_squared_distances, gather_components
from pyroem.data import open_source
from pyroem.distributions import SphericalMixture
from pyroem.initialization import initialize_from_mixture
from pyroem.initialization.matching import solve_assignments
from pyroem.model import MixtureModel
from pyroem.optimizers import EM, Optimizer, as_optimizer, loop
from pyroem.optimizers.solution import CONVERGED, Solution
from pyroem.problems import MixtureProblem
from pyroem.utils import batches, checks
from pyroem.utils.arrays import disable_autograd_and_autocast, to_numpy, to_torch
from pyroem.utils.formatting import format_table

OUTCOMES = ("found", "unfinished", "equal means", "collapsed", "stopped elsewhere")
_UNACCELERATED_EM = EM(max_iter=500, tol=1e-6, accelerate=False)


@dataclass(frozen=True, repr=False)
class ConvergenceMap:
    """Entry [i, j] is the fit whose first two means are initialised to `grid[i]` and `grid[j]`.

    Attributes:
        grid: (G,) positions on the line through the first two true means, from their midpoint.
        true_positions: (2,) the positions of those true means.
        mixture: the fitted mixtures, with batch shape (G, G).
        log_likelihood, steps: (G, G), one value per fit.
        outcome: (G, G) an index into `OUTCOMES`. "found" means that, up to a permutation, every mean is within
            0.1σ of the reference fit, which is initialised to the true mixture.
    """

    grid: Tensor
    true_positions: Tensor
    mixture: SphericalMixture
    log_likelihood: Tensor
    steps: Tensor
    outcome: Tensor

    @property
    def found(self) -> Tensor:
        """(G, G) whether the outcome of each fit is "found"."""
        return self.outcome == 0

    def shares(self) -> dict[str, float]:
        """Return the fraction of the fits with each outcome."""
        return {name: float((self.outcome == index).double().mean()) for index, name in enumerate(OUTCOMES)}

    def __repr__(self) -> str:
        table_rows = [(name, f"{fraction:.1%}") for name, fraction in self.shares().items()]
        return format_table(("outcome", "starts"), table_rows)


def convergence_map(
    truth: SphericalMixture,
    x: Any = None,
    *,
    grid: Any = 101,
    learn: str = "all",
    optimizer: Optimizer = _UNACCELERATED_EM,
    rows: int = 1000,
    seed: int = 0,
) -> ConvergenceMap:
    """Fit one data set from a grid of initial values for the first two means, as one batch.

    All other parameters are initialised to those of `truth`.

    Args:
        x: the data. By default `rows` rows are sampled from `truth` with `seed`.
        grid: the positions, or the number of evenly spaced positions that extend 3σ beyond the true means.
        learn: "all", or "means" to fix the true weights and variances.
        optimizer: by default unaccelerated EM, for at most 500 steps.
    """
    if truth.batch_shape or len(truth.weights) < 2 or torch.equal(truth.means[0], truth.means[1]):
        raise ValueError(
            "truth must be a single mixture whose first two means differ. "
            f"It has batch shape {tuple(truth.batch_shape)} and {truth.weights.shape[-1]} components."
        )
    if truth.background is not None:
        raise ValueError("truth must have no background. Pass truth.clusters.")
    if x is None:
        x = truth.sample_with_components((rows,), torch.Generator(truth.means.device).manual_seed(seed))[0].float()
    weights, means, variances = (parameter[0] for parameter in truth.as_parameters())
    half_distance = (means[1] - means[0]).norm() / 2
    if isinstance(grid, int):
        extent = half_distance + 3 * variances[:2].max().sqrt()
        grid = torch.linspace(-1, 1, checks.validate_integer("grid", grid, 2)).to(half_distance) * extent
    grid = torch.as_tensor(grid).to(half_distance)
    grid_size = len(grid)
    checks.require_memory("The histories of the map", grid_size**2 * optimizer.max_iter * 8, torch.device("cpu"))

    # If the two components differ only in their means, the map is symmetric, so only its upper triangle is fitted.
    is_symmetric = bool(weights[0] == weights[1] and variances[0] == variances[1])
    grid_indices = torch.arange(grid_size, device=grid.device)
    index_pairs = torch.cartesian_prod(grid_indices, grid_indices)
    if is_symmetric:
        index_pairs = index_pairs[index_pairs[:, 0] <= index_pairs[:, 1]]
    initial_means = means.repeat(len(index_pairs), 1, 1)
    offsets = grid[index_pairs].unsqueeze(-1) * (means[1] - means[0]) / (2 * half_distance)
    initial_means[:, :2] = means[:2].mean(0) + offsets

    problem = MixtureProblem.from_source(_build_model(truth, learn), open_source(x), copies=len(index_pairs))
    solution, outcomes = _fit_and_classify(problem, truth, initial_means, optimizer)

    first_index, second_index = to_numpy(index_pairs).T
    fit_index = np.empty((grid_size, grid_size), int)
    fit_index[second_index, first_index] = fit_index[first_index, second_index] = np.arange(len(index_pairs))
    component_order = np.tile(np.arange(len(weights)), (grid_size, grid_size, 1))
    if is_symmetric:
        component_order[*np.tril_indices(grid_size, -1), :2] = 1, 0
    parameters = gather_components(
        batches.take(solution.parameters, fit_index.ravel()), component_order.reshape(grid_size**2, -1)
    )
    device = problem.data.source.device
    return ConvergenceMap(
        grid=grid,
        true_positions=torch.stack([-half_distance, half_distance]),
        mixture=SphericalMixture.from_parameters(parameters, (grid_size, grid_size), problem.data.source.dtype, device),
        log_likelihood=to_torch(solution.statistics.log_likelihood[fit_index], device),
        steps=to_torch(solution.step_counts[fit_index], device),
        outcome=to_torch(outcomes[fit_index], device),
    )


def random_starts(setting: Setting, *, learn: str = "all", optimizer: Optimizer = _UNACCELERATED_EM) -> Findings:
    """Measure the outcomes of fits whose means are initialised to random rows. Each trial has a separate data set.

    The outcomes are those of `ConvergenceMap`.
    """
    truth = setting.truth()
    checks.require_memory("The trials' rows", 8 * setting.trials * setting.rows * setting.dims, torch.device("cpu"))
    x = torch.stack([rows.float() for rows, _, _ in setting.samples()])
    problem = MixtureProblem.from_source(_build_model(truth, learn), open_source(x, batched=True))
    solution, outcomes = _fit_and_classify(problem, truth, x[:, : setting.components].double(), optimizer)
    return Findings(
        {name: outcome == index for index, name in enumerate(OUTCOMES)} | {"steps": step_count}
        for outcome, step_count in zip(outcomes.tolist(), solution.step_counts.tolist(), strict=True)
    )


def _build_model(truth: SphericalMixture, learn: str) -> MixtureModel:
    checks.validate_choice("learn", learn, ("all", "means"))
    fixed = {"weights": truth.weights, "variances": truth.variances} if learn == "means" else None
    return MixtureModel(len(truth.weights), fixed=fixed)


def _fit_and_classify(
    problem: MixtureProblem, truth: SphericalMixture, initial_means: Tensor, optimizer: Optimizer
) -> tuple[Solution, np.ndarray]:
    """Fit from each of `initial_means` (B, K, D). Return the solution, and (B,) indices into `OUTCOMES`."""
    with disable_autograd_and_autocast(problem.data.source.device):
        true_parameters = initialize_from_mixture(problem, truth)
        dataset_index = np.arange(len(initial_means)) % problem.data.batch_size
        reference = batches.take(loop.solve(EM(), problem, true_parameters).parameters, dataset_index)
        problem = problem.select_mixtures(dataset_index)
        true_parameters = batches.take(true_parameters, dataset_index)
        initial_parameters = Parameters(true_parameters.weights, to_numpy(initial_means), true_parameters.variances)
        solution = loop.solve(as_optimizer(optimizer), problem, problem.constraints.project(initial_parameters))

    tolerance = 0.1  # in σ: above the error that a fit's `tol` allows, and far below the distance between optima
    means, variances = solution.parameters.means, true_parameters.variances[..., None]
    reference_distances = np.sqrt(compute_squared_distances(reference.means, means) / variances)
    matched_distances = np.take_along_axis(reference_distances, solve_assignments(reference_distances)[..., None], 2)
    pairwise_distances = np.sqrt(compute_squared_distances(means, means) / variances) + np.eye(means.shape[1])
    conditions = {  # in order of precedence
        "found": matched_distances.max((1, 2)) < tolerance,
        "collapsed": solution.diagnosis.is_collapsed.any(-1),
        "equal means": pairwise_distances.min((1, 2)) < tolerance,
        "unfinished": solution.status != CONVERGED,
    }
    outcome_indices = [OUTCOMES.index(name) for name in conditions]
    return solution, np.select(list(conditions.values()), outcome_indices, OUTCOMES.index("stopped elsewhere"))
