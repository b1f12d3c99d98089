"""The properties of each torch operator that the fake backend uses. They are computed once per overload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COPIES = {"_to_copy", "copy"}
_INDEXING = {"index", "index_put", "_index_put_impl"}
_VECTOR_PRODUCTS = {"mv", "addmv", "dot", "vdot"}
# Each name maps to the argument index of its left operand. The right operand is the next argument.
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1}
# These accept a 0-dimensional CPU tensor, as pointwise operators do.
_HOST_SCALAR_OPERATORS = _INDEXING | {"fill", "masked_fill", "index_fill", "where", "eq", "ne", "lt", "gt", "le", "ge"}
# The host needs a value from the device: the result, its size, or an error code.
_SYNCHRONIZING = {
    "_linalg_check_errors",
    "_linalg_eigh",
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_dim",
}
_WITHOUT_KERNEL = _ALLOCATIONS | {"_local_scalar_dense", "_unsafe_view"}


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    call: Callable
    is_composite: bool
    """Whether torch decomposes it into other operators on every device."""
    is_view: bool
    is_mutating: bool
    is_allocation: bool
    is_copy: bool
    is_indexing: bool
    is_product: bool
    left_operand_index: int | None
    """The argument index of the left operand of a matrix-matrix product, and otherwise None."""
    accepts_host_scalars: bool
    launches_kernel: bool
    synchronizes: bool


@functools.cache
def describe_operator(overload):
    # An in-place operator has the same properties as its out-of-place variant.
    name = overload.overloadpacket.__name__.removesuffix("_")
    # The result of `_efficientzerotensor` has no storage to wrap.
    implementation = torch.ops.aten.zeros.default if name == "_efficientzerotensor" else overload
    return Operator(
        name=name,
        call=implementation._op,
        is_composite=torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "CompositeImplicitAutograd"),
        is_view=overload.is_view,
        is_mutating=overload._schema.is_mutable,
        is_allocation=name in _ALLOCATIONS,
        is_copy=name in _COPIES,
        is_indexing=name in _INDEXING,
        is_product=name in _MATRIX_PRODUCTS or name in _VECTOR_PRODUCTS,
        left_operand_index=_MATRIX_PRODUCTS.get(name),
        accepts_host_scalars=torch.Tag.pointwise in overload.tags or name in _HOST_SCALAR_OPERATORS,
        launches_kernel=not (overload.is_view or name in _WITHOUT_KERNEL or torch.Tag.inplace_view in overload.tags),
        synchronizes=name in _SYNCHRONIZING,
    )
