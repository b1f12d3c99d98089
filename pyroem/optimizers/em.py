"""Expectation maximisation."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pyroem.core import Parameters
from pyroem.optimizers import acceleration, generalized, newton, rounding, sparse
from pyroem.problems import MixtureProblem, Problem, ProgramProblem, State
from pyroem.utils import checks


@dataclass(frozen=True)
class EM:
    """EM. A step is one pass over the data. The M-step is in closed form, or for a program a Newton step on Q.

    Args:
        max_iter: the maximum number of steps.
        tol: stop when the estimated remaining gain is below this, in nats per row. 0 runs `max_iter` steps. The
            default is 1e-8, and larger with many components.
        accelerate: extrapolate the steps, and reject an extrapolation that lowers the objective. With many components,
            a step also runs several sparse passes before its exact pass.
    """

    max_iter: int = 5000
    tol: float | None = None
    accelerate: bool = True
    is_variational: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.validate_integer("max_iter", self.max_iter, 0)
        if self.tol is not None:
            checks.validate_positive("tol", self.tol, allow_zero=True)

    def init[P, S](self, problem: Problem[P, S], start: P) -> State[P, S]:
        """The first E-step."""
        state = problem.evaluate(start)
        if not self.accelerate or isinstance(problem, ProgramProblem):
            return state
        return state._replace(memory=acceleration.Memory.from_batch_size(len(state.objective)))

    def step[P, S](self, problem: Problem[P, S], state: State[P, S]) -> State[P, S]:
        """An M-step, and the E-step at its parameters."""
        if isinstance(problem, ProgramProblem):
            take_step = newton.take_step if self.accelerate else newton.maximize_q
            return take_step(problem, state, problem.get_tolerance(self.tol))  # type: ignore[arg-type, return-value]
        assert isinstance(problem, MixtureProblem)
        take_mixture_step = self._take_closed_form_step if problem.is_conjugate else self._take_generalized_step
        return take_mixture_step(problem, state)  # type: ignore[arg-type, return-value]

    def _take_generalized_step(self, problem: MixtureProblem, state: State) -> State:
        proposal, is_stalled = generalized.m_step(problem, state, problem.get_tolerance(self.tol))
        state = self._evaluate_proposal(problem, state, proposal)
        return state._replace(objective=np.where(is_stalled, np.nan, state.objective))

    def _take_closed_form_step(self, problem: MixtureProblem, state: State) -> State:
        if self.accelerate and problem.is_sparse and (sparse_state := sparse.take_step(problem, state)):
            return sparse_state
        assert state.statistics is not None
        proposal = problem.m_step(state.statistics, state.parameters)
        proposal = rounding.refine_variances(problem, state.statistics, state.parameters, proposal)
        return self._evaluate_proposal(problem, state, proposal)

    def _evaluate_proposal(self, problem: MixtureProblem, state: State, proposal: Parameters) -> State:
        if self.accelerate:
            return acceleration.take_step(problem, state, proposal, problem.evaluate)
        return problem.evaluate(proposal)


@dataclass(frozen=True)
class VariationalEM(EM):
    """Mean-field variational Bayes for the conjugate model. It applies `EM` to the ELBO, with the same arguments.

    The number of components is an upper bound: the fit prunes those that lower the ELBO. It has a `posterior`.
    """

    is_variational: ClassVar[bool] = True
