"""Counts kernel launches and blocking transfers."""

import inspect
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

_PACKAGE = "pyroem"
_MAX_CALLER_COUNT = 3  # modules per call site; the innermost is often a shared helper, so its callers are shown too

# Shared by all threads, because autograd runs each device's backward pass in a separate thread.
active_counts = []


@dataclass(repr=False)
class Counts:
    """Its `repr` lists the call sites of blocking transfers, so it can be an assertion's message."""

    launches: int = 0
    """Operator calls that compute on the device. On a GPU, some of them launch several kernels."""
    uploads: int = 0
    """Blocking transfers to the device."""
    downloads: int = 0
    """Blocking transfers to the host, which include `.item()` and results whose size depends on the values."""
    call_sites: Counter = field(default_factory=Counter)
    """The number of blocking transfers at each call site in pyroem."""

    @property
    def waits(self):
        return self.uploads + self.downloads

    def __repr__(self):
        totals = f"{self.launches} launches, {self.uploads} uploads, {self.downloads} downloads"
        return "\n".join(
            [
                totals,
                *(f"{transfer_count:6} × {call_site}" for call_site, transfer_count in self.call_sites.most_common()),
            ]
        )


@contextmanager
def count():
    """Yield the `Counts` of all threads' operations inside the `with` block. Blocks may nest."""
    counts = Counts()
    active_counts.append(counts)
    try:
        yield counts
    finally:
        active_counts.pop()


def record_call(operator, args, device):
    """Add one call of `operator`, whose result is on `device`, to each of `active_counts`."""
    launches, uploads, downloads = (
        _count_copy_operations(operator, args, device) if operator.is_copy else _count_operations(operator, args)
    )
    call_site = _format_call_site() if uploads or downloads else None
    for counts in active_counts:
        counts.launches += launches
        counts.uploads += uploads
        counts.downloads += downloads
        if uploads:
            counts.call_sites[f"upload {call_site}"] += uploads
        if downloads:
            counts.call_sites[f"download {call_site}"] += downloads


def _count_copy_operations(operator, args, device):
    """The (launches, uploads, downloads) of a copy."""
    source, destination = (args[1], args[0].device) if operator.is_mutating else (args[0], device)
    if source.device.type == destination.type:
        return 1, 0, 0
    if not args[0].numel():
        return 0, 0, 0
    return (0, 1, 0) if source.is_cpu else (0, 0, 1)


def _count_operations(operator, args):
    """The (launches, uploads, downloads) of an `operator` that is not a copy."""
    indices = [index for index in args[1] if index is not None] if operator.is_indexing else []
    uploads = sum(index.is_cpu for index in indices)
    synchronizes = operator.synchronizes or any(index.dtype == torch.bool for index in indices)
    return int(operator.launches_kernel), uploads, int(synchronizes)


def _format_call_site():
    """Format the innermost line of each calling module, so that a recursive helper does not hide its callers."""
    locations, frame = {}, inspect.currentframe()
    while frame and len(locations) < _MAX_CALLER_COUNT:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == _PACKAGE:
            locations.setdefault(module, f"{module}:{frame.f_lineno}")
        frame = frame.f_back
    return "at " + ", from ".join(locations.values()) if locations else f"outside {_PACKAGE}"
