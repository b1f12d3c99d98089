"""A bounded weighted sample of a stream, by priority sampling (Duffield, Lund and Thorup, 2007)."""

import numpy as np
import torch

from pyroem.core import Rows
from pyroem.data.source import concatenate_blocks
from pyroem.utils.arrays import to_numpy, to_torch


class Reservoir:
    """Retains the `size` rows of highest priority, which is a row's weight divided by a uniform random number."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.capacity, self.rng = size, rng
        self.threshold = 0.0  # the highest priority of a discarded row
        self.total_weight = 0.0  # of all rows passed to `add`
        self._blocks: list[Rows] = []
        self._priorities: list[np.ndarray] = []
        self._row_count = 0

    def add_block(self, block: Rows) -> None:
        """Sample from `block`, which holds one data set. The retained rows are copied."""
        row_count, row_weights = block.values.shape[1], block.get_informative_weights()
        weights = np.ones(row_count) if row_weights is None else to_numpy(row_weights[0]).astype(np.float64)
        priorities = weights / (1 - self.rng.random(row_count))
        self.total_weight += weights.sum()
        if len(indices := np.flatnonzero(priorities > self.threshold)):
            self._blocks.append(block.take(to_torch(indices, block.values.device)))
            self._priorities.append(priorities[indices])
            self._row_count += len(indices)
        if self._row_count > 1.25 * self.capacity or len(self._blocks) > 256:
            self._compact_blocks()

    def get_sample_blocks(self) -> list[Rows]:
        """Return a list of one block whose weights sum to `total_weight`, or an empty list if no row is retained."""
        if not self._blocks:
            return []
        self._compact_blocks()
        (block,) = self._blocks
        if self.threshold == 0:
            return [block]
        weights = (
            torch.ones_like(block.values[..., 0]) if block.weights is None else block.weights.clamp_min(self.threshold)
        )
        return [block._replace(weights=weights * (self.total_weight / weights.sum(dtype=torch.float64).item()))]

    def _compact_blocks(self) -> None:
        """Merge the retained blocks into one of at most `size` rows, and update `threshold`."""
        block = concatenate_blocks(self._blocks, self._blocks[0].values.device)
        priorities = np.concatenate(self._priorities)
        if len(priorities) > self.capacity:
            self.threshold = float(np.partition(priorities, -self.capacity - 1)[-self.capacity - 1])
            indices = np.flatnonzero(priorities > self.threshold)
            block, priorities = block.take(to_torch(indices, block.values.device)), priorities[indices]
        self._blocks, self._priorities, self._row_count = [block], [priorities], len(priorities)
