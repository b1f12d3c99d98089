"""A variational fit, and its posterior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyroem.distributions import SphericalMixture
from pyroem.fitting.results import Fit
from pyroem.optimizers import Solution
from pyroem.problems.variational import Posterior, VariationalProblem
from pyroem.utils.arrays import disable_autograd_and_autocast, to_torch


@dataclass(frozen=True, eq=False, repr=False)
class VariationalFit(Fit):
    """The `Fit` of `VariationalEM`. Its `history` is the ELBO, and its `mixture` has the posterior means.

    Its `model` has the number of components after pruning, and the prior that was used.

    Attributes:
        offered: the number of components before pruning.
    """

    offered: int
    factors: Posterior

    @property
    def posterior(self) -> dict[str, dist.TorchDistribution]:
        """The marginal distribution of each site. `guide` has the joint one of the means and variances."""
        concentration, mean, strength, shape, scale = self._copy_factors_to_device()
        student_t_scale = (scale / shape / strength).sqrt().unsqueeze(-1)
        return {
            "weights": dist.Dirichlet(concentration),
            "variances": dist.InverseGamma(shape, scale).to_event(1),
            "means": dist.StudentT(2 * shape.unsqueeze(-1), mean, student_t_scale).to_event(2),
        }

    @property
    def guide(self) -> Callable[..., dict[str, Tensor]]:  # type: ignore[override]
        """The posterior as a guide for `model`. Called with rows x, it also samples their assignments."""
        return self._sample_posterior

    def _sample_posterior(
        self, x: Tensor | None = None, *, subsample_size: int | None = None, **_: Any
    ) -> dict[str, Tensor]:
        _, mean, strength, _, _ = self._copy_factors_to_device()  # type: ignore[assignment]
        samples = {name: pyro.sample(name, self.posterior[name]) for name in ("weights", "variances")}
        scales = (samples["variances"] / strength).sqrt().unsqueeze(-1)
        samples["means"] = pyro.sample("means", dist.Normal(mean, scales).to_event(2))
        if x is not None:
            e_step_parameters = self.factors.to_kernel_parameters()[0]
            e_step_mixture = SphericalMixture.from_parameters(e_step_parameters, (), torch.float64, mean.device)
            with pyro.plate("rows", len(x), subsample_size, dim=-1, device=str(mean.device)) as row_indices:
                logits = e_step_mixture.log_responsibilities(x.reshape(len(x), -1)[row_indices]).to(mean)
                samples["assignment"] = pyro.sample(
                    "assignment", dist.Categorical(logits=logits), infer={"enumerate": "parallel"}
                )
        return samples

    def _copy_factors_to_device(self) -> list[Tensor]:
        """Return the fields of `factors` without the batch dimension, with the dtype and device of `mixture`."""
        means = self.mixture.means
        return [field[0].to(means.dtype).to(means.device, copy=True) for field in to_torch(self.factors)]

    def __repr__(self) -> str:
        title, *body_lines = super().__repr__().splitlines()
        pruning_line = f"kept {self.model.components} of {self.offered} components; ELBO {self.history[-1]:,.2f}"
        return "\n".join([title, pruning_line, *body_lines])


def build_variational_fit(problem: VariationalProblem, solution: Solution, max_component_count: int) -> VariationalFit:
    """Build the fit at the posterior means. `max_component_count` is K before pruning."""
    posterior = problem.to_posterior(solution.parameters)
    # An inverse gamma with shape <= 1 has no mean, so its harmonic mean, scale / shape, is used.
    variances = posterior.scale / (posterior.shape - (posterior.shape > 1)) * np.ones_like(posterior.strength)
    parameters = solution.parameters._replace(variances=variances)
    with disable_autograd_and_autocast(problem.data.source.device):
        statistics = problem.data.compute_statistics(parameters)
    fit = Fit.of(problem, solution._replace(parameters=parameters, statistics=statistics))
    return VariationalFit(**vars(fit), offered=max(max_component_count, problem.model.components), factors=posterior)
