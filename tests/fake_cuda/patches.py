"""The patches that the fake backend applies to torch."""

import warnings
from functools import partial
from types import SimpleNamespace

import torch

from tests.fake_cuda import dispatch

DEVICE_COUNT = 2  # This must agree with device_guard.cpp.
MEMORY_BYTES = 80 * 2**30

# Torch unregisters a library's kernels when the library is garbage-collected.
_all_operators = torch.library.Library("_", "IMPL")
_aten_operators = torch.library.Library("aten", "IMPL")


def apply_patches(device_guard):
    device_guard.register_guard()
    _register_kernels()
    _replace_driver_calls(device_guard)
    # Otherwise `Module.to` assigns to `parameter.data`, which cannot change a tensor's class.
    torch.__future__.set_overwrite_module_params_on_conversion(True)


def _register_kernels():
    """Intercept the calls that have no `DeviceTensor` argument, such as `torch.zeros(3, device="cuda")`.

    A dispatch mode would intercept them too, but only in one thread, and it would slow every operation on the CPU.
    """
    _all_operators.fallback(_run_kernel, "CUDA")
    # Copy operators have generic kernels, which take precedence over a fallback and would access device memory.
    # `torch.tensor` reads a list of scalars with subclass dispatch disabled, and a fallback cannot accept a subclass.
    aten = torch.ops.aten
    generic_overloads = {aten._to_copy.default, aten.copy_.default, aten._local_scalar_dense.default}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in generic_overloads | _list_native_cuda_overloads():
            _aten_operators.impl(overload, partial(_run_kernel, overload), "CUDA", allow_override=True)


def _list_native_cuda_overloads():
    """The ATen overloads with a CUDA kernel in this build of torch. Those also take precedence over a fallback."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    return {torch._library.utils.lookup_op(name) for name in names if name.startswith("aten::")}


def _run_kernel(overload, *args, **kwargs):
    return dispatch.run_operator(overload, args, kwargs)


def _replace_driver_calls(device_guard):
    def exchange_device(index):
        previous_index = device_guard.current_index()
        if index >= DEVICE_COUNT:
            raise RuntimeError("CUDA error: invalid device ordinal")
        if index >= 0:
            device_guard.set_current_index(index)
        return previous_index

    torch.cuda._lazy_init = lambda: None
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = torch._C._cuda_setDevice = exchange_device
    # Dynamo hashes these functions on import, and a ctypes function is not hashable.
    torch._C._cuda_getDevice = lambda: device_guard.current_index()
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(total_memory=MEMORY_BYTES)
