"""A fake CUDA backend: torch creates tensors on `cuda:0` and `cuda:1`, and enforces CUDA's restrictions.

The values are stored on the CPU. Mixed devices, `.numpy()`, CPU generators and integer matrix products raise, and
uninitialized memory holds NaN. It does not emulate CUDA's rounding, races, missing kernels, autocast, NCCL or speed, so
it does not replace a run on a GPU. `torch.cuda.is_available()` stays False, because torch would then call the driver.

`make test-cuda` compiles `device_guard.cpp` and runs `pytest -p tests.fake_cuda`. Tests use `api.py` through the
`fake_cuda` fixture. The entry point of the implementation is `dispatch.run_operator`.

Importing this package has no side effects, and does not import torch.
"""

import pytest

from tests.fake_cuda.installation import install, is_installed

__all__ = ["install", "is_installed"]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    # By the time of `pytest_configure`, conftest.py has imported torch.
    install()
