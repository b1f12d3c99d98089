"""Indexing and concatenation of batches. A batch is a named tuple of arrays whose first axis is the batch axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to corresponding leaves of nested named tuples. A None leaf stays None."""
    if trees[0] is None or trees[-1] is None:
        return None
    if not isinstance(trees[0], tuple):
        return function(*trees)
    return type(trees[0])(*[map_leaves(function, *subtrees) for subtrees in zip(*trees, strict=True)])


def take[Tree](tree: Tree, index: Any) -> Tree:
    """Select the batch elements at `index`. A leaf may be an array or a list."""
    return map_leaves(lambda leaf: [leaf[i] for i in index] if isinstance(leaf, list) else leaf[index], tree)


def put[Tree](tree: Tree, index: Any, values: Tree, *, in_place: bool = False) -> Tree:
    """Set the batch elements at `index` to `values`, in a copy of `tree` unless `in_place` is True."""

    def assign_leaf(leaf: np.ndarray, leaf_values: np.ndarray) -> np.ndarray:
        leaf = leaf if in_place else leaf.copy()
        leaf[index] = leaf_values
        return leaf

    return map_leaves(assign_leaf, tree, values)


def where[Tree](mask: np.ndarray, if_true: Tree, if_false: Tree) -> Tree:
    """Select each batch element from `if_true` or `if_false`, according to `mask` (B,)."""
    if mask.all() or not mask.any():
        return if_true if mask[0] else if_false
    broadcast_masks = mask, mask[:, None], mask[:, None, None]
    return map_leaves(lambda x, y: np.where(broadcast_masks[x.ndim - 1], x, y), if_true, if_false)


def concatenate[Tree](trees: Sequence[Tree]) -> Tree:
    return trees[0] if len(trees) == 1 else map_leaves(lambda *leaves: np.concatenate(leaves), *trees)


def find_best_per_dataset(scores: np.ndarray, dataset_count: int) -> np.ndarray:
    """The index of the highest of `scores` (B,) in each data set. Element b belongs to data set b % `dataset_count`."""
    return scores.reshape(-1, dataset_count).argmax(0) * dataset_count + np.arange(dataset_count)
