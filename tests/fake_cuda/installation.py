"""Installs the fake backend in this process or a spawned one. This module must not import torch at import time."""

import ctypes
import os
import pickle
import sys
from pathlib import Path

LIBRARY_PATH = Path(__file__).parents[2] / "build" / "fake_cuda" / "device_guard.so"

_installed = False


def is_installed():
    return _installed


def install():
    """Install the backend for this process. Raises RuntimeError if torch is imported or the library is not built."""
    global _installed
    if _installed:
        return
    if "torch" in sys.modules:
        raise RuntimeError("Install the fake CUDA backend before importing torch. For a spawned process, see `worker`.")
    if not LIBRARY_PATH.exists():
        raise RuntimeError(f"The fake CUDA backend needs {LIBRARY_PATH}, which `make test-cuda` builds.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU would make `torch.cuda.is_available()` true.
    # The library overrides two of torch's symbols, and the dynamic linker uses the definition that is loaded first.
    device_guard = ctypes.CDLL(str(LIBRARY_PATH), ctypes.RTLD_GLOBAL)

    from tests.fake_cuda import patches

    patches.apply_patches(device_guard)
    _installed = True


def worker(function):
    """Wrap `function`, the target of a spawned process, so that it runs with the fake backend.

    The target cannot call `install` itself, because the process first imports the target's module, and therefore torch.
    """
    return _InstallingTarget(function)


class _InstallingTarget:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return _install_and_unpickle, (pickle.dumps(self.function),)


def _install_and_unpickle(pickled_function):
    install()
    return pickle.loads(pickled_function)
