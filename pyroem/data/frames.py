"""Data frames and series of pandas, polars, pyarrow and other libraries, read through narwhals."""

import re
from collections.abc import Iterable
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from pyroem.data.numeric import MAX_EXACT_INTEGER, validate_integer_range, validate_real_values
from pyroem.utils.checks import WARNING_FILTER_LOCK

Columns = tuple[str | int, ...]

_FLOAT32_EXACT_TYPES = {nw.Boolean, nw.Int8, nw.Int16, nw.UInt8, nw.UInt16, nw.Float16, nw.Float32}
_LONG_INTEGER_TYPES = {nw.Int64, nw.UInt64, nw.Int128, nw.UInt128}
_NUMERIC_TYPES = _FLOAT32_EXACT_TYPES | _LONG_INTEGER_TYPES | {nw.Int32, nw.UInt32, nw.Float64}
# These may hold numbers, so their values are validated. An all-None pandas column is reported as String.
_AMBIGUOUS_TYPES = {nw.Object, nw.String, nw.Unknown, nw.Decimal}
_TEMPORAL_TYPE_NAMES = {nw.Date: "dates", nw.Datetime: "dates", nw.Time: "times", nw.Duration: "durations"}
_UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__")  # a pandas index in Arrow, Parquet and their readers


class Frame:
    """A data frame or series whose row slices are NumPy arrays, with NaN for nulls.

    Attributes:
        dtype: float32 if that represents every column's type exactly, and otherwise float64.
        columns: the column names, or None for a series.
        index: the pandas index, or None.
    """

    def __init__(self, name: str, data: nw.DataFrame[Any] | nw.Series[Any], columns: Columns | None = None) -> None:
        if isinstance(data, nw.DataFrame):
            data = _drop_index_columns(data)
            if columns not in (None, actual_columns := to_columns(data.columns)):
                data = data[:, match_column_order(columns or (), actual_columns, name)]
        self.name, self.shape, self.index = name, data.shape, nw.maybe_get_index(data)
        self.frame = data.to_frame() if isinstance(data, nw.Series) else data
        self.columns = to_columns(self.frame.columns) if len(self.shape) == 2 else None
        dtypes = self.frame.schema.dtypes()
        base_types = [dtype.base_type() for dtype in dtypes]
        for index, base_type in enumerate(base_types):
            if base_type not in _NUMERIC_TYPES and base_type not in _AMBIGUOUS_TYPES:
                type_name = _TEMPORAL_TYPE_NAMES.get(base_type, "text, categories or lists")
                raise TypeError(
                    f"{self._format_column(index)} must hold real numbers, not {type_name} ({dtypes[index]})"
                )
        self.dtype = np.dtype(np.float32 if set(base_types) <= _FLOAT32_EXACT_TYPES else np.float64)
        self._long_integer_indices = [
            index for index, base_type in enumerate(base_types) if base_type in _LONG_INTEGER_TYPES
        ]
        self._has_int128 = not {nw.Int128, nw.UInt128}.isdisjoint(base_types)
        # Converting booleans together with other types would give an array of Python objects.
        separate_types = _AMBIGUOUS_TYPES | ({nw.Boolean} if len(set(base_types)) > 1 else set())
        self._separate_columns = {
            index: base_type in _AMBIGUOUS_TYPES
            for index, base_type in enumerate(base_types)
            if base_type in separate_types
        }

    @classmethod
    def from_native(cls, name: str, native: Any, columns: Columns | None = None) -> Self | None:
        """Wrap `native`, in the order of `columns`, or return None if it is not a data frame or series."""
        # An Arrow table or record batch. The class is inspected, since pandas exposes every column as an attribute.
        if hasattr(type(native), "num_rows") and hasattr(type(native), "__arrow_c_stream__"):
            native = nw.from_arrow(native, backend="pyarrow")
        with WARNING_FILTER_LOCK:
            data = nw.from_native(native, pass_through=True, allow_series=True)
            if isinstance(data, nw.LazyFrame):
                raise TypeError(f"{name} is a lazy frame. Collect it first, or pass a stream of its batches.")
            return cls(name, data, columns) if isinstance(data, nw.DataFrame | nw.Series) else None

    def __getitem__(self, row_slice: slice) -> np.ndarray:
        with WARNING_FILTER_LOCK:
            return self._convert_block(self.frame[row_slice])

    def _convert_block(self, block: nw.DataFrame[Any]) -> np.ndarray:
        readable = block
        if self._has_int128:  # which NumPy lacks
            readable = block.with_columns(nw.nth(*self._long_integer_indices).cast(nw.Float64))
        if self._separate_columns or (array := readable.to_numpy()).dtype.kind == "O":
            separate_columns = self._separate_columns or dict.fromkeys(range(block.shape[1]), False)
            array = self._convert_columns(readable, separate_columns)
        if self._long_integer_indices and array.size:
            self._validate_long_integers(block, array)
        return array.reshape(-1, *self.shape[1:]) if self.columns is None else array

    def _validate_long_integers(self, block: nw.DataFrame[Any], array: np.ndarray) -> None:
        """`array` may hold rounded integers already, so if it has large values, validate the originals in `block`."""
        if max(np.fmax.reduce(array, None), -float(np.fmin.reduce(array, None))) < MAX_EXACT_INTEGER:
            return
        for index in self._long_integer_indices:
            if len(column := block[:, index].drop_nulls()):
                validate_integer_range(self._format_column(index), column.min(), column.max())

    def _convert_columns(self, block: nw.DataFrame[Any], separate_columns: dict[int, bool]) -> np.ndarray:
        """Convert `separate_columns` one at a time, and the other columns in one call.

        `separate_columns` maps a column index to whether its values need validation.
        """
        array = np.empty(block.shape, self.dtype)
        if other_indices := [index for index in range(block.shape[1]) if index not in separate_columns]:
            array[:, other_indices] = block[:, other_indices].to_numpy()
        for index, needs_validation in separate_columns.items():
            column = block[:, index]
            values, is_observed = column.drop_nulls().to_numpy(), ~column.is_null().to_numpy()
            if needs_validation:
                typed_values = values if values.dtype.kind in "fiub" else values.astype(object)
                validate_real_values(self._format_column(index), typed_values, index_offset=None)
            array[:, index] = np.nan
            array[is_observed, index] = values
        return array

    def _format_column(self, index: int) -> str:
        return self.name if self.columns is None else f"Column {self.columns[index]!r} of {self.name}"


def _drop_index_columns(frame: nw.DataFrame[Any]) -> nw.DataFrame[Any]:
    """Drop the columns in which Arrow stores the index of a pandas frame."""
    metadata = frame.to_native().schema.pandas_metadata if frame.implementation.is_pyarrow() else None
    index_names = (metadata or {}).get("index_columns", ())
    names = [name for name in frame.columns if name in index_names or _UNNAMED_INDEX_PATTERN.fullmatch(str(name))]
    return frame.drop(names) if names else frame


def to_columns(names: Iterable[Any]) -> Columns:
    """Convert column names to the serialisable types `int` and `str`."""
    return tuple(int(name) if isinstance(name, int | np.integer) else str(name) for name in names)


def get_column_indices(expected: Columns, actual: Columns, name: str = "the data frame") -> list[int]:
    """Return the index in `expected` of each name in `actual`. Raises ValueError if the sets of names differ."""
    index_by_name = {name: index for index, name in enumerate(expected)}
    actual_names = set(actual)
    missing_names = [name for name in expected if name not in actual_names]
    unexpected_names = [name for name in actual if name not in index_by_name]
    if missing_names or unexpected_names:
        differences = (("missing", missing_names), ("unexpected", unexpected_names))
        details = ", ".join(f"{label} {names[:8]}" for label, names in differences if names)
        raise ValueError(f"The columns of {name} must match {list(expected)!s:.200}: {details}")
    return [index_by_name[name] for name in actual]


def match_column_order(expected: Columns, actual: Columns, name: str = "the data frame") -> list[int]:
    """Return the permutation that puts the `actual` columns in the `expected` order."""
    return np.argsort(get_column_indices(expected, actual, name)).tolist()
