"""A program's mixtures as spherical Gaussian ones, so that one definition of collapse serves every problem.

A component whose continuous values have the mean log-density h has the variance of the Gaussian with that entropy,
exp(−2h)/2πe. That is the variance itself for a Gaussian, and the residual variance for a regression.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pyroem.core import Parameters, Rows, Statistics
from pyroem.data import Data
from pyroem.data.source import InMemorySource
from pyroem.diagnostics import Diagnosis, estimate_location_scale
from pyroem.diagnostics.distinct_rows import is_empty
from pyroem.model import MixtureModel
from pyroem.problems.mixture import MixtureProblem
from pyroem.programs.terms import Columns, SphericalTerm, Term
from pyroem.utils.arrays import to_numpy, zero_nonfinite

_SINGULAR_ULP_COUNT = 16  # a standard deviation of at most this many units in the last place is rounding error
_EQUAL_VALUES_RATIO = 1e-8  # of a column's variance, below which a component on equal values has collapsed
_SINGULAR_CELL_FRACTION = 0.5  # of the quantisation variance 1/12; a probability mass of 1 gives 0.7


def diagnose_terms(terms: list[Term], term_data: list[Data]) -> Diagnosis:
    """The penalties add, and the flags of the terms' clusters are concatenated."""
    penalties, *flags, typical_variances = zip(*map(_diagnose_term, terms, term_data), strict=True)
    is_collapsed, is_supported, is_outlier = (np.concatenate(parts, 1) for parts in flags)
    return Diagnosis(np.sum(penalties, 0), is_collapsed, is_supported, is_outlier, np.min(typical_variances, 0))


def format_term_collapse(terms: list[Term], diagnosis: Diagnosis) -> str:
    flags = np.split(diagnosis.is_collapsed[0], np.cumsum([term.component_count for term in terms]))
    subjects = [
        f"{np.flatnonzero(is_collapsed).tolist()} of site {term.name!r}"
        for term, is_collapsed in zip(terms, flags, strict=False)
        if is_collapsed.any()
    ]
    return (
        f"Components {' and '.join(subjects)} collapsed: they are empty or fitted to too few distinct rows, so the "
        "likelihood overstates the fit. Reduce the number of components, or put a prior on their scale."
    )


@torch.no_grad()
def build_term_data(term: Term, dtype: torch.dtype) -> Data:
    """The rows of a term, with their weights."""
    weights = term.row_weights.view(1, -1)
    rows = Rows(term.rows.detach().reshape(1, weights.shape[1], -1).to(dtype))
    return Data.from_source(
        InMemorySource(rows if (weights == 1).all() else rows._replace(weights=weights.to(dtype))), 1
    )


@torch.no_grad()
def _diagnose_term(term: Term, data: Data) -> Diagnosis:
    log_joint = term.log_joint.reshape(term.component_count, -1).double()
    responsibilities = log_joint.softmax(0).nan_to_num(0) * term.row_weights.flatten()
    counts = to_numpy(responsibilities.sum(-1))[None]
    if not term.is_continuous:  # a discrete likelihood is bounded
        is_collapsed = is_empty(data, counts)
        return Diagnosis(np.zeros(1), is_collapsed, ~is_collapsed, np.zeros_like(is_collapsed), np.full(1, np.inf))

    columns = term.compute_columns()
    log_probs = columns.log_probs.double().where(responsibilities[..., None] > 0, 0)
    log_densities = to_numpy(torch.einsum("kr,krc->kc", responsibilities, log_probs))
    value_counts = to_numpy(responsibilities @ columns.value_counts.double())
    weights = (counts / counts.sum()).clip(np.finfo(float).tiny)
    if isinstance(term, SphericalTerm) and term.has_shared_components:
        means, variances = (to_numpy(field.double()) for field in term.parts[1:])
        parameters = Parameters(weights, means.reshape(*weights.shape, -1), variances.reshape(weights.shape))
        statistics = data.compute_statistics(parameters)
    else:
        means = zero_nonfinite(to_numpy(responsibilities @ data.block.values[0].double()) / counts[..., None])
        variances = _compute_entropy_variance(log_densities.sum(-1), value_counts.sum(-1), data)[None]
        parameters, zeros = Parameters(weights, means, variances), np.zeros(1)
        statistics = Statistics(zeros, zeros, counts, np.zeros_like(means), counts * data.dims * variances)
        # The labels make the program's own assignments count the distinct rows.
        data = data.replace_rows(data.block._replace(labels=log_joint.argmax(0)[None]))
    anchor = estimate_location_scale(data)._replace(center=parameters.means[:, -1]) if term.has_background else None
    model = MixtureModel(term.component_count - term.has_background)
    diagnosis = MixtureProblem(model, data).with_background(anchor).diagnose(parameters, statistics)

    # The plain model has a floor on each variance. A program has none, so its density below that floor is arbitrary.
    column_variances = _compute_entropy_variance(log_densities, value_counts, data)
    floors, overall_variances = _compute_column_variances(columns, responsibilities, data)
    is_singular = (column_variances < floors) & ~is_empty(data, counts).T
    singular_gain = (value_counts / 2 * np.log(overall_variances / column_variances))[is_singular].sum()
    return diagnosis._replace(
        penalty=np.maximum(diagnosis.penalty, singular_gain),
        is_collapsed=diagnosis.is_collapsed | is_singular.any(-1),
        is_supported=diagnosis.is_supported & ~is_singular.any(-1),
    )


def _compute_entropy_variance(log_densities: np.ndarray, value_counts: np.ndarray, data: Data) -> np.ndarray:
    """The variance of the Gaussian under which `value_counts` values are expected to have these `log_densities`."""
    variances = np.exp(-2 * zero_nonfinite(log_densities / value_counts)) / (2 * math.pi * math.e)
    return variances.clip(torch.finfo(data.source.dtype).tiny, 1e300)


def _compute_column_variances(columns: Columns, responsibilities: Tensor, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The least variance (K, C) that the rounding of each column resolves, and the variance (C,) of all its values."""
    values, responsibilities = to_numpy(columns.values.double()), to_numpy(responsibilities)
    variances, shares = values.var(0), zero_nonfinite(responsibilities / responsibilities.sum(-1)[:, None])
    means = np.einsum("kr,rc->kc", shares, values)
    spreads = np.einsum("kr,krc->kc", shares, np.square(values - means[:, None]))
    rounding = (_SINGULAR_ULP_COUNT * data.eps) ** 2 * (means**2 + spreads)
    # Only a prior stops a component on equal values, at a scale that says nothing of the data.
    floors = np.maximum(rounding, _EQUAL_VALUES_RATIO * variances * (spreads <= rounding))
    floors = np.maximum(floors, _SINGULAR_CELL_FRACTION * data.quantization_variance)
    return floors, np.maximum(variances, floors.max(0))
