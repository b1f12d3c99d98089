"""Fake device tensors and operator dispatch. Every operation passes through here, so overhead matters."""

import torch

from tests.fake_cuda import counting, precision, rules
from tests.fake_cuda.operators import describe_operator

_CPU = torch.device("cpu")


def run_operator(overload, args, kwargs):
    """Validate a call against CUDA's restrictions, count it, and compute it on the CPU."""
    operator = describe_operator(overload)
    if operator.is_composite:
        # Autograd usually does this, but inference mode skips autograd.
        return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    operands = Operands()
    host_args = operands.unwrap_arguments(args)
    host_kwargs = dict(zip(kwargs, operands.unwrap_arguments(kwargs.values()), strict=True)) if kwargs else kwargs
    device = operands.target_device or operands.device_tensors[0].device
    rules.validate_call(operator, args, kwargs, operands)
    if counting.active_counts:
        counting.record_call(operator, args, device)
    if precision.options.tf32 and operator.left_operand_index is not None:
        host_args = precision.round_operands(host_args, operator.left_operand_index)

    result = operator.call(*host_args, **host_kwargs)
    if operands.target_device is not None and device.type != "cuda":
        return result
    if operator.is_allocation and result.is_floating_point():
        result.fill_(torch.nan)  # Uninitialized GPU memory may hold any value.
    if operator.is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
        # A view is an inference tensor exactly if its base is.
        with torch.inference_mode(args[0].is_inference()):
            return _wrap_result(result, device, None)
    return _wrap_result(result, device, operands if operator.is_mutating else None)


class DeviceTensor(torch.Tensor):
    """A storage-less tensor that reports a CUDA device. Its values are in the CPU tensor `host_values`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, overload, types, args=(), kwargs=None):
        return run_operator(overload, args, kwargs or {})

    # Torch's implementations of the methods below reject subclasses, or read the tensor's storage.

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"{self.host_values!r} on {self.device}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol):
        return _unpickle_tensor, (self.detach().cpu(), self.device, self.requires_grad)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self), host_values=copy.host_values)
        return copy


def _unpickle_tensor(values, device, requires_grad):
    return values.to(device).requires_grad_(requires_grad)


class Operands:
    """The tensors, target device and generator among the arguments of one call."""

    __slots__ = ("device_tensors", "has_generator", "host_tensors", "target_device")

    def __init__(self):
        self.device_tensors, self.host_tensors = [], []
        self.target_device, self.has_generator = None, False

    def unwrap_arguments(self, arguments):
        """Convert `arguments` for a CPU kernel, and record the operands. This is much faster than torch's pytrees."""
        unwrapped = []
        for argument in arguments:
            argument_type = type(argument)
            if argument_type is DeviceTensor:
                self.device_tensors.append(argument)
                argument = argument.host_values
            elif argument_type is list or argument_type is tuple:
                argument = self.unwrap_arguments(argument)
            elif argument_type is torch.device:
                self.target_device = argument
                if argument.type == "cuda":
                    if argument.index is None:
                        self.target_device = torch.device("cuda", torch.cuda.current_device())
                    argument = _CPU
            elif issubclass(argument_type, torch.Tensor):
                self.host_tensors.append(argument)
            elif argument_type is torch.Generator:
                self.has_generator = True
            unwrapped.append(argument)
        return unwrapped


def _wrap_result(result, device, mutated_operands):
    """Wrap a kernel's `result` as a tensor on `device`. If it is one of `mutated_operands`, return that operand."""
    if isinstance(result, torch.Tensor):
        if mutated_operands is not None and (operand := _find_operand(result, mutated_operands)) is not None:
            return operand
        if precision.options.no_float64:
            precision.reject_float64(result)
        tensor = torch.Tensor._make_wrapper_subclass(
            DeviceTensor, result.shape, result.stride(), result.storage_offset(), dtype=result.dtype, device=device
        )
        tensor.host_values = result
        return tensor
    if isinstance(result, list | tuple):
        return type(result)([_wrap_result(element, device, mutated_operands) for element in result])
    return result


def _find_operand(values, operands):
    for tensor in operands.device_tensors:
        if tensor.host_values is values:
            if tensor.shape != values.shape or tensor.stride() != values.stride():
                _match_layout(tensor, values)
            return tensor
    return next((tensor for tensor in operands.host_tensors if tensor is values), None)


def _match_layout(tensor, values):
    """Give `tensor` the shape and strides of `values` after an in-place change, such as resizing `out`."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = _wrap_result(values, tensor.device, None)
