"""EM's lower bound, along the line between two mixtures."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroem.analysis.decomposition import decompose
from pyroem.data import open_source
from pyroem.distributions import SphericalMixture
from pyroem.fitting import scoring


class Bound(NamedTuple):
    """The log-likelihood and its lower bound at P interpolation positions. Each field has shape (P,)."""

    positions: Tensor  # 0 at the old mixture, 1 at the new
    log_likelihood: Tensor
    bound: Tensor  # the old log-likelihood plus the gain of Q; <= `log_likelihood`, with equality at position 0


def lower_bound(x: Any, old: SphericalMixture, new: SphericalMixture, positions: Any = None) -> Bound:
    """Evaluate both curves from `old` to `new`, interpolating linearly in means, log-weights and log-variances."""
    old, new = old.to(torch.float64), new.to(torch.float64)
    positions = torch.linspace(-1, 3, 81) if positions is None else torch.as_tensor(positions)
    positions = positions.to(old.means).unsqueeze(-1)
    interpolated = SphericalMixture(
        old.weights.log().lerp(new.weights.log(), positions).softmax(-1),
        old.means.lerp(new.means, positions.unsqueeze(-1)),
        old.variances.log().lerp(new.variances.log(), positions).exp(),
    )
    decomposition = decompose(x, old, interpolated)
    source = open_source(x, device=positions.device, precision=torch.float64)
    old_log_likelihood = scoring.score_rows(old, source, "log_prob").sum().to(positions)
    return Bound(positions[:, 0], old_log_likelihood + decomposition.gain, old_log_likelihood + decomposition.q_gain)
