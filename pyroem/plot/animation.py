"""An animation of a fit, step by step."""

from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes

from pyroem.fitting import Fit, Step, fit
from pyroem.optimizers import EM
from pyroem.plot.fits import choose_dims, mixture
from pyroem.plot.style import ensure_axes
from pyroem.utils import checks


def animate_fit(
    x: Any,
    model: Any,
    optimizer: Any = None,
    ax: Axes | None = None,
    *,
    dims: tuple[Any, ...] | None = None,
    max_frame_count: int = 40,
    interval: float = 300,
    **options: Any,
) -> FuncAnimation:
    """Fit `model` to x, and animate its components as `mixture` draws them. Call `save` or `to_jshtml` on the result.

    Args:
        x, optimizer: as in `fit`. The default is plain EM from a random start, since a search leaves few steps to see.
        model: as in `fit`, or a finished `Fit`, whose model is fitted again.
        dims: as in `mixture`.
        max_frame_count: a longer fit shows its first steps, and then ever fewer.
        interval: the milliseconds between frames.
        options: keyword arguments of `fit`, such as `start` and `seed`.
    """
    checks.validate_integer("max_frame_count", max_frame_count, 2)
    steps: list[Step] = []
    model, optimizer = model.model if isinstance(model, Fit) else model, optimizer or EM(accelerate=False)
    result = fit(x, model, optimizer, callback=steps.append, **{"start": "random"} | options)
    indices = np.arange(len(steps))
    if len(steps) > max_frame_count:
        indices = np.unique(np.geomspace(1, len(steps), max_frame_count).round().astype(int)) - 1
    ax = mixture(result, x, ensure_axes(ax), dims=dims)
    dims, limits = dims or choose_dims(result.mixture), {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}

    def draw_frame(step: Step) -> list[Any]:
        ax.clear()
        mixture(step.mixture, x, ax, dims=dims).set(adjustable="box", **limits)
        ax.set_title(f"step {step.index}: objective {step.objective.item():,.1f}")
        return []

    return FuncAnimation(ax.figure, draw_frame, [steps[index] for index in indices], interval=interval)  # type: ignore[arg-type]
