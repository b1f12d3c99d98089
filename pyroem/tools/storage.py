"""`save` and `load`: a mixture as a safetensors file. docs/storage.md specifies the format."""

import hashlib
import json
import os
import uuid
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from pyroem.data.frames import Columns
from pyroem.distributions import Background, SphericalMixture

FORMAT = "pyroem.SphericalMixture"
VERSIONS = ("1", "2")  # version 2 adds an optional background and optional column names
_PARAMETER_NAMES = ("weights", "means", "variances")
_BACKGROUND_NAMES = tuple(f"background_{name}" for name in Background._fields)
_CHECKSUM_KEY, _CHECKSUM_PREFIX = "checksum", "pyroem-sha256:"


def save(mixture: SphericalMixture, path: str | os.PathLike[str]) -> None:
    """Write `mixture` to `path` atomically: after a failure, an existing file is unchanged."""
    if not isinstance(mixture, SphericalMixture):
        raise TypeError(f"mixture must be a SphericalMixture, such as fit.mixture, not {type(mixture).__name__}")
    tensors = [*(getattr(mixture, name) for name in _PARAMETER_NAMES), *(mixture.background or ())]
    tensors = [tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    _build_mixture(tensors, mixture.columns, validate=True)  # never write a file that `load` would reject
    # Use the lowest version that can represent the mixture, so that older releases can read the file.
    metadata = {"format": FORMAT, "version": VERSIONS[mixture.background is not None or mixture.columns is not None]}
    metadata |= {} if mixture.columns is None else {"columns": json.dumps(mixture.columns)}
    named_tensors = dict(zip(_PARAMETER_NAMES + _BACKGROUND_NAMES, tensors, strict=False))
    metadata[_CHECKSUM_KEY] = _compute_checksum(named_tensors, metadata)
    content = safetensors.torch.save(named_tensors, metadata)
    output_path = Path(path).resolve()
    if not output_path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: the directory {output_path.parent} does not exist")
    if Path(path).exists() and not Path(path).is_file():
        raise ValueError(f"Cannot save to {path}: it is not a regular file, and would be replaced by one")
    temporary_path = output_path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if output_path.exists():
            temporary_path.chmod(output_path.stat().st_mode)
        temporary_path.replace(output_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> SphericalMixture:
    """Read a mixture that `save` wrote to `path` onto `device`. Loading executes no code from the file.

    Raises:
        ValueError: if the file is truncated, fails its checksum, is in another format, or is from a newer pyroem.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a pyroem mixture")
            if metadata.get("version") not in VERSIONS:
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this pyroem reads up to {VERSIONS[-1]}. "
                    "It needs a newer pyroem, or is corrupt."
                )
            named_tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, corrupt or not a pyroem mixture: {error}") from error
    # Earlier releases wrote no checksum. Both the key and the value mark one, so damage to either cannot hide it.
    has_checksum = _CHECKSUM_KEY in metadata or any(value.startswith(_CHECKSUM_PREFIX) for value in metadata.values())
    if has_checksum and metadata.pop(_CHECKSUM_KEY, None) != _compute_checksum(named_tensors, metadata):
        raise ValueError(f"{path} is corrupt: its content does not match its checksum. Restore it from a copy.")
    has_background = not named_tensors.keys().isdisjoint(_BACKGROUND_NAMES)
    try:
        tensors = [named_tensors[name].to(device) for name in _PARAMETER_NAMES + _BACKGROUND_NAMES * has_background]
        columns = json.loads(metadata.get("columns", "null"))
        _build_mixture(tensors, columns, validate=True)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: its tensors or column names do not form a valid mixture") from error
    return _build_mixture(tensors, columns)


def _compute_checksum(named_tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> str:
    """Hash the `metadata`, and the name, dtype, shape and bytes of each of the contiguous CPU `named_tensors`."""
    layout = {name: [str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in named_tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(named_tensors):
        digest.update(named_tensors[name].flatten().view(torch.uint8).numpy().data)
    return _CHECKSUM_PREFIX + digest.hexdigest()


def _build_mixture(
    tensors: list[torch.Tensor], columns: Columns | None, validate: bool | None = None
) -> SphericalMixture:
    weights, means, variances, *background_tensors = tensors
    background = Background(*background_tensors) if background_tensors else None
    return SphericalMixture(weights, means, variances, background, columns=columns, validate_args=validate)
