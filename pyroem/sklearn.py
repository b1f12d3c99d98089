"""A scikit-learn estimator over `pyroem.fit`, with NumPy results. It requires the `sklearn` extra."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from pyroem.data import Source, open_source
from pyroem.data.compaction import drop_weightless_rows
from pyroem.distributions import SphericalMixture
from pyroem.fitting import Fit, Step, fit, online, pipeline, scoring
from pyroem.kernels import Score
from pyroem.model import MixtureModel, Prior
from pyroem.model.prior import parse_finite_tensor
from pyroem.optimizers import EM
from pyroem.optimizers.regularized import create_em
from pyroem.problems.mixture import MIN_TOLERANCE
from pyroem.utils import checks
from pyroem.utils.checks import CollapseWarning

_START_ALIASES: dict[Any, Any] = {"kmeans": "kmeans++", "k-means++": "kmeans++", "random_from_data": "random"}


class ConvergenceWarning(checks.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A convergence warning that matches the warning filters of both pyroem and scikit-learn."""


class SphericalGaussianMixture(DensityMixin, BaseEstimator):
    """`GaussianMixture(covariance_type="spherical")`, fitted by `pyroem.fit`.

    docs/pytorch-and-scikit-learn.md maps the arguments of `GaussianMixture` to those of this class.

    Attributes:
        weights_, means_, covariances_: shapes (K,), (K, D) and (K,). Assigning to them changes `mixture_`.
        converged_, n_iter_, lower_bound_, lower_bounds_: as in scikit-learn.
        collapsed_: shape (K,), whether each component is empty or has collapsed onto a few rows.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "spherical",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = EM.max_iter,
        n_init: int = 1,
        init_params: str | SphericalMixture = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        tied_variance: bool = False,
        prior: Prior | None = None,
        min_variance: float | None = None,
        background: bool | Literal["auto"] = "auto",
        missing: str = "raise",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.tied_variance = tied_variance
        self.prior = prior
        self.min_variance = min_variance
        self.background = background
        self.missing = missing

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit rows X (N, D), with `sample_weight` (N,) as counts. y is ignored."""
        model = self._build_model()
        is_warm = self.warm_start and self.__sklearn_is_fitted__()
        checks.validate_integer("n_init", self.n_init, 1, checks.MAX_RESTARTS)
        checks.validate_integer("verbose_interval", self.verbose_interval, 1)
        rows = self._validate_rows(X, reset=not is_warm)
        options = {"sample_weight": sample_weight, "missing": self.missing}
        start = self.mixture_ if is_warm else self._build_start(rows, options)
        options |= {"restarts": self.n_init if isinstance(start, str) else 1, "seed": self._draw_seed()}
        optimizer = create_em(self._get_added_variance(), max_iter=self.max_iter, tol=self.tol)
        callback = self._create_verbose_callback(len(rows))
        with _use_sklearn_warning_category():
            result = fit(rows, model, optimizer, start=start, callback=callback, **options)
        if self.verbose:
            print(f"Initialization {'converged' if result.converged else 'did not converge'}.")
        if (feature_names := getattr(self, "feature_names_in_", None)) is not None:
            result.mixture.columns = tuple(feature_names)
        self._online_state: online.OnlineEMState | None = None
        self._set_fitted_attributes(result)
        if is_warm and result.steps:
            # One or two steps cannot estimate a convergence rate, so warm starts also apply scikit-learn's test.
            gain_per_row = (result.history[-1] - result.history[-2]).item() / result.observations.item()
            self.converged_ |= abs(gain_per_row) < (MIN_TOLERANCE if self.tol is None else self.tol)
        self.n_iter_, self.lower_bounds_ = result.steps, (result.history[1:] / result.observations).tolist()
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the fit with the batch X (N, D), as `OnlineEM` does. The batches may be sorted, or drift."""
        is_first_batch = not self.__sklearn_is_fitted__()
        if is_first_batch:
            self.fit(X, sample_weight=sample_weight)
        elif not hasattr(self, "_fit_result") or self.mixture_ is not self._fit_result.mixture:
            self._resume_from_attributes(X)
        rows, dtype = self._validate_rows(X, reset=False), self.mixture_.means.dtype
        source = open_source(rows, sample_weight, missing=self.missing, precision=dtype)
        chunks = (chunk.map(lambda field: field.to(dtype)) for chunk in drop_weightless_rows(source).iterate_chunks())
        if self._online_state is None:
            rng = np.random.default_rng(self._draw_seed())
            warm_up_chunks = chunks if is_first_batch else None
            self._online_state = online.OnlineEMState(
                self._fit_result, self._build_model(), warm_up_chunks, rng, added_variance=self._get_added_variance()
            )
        if not is_first_batch:
            *_, average = self._online_state.average, *self._online_state.update_from_chunks(chunks, source)
            self._set_fitted_attributes(self._online_state.build_fit())
            self.n_iter_ += 1
            self.lower_bounds_.append(self.lower_bound_)
            if self.collapsed_.any():
                pipeline.warn_if_collapsed(average.problem, average.to_solution())
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, and then `predict` on the same rows."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The index of the most probable cluster of each row, shape (N,)."""
        return self._score_rows(X, "component")

    def predict_proba(self, X: Any) -> np.ndarray:
        """The responsibilities, shape (N, K)."""
        return self._score_rows(X, "responsibilities")

    def outliers(self, X: Any) -> np.ndarray:
        """Whether each row's most probable component is the background, shape (N,). All False if there is none."""
        source = self._open_source(X)
        return scoring.predict_outliers(self.mixture_, source).numpy()

    def score_samples(self, X: Any) -> np.ndarray:
        """log p(x) of each row, shape (N,)."""
        return self._score_rows(X, "log_prob")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood per row, weighted by `sample_weight`."""
        return float(np.average(self.score_samples(X).astype(np.float64), weights=sample_weight))

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion of rows X (N, D). Lower is better.

        For a fit with a collapsed component, `bic` and `aic` use the penalised log-likelihood.
        """
        return self._compute_criterion(X, np.log)

    def aic(self, X: Any) -> float:
        """Akaike's information criterion of rows X (N, D). Lower is better."""
        return self._compute_criterion(X, lambda _: 2)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Sample rows and their component indices with `random_state`. The background has index -1."""
        check_is_fitted(self)
        checks.validate_integer("n_samples", n_samples, 1)
        generator = torch.Generator().manual_seed(self._draw_seed())
        rows, component_indices = self.mixture_.sample_with_components((n_samples,), generator)
        return rows.numpy(), component_indices.numpy()

    def impute(self, X: Any) -> np.ndarray:
        """The rows, with each NaN replaced by its conditional mean given the row's observed values."""
        source = self._open_source(X, "marginalize")
        return scoring.impute_rows(self.mixture_, source).numpy()

    @property
    def mixture_(self) -> SphericalMixture:
        """The mixture of the current `weights_`, `means_` and `covariances_`, whether fitted or assigned."""
        check_is_fitted(self)
        fitted_mixture = getattr(self, "_fit_result", None) and self._fit_result.mixture
        weights, means, variances = (
            torch.from_numpy(np.array(attribute)) for attribute in (self.weights_, self.means_, self.covariances_)
        )
        _validate_weights("weights_", weights)
        if fitted_mixture:
            fitted_parameters = fitted_mixture.weights, fitted_mixture.means, fitted_mixture.variances
            if all(map(torch.equal, (weights, means, variances), fitted_parameters)):
                return fitted_mixture
        feature_names = getattr(self, "feature_names_in_", None)
        background = fitted_mixture.background if fitted_mixture else None
        return SphericalMixture(weights / weights.sum(), means, variances, background, columns=feature_names)

    @property
    def precisions_(self) -> np.ndarray:
        """The inverses of `covariances_`, shape (K,)."""
        return 1 / self.covariances_

    @precisions_.setter
    def precisions_(self, precisions: Any) -> None:
        self.covariances_ = 1 / np.asarray(precisions)

    @property
    def precisions_cholesky_(self) -> np.ndarray:
        """The square roots of `precisions_`, shape (K,)."""
        return np.sqrt(self.precisions_)

    @precisions_cholesky_.setter
    def precisions_cholesky_(self, square_roots: Any) -> None:
        self.precisions_ = np.square(square_roots)

    def _build_model(self) -> MixtureModel:
        if self.covariance_type != "spherical":
            raise ValueError(
                f'covariance_type must be "spherical", not {self.covariance_type!r}. '
                "For one variance shared by all components, pass tied_variance=True."
            )
        min_variance = self.min_variance
        if self.reg_covar is not None:
            # No variance ends below `reg_covar`. As a floor, it keeps the search from spikes that it would then widen.
            floor = checks.validate_positive("min_variance", min_variance or 0, allow_zero=True)
            min_variance = max(floor, self._get_added_variance())
        return MixtureModel(self.n_components, self.tied_variance, self.prior, min_variance, background=self.background)

    def _get_added_variance(self) -> float:
        return 0.0 if self.reg_covar is None else checks.validate_positive("reg_covar", self.reg_covar, allow_zero=True)

    def _build_start(self, rows: np.ndarray, options: dict[str, Any]) -> str | SphericalMixture:
        """Convert `init_params` and the `*_init` parameters to the `start` argument of `pyroem.fit`."""
        start = self.init_params
        if isinstance(start, SphericalMixture):
            feature_names = getattr(self, "feature_names_in_", None)
            start = start.matching(None if feature_names is None else tuple(feature_names))
        start = _START_ALIASES.get(start, start)
        shapes = {
            "weights": (self.n_components,),
            "means": (self.n_components, rows.shape[1]),
            "precisions": (self.n_components,),
        }
        initial_values = {
            name: _parse_initial_value(name, value, shape)
            for name, shape in shapes.items()
            if (value := getattr(self, f"{name}_init")) is not None
        }
        if not initial_values:
            return start
        if len(initial_values) < len(shapes):
            # Unspecified values come from a few EM steps with the means fixed at `means_init`, or else from `start`.
            with checks.suppress_warnings():
                if "means" in initial_values:
                    fixed = {"means": initial_values["means"]}
                    model = MixtureModel(self.n_components, tied_variance=True, fixed=fixed, background=False)
                    result = fit(rows, model, EM(max_iter=3, tol=0), start="random", seed=0, **options)
                else:
                    result = fit(rows, self._build_model(), EM(0, 0), start=start, seed=self._draw_seed(), **options)
            mixture = result.mixture
            defaults = {
                "weights": mixture.weights.double(),
                "means": mixture.means,
                "precisions": 1 / mixture.variances,
            }
            initial_values = defaults | initial_values
        weights, means, precisions = (initial_values[name] for name in shapes)
        return SphericalMixture(weights / weights.sum(), means, 1 / precisions)

    def _create_verbose_callback(self, row_count: int) -> Callable[[Step], None] | None:
        start_time = time.perf_counter()

        def print_step(step: Step) -> None:
            if step.index % self.verbose_interval == 0:
                line = f"  Iteration {step.index}" if step.index else "Initialization 0"
                if self.verbose > 1:
                    elapsed_seconds = time.perf_counter() - start_time
                    line += f"\t time lapse {elapsed_seconds:.5f}s\t lower bound {step.objective / row_count:.5f}"
                print(line)

        return print_step if self.verbose else None

    def _n_parameters(self) -> int:
        """Return the number of free parameters. The name is scikit-learn's, whose users often call it."""
        return self._build_fitted_model().free_parameters(self.mixture_.event_shape[0])

    def _build_fitted_model(self) -> MixtureModel:
        return self._build_model().resized(len(self.weights_)).with_background(self.mixture_.background is not None)

    def _draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _evaluate_mixture(self, X: Any, model: MixtureModel) -> Fit:
        """Return the `Fit` of X at `mixture_`, after zero steps."""
        return fit(self._validate_rows(X, reset=False), model, EM(0, 0), start=self.mixture_, missing=self.missing)

    def _resume_from_attributes(self, X: Any) -> None:
        """Restart online EM at the assigned attributes. Without an earlier fit, they count as len(X) rows."""
        if not hasattr(self, "_fit_result"):
            with checks.suppress_warnings():
                self._fit_result = self._evaluate_mixture(X, self._build_model())
            self.n_iter_, self.lower_bounds_ = 0, []
        mixture = self.mixture_.to(self._fit_result.mixture.means.dtype)
        self._fit_result = replace(self._fit_result, mixture=mixture)
        self._online_state = None

    def _set_fitted_attributes(self, result: Fit) -> None:
        self._fit_result, mixture = result, result.mixture
        self.collapsed_ = result.collapsed.numpy()
        self.weights_, self.means_, self.covariances_ = (
            parameter.numpy().copy() for parameter in (mixture.weights, mixture.means, mixture.variances)
        )
        self.converged_, self.lower_bound_ = result.converged, float(result.log_likelihood / result.observations)

    def _compute_criterion(self, X: Any, compute_parameter_penalty: Callable[[int], float]) -> float:
        log_probs, model = self.score_samples(X), self._build_fitted_model()
        log_likelihood = float(log_probs.sum(dtype=np.float64))
        if np.any(getattr(self, "collapsed_", False)) and len(log_probs) >= model.components:
            with checks.suppress_warnings(CollapseWarning):
                result = self._evaluate_mixture(X, model)
            log_likelihood = (result.log_likelihood - result.discount).item()
        return float(compute_parameter_penalty(len(log_probs)) * self._n_parameters() - 2 * log_likelihood)

    def _validate_rows(self, X: Any, reset: bool) -> np.ndarray:
        # pyroem validates finiteness itself, and reports the row and column of an invalid value.
        with checks.WARNING_FILTER_LOCK:
            return validate_data(self, X, reset=reset, ensure_all_finite=False, ensure_min_samples=2 if reset else 1)

    def _open_source(self, X: Any, missing: str | None = None) -> Source:
        means = self.mixture_.means
        rows = self._validate_rows(X, reset=False)
        source = open_source(rows, missing=missing or self.missing, precision=means.dtype)
        if source.dims != means.shape[-1]:
            raise ValueError(f"X has {source.dims} features, but means_ has {means.shape[-1]}")
        return source

    def _score_rows(self, X: Any, name: Score) -> np.ndarray:
        source = self._open_source(X)
        return scoring.score_rows(self.mixture_, source, name).numpy()

    def __sklearn_is_fitted__(self) -> bool:
        return all(hasattr(self, name) for name in ("weights_", "means_", "covariances_"))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "marginalize"
        return tags


def _parse_initial_value(name: str, value: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Convert `value`, the estimator's parameter `{name}_init`, to a validated tensor of `shape`."""
    tensor = parse_finite_tensor(f"{name}_init", value)
    if tensor.shape != shape:  # the wording is scikit-learn's
        raise ValueError(f"The parameter '{name}' should have the shape of {shape}, but got {tuple(tensor.shape)}")
    if name == "weights":
        _validate_weights("weights_init", tensor)
    if name == "precisions" and (tensor <= 0).any():
        raise ValueError(f"precisions_init must be positive, but its minimum is {tensor.min():.6g}")
    return tensor


def _validate_weights(name: str, weights: torch.Tensor, tolerance: float = 1e-4) -> None:
    """`tolerance` bounds the error of the sum, and accepts weights that were rounded for printing or storage."""
    if (weights < 0).any() or abs(weights.sum() - 1) > tolerance:
        raise ValueError(
            f"{name} must be non-negative and sum to 1, but has minimum {weights.min():.6g} and sum {weights.sum():.6g}"
        )


@contextlib.contextmanager
def _use_sklearn_warning_category() -> Iterator[None]:
    token = checks.convergence_category.set(ConvergenceWarning)
    try:
        yield
    finally:
        checks.convergence_category.reset(token)
