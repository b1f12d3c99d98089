"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format `header` and `rows` with the first column left-aligned and the others right-aligned."""
    lines = [[str(cell) for cell in line] for line in (header, *rows)]
    first_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    padded_lines = ([line[0].ljust(first_width), *map(str.rjust, line[1:], widths)] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded_lines)
