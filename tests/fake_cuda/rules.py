"""Operations that CUDA rejects and the CPU accepts. The error messages start with CUDA's."""


def validate_call(operator, args, kwargs, operands):
    """Raise RuntimeError if CUDA would reject this call of `operator`."""
    if operands.has_generator:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if operator.is_copy or not operands.device_tensors:
        return
    first_tensor = operands.device_tensors[0]
    device = first_tensor.device
    for tensor in operands.device_tensors[1:]:
        if tensor.device != device:
            raise _make_device_mismatch_error(operator, device, tensor.device)
    for tensor in operands.host_tensors:
        if not _is_allowed_on_host(tensor, operator, args, kwargs):
            raise _make_device_mismatch_error(operator, device, tensor.device)
    if operator.is_product and not (first_tensor.is_floating_point() or first_tensor.is_complex()):
        raise RuntimeError(f'"{operator.name}_cuda" not implemented for {first_tensor.dtype}')


def _is_allowed_on_host(tensor, operator, args, kwargs):
    if not tensor.is_cpu:
        return False
    if operator.is_indexing and any(tensor is index for index in args[1]):
        return True
    is_written = operator.is_mutating and (tensor is args[0] or tensor is kwargs.get("out"))
    return operator.accepts_host_scalars and tensor.dim() == 0 and not is_written


def _make_device_mismatch_error(operator, device, other_device):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found {device} and {other_device} in {operator.name}"
    )
