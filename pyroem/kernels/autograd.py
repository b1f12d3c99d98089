"""Connects the kernels, which PyTorch cannot trace, to autograd, `torch.func` and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyroem.core import Parameters, Statistics
from pyroem.core.m_step import compute_posterior_sums
from pyroem.utils import private
from pyroem.utils.arrays import download_fields, to_torch, upload_fields

type TensorFunction = Callable[..., Sequence[Tensor]]


class Operator:
    """A function of tensors that has kernels for its value and its first derivatives, and saves only its inputs.

    Every tensor has a leading batch dimension. It may be 1 for an input that is shared, but not for the last input.

    Args:
        name: the name of the custom operator that `torch.compile` calls.
        run_reference: `(*inputs) -> outputs` in PyTorch operations. It serves forward-mode autograd, higher
            derivatives and export.
        run_forward: `(inputs) -> [*outputs, state]`, where `state` is a boolean for each batch element.
        run_backward: `(inputs, state, cotangents, needs_first) -> gradients`, each with the full batch dimension
            and its input's dtype. Unless `needs_first` is True, the first gradient has length 0 in dimension 1.
    """

    def __init__(
        self, name: str, run_reference: TensorFunction, run_forward: TensorFunction, run_backward: TensorFunction
    ) -> None:
        self.run_reference, self.run_forward, self.run_backward = run_reference, run_forward, run_backward
        forward = torch.library.custom_op(
            f"pyroem::{name}", run_forward, mutates_args=(), schema="(Tensor[] inputs) -> Tensor[]"
        )
        backward = torch.library.custom_op(
            f"pyroem::{name}_backward",
            run_backward,
            mutates_args=(),
            schema="(Tensor[] inputs, Tensor state, Tensor[] cotangents, bool needs_first) -> Tensor[]",
        )

        def differentiate(ctx: Any, cotangents: list[Tensor]) -> list[Tensor | None]:
            *inputs, state = ctx.saved_tensors
            needs_grad = ctx.needs_input_grad[0]
            return _reduce_gradients(backward(inputs, state, cotangents[:-1], needs_grad[0]), inputs, needs_grad)

        forward.register_fake(self._allocate_outputs)
        backward.register_fake(_allocate_gradients)
        forward.register_autograd(
            differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0], output[-1])
        )
        self._custom_operator = getattr(torch.ops.pyroem, name).default

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if private.forbids_custom_functions(*inputs) or any(tensor.numel() == 0 for tensor in inputs):
            return self.run_reference(*inputs)
        if torch.compiler.is_compiling():
            return self._custom_operator(list(inputs))[:-1]
        return _Forward.apply(self, *inputs)[:-1]

    def _allocate_outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = [output.new_empty(output.shape) for output in self.run_reference(*inputs)]
        return [*outputs, inputs[-1].new_empty(inputs[-1].shape[0], dtype=torch.bool)]


def _allocate_gradients(inputs: list[Tensor], state: Tensor, _: list[Tensor], needs_first: bool) -> list[Tensor]:
    inputs = [inputs[0] if needs_first else inputs[0][:, :0], *inputs[1:]]
    return [tensor.new_empty(state.shape[0], *tensor.shape[1:]) for tensor in inputs]


def _reduce_gradients(
    gradients: Sequence[Tensor], inputs: Sequence[Tensor], needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    """Sum the gradient of each shared input over the batch."""
    triples = zip(gradients, inputs, needs_grad, strict=True)
    return [gradient.sum_to_size(tensor.shape) if is_required else None for gradient, tensor, is_required in triples]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(operator: Operator, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(operator.run_forward(inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.operator = inputs[0]
        ctx.save_for_backward(*inputs[1:], output[-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, state), cotangents, needs_grad = ctx.saved_tensors, cotangents[:-1], ctx.needs_input_grad[1:]
        if private.forbids_custom_functions(*cotangents):
            gradients = _compute_vjp(ctx.operator.run_reference, inputs, cotangents)
        else:
            gradients = _Backward.apply((ctx.operator, len(inputs), needs_grad[0]), *inputs, *cotangents, state)
        return None, *_reduce_gradients(gradients, inputs, needs_grad)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], operator: Operator, *inputs: Tensor) -> Any:
        return _fold_into_batch(lambda *tensors: _Forward.apply(operator, *tensors), info, in_dims[1:], inputs)


class _Backward(torch.autograd.Function):
    """The backward kernel, as a function of its own so that it runs under `create_graph=True` and `torch.func` too."""

    @staticmethod
    def forward(options: tuple[Operator, int, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        operator, input_count, needs_first = options
        return tuple(operator.run_backward(tensors[:input_count], tensors[-1], tensors[input_count:-1], needs_first))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*inputs[1:-1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        operator, input_count, needs_first = ctx.options
        skipped_count = int(not needs_first)

        def compute_gradients(*tensors: Tensor) -> Sequence[Tensor]:
            inputs = [tensor.expand(len(tensors[-1]), *tensor.shape[1:]) for tensor in tensors[:input_count]]
            return _compute_vjp(operator.run_reference, inputs, tensors[input_count:])[skipped_count:]

        return None, *_compute_vjp(compute_gradients, ctx.saved_tensors, cotangents[skipped_count:]), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], options: tuple[Operator, int, bool], *tensors: Tensor) -> Any:
        return _fold_into_batch(lambda *folded: _Backward.apply(options, *folded), info, in_dims[1:], tensors)


def _fold_into_batch(
    function: TensorFunction, info: Any, in_dims: Sequence[int | None], tensors: Sequence[Tensor]
) -> tuple[tuple[Tensor, ...], int]:
    """The rule for `vmap`: merge the mapped dimension with the batch dimension, and call `function` once."""
    tensors = [t[None] if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, in_dims, strict=True)]
    batch_shape = info.batch_size, tensors[-1].shape[1]
    folded = [tensor.expand(*batch_shape, *tensor.shape[2:]).flatten(0, 1) for tensor in tensors]
    if tensors[0].shape[:2] == (1, 1):  # shared rows are not copied
        folded[0] = tensors[0][0]
    return tuple(output.unflatten(0, batch_shape) for output in function(*folded)), 0


def _compute_vjp(function: TensorFunction, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
    """The vector-Jacobian product of `function`, which is differentiable if grad mode is enabled."""
    if private.is_traced():
        return torch.func.vjp(lambda *tensors: tuple(function(*tensors)), *inputs)[1](tuple(cotangents))
    # `torch.func.vjp` would fail under checkpointing, and keep the reference from using matrix products.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views give partial derivatives even if one input depends on another, as means indexed from the rows do.
        inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        outputs = function(*inputs)
        return torch.autograd.grad(outputs, inputs, cotangents, create_graph=create_graph, materialize_grads=True)


def compute_log_likelihood(e_step: Callable[[Parameters], Statistics], parameters: Parameters[Tensor]) -> Tensor:
    """Σ u·log p(x), shape (B,), over all the rows that `e_step` reads. The same pass gives its first derivatives."""
    return _LogLikelihood.apply(e_step, *parameters)


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, e_step: Callable[[Parameters], Statistics], *tensors: Tensor) -> Tensor:
        parameters, device = download_fields(Parameters(*tensors)), tensors[0].device
        statistics = e_step(parameters)
        ctx.gradient = upload_fields(
            compute_posterior_sums(statistics, parameters).compute_gradient(parameters), device
        )
        return to_torch(statistics.log_likelihood, device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradient, scale = ctx.gradient, grad_output[:, None]
        return None, scale * gradient.weights, scale[..., None] * gradient.means, scale * gradient.variances
