"""Pyro's stochastic variational inference on minibatches, as a baseline for the other optimisers."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import torch
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.optim import PyroOptim

from pyroem.core import Parameters
from pyroem.distributions import SphericalMixture
from pyroem.model.evaluation import block_pyro_handlers
from pyroem.problems import MixtureProblem, State
from pyroem.programs.guide import Guide
from pyroem.programs.latents import find_latent_sites
from pyroem.utils import checks
from pyroem.utils.arrays import download_fields, fork_generators


@dataclass(frozen=True)
class MinibatchSVI:
    """`SVI` with a point-estimate guide, `TraceEnum_ELBO` and Adam, as in a typical Pyro script.

    It is not monotone, and does not test convergence. A step is one epoch, after which the objective is evaluated on
    all rows. The parameters are not preconditioned, so the learning rate is in the data's units.

    Args:
        lr: Adam's learning rate.
        batch_size: the number of rows in a minibatch.
        max_iter: the number of epochs.
    """

    lr: float = 0.05
    batch_size: int = 256
    max_iter: int = 50
    tol: ClassVar[float] = 0.0
    may_dip: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.validate_positive("lr", self.lr)
        checks.validate_integer("batch_size", self.batch_size, 1)
        checks.validate_integer("max_iter", self.max_iter, 0)

    def init(self, problem: MixtureProblem, start: Parameters) -> State:
        """The objective at `start`."""
        data = problem.data
        if not isinstance(problem, MixtureProblem) or problem.model.fixed:
            raise ValueError("MinibatchSVI requires a MixtureModel without fixed values. Use EM or GradientMAP.")
        if (
            data.summary.is_weighted
            or data.summary.has_labels
            or data.batch_size != 1
            or not data.source.is_one_block()
        ):
            raise ValueError(
                "MinibatchSVI requires one data set in memory, without sample_weight, labels or missing values. "
                "Use EM or GradientMAP."
            )
        return problem.evaluate(start)._replace(memory=[_SVITrainer(self, problem, start)])

    def step(self, problem: MixtureProblem, state: State) -> State:
        """One epoch."""
        (trainer,) = state.memory
        parameters = problem.constraints.project(trainer.run_epoch())
        return problem.evaluate(parameters)._replace(memory=state.memory)  # this pass is counted instead of the epoch


class _SVITrainer:
    """Runs `SVI` with a private parameter store and random number stream."""

    @torch.inference_mode(False)
    def __init__(self, options: MinibatchSVI, problem: MixtureProblem, start: Parameters) -> None:
        self.x, self.model = problem.data.block.values[0].clone(), problem.model
        mixture = SphericalMixture.from_parameters(start, (), self.x.dtype, self.x.device, problem.has_background)
        if mixture.background is not None:
            self.model = self.model.with_background(True, mixture.background.mean)
        self.initial_values = self.model.site_values(mixture)
        self.batch_size = min(options.batch_size, len(self.x))
        self.guide = Guide(find_latent_sites(self.model, mixture.means), self.initial_values)
        self.epoch_count = 0
        self.param_store_state: Any = None
        self.svi = SVI(
            self.model, self.guide, PyroOptim(torch.optim.Adam, {"lr": options.lr}), TraceEnum_ELBO(max_plate_nesting=1)
        )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run_epoch(self) -> Parameters:
        with (
            block_pyro_handlers(),
            pyro.get_param_store().scope(self.param_store_state) as self.param_store_state,
            fork_generators(self.epoch_count, self.x.device),
        ):
            self.epoch_count += 1
            for _ in range(math.ceil(len(self.x) / self.batch_size)):
                self.svi.step(self.x, subsample_size=self.batch_size)
            values = self.initial_values | {name: value.detach() for name, value in self.guide().items()}
        return download_fields(self.model.mixture_of(values).as_parameters())
