"""Plots of the results of `pyroem.analysis`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.patches import Patch

from pyroem.analysis import OUTCOMES, Bound, ConvergenceMap, Findings
from pyroem.plot.style import COLORS, cycle_line_styles, ensure_axes
from pyroem.utils import checks

_OUTCOME_COLORS = ("#DCEBF5", COLORS[4], COLORS[6], COLORS[1], COLORS[0])


def lower_bound(found: Bound, ax: Axes | None = None) -> Axes:
    """Plot the log-likelihood, and EM's lower bound, which is tangent to it at the old mixture."""
    ax, styles = ensure_axes(ax), cycle_line_styles()
    positions, log_likelihood, bound = (field.numpy(force=True) for field in found)
    ax.plot(positions, log_likelihood, label="log-likelihood", **next(styles))
    ax.plot(positions, bound, label="EM's lower bound", **next(styles))
    old_value, new_value = np.interp([0, 1], positions, log_likelihood)
    new_bound = np.interp(1, positions, bound)
    ax.plot([0, 1, 1], [old_value, new_bound, new_value], "o", color="black", markersize=4)
    text_box = {"fc": "white", "ec": "none", "pad": 1}
    for label, bottom, top in (("gain of Q", old_value, new_bound), ("KL", new_bound, new_value)):
        ax.annotate("", (1, bottom), (1, top), arrowprops={"arrowstyle": "<->"})
        ax.annotate(label, (1, (bottom + top) / 2), (5, 0), textcoords="offset points", va="center", bbox=text_box)
    ax.axhline(old_value, color="0.7", linewidth=0.8, zorder=0)
    span = max(log_likelihood.max() - old_value, abs(new_value - old_value))
    ax.set(
        xlabel="position (0: old mixture, 1: new)",
        ylabel="nats",
        ylim=(min(old_value, new_value) - span, log_likelihood.max() + span / 5),
    )
    ax.legend(loc="lower center")
    return ax


def convergence_map(
    found: ConvergenceMap, ax: Axes | None = None, *, show: str = "outcome", legend: bool = True
) -> Axes:
    """Plot the "outcome" or the "steps" of the fit from each grid point. Crosses mark the true means."""
    checks.validate_choice("show", show, ("outcome", "steps"))
    ax = ensure_axes(ax)
    grid, true_positions = found.grid.numpy(force=True), found.true_positions.numpy(force=True)
    values = getattr(found, show).numpy(force=True).T
    if show == "steps":
        mesh = ax.pcolormesh(grid, grid, values, norm=LogNorm(), cmap="viridis", rasterized=True)
        if legend:
            ax.figure.colorbar(mesh, ax=ax, label="steps")
    else:
        colormap = ListedColormap(_OUTCOME_COLORS)
        ax.pcolormesh(grid, grid, values, cmap=colormap, vmin=-0.5, vmax=len(OUTCOMES) - 0.5, rasterized=True)
        if legend:
            handles = [
                Patch(facecolor=color, edgecolor="0.5", label=outcome)
                for color, outcome in zip(_OUTCOME_COLORS, OUTCOMES, strict=True)
            ]
            ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1))
    ax.plot(true_positions, true_positions[::-1], "X", color="black", markeredgecolor="white")
    ax.set(xlabel="start of the first mean", ylabel="start of the second mean", aspect="equal")
    return ax


def trend(
    results: Mapping[Any, Findings], names: str | Sequence[str], ax: Axes | None = None, *, xlabel: str = "setting"
) -> Axes:
    """Plot the measurements `names` against the values swept by `analysis.vary`, with bars of ±2 standard errors."""
    ax = ensure_axes(ax)
    names = [names] if isinstance(names, str) else names
    for name, style in zip(names, cycle_line_styles(), strict=False):
        estimates = [(findings.mean(name), 2 * findings.standard_error(name)) for findings in results.values()]
        means, errors = zip(*estimates, strict=True)
        ax.errorbar(list(results), means, errors, marker="o", markersize=4, capsize=2, label=name, **style)
    ax.set(xlabel=xlabel, ylabel=names[0] if len(names) == 1 else "mean over trials")
    if len(names) > 1:
        ax.legend()
    return ax
