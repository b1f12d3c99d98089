"""Compilation of Numba kernels, with a disk cache that is invalidated when any kernel source changes."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import codegen, serialize

from pyroem.utils import private

_SOURCE_BYTES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_SOURCE_HASH = hashlib.sha256(_SOURCE_BYTES).hexdigest()[:16]


class _CheckedCacheFile:
    """Wraps Numba's files for one function. Entries have a checksum, since damaged machine code would still load."""

    def __init__(self, cache_file: Any) -> None:
        self._cache_file, self.flush = cache_file, cache_file.flush

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            self._cache_file.save(key, (hashlib.sha256(content).digest(), content))

    def load(self, key: Any) -> Any:
        """Return the data for `key`, or None if they are absent or damaged, so that Numba compiles and saves them."""
        try:
            if (entry := self._cache_file.load(key)) is None:
                return None
            digest, content = entry
            stored_key, data = pickle.loads(content) if hashlib.sha256(content).digest() == digest else (None, None)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None
        return data if stored_key == key else None


def jit_cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit` with a disk cache. If no cache directory is writable, each process compiles the function again."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        # Numba checks only the function's file for changes, but the cache's file name includes `__qualname__`.
        function.__qualname__ += f"_{_SOURCE_HASH}"
        kernel = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **options)
        with contextlib.suppress(RuntimeError):
            kernel.enable_caching()
            private.wrap_cache_file(kernel, _CheckedCacheFile)
        return kernel

    return compile_lazily


def compile_kernel(kernel: Any, arguments: tuple[Any, ...]) -> int:
    """Return the address of `kernel` for the types of `arguments`."""
    kernel.compile(signature := tuple(map(numba.typeof, arguments)))
    return private.get_function_address(kernel, signature)


def detect_cpu_features() -> str:
    """Return the features that Numba compiles for, such as "+avx2,-avx512f". It is empty if the host reports none."""
    return codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
