"""Initial responsibilities for any program, with no knowledge of its site names. Maximising Q turns them into values.

They come from a plain mixture of the rows, in several permutations since a program may distinguish its components, and
from random partitions, small random subsets and quantiles, for components that differ in more than their location.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroem.distributions import SphericalMixture
from pyroem.initialization.matching import solve_assignments
from pyroem.programs.terms import Term
from pyroem.utils.arrays import to_numpy

_ORDERED_PERMUTATION_COUNT, _RANDOM_PERMUTATION_COUNT = 5, 4
_PSEUDO_ROW_COUNT = (
    0.05  # of all the rows together, in each component, which keeps its scale and probabilities positive
)

type MixtureFitter = Callable[[Tensor, Tensor, int, bool], SphericalMixture]
"""Takes rows (N, D), their weights (N,), the number of clusters, and whether to add a background."""


class PlainStart(NamedTuple):
    responsibilities: list[Tensor]  # (K, *rows) for each term, weighted
    target: float  # the log-likelihood of a program that fits the rows as well as the plain mixtures do


class _PlainFit(NamedTuple):
    """A plain mixture's view of one term's rows."""

    responsibilities: Tensor  # (K, *rows)
    means: np.ndarray  # (clusters, D)
    log_likelihood: float


def iterate_plain_starts(
    terms: list[Term], fit_mixture: MixtureFitter, rng: np.random.Generator, has_random_orders: bool = True
) -> Iterator[PlainStart]:
    """Yield the distinct permutations of the plain fits, the likeliest first."""
    for fits in _iterate_plain_fits(terms, fit_mixture):
        # One nat for each parameter is allowed.
        target = sum(fit.log_likelihood - fit.means.size - 2 * len(fit.means) for fit in fits)
        seen = set[bytes]()
        count = None if has_random_orders else _ORDERED_PERMUTATION_COUNT
        for permutations in itertools.islice(_iterate_joint_permutations(terms, fits, rng), count):
            if (key := np.concatenate(permutations).tobytes()) not in seen:
                seen.add(key)
                triples = zip(terms, fits, permutations, strict=True)
                yield PlainStart([weight_responsibilities(t, fit.responsibilities[p]) for t, fit, p in triples], target)


def weight_responsibilities(term: Term, responsibilities: Tensor | np.ndarray) -> Tensor:
    """Return non-negative `responsibilities` of K·R entries as (K, *rows), smoothed, and times the row weights.

    A component gets none of a row that it cannot explain, such as one with another label.
    """
    values = torch.as_tensor(responsibilities).to(term.log_joint).reshape(term.log_joint.shape)
    values = (values + _PSEUDO_ROW_COUNT / values[0].numel()) * (term.log_joint > -torch.inf)
    if term.labels is not None:
        values = values.where(term.labels < 0, term.log_joint > -torch.inf)
    values = values * term.weight
    return values * (term.row_weights.sum() / values.sum()).to(values)


def draw_partition(term: Term, rng: np.random.Generator) -> np.ndarray:
    """(K, R) assign each row to a random component."""
    return _to_one_hot(rng.integers(term.component_count, size=term.row_weights.numel()), term)


def draw_subsets(term: Term, size: int, rng: np.random.Generator) -> np.ndarray:
    """(K, R) assign about `size` random rows to each component, and the other rows to none."""
    weights = to_numpy(term.row_weights).ravel()
    index = rng.choice(len(weights), (term.component_count, size), p=weights / weights.sum())
    responsibilities = np.zeros((term.component_count, len(weights)))
    np.put_along_axis(responsibilities, index, weights[weights > 0].mean() / weights[index], 1)
    return responsibilities


def draw_quantiles(term: Term, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(K, R) cut a random column of `features` (R, F), or its distance from the median, at random quantiles."""
    column = features[:, rng.integers(features.shape[1])]
    keys = abs(column - np.median(column)) if rng.random() < 1 / 3 else column * rng.choice([-1, 1])
    ranks = np.lexsort([rng.random(len(keys)), keys]).argsort()
    edges = rng.dirichlet(np.full(term.component_count, 3)).cumsum()[:-1] * len(ranks)
    return _to_one_hot(edges.searchsorted(ranks), term)


def draw_part(weights: np.ndarray, features: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """(R,) a mask of the rows with `weights`: a random half, `size` random ones, or one side of a random feature."""
    probabilities = (weights + 1e-12) / (weights + 1e-12).sum()
    match rng.integers(3):
        case 0:
            return rng.random(len(weights)) < 0.5
        case 1:
            return np.isin(np.arange(len(weights)), rng.choice(len(weights), size, p=probabilities))
    column = features[:, rng.integers(features.shape[1])] * rng.choice([-1, 1])
    return column >= np.median(rng.choice(column, 3, p=probabilities))


def _to_one_hot(components: np.ndarray, term: Term) -> np.ndarray:
    return (components == np.arange(term.component_count)[:, None]).astype(float)


def _iterate_plain_fits(terms: list[Term], fit_mixture: MixtureFitter) -> Iterator[list[_PlainFit]]:
    """First from one fit for all terms of one shape, which may share their components, and then from one for each."""
    rows = [term.rows.detach() for term in terms]
    unmasked = [(x[w > 0], w[w > 0]) for x, w in zip(rows, (term.row_weights for term in terms), strict=True)]
    shapes = [(t.component_count - t.has_background, t.has_background, t.rows.shape[-1]) for t in terms]

    def apply_mixture(index: int, mixture: SphericalMixture) -> _PlainFit:
        components = SphericalMixture(*mixture.components) if terms[index].has_background else mixture
        responsibilities = components.responsibilities(rows[index]).to(rows[index]).movedim(-1, 0)
        log_likelihood = (mixture.log_prob(unmasked[index][0]) * unmasked[index][1]).sum().item()
        return _PlainFit(responsibilities, to_numpy(mixture.means), log_likelihood)

    if has_shared_shapes := len(set(shapes)) < len(shapes):
        pools = {shape: [x for x, other in zip(unmasked, shapes, strict=True) if other == shape] for shape in shapes}
        mixtures = {
            shape: fit_mixture(torch.cat([x for x, _ in pool]), torch.cat([w for _, w in pool]), *shape[:2])
            for shape, pool in pools.items()
        }
        yield [apply_mixture(i, mixtures[shape])._replace(log_likelihood=np.inf) for i, shape in enumerate(shapes)]
    if not has_shared_shapes or all(len(x) >= shape[0] for (x, _), shape in zip(unmasked, shapes, strict=True)):
        yield [apply_mixture(i, fit_mixture(*unmasked[i], *shape[:2])) for i, shape in enumerate(shapes)]


def _iterate_joint_permutations(
    terms: list[Term], fits: list[_PlainFit], rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """For each term, the plain component at each of the program's indices. The likeliest permutation comes first."""
    # Terms that share a plain fit share a permutation, so their scores add.
    keys, scores = [fit.means.tobytes() for fit in fits], dict[bytes, np.ndarray]()
    for key, term, fit in zip(keys, terms, fits, strict=True):
        weighted, log_joint = fit.responsibilities * term.weight, term.log_joint.expand_as(fit.responsibilities)
        score = to_numpy(log_joint.flatten(1).double().nan_to_num(0, 0, -1e30) @ weighted.flatten(1).double().T)
        scores[key] = scores.get(key, 0) + score[: len(fit.means), : len(fit.means)]
    means = {key: fit.means for key, fit in zip(keys, fits, strict=True)}
    for permutations in zip(*(_iterate_permutations(scores[key], means[key], rng) for key in scores), strict=True):
        orders = dict(zip(scores, permutations, strict=True))
        yield [
            np.r_[orders[key], len(orders[key]) : term.component_count] for key, term in zip(keys, terms, strict=True)
        ]


def _iterate_permutations(scores: np.ndarray, means: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The best match to the program's initial values, the orders along a line and around a circle, and random ones."""
    yield solve_assignments(-scores[None])[0]
    centered = np.pad(means - means.mean(0), ((0, 1), (0, 1)))
    first_axis, second_axis = (centered[:-1] @ np.linalg.svd(centered, full_matrices=False).Vh[:2].T).T
    for keys in (first_axis, np.arctan2(second_axis, first_axis)):
        yield from (keys.argsort(), keys.argsort()[::-1])
    yield from (rng.permutation(len(means)) for _ in range(_RANDOM_PERMUTATION_COUNT))
