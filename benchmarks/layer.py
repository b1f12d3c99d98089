"""`e_step`, `m_step`, `nn.EMLayer` and `nn.Mixture` beside the matrix products that a user would write instead.

Every time includes the backward pass, unless its row says otherwise.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import pyroem
from benchmarks.common import format_speedup, measure_min_time, print_header, print_row

# (batch size, N, D, K)
SHAPES = [
    (1, 100, 2, 3),
    (16, 128, 16, 10),
    (8, 4096, 2, 32),
    (6, 3000, 12, 64),
    (8, 4096, 32, 64),
    (8, 4096, 64, 64),
    (4, 2048, 128, 128),
    (2, 2048, 512, 256),
]
SEPARATIONS = 2, 12  # clusters that overlap, so that no responsibility is negligible, and distinct ones
MODULE_SHAPES = [(64, 8, 4), (1024, 16, 10), (4096, 128, 256)]  # (N, D, K)
MIN_TARGET_PAIR_COUNT = 10**6


def compute_plain_log_joint(x: Tensor, log_weights: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    distances = x.square().sum(-1, keepdim=True) - 2 * x @ means.mT + means.square().sum(-1)[..., None, :]
    biases = log_weights - x.shape[-1] / 2 * (2 * math.pi * variances).log()
    return biases[..., None, :] - distances / (2 * variances[..., None, :])


def run_plain_e_step(x: Tensor, weights: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, ...]:
    responsibilities = compute_plain_log_joint(x, weights.log(), means, variances).softmax(-1)
    squares = responsibilities.mT @ x.square().sum(-1, keepdim=True)
    return responsibilities.sum(-2), responsibilities.mT @ x, squares[..., 0]


def run_plain_m_step(counts: Tensor, sums: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
    counts = counts + 1e-8
    means = sums / counts[..., None]
    variances = ((squares / counts - means.square().sum(-1)) / means.shape[-1]).clamp_min(1e-6)
    return counts / counts.sum(-1, keepdim=True), means, variances


def run_plain_layer(x: Tensor, layer: pyroem.nn.EMLayer) -> tuple[Tensor, ...]:
    initial = layer.initial
    parameters = initial.logits.softmax(-1), initial.means, initial.log_variances.exp()
    for _ in range(layer.steps):
        parameters = run_plain_m_step(*run_plain_e_step(x, *parameters))
    return parameters


def measure_saved_bytes(function: Callable[[], tuple[Tensor, ...]], x: Tensor) -> int:
    """The bytes of the distinct storages that autograd saves, apart from `x`, which the caller holds anyway."""
    sizes = {}

    def record_size(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        outputs = function()  # keeps the storages alive, so that no address is reused
    del outputs
    return sum(size for address, size in sizes.items() if address != x.untyped_storage().data_ptr())


def measure_time(function: Callable[[], tuple[Tensor, ...]], inputs: list[Tensor], seconds: float) -> float:
    """Milliseconds for `function` and its gradients with respect to `inputs`. Without inputs, autograd is disabled."""

    def run_once() -> None:
        with torch.set_grad_enabled(bool(inputs)):
            loss = sum(output.sin().sum() for output in function())
        results = torch.autograd.grad(loss, inputs) if inputs else [loss]
        results[0].flatten()[0].item()  # waits for a GPU

    return 1e3 * measure_min_time(run_once, seconds)


def compare_steps(shape: tuple[int, ...], separation: float, device: str, seconds: float) -> None:
    """Print the rows for one shape. `separation` is the typical distance between two means, in σ."""
    batch_size, row_count, dims, component_count = shape
    layer = pyroem.nn.EMLayer(component_count, dims, device=device)
    means = layer.initial.means.data.mul_(separation / (2 * dims) ** 0.5)
    x = means[torch.randint(component_count, shape[:2])] + torch.randn(shape[:3], device=device)
    x.requires_grad_()
    mixture = layer.initial.distribution().detach()
    parameters = [tensor.clone().requires_grad_() for tensor in (mixture.weights, mixture.means, mixture.variances)]
    mixture = pyroem.SphericalMixture(*parameters, validate_args=False)
    e_steps = lambda: pyroem.e_step(x, mixture)[2:5], lambda: run_plain_e_step(x, *parameters)
    layers = lambda: layer(x).components, lambda: run_plain_layer(x, layer)
    is_large = batch_size * row_count * component_count >= MIN_TARGET_PAIR_COUNT
    target = (2 if dims <= 32 else 1) if is_large else None
    calls = [("e_step", e_steps, [x, *parameters], target), ("EMLayer", layers, [x, *layer.parameters()], target)]
    if separation == SEPARATIONS[0]:
        with torch.no_grad():
            statistics, plain_sums = pyroem.e_step(x, mixture), run_plain_e_step(x, *parameters)
        m_steps = lambda: pyroem.m_step(statistics).components, lambda: run_plain_m_step(*plain_sums)
        calls += [("e_step, forward", e_steps, [], target), ("m_step, forward", m_steps, [], None)]
    for name, functions, inputs, target in calls:
        milliseconds, plain_milliseconds = (measure_time(function, inputs, seconds) for function in functions)
        saving = ""
        if inputs:
            saved_bytes, plain_saved_bytes = (measure_saved_bytes(function, x) for function in functions)
            saving = format_speedup(plain_saved_bytes / saved_bytes, target and 4)
        speedup = format_speedup(plain_milliseconds / milliseconds, target)
        print_row(name, " × ".join(map(str, shape)), separation, milliseconds, plain_milliseconds, speedup, saving)


def compare_module(shape: tuple[int, ...], device: str, seconds: float, backend: str) -> None:
    row_count, dims, component_count = shape
    module = pyroem.nn.Mixture(component_count, dims, device=device)
    x = torch.randn(row_count, dims, device=device, requires_grad=True)

    def compute_plain_log_prob(x: Tensor) -> Tensor:
        log_weights, variances = module.logits.log_softmax(-1), module.log_variances.exp()
        return compute_plain_log_joint(x, log_weights, module.means, variances).logsumexp(-1)

    compiled = torch.compile(module, fullgraph=True, dynamic=False, backend=backend)
    eager_time, compiled_time, plain_time = (
        measure_time(lambda: (function(x),), [x, *module.parameters()], seconds)
        for function in (module, compiled, compute_plain_log_prob)
    )
    speedups = format_speedup(eager_time / compiled_time, 1), format_speedup(plain_time / eager_time, None)
    print_row(" × ".join(map(str, shape)), eager_time, compiled_time, plain_time, *speedups)


def count_training_failures(step_count: int) -> int:
    """The backward passes that raise, in a loop of differentiable fits of K=50 to minibatches of 256 encoded digits."""
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10), nn.BatchNorm1d(10, affine=False))
    decoder = nn.Sequential(nn.Linear(10, 128), nn.GELU(), nn.Linear(128, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    start, failure_count = "auto", 0
    for _ in range(step_count):
        x = images[torch.randperm(len(images))[:256]]
        z = encoder(x)
        start = pyroem.fit(z, 50, start=start, differentiable=True).mixture
        loss = (decoder(z) - x).square().sum(-1).mean() + start.weights @ start.variances.log() / 2
        optimizer.zero_grad()
        try:
            loss.backward()
        except RuntimeError as error:
            failure_count += 1
            print(error)
        optimizer.step()
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--smoke", action="store_true", help="only the smallest shapes, and no code generation")
    parser.add_argument("--training-steps", type=int, help="instead, count the failures of differentiable=True")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.training_steps:
        print(f"{count_training_failures(arguments.training_steps)} backward passes raised (target 0)")
        return
    shape_count, seconds, backend = (1, 0.0, "aot_eager") if arguments.smoke else (None, 0.1, "inductor")
    print_header("call", "batch × N × D × K", "separation", "ms", "plain ms", "speedup", "fewer saved bytes")
    for shape in SHAPES[:shape_count]:
        for separation in SEPARATIONS:
            compare_steps(shape, separation, arguments.device, seconds)
    print_header("nn.Mixture, N × D × K", "ms", "compiled ms", "plain ms", "speedup by compiling", "speedup over plain")
    for shape in MODULE_SHAPES[:shape_count]:
        compare_module(shape, arguments.device, seconds, backend)


if __name__ == "__main__":
    main()
