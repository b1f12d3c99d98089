"""Rows spread over the processes of a `torch.distributed` group. Every collective is in this file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from pyroem.core import Rows
from pyroem.data.source import Source
from pyroem.utils.arrays import to_numpy, to_torch


class Shard(Source):
    """This process's rows, with the collectives that add in the others'.

    An error is held back until the next collective, which raises it in every process. So none is
    left waiting for one that has given up.
    """

    def __init__(self, open_own: Callable[[], Source], group: distributed.ProcessGroup, settings: Any) -> None:
        if not isinstance(group, distributed.ProcessGroup):
            raise TypeError(f"group must be a process group, such as torch.distributed.group.WORLD, not {group!r}")
        self.group, self.rank, self._is_leading = group, group.rank(), False
        self._error: Exception | None = None
        self._raised: Exception | None = None
        self.own = own = self._attempt(open_own)
        self._carrier = _carrier(group, own)
        self.empty = own is None or self._attempt(
            lambda: not own.once and not any(b.values.numel() for b in own.iterate_blocks())
        )
        kind = None if self.empty else (own.dims, own.dtype, own.columns, own.missing)
        kinds, once, asked = zip(*self._gather((kind, own and own.once, settings)), strict=True)
        if len(distinct := set(kinds) - {None}) > 1:
            raise ValueError(f"The ranks' shards differ in (dimensions, precision, columns, missing): {kinds}")
        if len(set(asked)) > 1:
            raise ValueError("Every rank must pass the same model, optimiser, start and restarts")
        self.dims, self.dtype, self.columns, self.missing = distinct.pop() if distinct else (1, own.dtype, None, False)
        self.device, self.output_device, self.input_device, self.once = (
            own.device,
            own.output_device,
            own.input_device,
            any(once),
        )

    def iterate_blocks(self) -> Iterator[Rows]:
        try:
            yield from () if self.empty else self.own.iterate_blocks()
        except Exception as error:
            self._error = error

    def all_reduce_sum(self, arrays: Any) -> Any:
        """One all-reduce of all the numbers, and of a flag that says whether any process has an error."""
        parts = [part for part in arrays if part is not None] if isinstance(arrays, tuple) else [arrays]
        with self._communicating():
            buffer = to_torch(np.concatenate([*parts, [self._error is not None]], None, dtype=float), self._carrier)
            distributed.all_reduce(buffer, group=self.group)
        *sums, failed = np.split(to_numpy(buffer), np.cumsum([part.size for part in parts]))
        if failed:
            self._gather(None)
        sums = [flat.reshape(part.shape).astype(part.dtype) for flat, part in zip(sums, parts, strict=True)]
        return type(arrays)(*sums) if isinstance(arrays, tuple) else sums[0]

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """The backend writes to buffers from another thread, and puts those for objects on the current device."""
        current = torch.cuda.device(self._carrier) if self._carrier.type == "cuda" else contextlib.nullcontext()
        with torch.inference_mode(False), current:
            yield

    def _gather(self, value: Any) -> list[Any]:
        error, self._error = self._error, None
        kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
        reports: list[Any] = [None] * self.group.size()
        with self._communicating():
            distributed.all_gather_object(reports, (value, None if error is None else (kind, str(error))), self.group)
        for rank, (_, failure) in enumerate(reports):
            if failure is not None:
                self._raised = failure[0](f"On rank {rank}: {failure[1]}")
                raise self._raised from error
        return [value for value, _ in reports]

    def from_each(self, action: Callable[[], Any]) -> list[Any]:
        return self._gather(self._attempt(action))

    def gather_blocks(self, blocks: list[Rows]) -> list[Rows]:
        # They travel as arrays, since a pickled tensor would open its sender's GPU in every process.
        gathered = self._gather([to_numpy(block) for block in blocks])
        return [to_torch(block, self.device) for blocks in gathered for block in blocks]

    def lead(self, action: Callable[[], Any], follow: Callable[..., Any]) -> Any:
        if self.rank == 0:
            with self._leading(True):
                result = self._attempt(action)
            return self._gather((None, result))[0][1]
        while (message := self._gather(None)[0])[0] is not None:
            follow(*message)
        return message[1]

    def announcing(self, request: tuple[Any, ...]) -> contextlib.AbstractContextManager[None]:
        if self._is_leading:
            self._gather(request)
        return self._leading(False)

    @contextlib.contextmanager
    def _leading(self, leading: bool) -> Iterator[None]:
        before, self._is_leading = self._is_leading, leading
        try:
            yield
        finally:
            self._is_leading = before

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            if error is self._raised:
                raise  # the other processes have it already
            self._error = error
            return None


def _carrier(group: distributed.ProcessGroup, own: Source | None) -> torch.device:
    """The device of the collectives: the host if the group can use it, and otherwise the GPU that has the rows.

    Its kind depends on the group alone, so that ranks agree on it wherever their rows are.
    """
    if "cpu:" in distributed.get_backend_config(group):
        return torch.device("cpu")
    return own.device if own and own.device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
