"""`fit_kmeans`: the fit whose objective is the squared error."""

from typing import Any

from pyroem.fitting.main import fit
from pyroem.fitting.results import Fit
from pyroem.model import MixtureModel
from pyroem.optimizers import HardEM
from pyroem.utils import checks

_SEARCHED_TOLERANCE = 1e-3  # nats per row


def fit_kmeans(x: Any, k: int, *, max_iter: int = HardEM.max_iter, tol: float | None = None, **options: Any) -> Fit:
    """Fit k means with the least squared error: `HardEM` with a tied variance, equal weights and no background.

    Every mean is the nearest to some row, unless there are fewer than k distinct rows.

    Args:
        max_iter, tol: as in `HardEM`. They limit Lloyd's steps, which follow the start. The search has already
            converged nearly as far, so after it `tol` defaults to 1e-3 nats per row, or 0.2%/D of the squared error.
        options: any keyword argument of `fit`, such as `seed`, `batched` or `sample_weight`. `start="tree"` with
            `max_iter=0` and `tol=0` is several times as fast, for slightly more error.

    Returns:
        A `Fit`. `mixture.means` (k, D) is the codebook, and `predict` gives each row's nearest code.
    """
    k = checks.validate_integer("k", k, 1, checks.MAX_COMPONENTS)
    model = MixtureModel(k, tied_variance=True, fixed={"weights": [1 / k] * k}, background=False)
    start = options.get("start", "auto")
    if tol is None and isinstance(start, str) and start in ("auto", "search"):
        tol = _SEARCHED_TOLERANCE
    return fit(x, model, HardEM(max_iter, tol), **options)
