"""Binds a Pyro program to the arguments of `fit`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.data import open_source
from pyroem.data.frames import Columns, match_column_order
from pyroem.data.source import concatenate_blocks
from pyroem.data.streams import is_stream
from pyroem.distributions.layout import get_columns
from pyroem.model import MixtureModel
from pyroem.model.evaluation import Program
from pyroem.problems import ProgramProblem
from pyroem.programs.binding import BoundProgram, bind, get_tensors, map_items


@torch.inference_mode(False)
def bind_program(
    program: Program,
    x: Any,
    device: torch.device | str | None,
    rng: np.random.Generator,
    labels: Any = None,
    start: Any = None,
) -> ProgramProblem:
    """Bind `program` to x. Raise TypeError or ValueError, naming the site, if it cannot be fitted.

    A dict `start` sets the initial values of the sites that it names.
    """
    # The marginal form is faster and exposes the mixture, but would bypass a subclass's overridden program.
    if isinstance(program, MixtureModel) and not program.has_own_program():
        program = program.marginal
    known_values = start if isinstance(start, Mapping) else {}
    bound = bind(program, to_program_argument(x, device), int(rng.integers(2**62)), known_values)
    names = bound.structure.unknowns.keys()
    # A complete start may have further entries, such as the deterministic sites of a trace.
    if isinstance(start, Mapping) and not (names <= start.keys() or (start and start.keys() <= names)):
        raise ValueError(f"start has no value for some of the sites {list(names)}, and has the keys {list(start)}")
    return ProgramProblem.from_program(attach_labels(bound, labels))


def attach_labels(bound: BoundProgram, labels: Any) -> BoundProgram:
    """Return `bound` with the user's `labels`, if any. Raises ValueError unless they suit its one mixture."""
    if labels is None:
        return bound
    term, *other_terms = bound.compute_density(bound.initial_coordinates).terms
    if other_terms:
        raise ValueError(f"labels requires a program with one mixture, but it has {1 + len(other_terms)}")
    values, row_count = _to_tensor(labels, term.device), term.row_weights.numel()
    if values.numel() != row_count:
        raise ValueError(
            f"labels must have one entry for each of {row_count} rows, but has shape {tuple(values.shape)}"
        )
    if not (is_valid := (values == values.long()) & (values >= -1) & (values < term.component_count)).all():
        raise ValueError(f"labels must be integers from -1 to {term.component_count - 1}, not {values[~is_valid][0]}")
    bound = replace(bound, labels=values.long().flatten())
    if bound.find_invalid_site(bound.initial_coordinates):
        raise ValueError(f"labels assigns a row to a component of {term.name!r} under which it has density 0")
    return bound


def to_program_argument(x: Any, device: torch.device | str | None = None, columns: Any = None) -> Any:
    """Convert x, or each array of a tuple or dict x, to a tensor of the same shape.

    A tensor keeps its dtype, and so does an integer or boolean array in a tuple or dict, which may be an index.

    Args:
        columns: the result of `get_argument_columns` for the fitted x. A data frame is put in that order.
    """
    if not _is_container(x):
        return _to_tensor(x, device, columns if isinstance(columns, tuple) else None)

    def convert_item(key: Any, item: Any) -> Any:
        if not (isinstance(item, list) or len(getattr(item, "shape", ()))):
            return item
        if not isinstance(item, Tensor) and np.ndim(item) == 1 and (array := np.asarray(item)).dtype.kind in "iub":
            return torch.tensor(array.astype(bool if array.dtype == bool else np.int64), device=device)
        return _to_tensor(item, device, columns.get(key) if isinstance(columns, dict) else None)

    keys = iter(x if isinstance(x, Mapping) else range(len(x)))
    argument = map_items(lambda item: convert_item(next(keys), item), x)
    if not get_tensors(argument):
        raise TypeError(f"x must contain at least one array, but is {x!r}")
    return argument


def get_argument_columns(x: Any) -> Columns | dict[Any, Columns | None] | None:
    """Return the column names of a data frame x. For a tuple or dict, return those of each item by its index or key."""
    if _is_container(x):
        items = x.items() if isinstance(x, Mapping) else enumerate(x)
        return {key: get_columns(item) for key, item in items if len(getattr(item, "shape", ())) == 2}
    return get_columns(x) if len(getattr(x, "shape", ())) == 2 else None


def _is_container(x: Any) -> bool:
    """A tuple of numbers or of lists is rows."""
    return isinstance(x, Mapping) or (isinstance(x, tuple) and any(len(getattr(item, "shape", ())) for item in x))


def _to_tensor(x: Any, device: torch.device | str | None, columns: Columns | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return x.detach().to(device, copy=x.is_inference())
    if isinstance(x, np.ndarray) and x.ndim > 2:
        return _to_tensor(x.reshape(len(x), -1), device).view(x.shape)
    if is_stream(x):
        raise TypeError(
            f"A program runs on all its rows at once, but x is a stream ({type(x).__name__}). "
            "Pass an array, or a tuple or dict of arrays."
        )
    source = open_source(x, missing="marginalize", device=device)
    values = concatenate_blocks(list(source.iterate_blocks()), source.device).values[0].clone()
    if columns is not None and source.columns is not None:
        values = values[:, match_column_order(columns, source.columns)]
    return values[:, 0] if np.ndim(x) == 1 else values
