"""The spectral initialiser: fit in the top principal directions, where the means lie, and lift the result."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.data.sampling import get_row_weights, impute_column_means
from pyroem.model import MixtureModel
from pyroem.problems import MixtureProblem
from pyroem.utils.arrays import to_numpy, to_torch

# These find ten clusters 6σ apart in a thousand dimensions.
_KRYLOV_STEP_COUNT = 4
_OVERSAMPLING = 6
_MAX_DIRECT_DIMS = 80  # up to here, the whole covariance matrix costs less


def initialize_in_subspace(
    problem: MixtureProblem, solve: Callable[[MixtureProblem], Parameters], rng: np.random.Generator
) -> Parameters:
    """`solve` the problem, whose rows are in memory, in the span of its top K principal directions."""
    data, rows, model = problem.data, problem.data.block, problem.model
    if data.dims <= model.components:
        return solve(problem)
    values, total = impute_column_means(rows).values.expand(data.batch_size, -1, -1), data.total_weight[:, None]
    shares = to_torch((get_row_weights(rows, data.batch_size) / total)[..., None]).to(values)
    center = shares.mT @ values
    centered = values - center  # first, so that no product loses digits to the data's offset
    data.counter.row_count += 2 * _KRYLOV_STEP_COUNT * data.batch_size * data.row_count

    scores = Rows(compute_principal_scores(centered, shares, model.components, rng), rows.weights)
    flat_model = MixtureModel(model.components, model.tied_variance, None, model.min_variance)
    projected = MixtureProblem(flat_model, data.replace_rows(scores))
    (responsibilities,) = projected.data.score_rows(scores, parameters := solve(projected), "responsibilities")

    # Those responsibilities give sums about the centre in the full space. Subnormal ones would be slow to multiply.
    weighted = (torch.threshold(responsibilities, 1e-12, 0) * shares).mT
    norms = torch.linalg.vector_norm(centered, dim=-1, keepdim=True).square()
    counts, squares = (total * to_numpy(terms.sum(-1)) for terms in (weighted, weighted @ norms))
    offsets = total[..., None] * to_numpy(weighted @ centered)
    # The variances lose digits in that M-step, so they are biased upwards, and EM refines them.
    statistics = Statistics(total, total, counts, offsets, squares * (1 + 1000 * data.eps))
    means = to_numpy(center).astype(float).repeat(model.components, 1)
    return problem.m_step(statistics, parameters._replace(means=means))


def compute_principal_scores(centered: Tensor, shares: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """(S, N, count) rows (S, N, D) along the leading eigenvectors of their covariance under `shares` (S, N, 1).

    At large D it uses randomised block Krylov iteration (Musco and Musco, 2015), which separates a weak signal from
    the noise in fewer passes than power iteration.
    """
    (dataset_count, _, dims), width, scores = centered.shape, count + _OVERSAMPLING, centered
    if dims > max(width * _KRYLOV_STEP_COUNT, _MAX_DIRECT_DIMS):
        basis = torch.linalg.qr(torch.from_numpy(rng.random((dataset_count, dims, width)) - 0.5).to(centered)).Q
        blocks = [centered @ basis]
        for _ in range(_KRYLOV_STEP_COUNT - 1):
            image = centered.mT @ (blocks[-1] * shares)
            new_basis = torch.linalg.qr(torch.cat([basis, image], -1)).Q[..., -width:]
            basis = torch.cat([basis, new_basis], -1)
            blocks.append(centered @ new_basis)
        scores = torch.cat(blocks, -1)
    eigenvectors = torch.linalg.eigh(((scores * shares).mT @ scores).double()).eigenvectors
    return scores @ eigenvectors[..., -count:].to(centered)
