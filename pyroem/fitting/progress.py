"""What a user sees of a fit while it runs: the callback, the progress bar, and Ctrl-C."""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyroem.distributions import SphericalMixture
from pyroem.problems import MixtureProblem, Problem, State
from pyroem.utils.batches import find_best_per_dataset, take

_BAR_DELAY_SECONDS = 2.0  # a fit that ends sooner shows no bar, unless progress=True


class Step:
    """One step of a fit, as a callback sees it. With restarts, it shows the one with the highest objective.

    Attributes:
        index: 0 for the start, so that `fit.history[index]` is `objective`.
        passes: over the data so far.
        rows: the number that the fit has seen. It grows only in an online fit.
    """

    def __init__(self, index: int, state: State[Any, Any], problem: Problem[Any, Any]) -> None:
        self.index, self.passes, self.rows = index, problem.data.count_passes(), problem.data.row_count
        self._state, self._problem = state, problem

    @property
    def objective(self) -> Tensor:
        """log p(x, θ), summed over rows, shape (*batch,)."""
        source = self._problem.data.source
        return torch.tensor(self._state.objective.reshape(source.batch_shape), device=source.device)

    @functools.cached_property
    def mixture(self) -> SphericalMixture:
        """The mixture at this step, as `Fit.mixture` would be."""
        return self._problem.build_mixture(self._state.parameters)  # type: ignore[return-value]

    @property
    def values(self) -> dict[str, Tensor]:
        """The same by site, as `Fit.values` would be."""
        return self._problem.build_values(self._state.parameters)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. To resume, pass its last good `mixture` as `start`, or for a program its `values`."""

    def __init__(self, mixture: SphericalMixture, values: dict[str, Tensor]) -> None:
        super().__init__("The fit was interrupted. This exception's .mixture is its last good step.")
        self.mixture, self.values = mixture, values


class ProgressMonitor:
    """A context manager and `StepObserver` for one call of `fit`."""

    def __init__(
        self, problem: Problem[Any, Any], progress: bool | None, callback: Callable[[Step], Any] | None
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        self.problem, self.callback = problem, callback
        self.is_grad_enabled, self.error_state = torch.is_grad_enabled(), np.geterr()  # for the callback
        shows_bar = _is_interactive() and problem.data.source.rank == 0 if progress is None else progress
        self.bar_deadline = time.monotonic() + (0 if progress else _BAR_DELAY_SECONDS) if shows_bar else math.inf
        self.bar: Any = None
        self.latest: tuple[int, Callable[[], State[Any, Any]]] | None = None

    def __call__(self, index: int, get_batch_state: Callable[[], State[Any, Any]]) -> None:
        self.latest = index, get_batch_state
        if self.callback is not None:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self.is_grad_enabled),
                np.errstate(**self.error_state),
            ):
                self.callback(self._build_step())
        self._update_bar(index, "")

    def report_search(self, problem: MixtureProblem, state: State) -> None:
        """Record a search's best state so far, unless it is for another K or for only a part of the batch."""
        assert isinstance(self.problem, MixtureProblem)
        is_same_size = problem.count_clusters(state.parameters) == self.problem.model.components
        if is_same_size and problem.data.batch_size == self.problem.data.batch_size:
            self.latest = 0, lambda: state
            self._update_bar(0, ", searching")

    def _update_bar(self, index: int, suffix: str) -> None:
        if time.monotonic() >= self.bar_deadline:
            if self.bar is None:
                self.bar = _create_bar(unit=" steps", initial=index)
            objective = (self._get_best_state().objective / self.problem.data.total_weight).mean()
            self.bar.set_postfix_str(f"{objective:.8g} nats per row{suffix}", refresh=bool(suffix))
            self.bar.update(index - self.bar.n)

    def _build_step(self) -> Step:
        assert self.latest is not None
        return Step(self.latest[0], self._get_best_state(), self.problem)

    def _get_best_state(self) -> State[Any, Any]:
        assert self.latest is not None
        state = self.latest[1]()
        return take(state, find_best_per_dataset(state.objective, self.problem.data.batch_size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.bar is not None:
            self.bar.close()
        if kind is KeyboardInterrupt and self.latest is not None:
            step = self._build_step()
            raise Interrupted(step.mixture, step.values) from error


def track_chunks(chunks: list[np.ndarray], progress: bool | None) -> Iterable[np.ndarray]:
    """The chunks of a batch, with a bar that counts them if `progress` asks for one."""
    if _is_interactive() if progress is None else progress:
        return _create_bar(chunks, unit=" chunks", delay=0 if progress else _BAR_DELAY_SECONDS)
    return chunks


def _create_bar(*items: Any, **options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        """A separate class keeps its lock from other bars."""

    Bar.set_lock(threading.RLock())  # tqdm's own lock would fix multiprocessing's start method
    return Bar(*items, desc="Fitting", leave=False, **options)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
