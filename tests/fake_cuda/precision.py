"""Emulation of two reduced-precision devices: TF32 matrix products, and no float64 support."""

from types import SimpleNamespace
from unittest import mock

import torch

_DROPPED_BIT_COUNT = 13  # A float32 has 23 bits of mantissa, and TF32 keeps 10.

options = SimpleNamespace(tf32=False, no_float64=False)


def tf32():
    """A context in which the device's float32 matrix products round their operands to TF32, ignoring torch's flags."""
    return mock.patch.object(options, "tf32", True)


def no_float64():
    """A context in which creating a float64 tensor on the device raises TypeError, as it does on Apple's MPS."""
    return mock.patch.object(options, "no_float64", True)


def round_operands(args, left_index):
    """Return a matrix product's `args`, with the operands at `left_index` and `left_index + 1` rounded to TF32."""
    left, right = args[left_index : left_index + 2]
    # A matrix-vector product does not use tensor cores.
    if left.dtype != torch.float32 or right.dtype != torch.float32 or 1 in (*left.shape[-2:], right.shape[-1]):
        return args
    return [*args[:left_index], _round_to_tf32(left), _round_to_tf32(right), *args[left_index + 2 :]]


def _round_to_tf32(values):
    ulp = 1 << _DROPPED_BIT_COUNT
    rounded = ((values.view(torch.int32) + ulp // 2) & -ulp).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)  # A carry could turn a NaN into zero.


def reject_float64(values):
    if values.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
