"""The texts of a fit's warnings: what is wrong, which rows cause it, and the remedy."""

import math

import numpy as np
import torch

from pyroem.core import Parameters
from pyroem.core.components import compute_squared_distances
from pyroem.data import Data
from pyroem.diagnostics.degeneracy import Diagnosis
from pyroem.diagnostics.distinct_rows import SIGNIFICANT_ROW_COUNT, is_empty, to_row_counts
from pyroem.model import MixtureModel
from pyroem.utils.arrays import to_torch

_MAX_LISTED_COUNT = 8  # rows, components or data sets in one message


def format_fits(data: Data, flags: np.ndarray) -> str:
    """The subject of a message about the data sets where `flags` (B,) is set."""
    if not data.source.batch_shape:
        return "The fit"
    indices = np.argwhere(flags.reshape(data.source.batch_shape))[: _MAX_LISTED_COUNT + 1].tolist()
    names = [index[0] if len(index) == 1 else tuple(index) for index in indices]
    return f"{flags.sum()} of {len(flags)} fits (data sets {_format_list(names)})"


def format_collapse(
    model: MixtureModel, data: Data, parameters: Parameters, counts: np.ndarray, diagnosis: Diagnosis, is_warm: bool
) -> str:
    """Name the collapsed components, their rows and a remedy. `is_warm` says that the user passed the start."""
    has_no_rows = diagnosis.is_collapsed & is_empty(data, counts)
    is_narrow = diagnosis.is_collapsed & ~has_no_rows
    sentences = [f"{format_fits(data, diagnosis.is_collapsed.any(-1))} ended with collapsed components."]
    if has_no_rows.any():
        remedy = "The distinct rows support no more, so use fewer components"
        if is_warm:
            remedy = "Leave out start, so that the search initialises them"
        elif model.prior is not None:
            remedy = (
                "Use fewer components, or a prior with a smaller variance_scale: outliers inflate Prior.from_data's"
            )
        sentences.append(f"{_format_components(data, has_no_rows)} empty. {remedy}.")
    if is_narrow.any():
        suggests_background = not (model.background is True or is_warm or data.source.batch_shape)
        sentences.append(
            f"{_format_components(data, is_narrow)} on too few distinct rows{_format_rows(data, parameters, is_narrow)}"
            ", so the likelihood overstates the fit. "
            f"{_format_remedy(data, parameters, counts, diagnosis, is_narrow, suggests_background)}."
        )
    return " ".join(sentences)


def _format_components(data: Data, flags: np.ndarray) -> str:
    if data.source.batch_shape:
        return "Some are"
    indices = np.flatnonzero(flags).tolist()
    return f"Component {indices[0]} is" if len(indices) == 1 else f"Components {_format_list(indices)} are"


def _format_list(items: list) -> str:
    return ", ".join(map(str, items[:_MAX_LISTED_COUNT])) + ", …" * (len(items) > _MAX_LISTED_COUNT)


def _format_rows(data: Data, parameters: Parameters, flags: np.ndarray) -> str:
    """The first rows of this process that the flagged components hold, where rows have stable indices."""
    source, indices, offset = data.source.unfiltered or data.source, [], 0
    if source.batch_shape or source.is_reordered():
        return ""
    is_flagged = to_torch(flags[0], source.device)
    for rows in source.iterate_chunks():
        row_mask = is_flagged[data.score_rows(rows, parameters, "component")[0][0]]
        if (weights := rows.get_informative_weights()) is not None:
            row_mask &= weights[0] > 0
        indices += (offset + torch.nonzero(row_mask)[: _MAX_LISTED_COUNT + 1, 0]).tolist()
        offset += len(row_mask)
        if len(indices) > _MAX_LISTED_COUNT:
            break
    return f" (row{'s' * (len(indices) > 1)} {_format_list(indices)})" if indices else ""


@np.errstate(all="ignore")
def _format_remedy(
    data: Data,
    parameters: Parameters,
    counts: np.ndarray,
    diagnosis: Diagnosis,
    is_narrow: np.ndarray,
    suggests_background: bool,
) -> str:
    _, means, variances = parameters
    # This floor is well above the narrow ratio and below the clusters' variance, and it spans the cells of a grid.
    floors = np.fmax(diagnosis.typical_variance / 8, 6 * data.quantization_variance[:, 0])
    if not (floor := floors[is_narrow.any(-1)].max()) > 0:
        return "All the rows are equal, so pass the variance that they should have as min_variance"
    unit = 10.0 ** math.floor(math.log10(floor))
    remedy = f"give the MixtureModel min_variance={math.ceil(floor / unit) * unit:.1g}"
    if not suggests_background:
        return f"To widen them, {remedy}"
    is_valid = ~diagnosis.is_collapsed[0]
    sigmas = np.sqrt(compute_squared_distances(means[is_narrow][None], means)[0] / (variances * data.dims))
    has_few_rows = to_row_counts(data, counts)[is_narrow].max() < SIGNIFICANT_ROW_COUNT
    if has_few_rows and is_valid.any() and (sigmas[:, is_valid] > 4).all():
        return f"Those rows lie far from all the clusters: remove them, pass background=True, or {remedy}"
    return f"Use fewer components, or {remedy}"
