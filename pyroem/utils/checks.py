"""Argument validation, and the warnings that a fit can emit."""

import contextlib
import contextvars
import itertools
import math
import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep

# The limits in docs/large-data.md. Each is far above real use, and turns a mistyped size into an immediate error.
MAX_COMPONENTS = 2**18
MAX_CANDIDATE_COUNTS = 10_000  # the values of K that `select` compares
MAX_RESTARTS = 10_000
MAX_REPLICATES = 1_000_000


class ConvergenceWarning(UserWarning):
    """A fit stopped before it converged to within `tol`."""


class CollapseWarning(UserWarning):
    """A fit has a component that is empty, or has collapsed onto a few rows."""


class EdgeWarning(UserWarning):
    """The selected number of components is at the boundary of the searched range."""


convergence_category = contextvars.ContextVar[type[Warning]]("convergence_category", default=ConvergenceWarning)
"""The category emitted for `ConvergenceWarning`. `pyroem.sklearn` sets a subclass that requires scikit-learn."""


WARNING_FILTER_LOCK = threading.RLock()
"""Held while pandas or scikit-learn read rows. They swap the global warning filters, so calls must not overlap."""

_suppressed_categories = contextvars.ContextVar[tuple[type[Warning], ...]]("suppressed_categories", default=())


def warn(message: str, category: type[Warning]) -> None:
    """Emit a warning, attributed to the first caller outside this package."""
    category = convergence_category.get() if category is ConvergenceWarning else category
    if not issubclass(category, _suppressed_categories.get()):
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@contextlib.contextmanager
def suppress_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Drop pyroem's warnings of `category` in this thread. `warnings.catch_warnings` would affect every thread."""
    token = _suppressed_categories.set((*_suppressed_categories.get(), category))
    try:
        yield
    finally:
        _suppressed_categories.reset(token)


def require_single_start(restarts: int) -> None:
    """Raise ValueError if a start that the user passed would be run several times."""
    if restarts > 1:
        raise ValueError("Restarts from one given mixture would all be the same. Pass one or the other.")


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int. Raises TypeError if it is not an integer, and ValueError if it is out of bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {value:,}")
    return int(value)


def validate_component_counts(components: Any) -> list[int]:
    """Return the distinct values of K in `components`, ascending. An endless iterable is read only up to the limit."""
    if not isinstance(components, Iterable):
        raise TypeError(f"components must be the numbers to try, such as range(1, 21), not {components!r}")
    if not (counts := list(itertools.islice(components, MAX_CANDIDATE_COUNTS + 1))):
        raise ValueError("components is empty")
    if len(counts) > MAX_CANDIDATE_COUNTS:
        raise ValueError(
            f"components must have at most {MAX_CANDIDATE_COUNTS:,} values, but {components!r:.60} has more. "
            "Use a shorter range, or a larger step."
        )
    return sorted({validate_integer("A number of components", count, 1, MAX_COMPONENTS) for count in counts})


def validate_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Return `value` as a float. Raises TypeError or ValueError unless it is finite and > 0 (≥ 0 with `allow_zero`)."""
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (math.isfinite(number) and (number > 0 or (allow_zero and number == 0))):
        raise ValueError(f"{name} must be finite and {'not negative' if allow_zero else 'positive'}, not {number}")
    return number


def validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_memory(description: str, size_bytes: int, device: torch.device) -> None:
    """Raise MemoryError if `size_bytes` exceeds the total memory of `device`. `description` names the allocation."""
    min_checked_bytes = 2**28  # smaller allocations fit on any device, so they skip the query
    if size_bytes < min_checked_bytes:
        return
    if device.type == "cuda":
        capacity_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity_bytes = psutil.virtual_memory().total
    if size_bytes > capacity_bytes:
        raise MemoryError(
            f"{description} would need {size_bytes / 1e9:,.1f} GB, but {device} has {capacity_bytes / 1e9:,.1f} GB. "
            "Split the request into smaller batches."
        )
