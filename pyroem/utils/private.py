"""Every use of a private API of Pyro, torch or Numba. Check this module first when an upgrade breaks the package."""

import contextlib
import copy
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import pyro
import torch
from pyro.ops.provenance import ProvenanceTensor
from pyro.poutine import runtime
from torch.autograd import forward_ad
from torch.distributions import Distribution

NO_REFERENCE_COUNTS = {"_nrt": False}
"""The Numba option that disables reference counting, so that passing an array to a function has no overhead."""


@contextlib.contextmanager
def reset_dimension_allocators() -> Iterator[None]:
    """Isolate the dimensions allocated by the caller's plates and enumerated sites, which `poutine.block` does not."""
    plate_allocator, enumeration_state = runtime._DIM_ALLOCATOR, vars(runtime._ENUM_ALLOCATOR)
    saved_stack, saved_enumeration = plate_allocator._stack, enumeration_state.copy()
    plate_allocator._stack = []
    try:
        yield
    finally:
        plate_allocator._stack = saved_stack
        enumeration_state.update(saved_enumeration)


def is_traced(*tensors: Any) -> bool:
    """Whether a tracer that cannot inspect compiled kernels is active.

    The tracers are `torch.compile`, `torch.jit`, `torch.func`, forward-mode autograd, and Pyro's provenance tracking,
    which wraps `tensors`.
    """
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return True
    return _is_forward_mode_active() or any(isinstance(tensor, ProvenanceTensor) for tensor in tensors)


def _is_forward_mode_active() -> bool:
    """Whether the caller is inside `torch.autograd.forward_ad.dual_level` or `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def forbids_custom_functions(*tensors: Any) -> bool:
    """Whether `tensors` must go through plain PyTorch operations, rather than a custom function or operator."""
    if _is_forward_mode_active() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    if torch.compiler.is_compiling():  # `torch.func` cannot differentiate a custom operator
        return torch._C._are_functorch_transforms_active()
    # The second kind comes from `is_grads_batched=True`.
    return any(isinstance(t, ProvenanceTensor) or torch._C._functorch.is_legacy_batchedtensor(t) for t in tensors)


def disable_compilation[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without its slow import of the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # with all that it calls
    vars(function)["_torchdynamo_disable"] = True  # so that a compiled caller does not inline it
    return function


def is_all_true(mask: torch.Tensor) -> bool:
    """Whether every element of `mask` is True. Under `torch.vmap`, that covers the whole batch."""
    return bool(torch._is_all_true(mask))


@contextlib.contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Suspend the default argument checks of distributions, which one invalid member of a batch would fail for all."""
    was_enabled, Distribution._validate_args = Distribution._validate_args, False
    try:
        yield
    finally:
        Distribution._validate_args = was_enabled


def is_validated(distribution: Any) -> bool:
    """Whether `distribution` checks the values passed to its `log_prob`."""
    return bool(distribution._validate_args)


def get_distribution_mask(distribution: Any) -> torch.Tensor | bool:
    """The mask of a `MaskedDistribution`."""
    return distribution._mask


def is_in_markov_context(site: Any) -> bool:
    """Whether `site` is inside `pyro.markov`."""
    return "_markov_scope" in site["infer"]


def is_deterministic(site: Any) -> bool:
    """Whether `site` comes from `pyro.deterministic`."""
    return bool(site["infer"].get("_deterministic"))


def get_stored_constraint(name: str) -> Any:
    """The constraint of the parameter `name` in Pyro's parameter store."""
    return pyro.get_param_store()._constraints[name]


def with_batch_shape(distribution: Any, batch_shape: torch.Size) -> Any:
    """A shallow copy of `distribution` with this `batch_shape`. It shares the parameter tensors."""
    result = copy.copy(distribution)
    result._batch_shape = batch_shape
    return result


def find_openmp_entry() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, or None if the build lacks it, as on Windows."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value


def get_function_address(function: Any, signature: tuple[Any, ...]) -> int:
    """The address of the machine code that Numba compiled for `function` and `signature`."""
    overload = function.overloads[signature]
    return overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)


def wrap_cache_file(function: Any, wrapper: Callable[[Any], Any]) -> None:
    """Replace the object that loads and saves the cache entries of the Numba `function` by `wrapper` of it."""
    function._cache._cache_file = wrapper(function._cache._cache_file)
