"""A fixed number of EM steps as a differentiable layer."""

import torch
from torch import Tensor, nn

from pyroem.core.m_step import m_step
from pyroem.distributions import SphericalMixture
from pyroem.kernels.e_step import prepare_arguments, run_e_step, validate_values
from pyroem.model import MixtureModel
from pyroem.nn.mixture import Mixture
from pyroem.utils import checks


class EMLayer(nn.Module):
    """Fits a mixture to each set of rows in a batch, by `steps` EM steps from a learnable initial mixture.

    The gradients are those of the unrolled steps, so they need no convergence. The backward pass saves no
    responsibilities. A component without rows keeps its mean and variance, and gets a negligible weight.

    Args:
        components: the number of components, K.
        dims: the number of coordinates of a row, D.
        steps: the number of EM steps.
        tied_variance: whether the components of each mixture share one variance.
        min_variance: a lower bound on the fitted variances, in the squared units of x.

    Attributes:
        initial: the `Mixture` from which EM starts. It holds all the parameters of the layer.
    """

    def __init__(
        self,
        components: int,
        dims: int,
        steps: int = 3,
        tied_variance: bool = False,
        *,
        min_variance: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.initial = Mixture(components, dims, tied_variance, device=device, dtype=dtype)
        self.model = MixtureModel(components, tied_variance, min_variance=min_variance)
        self.steps = checks.validate_integer("steps", steps, 1)

    def forward(self, x: Tensor, sample_weight: Tensor | None = None) -> SphericalMixture:
        """Return the fitted mixtures, with batch shape `batch`, in at least float32.

        Args:
            x: shape (*batch, N, D).
            sample_weight: shape (*batch, N), the frequency weight of each row. Give padding rows the weight 0.

        Raises:
            TypeError, ValueError: if an argument has the wrong type or shape. On the CPU, also if it is not finite.
                On a GPU that check would synchronize, so NaN propagates instead.
        """
        x, mixture, sample_weight = prepare_arguments(x, self.initial.distribution(), sample_weight)
        if x.is_cpu:
            validate_values(x, sample_weight)
        x = x.contiguous()  # so that all steps save the same storage
        for _ in range(self.steps):
            mixture = m_step(run_e_step(x, mixture, sample_weight), self.model)
        return mixture

    def reset_parameters(self) -> None:
        """Draw the initial mixture again, as the constructor does."""
        self.initial.reset_parameters()

    def extra_repr(self) -> str:
        min_variance = self.model.min_variance
        return f"steps={self.steps}" + f", min_variance={min_variance}" * (min_variance is not None)
