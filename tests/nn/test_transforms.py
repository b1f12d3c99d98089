"""PyTorch's transforms on the layer, the module and the two steps, compared with eager autograd."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pyroem
from pyroem.nn import EMLayer, Mixture

MODEL = pyroem.MixtureModel(4, prior=pyroem.Prior(0, 0.5, 2, 1), fixed={"means": {0: [0.0] * 8}}, min_variance=0.1)


def build_layer_loss(dtype):
    layer = EMLayer(4, 8, steps=2, tied_variance=True, dtype=dtype)

    def compute_loss(x, means):
        mixture = func.functional_call(layer, {"initial.means": means}, x)
        return (mixture.weights * mixture.variances.log()).sum() + mixture.means.sin().sum()

    return compute_loss


def build_module_loss(dtype):
    module = Mixture(4, 8, background=True, dtype=dtype)
    return lambda x, means: func.functional_call(module, {"means": means}, x).square().mean()


def build_steps_loss(dtype):
    def compute_loss(x, means):
        mixture = pyroem.SphericalMixture(means.new_full((4,), 0.25), means, means.new_full((4,), 2.0))
        statistics = pyroem.e_step(x, mixture, x[..., 0].sigmoid())
        mixture = pyroem.m_step(statistics, MODEL)
        return (mixture.variances.sum() + mixture.means.sin().sum() + statistics.log_likelihood / len(x)).to(dtype)

    return compute_loss


@pytest.fixture(params=[build_layer_loss, build_module_loss, build_steps_loss], ids=["layer", "module", "steps"])
def build_loss(request):
    return request.param


def compute_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs), inputs)


def assert_close(actual, expected):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_value, expected_value, rtol=0, atol=1e-4 * expected_value.abs().max().item())


@pytest.mark.parametrize("row_count", [30, 9000])
@pytest.mark.parametrize("in_dims", [(0, None), (None, 0)], ids=["rows", "means"])
def test_vmap_of_grad_matches_a_loop(build_loss, row_count, in_dims):
    loss, stacks = build_loss(torch.float32), (torch.randn(3, row_count, 8), torch.randn(3, 4, 8))
    inputs = [stack[0] if dim is None else stack for stack, dim in zip(stacks, in_dims, strict=True)]
    actual = func.vmap(func.grad(loss, (0, 1)), in_dims)(*inputs)
    for index in range(3):
        example = [stack[0 if dim is None else index] for stack, dim in zip(stacks, in_dims, strict=True)]
        assert_close([gradient[index] for gradient in actual], compute_gradients(loss, *example))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own rules for forward mode
def test_forward_mode_matches_the_gradient(build_loss):
    loss, inputs = build_loss(torch.float32), (torch.randn(9000, 8), torch.randn(4, 8))
    tangents = compute_gradients(loss, *inputs)
    expected = sum(tangent.square().sum() for tangent in tangents)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(loss(*map(forward_ad.make_dual, inputs, tangents))).tangent
    assert_close([actual, func.jvp(loss, inputs, tangents)[1]], [expected, expected])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_second_derivatives_match_finite_differences(build_loss):
    loss = build_loss(torch.float64)
    x, means = torch.randn(20, 8, dtype=torch.float64), torch.randn(4, 8, dtype=torch.float64) / 2
    assert torch.autograd.gradgradcheck(loss, (x.clone().requires_grad_(), means.requires_grad_()), fast_mode=True)
    expected = torch.autograd.functional.hessian(lambda means: loss(x, means), means, vectorize=True)
    for outer in (func.jacrev, func.jacfwd):
        torch.testing.assert_close(outer(func.grad(loss, 1), 1)(x, means), expected)


def test_fullgraph_compile_matches_eager_gradients(build_loss):
    loss, inputs = build_loss(torch.float32), (torch.randn(9000, 8), torch.randn(4, 8))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(compute_gradients(compiled, *inputs), compute_gradients(loss, *inputs))


def test_autocast_and_checkpointing_change_no_gradient(build_loss):
    loss, inputs = build_loss(torch.float32), (torch.randn(9000, 8).bfloat16(), torch.randn(4, 8))
    expected = compute_gradients(loss, *inputs)
    with torch.autocast("cpu"):
        actual = compute_gradients(lambda *tensors: checkpoint(loss, *tensors, use_reentrant=False), *inputs)
    assert_close(actual, expected)
