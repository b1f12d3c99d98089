"""One interface to arrays, data frames, streams and shards, with validation and sampling of their rows.

Only this package knows that rows may be distributed over several processes.
"""

from typing import Any

import torch

from pyroem.data.arrays import ArraySource
from pyroem.data.frames import Columns
from pyroem.data.passes import Data
from pyroem.data.ragged import RaggedSource, is_ragged
from pyroem.data.shards import ShardSource
from pyroem.data.source import Source
from pyroem.data.streams import StreamSource, is_stream
from pyroem.utils import checks

__all__ = ["Data", "Source", "open_source"]


def open_source(
    x: Any,
    sample_weight: Any = None,
    labels: Any = None,
    *,
    batched: bool = False,
    missing: str = "raise",
    device: torch.device | str | None = None,
    precision: torch.dtype = torch.float32,
    group: Any = None,
    settings: Any = None,
    columns: Columns | None = None,
) -> Source:
    """Wrap any input of `fit` in a `Source`. One that is open already is returned as it is.

    Args:
        precision: the minimum dtype to read the rows in.
        settings: a hashable value that must be equal on every rank of `group`.
        columns: the order in which to read a data frame in memory.
    """
    if isinstance(x, Source):
        return x
    if group is not None:
        if batched:
            raise ValueError("batched=True does not combine with group. Fit separate data sets on each rank.")
        return ShardSource(
            lambda: open_source(x, sample_weight, labels, missing=missing, device=device), group, settings
        )
    checks.validate_choice("missing", missing, ("raise", "marginalize"))
    options: dict[str, Any] = {"missing": missing != "raise", "device": device, "precision": precision}
    if batched and is_ragged(x):
        return RaggedSource(x, sample_weight, labels, columns=columns, **options)
    if (batched and isinstance(x, list | tuple)) or not is_stream(x):
        return ArraySource(x, sample_weight, labels, batched=batched, columns=columns, **options)
    if batched:
        raise ValueError(
            f"batched=True requires x to be an array of shape (*batch, N, D), but x is a stream ({type(x).__name__})"
        )
    if sample_weight is not None or labels is not None:
        raise ValueError(
            "sample_weight and labels must be None if x is a stream. "
            'Pass them in each batch, as {"x": ..., "sample_weight": ..., "labels": ...}.'
        )
    return StreamSource(x, **options)
