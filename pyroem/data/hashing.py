"""64-bit hashes of rows."""

import torch
from torch import Tensor

_FIBONACCI_MULTIPLIER = -0x61C8864680B583EB  # 2⁶⁴ divided by the golden ratio, as a signed integer


def hash_rows(values: Tensor) -> Tensor:
    """Hash `values` (..., D) to shape (...). Equal rows have equal hashes, and the high bits are well mixed."""
    bits = values.view(torch.int64 if values.itemsize == 8 else torch.int32)
    if values.itemsize == 8:
        bits = bits ^ (bits >> 32)  # integer-valued floats differ only in their high bits
    hashes = (bits * _make_column_multipliers(bits)).sum(-1)
    return (hashes ^ (hashes >> 31)) * _FIBONACCI_MULTIPLIER


def hash_rows_for_checksum(values: Tensor) -> Tensor:
    """Hash rows in a third of the time of `hash_rows`. Integer-valued rows often collide."""
    bits = values.view(torch.int32)
    hashes = (bits * _make_column_multipliers(bits).int()).sum(-1, dtype=torch.int32).long()
    return hashes * (hashes + 1) + 1  # nonlinear, so that the sum over rows changes if values move between rows


def _make_column_multipliers(bits: Tensor) -> Tensor:
    """Return a pseudorandom odd integer for each column of `bits`."""
    multipliers = torch.arange(1, bits.shape[-1] + 1, device=bits.device) * _FIBONACCI_MULTIPLIER
    return (multipliers ^ (multipliers >> 29)) * _FIBONACCI_MULTIPLIER | 1
