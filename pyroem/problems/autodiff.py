"""log p(x, θ) and its gradient, by autograd through the model's Pyro program."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.data import Data
from pyroem.distributions import SphericalMixture
from pyroem.kernels import autograd
from pyroem.model.evaluation import compute_enumerated_log_likelihood, compute_log_prior
from pyroem.utils.arrays import to_numpy, upload_fields

if TYPE_CHECKING:
    from pyroem.problems.mixture import MixtureProblem


@torch.inference_mode(False)
@torch.enable_grad()
def compute_objective_and_gradient(
    problem: "MixtureProblem", parameters: Parameters, e_step: Callable[[Parameters], Statistics] | None
) -> tuple[float, Parameters]:
    """For one mixture. `e_step` computes the likelihood term. If it is None, Pyro enumerates each chunk of rows."""
    model, data = problem.model, problem.data
    device = problem.model_device if e_step else data.source.device
    leaves = Parameters(*(field.requires_grad_() for field in upload_fields(parameters, device)))

    def get_components() -> Parameters[Tensor]:
        return Parameters(*(leaf[0] for leaf in leaves))

    def pack_with_gradient(value: Tensor) -> Tensor:
        """Concatenate `value` and its derivatives into one vector, so that terms can be summed."""
        output = value + 0 * leaves.weights.sum()  # `value` may not depend on any leaf
        derivatives = torch.autograd.grad(output, leaves, materialize_grads=True)
        return torch.cat([tensor.flatten() for tensor in (value.detach(), *derivatives)])

    def differentiate_chunk(data: Data, rows: Rows) -> Tensor:
        x = data.attach_dataset_index(rows).gather_per_mixture().values[0].to(torch.float64, copy=True)
        values = model.site_values(SphericalMixture.from_components(get_components(), problem.has_background))
        return pack_with_gradient(compute_enumerated_log_likelihood(model, values, x))

    log_prior = compute_log_prior(model, get_components())
    if e_step is not None:
        packed = to_numpy(pack_with_gradient(log_prior + autograd.compute_log_likelihood(e_step, leaves)[0]))
    elif data.summary.is_weighted or data.summary.has_labels:
        raise ValueError(
            "enumerate=True does not support sample_weight, labels or missing values. Set enumerate=False."
        )
    else:
        data.counter.row_count += data.row_count
        elements_per_row = 8 * model.components  # the approximate size of the temporaries of Pyro's enumeration
        packed = to_numpy(pack_with_gradient(log_prior)) + data.sum_over_chunks(differentiate_chunk, elements_per_row)
    objective, *derivatives = np.split(packed, np.cumsum([1, parameters.weights.size, parameters.means.size]))
    gradient = Parameters(*(flat.reshape(field.shape) for flat, field in zip(derivatives, parameters, strict=True)))
    return objective.item(), gradient
