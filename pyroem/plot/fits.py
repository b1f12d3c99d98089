"""Plots of mixtures, histories and selections."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from pyroem.data import open_source
from pyroem.distributions import SphericalMixture, SphericalNormal
from pyroem.fitting import Fit
from pyroem.fitting.base import BaseFit
from pyroem.fitting.programs import ProgramFit
from pyroem.plot.style import COLORS, choose_line_styles, cycle_line_styles, ensure_axes
from pyroem.utils import checks

_MAX_POINT_COUNT = 20_000  # more points add no visible detail, and render slowly


def mixture(
    fitted: Fit | ProgramFit | SphericalMixture,
    x: Any = None,
    ax: Axes | None = None,
    *,
    dims: tuple[Any, ...] | None = None,
) -> Axes:
    """Plot a mixture over the rows of x: its density if D is 1, and otherwise 2σ circles in two `dims`.

    `dims` are column indices or names; by default, the two in which the means have the largest variance.
    Large data are subsampled evenly to about 20,000 rows. Grey crosses mark the rows assigned to the background.
    """
    distribution = fitted.mixture if isinstance(fitted, Fit | ProgramFit) else fitted
    if distribution is None:
        raise ValueError("fitted.mixture is None. To be plotted, a program must observe exactly one SphericalMixture.")
    if distribution.batch_shape:
        raise ValueError(f"fitted must be a single mixture, but has batch shape {tuple(distribution.batch_shape)}")
    source = None
    if x is not None:
        source = fitted.open(x, "marginalize") if isinstance(fitted, Fit) else open_source(x, missing="marginalize")
        distribution = distribution.matching(source.columns)
    columns = (source and source.columns) or distribution.columns
    with torch.no_grad():
        distribution = distribution.to("cpu", copy=True).to(torch.float64)

    rows = outliers = torch.empty(0, *distribution.event_shape, dtype=torch.float64, device="cpu")
    if source is not None:
        stride = max(1, (source.get_row_count() or 0) // _MAX_POINT_COUNT)
        chunks = [
            _split_outliers(distribution, chunk.values[0].cpu().double(), stride) for chunk in source.iterate_chunks()
        ]
        rows, outliers = (torch.cat(tensors) for tensors in zip((rows, outliers), *chunks, strict=True))
        outliers = outliers[:: 1 + len(outliers) // _MAX_POINT_COUNT]
    labels = distribution.predict(rows, missing="marginalize").numpy()
    names = [str(name) for name in columns] if columns else [f"dimension {dim}" for dim in range(rows.shape[1])]
    ax = ensure_axes(ax)
    if rows.shape[1] == 1:
        _plot_outliers(ax, outliers[:, 0], torch.zeros_like(outliers[:, 0]))
        _plot_density(ax, distribution, rows.numpy()[:, 0])
        ax.set(xlabel=names[0] if columns else "x", ylabel="density")
        return ax

    dims = choose_dims(distribution) if dims is None else dims
    dims = tuple(names.index(dim) if dim in names else dim for dim in dims)
    if len(dims) != 2 or not all(dim in range(len(names)) for dim in dims):
        raise ValueError(f"dims must be the names or indices of two of the {len(names)} columns, not {dims}")
    colors = np.array(COLORS[:6])[labels % 6]
    marker_size = float(np.clip(8000 / max(len(rows), 1), 1, 14))
    ax.scatter(rows[:, dims[0]], rows[:, dims[1]], c=colors, s=marker_size, alpha=0.6, linewidths=0, rasterized=True)
    _plot_outliers(ax, outliers[:, dims[0]], outliers[:, dims[1]])
    centers = distribution.means[:, dims].numpy()
    for center, variance in zip(centers, distribution.variances.tolist(), strict=True):
        ax.add_patch(Circle(center, 2 * variance**0.5, fill=False, color="black", linewidth=1))
    ax.plot(*centers.T, "+", color="black")
    ax.set(xlabel=names[dims[0]], ylabel=names[dims[1]])
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def choose_dims(distribution: SphericalMixture) -> tuple[int, ...]:
    """The two columns in which the means have the largest variance, in ascending order."""
    dims_by_variance = distribution.means.var(0, correction=0).argsort(descending=True, stable=True)
    return tuple(dims_by_variance[:2].sort().values.tolist())


def _split_outliers(distribution: SphericalMixture, rows: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return every `stride`-th inlier of `rows`, and all outliers, which are too rare to subsample."""
    if distribution.background is None:
        return rows[::stride], rows[:0]
    is_outlier = distribution.outliers(rows, missing="marginalize")
    return rows[~is_outlier][::stride], rows[is_outlier]


def _plot_outliers(ax: Axes, x: Tensor, y: Tensor) -> None:
    if len(x):
        ax.scatter(x, y, marker="x", color="0.4", s=20, linewidths=1, label="background", clip_on=False)
        ax.legend()


def _plot_density(ax: Axes, distribution: SphericalMixture, values: np.ndarray) -> None:
    """Plot a histogram of `values` (N,), and the densities of a one-dimensional mixture and its components."""
    if len(values := values[~np.isnan(values)]):
        ax.hist(values, bins=int(np.clip(len(values) ** 0.5, 10, 100)), density=True, color="0.85", label="rows")
    means, scales = distribution.means.numpy()[:, 0], distribution.variances.sqrt().numpy()
    grid = np.sort((means + scales * np.linspace(-4, 4, 200)[:, None]).ravel())
    components = SphericalNormal(distribution.means, distribution.variances)
    densities = distribution.weights.numpy() * components.log_prob(torch.from_numpy(grid[:, None, None])).exp().numpy()
    for index, density in enumerate(densities.T):
        ax.plot(grid, density, color=COLORS[index % 6], linewidth=1, linestyle="--")
    ax.plot(grid, densities.sum(1), color="black", label="mixture")
    ax.legend()


def curves(
    runs: BaseFit | Mapping[str, Any], ax: Axes | None = None, *, against: str = "steps", gap: bool = False
) -> Axes:
    """Plot the objective history of one fit, of a dict of fits by name, or of a `Comparison`.

    Args:
        against: the x axis: "steps" or, for a `Comparison`, "passes" or "seconds".
        gap: plot the difference from the best final objective on a log scale, to show the rate of convergence.
    """
    checks.validate_choice("against", against, ("steps", "passes", "seconds"))
    named_runs = {"fit": runs} if isinstance(runs, BaseFit) else runs
    fits = {name: run if isinstance(run, BaseFit) else run.fit for name, run in named_runs.items()}
    if against != "steps" and any(isinstance(run, BaseFit) for run in named_runs.values()):
        raise ValueError(f'against={against!r} requires runs from pyroem.compare. For a Fit, use against="steps".')
    if batched_names := [name for name, fit in fits.items() if fit.history.dim() > 1]:
        raise ValueError(f"runs must contain only single fits, but {batched_names} are batched")
    histories = {name: (fit.history / fit.observations).numpy(force=True) for name, fit in fits.items()}
    best_objective = max(history[-1] for history in histories.values())
    ax = ensure_axes(ax)
    for (name, history), style in zip(histories.items(), choose_line_styles(histories), strict=True):
        x = np.arange(len(history)) if against == "steps" else getattr(named_runs[name], against).numpy()
        y = np.where(history < best_objective, best_objective - history, np.nan) if gap else history
        ax.plot(x, y, label=name, **style)
    has_flat_prior = all(
        torch.allclose(fit.history[-1], fit.log_likelihood.detach(), rtol=1e-9) for fit in fits.values()
    )
    quantity = "log-likelihood" if has_flat_prior else "log posterior"
    ax.set(xlabel="passes over the data" if against == "passes" else against, yscale="log" if gap else "linear")
    ax.set_ylabel(f"{quantity} below the best (nats per row)" if gap else f"{quantity} (nats per row)")
    if len(histories) > 1:
        ax.legend()
    return ax


def restarts(comparison: Any, ax: Axes | None = None, *, against: str = "passes") -> Axes:
    """Plot each run of a `Comparison` as a point: its shortfall from the best, `against` its cost."""
    checks.validate_choice("against", against, ("steps", "passes", "seconds"))
    ax = ensure_axes(ax)
    markers = itertools.cycle("os^D")  # variants of one optimiser share a colour
    for (name, shortfalls), style in zip(comparison.shortfalls.items(), choose_line_styles(comparison), strict=True):
        runs = comparison.runs[name]
        costs = [run.seconds[-1].item() if against == "seconds" else getattr(run.fit, against) for run in runs]
        label = f"{name}: {(shortfalls == 0).sum()} of {len(runs)} reach the best"
        ax.scatter(costs, shortfalls, color=style["color"], marker=next(markers), alpha=0.6, label=label)
    ax.set(xscale="log", yscale="symlog", ylabel="nats below the best optimum")
    ax.set_ylim(-0.5, 3 * max(ax.dataLim.y1, 1))  # the automatic margin is linear, and clips the highest markers
    ax.set_xlabel("passes over the data" if against == "passes" else against)
    ax.legend()
    return ax


def selection(result: Any, ax: Axes | None = None) -> Axes:
    """Plot a `Selection`'s score against K, and circle the best. The score penalises degenerate components."""
    ax = ensure_axes(ax)
    table, labels = result.table, {False: "separate variances", True: "tied variance", None: "program"}
    for (tied_variance, label), style in zip(labels.items(), cycle_line_styles(), strict=False):
        if entries := [entry for entry in table if entry.get("tied_variance") is tied_variance]:
            component_counts, scores = ([entry[name] for entry in entries] for name in ("components", "score"))
            ax.plot(component_counts, scores, marker=".", label=label, **style)
    best_count, best_score = (table[result.fits.index(result.best)][name] for name in ("components", "score"))
    ax.plot(best_count, best_score, "o", color="black", fillstyle="none", markersize=12, label=f"best: K={best_count}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="components", ylabel=f"{result.criterion.upper()} (lower is better)")
    ax.legend()
    return ax
