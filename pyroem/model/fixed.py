"""Parsing and validation of `MixtureModel`'s `fixed` argument."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyroem.model.prior import parse_finite_tensor
from pyroem.utils import checks


def parse_fixed(fixed: Mapping[str, Any] | None, component_count: int, tied_variance: bool) -> dict[str, Tensor]:
    """Return float64 tensors of shape (K,) or (K, D) by parameter name, with NaN for the free components."""
    if fixed is None:
        return {}
    if not isinstance(fixed, Mapping):
        raise TypeError(f'fixed must be a dict such as {{"means": ...}}, not {fixed!r}')
    parsed = {}
    for name, argument in fixed.items():
        checks.validate_choice("A key of fixed", name, ("weights", "means", "variances"))
        if not isinstance(argument, Mapping):
            parsed[name] = _parse_dense_values(name, argument, component_count)
        elif argument:
            parsed[name] = _parse_indexed_values(name, argument, component_count)

    for name in parsed.keys() - {"means"}:
        if (is_invalid := parsed[name] <= 0).any():
            raise ValueError(f"fixed[{name!r}] must be positive, but contains {parsed[name][is_invalid].tolist()}")
    if (weights := parsed.get("weights")) is not None:
        weight_sum = float(weights.nansum())
        if weight_sum >= 1 if weights.isnan().any() else abs(weight_sum - 1) > 1e-6:
            raise ValueError(
                f"fixed['weights'] must sum to 1, or to less than 1 if some weights are free, not to {weight_sum:.7g}"
            )
    if tied_variance and (variances := parsed.get("variances")) is not None and (variances != variances[0]).any():
        raise ValueError(
            f"With tied_variance=True, fixed['variances'] must be one value for all components, "
            f"not {fixed['variances']!r}"
        )
    return parsed


def _parse_dense_values(name: str, argument: Any, component_count: int) -> Tensor:
    """Parse one value per component. A scalar weight or variance applies to all components."""
    values = parse_finite_tensor(f"fixed[{name!r}] (to fix only some components, pass a dict by component)", argument)
    if name == "means":
        values = values.unsqueeze(-1) if values.dim() == 1 else values
    elif values.dim() == 0:
        values = values.repeat(component_count)
    if values.dim() != 1 + (name == "means") or len(values) != component_count:
        expected_shape = f"({component_count}, D)" if name == "means" else f"({component_count},)"
        raise ValueError(f"fixed[{name!r}] must have shape {expected_shape}, not {tuple(values.shape)}")
    return values


def _parse_indexed_values(name: str, values_by_index: Mapping[int, Any], component_count: int) -> Tensor:
    """Parse a dict from component index to value. The other components get NaN."""
    for index in values_by_index:
        if checks.validate_integer(f"A component index in fixed[{name!r}]", index, 0) >= component_count:
            raise ValueError(f"fixed[{name!r}] has index {index}, but the model has only {component_count} components")
    entries = [parse_finite_tensor(f"fixed[{name!r}]", value) for value in values_by_index.values()]
    fixed_values = _parse_dense_values(name, entries, len(entries))
    values = fixed_values.new_full((component_count, *fixed_values.shape[1:]), torch.nan)
    values[list(values_by_index)] = fixed_values
    return values
