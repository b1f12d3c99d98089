"""The Numba kernel's threading, disk cache and rounding error."""

import math
import os
import shutil
from pathlib import Path
from unittest import mock

import llvmlite.binding
import numba
import numpy as np
import pytest
import torch

import pyroem
from pyroem.kernels.numba import compiling
from pyroem.kernels.numba import threads as kernel_threads
from tests import helpers
from tests.helpers import assert_same_mixture, run_python

LARGE_DATA = helpers.make_blobs(30_000, dtype=np.float32)[0]
SETUP_CODE = "import torch, pyroem; torch.set_num_threads(2); x = torch.arange(50_000.0) % 7\n"


def test_fit_does_not_start_numba_threads_or_set_the_start_method():
    code = """
        import multiprocessing, numba, pytest, torch, pyroem
        torch.set_num_threads(2)
        pyroem.fit(torch.randn(200_000, 2), 1, progress=True)
        multiprocessing.set_start_method("spawn")
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()
        print(torch.get_num_threads())
    """
    assert run_python(code).strip() == "2"


def test_fit_runs_with_jit_disabled():
    code = SETUP_CODE + "print(pyroem.fit(x, 1).mixture.means.item())"
    assert float(run_python(code, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})) == pytest.approx(3, abs=1e-3)


def test_python_threads_are_the_fallback_without_openmp(monkeypatch, threads):
    threads(2)
    expected = pyroem.fit(LARGE_DATA, 3, seed=0)
    monkeypatch.setattr(kernel_threads, "_OPENMP_ENTRY", None)
    actual = pyroem.fit(LARGE_DATA, 3, seed=0)
    assert_same_mixture(actual.mixture, expected.mixture, 0)
    assert torch.get_num_threads() == 2


def test_a_changed_source_triggers_recompilation(tmp_path):
    package_directory = shutil.copytree(
        Path(pyroem.__file__).parent, tmp_path / "pyroem", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A minimal kernel that, like the real ones, depends on another source file. It prints its result and cache hits.
    (package_directory / "kernels" / "numba" / "probe.py").write_text(
        "from pyroem.kernels.numba import compiling, simd\n"
        "CONSTANT = simd.TRANSPOSE_SIZE\n"
        "probe = compiling.jit_cached()(lambda x: x + CONSTANT)\n"
        "compiling.compile_kernel(probe, (0,))\n"
        "print(probe(0), sum(probe.stats.cache_hits.values()))\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}

    def run_probe():
        return run_python("import pyroem.kernels.numba.probe", cwd=tmp_path, env=environment).split()

    assert run_probe() == ["8", "0"]
    with (package_directory / "kernels" / "numba" / "simd.py").open("a") as source:
        source.write("TRANSPOSE_SIZE = 16\n")
    assert run_probe() == ["16", "0"]
    assert run_probe() == ["16", "1"]


DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:200] + bytes(len(content) - 200),
    "flipped bit": lambda content: bytes(byte ^ (index == len(content) // 2) for index, byte in enumerate(content)),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_replaced(tmp_path, monkeypatch, pattern, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call_new_kernel():
        """Return the result and the number of cache hits."""
        kernel = compiling.jit_cached()(lambda x: x + 1)
        return kernel(1), sum(kernel.stats.cache_hits.values())

    assert call_new_kernel() == (2, 0)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [call_new_kernel(), call_new_kernel()] == [(2, 0), (2, 1)]


def test_a_host_may_report_no_cpu_features(monkeypatch):
    monkeypatch.setattr(llvmlite.binding, "get_host_cpu_features", mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr(numba.config, "CPU_FEATURES", None)
    assert compiling.detect_cpu_features() == ""


@pytest.mark.parametrize(("row_count", "component_count"), [(1_000_000, 3), (100_000, 128)], ids=["dense", "sparse"])
def test_the_rounding_error_of_the_log_likelihood_does_not_grow_with_the_row_count(row_count, component_count, threads):
    """Kahan summation's error is at most eps·Σ|log p|. Reducing lanes and tasks and changing base add as much."""
    threads(1)
    means = 7.0 * torch.arange(component_count)[:, None]
    x = helpers.make_blobs(row_count, means)[0]
    fit = pyroem.fit(x, component_count, pyroem.EM(2, 0), start=helpers.make_mixture(means))
    expected = math.fsum(helpers.compute_log_prob(x, *helpers.get_parameter_arrays(fit.mixture)))
    assert fit.log_likelihood.item() == pytest.approx(expected, rel=2 * torch.finfo(torch.float64).eps, abs=0)
