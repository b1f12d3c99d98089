"""`EMLayer`, compared with unrolled EM in plain PyTorch."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem.nn import EMLayer
from tests import helpers


def make_sets(row_count, dims=4, batch_size=2, dtype=torch.float32):
    centers = 1.5 * torch.randn(batch_size, 3, dims, dtype=dtype)
    return centers[:, torch.arange(row_count) % 3] + torch.randn(batch_size, row_count, dims, dtype=dtype)


def run_unrolled_em(layer, x, sample_weight):
    initial, x = layer.initial, x.double()
    weights, means = initial.logits.double().softmax(-1), initial.means.double()
    variances = initial.log_variances.double().exp()
    for _ in range(layer.steps):
        normal = torch.distributions.Normal(means[..., None, :, :], variances[..., None, :, None].sqrt())
        logits = normal.log_prob(x[..., None, :]).sum(-1) + weights.log()[..., None, :]
        responsibilities = logits.softmax(-1) * sample_weight[..., None]
        counts = responsibilities.sum(-2)
        weights, means = counts / counts.sum(-1, keepdim=True), responsibilities.mT @ x / counts[..., None]
        variances = (responsibilities * (x[..., None, :] - means[..., None, :, :]).square().mean(-1)).sum(-2) / counts
        if initial.tied_variance:
            variances = (weights * variances).sum(-1, keepdim=True).expand_as(weights)
    return weights, means, variances


def compute_loss(weights, means, variances):
    return (weights * variances.log()).sum() + (weights[..., None] * means.sin()).sum() + weights.square().sum()


@pytest.mark.parametrize("tied_variance", [False, True])
@pytest.mark.parametrize("row_count", [60, 5000])
def test_values_and_gradients_match_unrolled_em(row_count, tied_variance, device):
    layer = EMLayer(3, 4, 3, tied_variance, device=device)
    x = make_sets(row_count).to(device).requires_grad_()
    sample_weight = torch.rand(2, row_count).to(device).requires_grad_()
    inputs = [x, sample_weight, *layer.parameters()]
    actual, expected = layer(x, sample_weight).components, run_unrolled_em(layer, x, sample_weight)
    torch.testing.assert_close(tuple(actual), expected, rtol=1e-4, atol=1e-5, check_dtype=False)
    gradients = (torch.autograd.grad(compute_loss(*result), inputs) for result in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        tolerance = 1e-4 * expected_gradient.abs().max().item() + 1e-7
        torch.testing.assert_close(actual_gradient, expected_gradient, rtol=0, atol=tolerance)


def test_rows_far_from_the_initial_mixture_keep_their_variance():
    x, layer = (torch.randn(20_000, 4) + 1e4).requires_grad_(), EMLayer(1, 4, steps=1)
    actual, expected = layer(x).variances[0], x.double().var(0, correction=0).mean()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(expected, x), rtol=1e-4, atol=1e-10)


def test_rows_of_weight_zero_are_padding():
    layer, x = EMLayer(3, 4), make_sets(50)
    padded = layer(x, torch.arange(50) < torch.tensor([[50], [20]]))
    torch.testing.assert_close(padded[1].components, layer(x[1, :20]).components)


DEGENERATE_SETS = {
    "remote": lambda x: x + 300,
    "wide": lambda x: x * 1000,
    "narrow": lambda x: x * 1e-8,
    "outlier": lambda x: torch.cat([x, x[:, :1] * 100], 1),
    "duplicates": lambda x: x[:, torch.arange(x.shape[1]) % 3],
    "some zeros": lambda x: (x + 3) * (torch.arange(x.shape[1]) % 2)[:, None],
    "all zeros": lambda x: x * 0,
    "one row": lambda x: x[:, :1],
}


@pytest.mark.parametrize("name", DEGENERATE_SETS)
@pytest.mark.parametrize("row_count", [12, 4200])
@pytest.mark.parametrize("dims", [1, 20])
def test_gradients_are_finite_when_components_empty_or_collapse(name, row_count, dims):
    for step_count in (2, 8):
        layer = EMLayer(8, dims, step_count)
        x = DEGENERATE_SETS[name](make_sets(row_count, dims)).requires_grad_()
        sample_weight = torch.tensor([[1.0], [step_count == 2]]).expand(x.shape[:2]).clone().requires_grad_()
        mixture = layer(x, sample_weight)
        loss = compute_loss(*mixture.components) + mixture.logits.mean() + mixture.variances.log().mean()
        for gradient in torch.autograd.grad(loss + mixture.means.mean(), [x, sample_weight, *layer.parameters()]):
            assert gradient.isfinite().all(), f"after {step_count} steps, a gradient is {gradient}"


def test_min_variance_bounds_collapsed_components():
    variances = EMLayer(4, 2, min_variance=0.25)(torch.ones(9, 2)).variances
    torch.testing.assert_close(variances, torch.full((4,), 0.25))


@pytest.mark.parametrize("row_count", [700, 5000])
def test_backward_pass_saves_the_rows_and_no_responsibilities(row_count, device):
    x, sizes = make_sets(row_count, 2).to(device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda t: t):
        EMLayer(30, 2, device=device)(x)
    assert max(sizes) == x.numel()


@pytest.mark.parametrize("tied_variance", [False, True])
@pytest.mark.parametrize("dims", [2, 32])
def test_layer_never_synchronizes_with_the_host(fake_cuda, dims, tied_variance):
    layer = EMLayer(5, dims, tied_variance=tied_variance, min_variance=1e-3).cuda()
    x, sample_weight = make_sets(500, dims).cuda().requires_grad_(), torch.rand(2, 500).cuda()
    with fake_cuda.count() as counts:
        compute_loss(*layer(x).components).backward()
        layer(x, sample_weight).log_prob(x.transpose(0, 1)).sum().backward()
    assert counts.waits == 0, counts


def test_training_learns_an_initial_mixture_that_fits_in_one_step():
    means = [[-4, 0], [4, 0], [0, 6]]
    x, layer = torch.tensor(helpers.make_blobs(150, means, dtype=np.float32)[0]), EMLayer(3, 2, steps=1)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(60):
        optimizer.zero_grad()
        layer(x).log_prob(x).mean().neg().backward()
        optimizer.step()
    helpers.assert_same_mixture(layer(x), pyroem.fit(x, 3).mixture, 0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EMLayer(3, 2, steps=0), "steps must be at least 1"),
        (lambda: EMLayer(3, 2)(torch.randn(4, 9, 3)), r"shape \(N, 2\)"),
        (lambda: EMLayer(3, 2)(torch.full((9, 2), torch.inf)), "x must be finite, but contains inf"),
        (lambda: EMLayer(3, 2)(torch.randn(4, 9, 2), torch.ones(3, 9)), r"must broadcast, but are \[\(4,\), \(3,\)"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
