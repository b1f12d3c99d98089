"""The kernels' first derivatives, compared with autograd on the textbook E-step in float64."""

import pytest
import torch

from pyroem import kernels
from pyroem.core.e_step import compute_log_normal, compute_statistics
from pyroem.kernels import operators
from pyroem.kernels import torch as torch_kernel
from tests.helpers import needs_cuda
from tests.kernels.contract import make_inputs

SHAPES = [(1, 1, 1), (63, 2, 3), (1500, 3, 5), (700, 17, 30), (330, 70, 7), (200, 203, 9), (100, 8, 131)]


@pytest.fixture(params=["torch", "anchored", "numba", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """A device, on which the operators are forced to use one kernel."""
    for name in ("_SMALL_ROW_COUNT", "_SMALL_PAIR_COUNT", "_SMALL_VALUE_COUNT"):
        monkeypatch.setattr(kernels, name, 0 if request.param == "numba" else 10**12)
    if request.param == "anchored":
        anchored_method = torch_kernel.AsynchronousKernel._select_accurate_method
        monkeypatch.setattr(torch_kernel.TorchKernel, "_select_accurate_method", anchored_method)
    return "cuda" if request.param == "cuda" else "cpu"


def make_operands(shape, dtype, batch_size=2, **options):
    rows, (weights, means, variances) = make_inputs(shape, dtype, batch_size=batch_size, **options)
    row_weights = torch.rand(batch_size, shape[0], dtype=dtype).double() * (torch.arange(shape[0]) % 7 != 3)
    return [rows.values, row_weights, weights.log(), means, variances]


def assert_same_derivatives(operator, reference, inputs, device):
    """Compare the outputs and the gradients for random cotangents, relative to the largest entry of each."""
    expected_inputs = [tensor.double().clone().requires_grad_() for tensor in inputs]
    actual_inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    expected, actual = list(reference(*expected_inputs)), list(operator(*actual_inputs))
    tolerance = 1e-4 if torch.float32 in (inputs[0].dtype, actual[0].dtype) else 1e-9
    cotangents = [torch.randn_like(output) for output in expected]
    expected += torch.autograd.grad(expected, expected_inputs, cotangents)
    actual += torch.autograd.grad(actual, actual_inputs, list(map(torch.Tensor.to, cotangents, actual)))
    for index, (actual_value, expected_value) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            actual_value.cpu().double(),
            expected_value,
            rtol=0,
            atol=tolerance * max(1, expected_value.abs().max().item()),
            msg=lambda message, index=index: f"output or gradient {index}: {message}",
        )


def assert_statistics_match(inputs, device):
    assert_same_derivatives(operators.STATISTICS, lambda *tensors: compute_statistics(*tensors)[:-1], inputs, device)


@pytest.mark.parametrize("spread", [2, 12])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_statistics_and_their_gradients(device, dtype, shape, spread):
    x, row_weights, log_weights, means, variances = make_operands(shape, dtype, spread=spread)
    assert_statistics_match([x, row_weights, log_weights, means[:1].repeat(2, 1, 1), variances], device)


@pytest.mark.parametrize("thread_count", [2, 3])
def test_shared_rows_on_several_threads(device, threads, thread_count):
    threads(thread_count)
    x, row_weights, *parameters = make_operands((2500, 6, 5), torch.float32, batch_size=4)
    assert_statistics_match([x[:1], row_weights[:1], *parameters], device)


@pytest.mark.parametrize(("dtype", "distance"), [(torch.float32, 1e6), (torch.float64, 1e5)])
def test_remote_groups_of_overlapping_clusters_lose_no_digits(device, dtype, distance):
    x, row_weights, log_weights, means, variances = make_operands((600, 12, 6), dtype, batch_size=1)
    x[:, ::2] += distance
    means[:, ::2] += distance
    assert_statistics_match([x, row_weights, log_weights, means.to(dtype).double(), variances], device)


@pytest.mark.parametrize("missing", [False, True])
@pytest.mark.parametrize("shape", [(333, 2, 3), (150, 40, 6)], ids=str)
def test_log_prob_and_its_gradients(device, shape, missing, monkeypatch):
    def compute_log_prob(x, log_weights, means, variances):
        is_observed = ~x.isnan()[:, None]
        squared_distances = ((x.nan_to_num()[:, None] - means[:, :, None]) * is_observed).square().sum(-1)
        log_normal = compute_log_normal(squared_distances, variances[..., None], is_observed.double().sum(-1))
        return [(log_weights[..., None] + log_normal).logsumexp(1)]

    x, _, *parameters = make_operands(shape, torch.float32)
    if missing:
        monkeypatch.setattr(torch_kernel.TorchKernel, "_select_accurate_method", lambda *_: torch_kernel.Products)
        x = x.masked_fill(torch.rand(x.shape) < 0.3, torch.nan)
    operator = operators.MARGINAL_LOG_PROB if missing else operators.LOG_PROB
    assert_same_derivatives(operator, compute_log_prob, [x, *parameters], device)
    # Rows that need no gradient take another path. It holds only for normalized weights.
    assert_same_derivatives(
        lambda logits, *others: operator(x.to(device), logits.log_softmax(-1), *others),
        lambda logits, *others: compute_log_prob(x.double(), logits.log_softmax(-1), *others),
        parameters,
        device,
    )
