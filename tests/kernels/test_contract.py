"""Every kernel satisfies the contract: its results match NumPy formulas and the textbook E-step."""

import os

import numpy as np
import pytest
import torch

from pyroem.core import Rows
from pyroem.kernels import TorchKernel, choose_kernel
from pyroem.kernels.numba import NumbaKernel
from pyroem.kernels.numpy import NumPyKernel
from pyroem.utils.arrays import to_numpy
from tests import helpers
from tests.helpers import needs_cuda
from tests.kernels.contract import assert_contract, make_inputs, run_kernel

BACKENDS = [
    pytest.param(("torch", "cpu"), id="torch"),
    pytest.param(("numpy", "cpu"), id="numpy"),
    pytest.param(("numba", "cpu"), id="numba"),
    pytest.param(("torch", "cuda"), id="torch-cuda", marks=needs_cuda),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=needs_cuda),
]
if os.environ.get("TRITON_INTERPRET") == "1":  # test_triton.py starts this run
    # The interpreter runs on NumPy, which warns about the kernels' intentional overflow.
    ignore_overflow = pytest.mark.filterwarnings("ignore::RuntimeWarning")
    BACKENDS = [pytest.param(("triton", "cpu"), id="interpreted", marks=ignore_overflow)]
SHAPES = [(1, 1, 1), (63, 2, 3), (1500, 3, 5), (257, 9, 2), (700, 17, 30), (130, 70, 7), (200, 203, 9), (300, 5, 131)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """A (kernel type, device) pair."""
    name, device = request.param
    if name == "triton":
        return pytest.importorskip("pyroem.kernels.triton").TritonKernel, torch.device(device)
    kernel_types = {"torch": TorchKernel, "numpy": NumPyKernel.with_feature_cache(), "numba": NumbaKernel}
    return kernel_types[name], torch.device(device)


@pytest.mark.parametrize("spread", [2, 40])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_complete_unweighted_rows(backend, dtype, shape, spread):
    assert_contract(backend, *make_inputs(shape, dtype, spread))


@pytest.mark.parametrize("shape", [(333, 2, 3), (150, 40, 6), (90, 70, 5)], ids=str)
@pytest.mark.parametrize("features", ["weights", "labels", "missing", "weights labels missing"])
def test_weights_labels_and_missing_values(backend, dtype, shape, features):
    rows, parameters = make_inputs(shape, dtype, spread=6, batch_size=2)
    if "weights" in features:  # of either sign, as in a backward pass
        rows = rows._replace(weights=torch.randn(2, shape[0], dtype=dtype))
    if "labels" in features:
        rows = rows._replace(labels=torch.randint(-4, shape[2], (1, shape[0])).clamp_min(-1))
    if "missing" in features:
        is_missing = torch.rand(rows.values.shape) < 0.3
        rows = rows._replace(values=rows.values.masked_fill(is_missing, torch.nan), missing=True)
    assert_contract(backend, rows, parameters)


@pytest.mark.parametrize("dims", [2, 256])
def test_distant_low_variance_clusters_are_accurate(backend, dtype, dims):
    assert_contract(backend, *make_inputs((200, dims, 3), dtype, spread=1e4, scale=0.01))


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rows(backend, half_dtype):
    assert_contract(backend, *make_inputs((200, 5, 3), half_dtype))


def assert_contract_for_batches(backend, row_count):
    rows, parameters = make_inputs((row_count, 4, 6), torch.float32, batch_size=4)
    assert_contract(backend, rows, parameters)
    assert_contract(backend, Rows(rows.values[:1]), parameters)
    assert_contract(backend, Rows(rows.values[:3], dataset_index=torch.tensor([2, 0, 0, 1])), parameters)
    assert_contract(backend, Rows(rows.values[:2], torch.rand(4, row_count), dataset_index=torch.arange(4)), parameters)


def test_batches_of_mixtures_and_data_sets(backend):
    assert_contract_for_batches(backend, 300)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 5])
def test_batches_split_over_any_number_of_threads(threads, thread_count):
    threads(thread_count)
    assert_contract_for_batches((NumbaKernel, torch.device("cpu")), 3000)
    assert torch.get_num_threads() == thread_count


def test_offsets_are_accurate_for_a_component_of_tiny_weight(backend):
    rows, parameters = make_inputs((500, 40, 4), torch.float32)
    parameters.weights[0, 0] = 1e-20
    statistics, _ = run_kernel(backend, rows, parameters)
    weights, means, variances = (parameter[0].numpy() for parameter in parameters)
    _, expected_means, _ = helpers.take_em_step(rows.values[0].numpy(), weights, means, variances)
    actual_shift = statistics.offsets[0, 0] / statistics.counts[0, 0]
    np.testing.assert_allclose(actual_shift, expected_means[0] - means[0], atol=1e-4)


def test_small_data_selects_a_kernel_without_compilation():
    cpu = torch.device("cpu")
    parameters = to_numpy(make_inputs((1, 10, 8), torch.float32)[1])
    assert choose_kernel(cpu, 5000, 10, 8) is TorchKernel
    assert isinstance(choose_kernel(cpu, 5000, 10, 8, repeated=True)(parameters, cpu), NumPyKernel)
    assert choose_kernel(cpu, 10_000, 1, 2) is NumbaKernel
