"""Colours and axes that all plots share."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# The Okabe–Ito palette, which is colour-blind safe.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
_OPTIMIZER_COLORS = {
    name: index
    for index, names in enumerate(
        [
            ("EM", "accelerated EM", "fit"),
            ("GradientMAP", "L-BFGS"),
            ("plain EM",),
            ("OnlineEM", "online EM"),
            ("Adam", "guarded Adam", "scaled Adam", "raw Adam"),
            ("SGD", "guarded SGD", "scaled SGD", "raw SGD"),
            ("MinibatchSVI", "SVI"),
        ]
    )
    for name in names
}


def ensure_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def cycle_line_styles() -> Iterator[dict[str, Any]]:
    """Yield line styles that differ in both dash pattern and colour."""
    dash_patterns = itertools.cycle(("-", "--", "-.", ":"))
    return ({"color": color, "linestyle": next(dash_patterns)} for color in itertools.cycle(COLORS))


def choose_line_styles(names: Collection[str]) -> list[dict[str, Any]]:
    """One style for each of `names`. An optimiser's usual names have the same colour in every plot."""
    reserved = {name: COLORS[_OPTIMIZER_COLORS[name]] for name in names if name in _OPTIMIZER_COLORS}
    # Other names take the colours from the end of the palette, where the least common optimisers are.
    unused = itertools.cycle([color for color in (*COLORS[-2::-1], COLORS[-1]) if color not in reserved.values()])
    styles = zip(names, cycle_line_styles(), strict=False)
    return [style | {"color": reserved.get(name) or next(unused)} for name, style in styles]
