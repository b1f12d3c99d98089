"""Runs a Numba kernel on torch's OpenMP threads.

Numba's threading layer would load a second OpenMP runtime, which can crash alongside torch's, and would set
multiprocessing's start method. Python threads would compete with torch's, which spin-wait after each operation.
"""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pyroem.kernels.numba.compiling import compile_kernel, jit_cached
from pyroem.utils import private

_OPENMP_ENTRY = private.find_openmp_entry()
_kernel_addresses: dict[Hashable, int] = {}
_I32, _I64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()


def run_tasks(kernel: Any, task_count: int, arguments: tuple[Any, ...], signature_key: Hashable) -> None:
    """Call `kernel(task_index, task_count, *arguments)` for each `task_index` in `range(task_count)`, in parallel.

    `signature_key` must determine the types of `arguments`, and every array must be contiguous.
    """
    key = kernel, signature_key
    if key not in _kernel_addresses:
        compile_kernel(_run_in_parallel, (0, 0, 0, 0, arguments))
        _kernel_addresses[key] = compile_kernel(kernel, (0, 1, *arguments))
    if task_count == 1:
        kernel(0, 1, *arguments)
    elif _OPENMP_ENTRY is None:
        with ThreadPoolExecutor(task_count) as pool:
            list(pool.map(lambda task_index: kernel(task_index, task_count, *arguments), range(task_count)))
    elif _run_in_parallel(_OPENMP_ENTRY, torch.get_num_threads(), _kernel_addresses[key], task_count, arguments):
        raise MemoryError(
            f"{kernel.__name__} could not allocate scratch arrays for {task_count} tasks. Reduce torch.set_num_threads."
        )


@jit_cached()
def _run_in_parallel(
    openmp_entry: int, thread_count: int, kernel_address: int, task_count: int, arguments: tuple[Any, ...]
) -> int:
    return _fork_and_join(openmp_entry, thread_count, kernel_address, task_count, arguments)


@intrinsic
def _fork_and_join(
    _: Any, openmp_entry: Any, thread_count: Any, kernel_address: Any, task_count: Any, arguments: Any
) -> Any:
    """Run all tasks on a team of `thread_count` threads, and return the number of tasks that raised.

    The kernel is called through `kernel_address`. A call by name would compile it again into its caller.
    """
    argument_types = (types.int64, types.int64, *arguments)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # The shared state is (next_task_index, failure_count, kernel_address, task_count, arguments).
        shared_state = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [_I64(0), _I64(0), *values[2:]])
        )
        worker = _build_worker(context, builder.module, shared_state.type, argument_types)
        entry_type = ir.FunctionType(ir.VoidType(), [worker.type, _POINTER, _I32, _I32]).as_pointer()
        team_size = builder.trunc(values[1], _I32)
        builder.call(
            builder.inttoptr(values[0], entry_type),
            [worker, builder.bitcast(shared_state, _POINTER), team_size, _I32(0)],
        )
        return builder.load(cgutils.gep_inbounds(builder, shared_state, 0, 1))

    return types.int64(openmp_entry, thread_count, kernel_address, task_count, arguments), emit


def _build_worker(context: Any, module: ir.Module, state_type: ir.Type, argument_types: tuple[Any, ...]) -> ir.Function:
    """Build the function that each thread runs. It fetches and runs tasks until none remains."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    entry_block, fetch_block, call_block, exit_block = map(
        worker.append_basic_block, ("entry", "fetch", "call", "exit")
    )
    builder = ir.IRBuilder(entry_block)
    shared_state = builder.bitcast(worker.args[0], state_type)
    next_task_index, failure_count, *read_only_fields = (
        cgutils.gep_inbounds(builder, shared_state, 0, field) for field in range(5)
    )
    address, task_count, arguments = map(builder.load, read_only_fields)
    kernel = builder.inttoptr(address, context.call_conv.get_function_type(types.none, argument_types).as_pointer())
    builder.branch(fetch_block)

    builder.position_at_end(fetch_block)
    task_index = builder.atomic_rmw("add", next_task_index, _I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task_index, task_count), call_block, exit_block)

    builder.position_at_end(call_block)
    values = [task_index, task_count, *cgutils.unpack_tuple(builder, arguments)]
    status, _ = context.call_conv.call_function(builder, kernel, types.none, argument_types, values)
    builder.atomic_rmw("add", failure_count, builder.zext(status.is_error, _I64), "monotonic")
    builder.branch(fetch_block)

    builder.position_at_end(exit_block)
    builder.ret_void()
    return worker
