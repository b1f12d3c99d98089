"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for sm_80 and sm_90."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pyroem.core import Parameters, Rows
from pyroem.kernels import TorchKernel, allocate_scores, choose_kernel
from tests.helpers import needs_cuda
from tests.kernels.contract import SCORE_NAMES, assert_contract, make_inputs

triton = pytest.importorskip("triton")

from pyroem.kernels.triton import TritonKernel, tiles  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def test_the_contract_holds_in_the_interpreter():
    files = [__file__, str(Path(__file__).with_name("test_contract.py"))]
    # Loading this module as a plugin applies its tensor core emulation to the contract tests too.
    command = [sys.executable, "-m", "pytest", "-q", "-p", __name__, "-k", "interpreted", *files]
    process = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "skipped" not in process.stdout


def emulate_tensor_core(a, b, accumulator):
    """accumulator + a @ b, rounded as on tensor cores.

    Each group of eight exact products and the accumulator is truncated to 24 bits of the largest term, summed, and
    truncated again.
    """

    def truncate(terms, largest):
        ulp = np.ldexp(1.0, np.frexp(largest)[1] - 24)
        return np.trunc(terms / ulp) * ulp

    exact_products = a.astype(float).T[:, :, None] * b.astype(float)[:, None]
    for group in np.split(exact_products, len(exact_products) // 8):
        terms = np.concatenate([group, accumulator[None]])
        accumulator = truncate(terms, abs(terms).max(0)).sum(0)
        accumulator = truncate(accumulator, accumulator)
    return accumulator.astype(np.float32)


@pytest.fixture(autouse=INTERPRETED)
def product_shapes(monkeypatch):
    """Make the interpreter's products truncate as tensor cores do, and record the shape of each left operand."""
    from triton.runtime import interpreter

    shapes = []

    def dot(_, a, b, accumulator, *options):
        assert a.data.dtype == b.data.dtype == np.float16
        shapes.append(a.data.shape)
        return interpreter.TensorHandle(emulate_tensor_core(a.data, b.data, accumulator.data), accumulator.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    return shapes


@pytest.fixture(autouse=INTERPRETED)
def _fast_interpreter(monkeypatch):
    """Skip the per-call patching of `triton.language` and the unused overflow checks, which take half the run time."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    original_call, patched_functions = InterpretedFunction.__call__, set()

    def call_without_patching(function, *arguments, **options):
        if function in patched_functions:
            return function.rewrite()(*arguments, **options)
        patched_functions.add(function)
        return original_call(function, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_without_patching)


def make_offset_clusters(row_count, dims, component_count, offset_sigmas, scale=1.0):
    """Two groups of overlapping clusters, at ±`offset_sigmas` from their center in the first seven columns."""
    rows, (weights, means, variances) = make_inputs((row_count, dims, component_count), torch.float64)
    shift = torch.zeros(dims, dtype=torch.float64)
    shift[:7] = offset_sigmas
    signs = [(torch.arange(length) * 2 // length * 2 - 1)[:, None] for length in (row_count, component_count)]
    values, means = (
        (points + sign * shift + 100) * scale for points, sign in zip((rows.values, means), signs, strict=True)
    )
    variances = torch.linspace(1.01, 1.3, component_count, dtype=torch.float64)[None] * scale**2
    return Rows(values.float()), Parameters(weights, means.float().double(), variances)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns about the kernels' intentional overflow.
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", id="interpreted") if INTERPRETED else pytest.param("cuda", marks=needs_cuda)]
)
class TestTensorCoreProducts:
    @pytest.mark.parametrize(
        ("dims", "component_count", "scale"), [(16, 4, 1), (32, 4, 1e-9), (40, 6, 1e9), (32, 130, 1)], ids=str
    )
    def test_products_are_accurate_up_to_the_range_limit(self, device, product_shapes, dims, component_count, scale):
        rows, parameters = make_offset_clusters(64, dims, component_count, tiles.MAX_MEAN_SIGMAS.value - 1.5, scale)
        assert_contract((TritonKernel, torch.device(device)), rows, parameters)
        # Only the interpreter records products.
        assert bool(product_shapes) == INTERPRETED

    @pytest.mark.parametrize(("dims", "offset_sigmas"), [(15, 0), (16, 1.1 * tiles.MAX_MEAN_SIGMAS.value)])
    def test_low_dims_and_distant_means_use_no_products(self, device, product_shapes, dims, offset_sigmas):
        assert_contract((TritonKernel, torch.device(device)), *make_offset_clusters(64, dims, 4, offset_sigmas))
        assert product_shapes == []

    @pytest.mark.parametrize("outlier_offset", [200, 1e6])
    def test_an_outlier_disables_products_only_in_its_tile(self, device, product_shapes, outlier_offset):
        rows, parameters = make_offset_clusters(64, 16, 4, 10)
        assert_contract((TritonKernel, torch.device(device)), rows, parameters)
        baseline_count = len(product_shapes)
        rows.values[0, 40, 3] += outlier_offset
        assert_contract((TritonKernel, torch.device(device)), rows, parameters)
        assert len(product_shapes) - baseline_count == baseline_count // 2


class CompileOnlyKernel:
    """A test double for a kernel. Each launch compiles it for the given arguments, without running it."""

    def __init__(self, kernel, architecture, binaries):
        self.kernel, self.architecture, self.binaries = kernel, architecture, binaries

    def __getitem__(self, grid):
        return self.compile

    def compile(self, **arguments):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        # Like a real launch, specialize on integers that equal 1, and on arguments divisible by 16.
        signature, constants, attributes = {}, {}, {}
        for index, parameter in enumerate(self.kernel.params):
            name, value, is_specialized = parameter.name, arguments[parameter.name], not parameter.do_not_specialize
            if value is None or parameter.is_constexpr or (is_specialized and type(value) is int and value == 1):
                signature[name], constants[name] = "constexpr", value
                continue
            signature[name] = mangle_type(value)
            if is_specialized and (torch.is_tensor(value) or value % 16 == 0):
                attributes[index,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(self.kernel, signature, constants, attributes)
        options = {name: value for name, value in arguments.items() if name not in signature}
        self.binaries.append(triton.compile(source, GPUTarget("cuda", self.architecture, 32), options))


@pytest.fixture(params=[80, 90])
def binaries(request, monkeypatch, capfd):
    """The binaries that launches of `compute_scores` and `accumulate_statistics` compile. Teardown checks each one."""
    compiled_binaries = []
    for name in ("compute_scores", "accumulate_statistics"):
        monkeypatch.setattr(tiles, name, CompileOnlyKernel(getattr(tiles, name), request.param, compiled_binaries))
    monkeypatch.setattr(tiles, "prepare_mixtures", CompileOnlyKernel(tiles.prepare_mixtures, request.param, []))
    yield compiled_binaries
    assert len(compiled_binaries) >= 2
    assert capfd.readouterr().err == ""  # The compiler writes its warnings to stderr.
    for binary in compiled_binaries:
        assert f".target sm_{request.param}" in binary.asm["ptx"]
        assert re.findall(r"\b(atom|red)\.", binary.asm["ptx"]) == []
        assert binary.metadata.shared <= 99 * 1024  # the minimum per-program shared memory of GPUs since sm_80


def launch_kernels(rows, parameters):
    kernel = TritonKernel(parameters, rows.values.device)
    kernel.compute_statistics(rows)
    kernel.score_rows(rows, allocate_scores(SCORE_NAMES, rows, parameters))


@pytest.mark.parametrize(
    ("shape", "dtype", "missing"),
    [((1, 1, 1), torch.float32, False), ((300, 17, 5), torch.bfloat16, False), ((300, 2, 3), torch.float64, True)],
    ids=str,
)
def test_the_kernels_compile_with_every_feature(binaries, shape, dtype, missing):
    rows, parameters = make_inputs(shape, dtype, batch_size=2)
    ones = torch.ones(2, shape[0], dtype=torch.int64)
    rows = rows._replace(weights=ones.to(rows.dtype), labels=ones, missing=missing, dataset_index=torch.arange(2))
    launch_kernels(rows, parameters)


@pytest.mark.parametrize(("dims", "component_count"), [(32, 16), (32, 32), (32, 1024), (2, 8), (768, 100)])
def test_no_registers_spill_at_the_shapes_of_the_benchmark(binaries, dims, component_count, tmp_path):
    launch_kernels(*make_inputs((64, dims, component_count), torch.float32))
    for binary in binaries:
        (cubin := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], usage  # Spills go on the stack.
        assert bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", binary.asm["ptx"])) == (dims >= 16)


def test_triton_is_opt_in_and_never_selected_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.delenv("PYROEM_TRITON", raising=False)
    assert choose_kernel(torch.device("cuda"), 10**6, 32, 32) is TorchKernel
    monkeypatch.setenv("PYROEM_TRITON", "1")
    assert choose_kernel(torch.device("cuda"), 10**6, 32, 32) is TritonKernel
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert choose_kernel(torch.device("cuda"), 10**6, 32, 32) is TorchKernel
