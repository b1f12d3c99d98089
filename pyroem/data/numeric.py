"""Validation that values are real numbers, and of the floating-point precision that represents them."""

from typing import Any

import numpy as np

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude


def is_exact_in_float32(name: str, dtype: np.dtype) -> bool:
    """Whether float32 represents every value of `dtype`. Raises TypeError if `dtype` cannot hold real numbers."""
    if dtype.kind not in "fiubO":
        type_names = {"c": "complex values", "M": "dates", "m": "durations", "V": "records"}
        type_name = type_names.get(dtype.kind, "text or categories")
        raise TypeError(f"{name} must hold real numbers, not {type_name} ({dtype})")
    return dtype.itemsize <= (4 if dtype.kind == "f" else 2)


def validate_real_values(name: str, array: np.ndarray, index_offset: tuple[int, ...] | None = ()) -> None:
    """Raise for objects other than real numbers and None, and for integers that float64 would round.

    Args:
        index_offset: the leading indices of `array`'s first element in the user's array. With None, the error
            reports no index.
    """
    if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
        validate_integer_range(name, array.min(), array.max())
    if array.dtype.kind != "O":
        return
    value_types = set(map(type, array.flat)) - {type(None)}
    invalid_types = {
        value_type
        for value_type in value_types
        if issubclass(value_type, str | bytes | complex) or not hasattr(value_type, "__float__")
    }
    if invalid_types:
        index, value = next((index, value) for index, value in np.ndenumerate(array) if type(value) in invalid_types)
        location = ""
        if index and index_offset is not None:
            offsets = (*index_offset, *[0] * len(index))
            location = f" at index {tuple(i + offset for i, offset in zip(index, offsets, strict=False))}"
        raise TypeError(f"{name} must hold real numbers, but has {value!r:.60}{location}")
    if any(issubclass(value_type, int | np.integer) for value_type in value_types):
        integers = [value for value in array.flat if isinstance(value, int | np.integer)]
        validate_integer_range(name, min(integers), max(integers))


def validate_integer_range(name: str, min_value: Any, max_value: Any) -> None:
    """Raise ValueError if float64 would round an integer between `min_value` and `max_value`."""
    if (max_magnitude := max(int(max_value), -int(min_value))) > MAX_EXACT_INTEGER:
        raise ValueError(
            f"{name} holds integers of magnitude up to {max_magnitude}, which float64 would round. "
            "Subtract an offset, or convert them to floats explicitly."
        )
