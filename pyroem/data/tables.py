"""Read-only access to slices of tensors, arrays, data frames and lists."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroem.data.frames import Columns, Frame
from pyroem.data.numeric import is_exact_in_float32, validate_integer_range, validate_real_values

_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "int64")}
_TORCH_READABLE_DTYPES = {np.dtype(name) for name in ("float32", "float64", "int64", "int32")}


class Table:
    """Real numbers of any shape, in the user's container. A container with `shape` and slicing is not copied.

    A data frame is read in the order of `columns`. The frames in a list are matched by name to the first of them.

    Attributes:
        name: the argument's name, for error messages.
        array: the tensor, `Frame` or other sliceable container.
        dtype: float32 if that represents the container's dtype exactly, and otherwise float64.
        columns: a data frame's column names, or None.
        index: the index of a pandas object, or None.
    """

    def __init__(self, name: str, data: Any, columns: Columns | None = None) -> None:
        if hasattr(type(data), "toarray") or (isinstance(data, Tensor) and data.layout != torch.strided):
            raise TypeError(f"{name} is sparse, but a Gaussian mixture requires dense rows. Convert it to dense first.")
        self.columns: Columns | None = None
        if _holds_frames(data):
            data, self.columns = _read_frames(name, data, columns)
        if isinstance(data, list | tuple) and data and all(isinstance(row, Tensor) for row in data):
            if len({row.shape for row in data}) > 1:
                raise ValueError(f"The rows of {name} differ in length")
            data = torch.stack(data)
        self.name = name
        self.device = data.device if isinstance(data, Tensor) else torch.device("cpu")
        self.index: Any = None
        if isinstance(data, Tensor):
            if data.is_complex():
                raise TypeError(f"{name} holds complex values. Pass the real and imaginary parts as columns.")
            self.array: Any = data.detach()
            fits_float32 = data.itemsize <= (4 if data.is_floating_point() else 2)
            if not data.is_floating_point() and data.itemsize == 8 and data.numel():
                # torch cannot compare uint64. In an int64 view, values from 2⁶³ up are negative.
                min_value, max_value = torch.stack(data.view(torch.int64).aminmax()).tolist()
                validate_integer_range(name, min_value if data.is_signed() else min_value % 2**64, max_value)
        elif not isinstance(data, np.ndarray | list) and (frame := Frame.from_native(name, data, columns)):
            self.array, self.columns, self.index = frame, frame.columns, frame.index
            fits_float32 = frame.dtype == np.float32
        else:
            self.array = data if is_sliceable(data) else _to_array(name, data)
            dtype = np.asarray(self.array[0:1]).dtype if self.array.shape else self.array.dtype
            fits_float32 = is_exact_in_float32(name, dtype)
        self.dtype = torch.float32 if fits_float32 else torch.float64
        self.shape = tuple(self.array.shape)

    def is_zero_copy(self, dtype: torch.dtype) -> bool:
        """Whether `read` returns views for `dtype`, so that reading all rows at once allocates nothing."""
        array = self.array
        if isinstance(array, Tensor):
            return array.dtype == dtype and array.is_contiguous()
        return type(array) is np.ndarray and array.dtype == _NUMPY_DTYPES[dtype] and array.flags.c_contiguous

    def is_integer(self) -> bool:
        """Whether the dtype guarantees that every value is an integer."""
        if isinstance(self.array, Tensor):
            return not self.array.is_floating_point()
        return type(self.array) is np.ndarray and self.array.dtype.kind in "iub"

    def take(self, indices: np.ndarray) -> Any:
        """Return the entries at `indices` (S, M) of the first M axes. Adjacent entries are read as one slice."""
        is_break = (np.diff(indices, axis=0) != [0] * (indices.shape[1] - 1) + [1]).any(-1)
        pieces = []
        for run in np.split(indices, np.flatnonzero(is_break) + 1):
            *leading_indices, start = run[0].tolist()
            run_slice = slice(start, start + len(run))
            pieces.append(self.array[(*leading_indices, run_slice) if leading_indices else run_slice])
        if len(pieces) == 1:
            return pieces[0]
        if isinstance(self.array, Tensor):
            return torch.cat(pieces)
        return np.ma.concatenate(pieces) if np.ma.isMaskedArray(self.array) else np.concatenate(pieces)

    def read(self, axis: int, axis_slice: slice, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return `axis_slice` along `axis` as a contiguous tensor, with NaN for masked and null values."""
        axis_slice = slice(*axis_slice.indices(self.shape[axis])[:2])
        values = self.array[(*[slice(None)] * axis, axis_slice) if axis else axis_slice]
        if isinstance(self.array, Tensor):
            return values.to(device).to(dtype).contiguous()
        values = np.asanyarray(values)
        if not isinstance(self.array, Frame):
            validate_real_values(self.name, values, index_offset=(*[0] * axis, axis_slice.start))
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(_NUMPY_DTYPES[dtype]), np.nan)
        # NumPy copies only what torch cannot read: a data frame's block is column-major, and torch transposes faster.
        if (
            values.dtype not in _TORCH_READABLE_DTYPES
            or not values.flags.aligned
            or min(values.strides) < 0
            or any(stride % values.itemsize for stride in values.strides)
        ):
            values = np.require(values, _NUMPY_DTYPES[dtype], ["C", "A"])
        # Unlike `from_numpy`, DLPack shares a read-only array without a warning. Nothing writes to it.
        tensor = torch.from_numpy(values) if values.flags.writeable else torch.from_dlpack(values)
        return tensor.contiguous().to(dtype).to(device)


def is_sliceable(data: Any) -> bool:
    """Whether `data` has a nonempty `shape` and supports indexing, as NumPy, zarr and h5py arrays do."""
    return bool(getattr(data, "shape", ())) and hasattr(data, "__getitem__")


def _holds_frames(data: Any) -> bool:
    """Whether `data` is a list, or nested lists, of matrices of which some may have column names."""
    if not isinstance(data, list | tuple) or not data:
        return False
    if len(getattr(data[0], "shape", ())) != 2:
        return _holds_frames(data[0])
    return not all(isinstance(item, np.ndarray | Tensor) for item in data)


def _read_frames(name: str, items: Any, columns: Columns | None) -> tuple[list[Tensor], Columns | None]:
    """Read each of `items` in the order of `columns`, or else of the first that has names. Returns that order too."""
    tensors, names = [], None
    for index, item in enumerate(items):
        table = Table(f"{name}[{index}]", item, names or columns)
        tensors.append(table.read(0, slice(None), table.dtype, table.device))
        names = names or table.columns
    return tensors, names


def _to_array(name: str, data: Any) -> np.ndarray:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length") from error
    if not array.ndim:
        validate_real_values(name, array)
    return array
