"""The options of one fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pyroem.distributions import SphericalMixture
from pyroem.optimizers import Optimizer, protocol
from pyroem.search import SearchConfig
from pyroem.utils import checks


@dataclass(frozen=True)
class FitConfig:
    optimizer: Optimizer
    background: bool | Literal["auto"] = "auto"
    start: str | SphericalMixture | Mapping[str, Tensor] = "auto"
    is_differentiable: bool = False
    search: SearchConfig = field(default_factory=SearchConfig)

    @property
    def is_warm(self) -> bool:
        """Whether the user passed the initial parameters."""
        return not isinstance(self.start, str)

    @property
    def is_variational(self) -> bool:
        return protocol.is_variational(self.optimizer)

    @property
    def is_hard(self) -> bool:
        return protocol.is_hard(self.optimizer)

    @property
    def is_searched(self) -> bool:
        return self.start in ("auto", "search")

    @property
    def reinitializes(self) -> bool:
        """Whether collapsed components are moved, and the fit is run again."""
        if self.is_warm:
            return self.is_differentiable  # so that a training loop keeps all its components
        # A tree often has leaves of one or two rows, but tol=0 asks for a fixed number of steps.
        return self.is_searched or (self.start == "tree" and self.optimizer.tol != 0)


def spawn_generators(seed: int | None, count: int) -> list[np.random.Generator]:
    """One for each restart. The first few are the same however many follow."""
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    seed = checks.validate_integer("seed", seed, 0)
    return [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,))) for index in range(count)]
