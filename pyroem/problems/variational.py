"""Mean-field variational Bayes for the conjugate model. Its two steps are EM's, with other constants.

The posterior is q(w)·q(μ, σ²)·q(assignments). It is stored as the mixture whose weights are E[w], whose means are E[μ]
and whose variances are 1/E[1/σ²]: the weights give each component's count, and the counts give all the rest.
"""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln

from pyroem.core import Parameters
from pyroem.core.m_step import PriorPseudoCounts
from pyroem.data import Data, Source
from pyroem.diagnostics import Diagnosis
from pyroem.model import MixtureModel, Prior
from pyroem.problems.mixture import MixtureProblem, require_counts
from pyroem.problems.protocol import State


class Posterior(NamedTuple):
    """w ~ Dirichlet(concentration), σ² ~ InverseGamma(shape, scale), and μ | σ² ~ N(mean, σ²/strength)."""

    concentration: np.ndarray  # (B, K)
    mean: np.ndarray  # (B, K, D)
    strength: np.ndarray  # (B, K)
    shape: np.ndarray  # (B, K), or (B, 1) if the variance is tied
    scale: np.ndarray  # likewise

    def to_kernel_parameters(self) -> tuple[Parameters, np.ndarray]:
        """The mixture whose log-joints are E[log w + log N(x | μ, σ²)] less an offset (B,), and that offset."""
        concentration, mean, strength, shape, scale = self
        uncertainty = np.log(shape) - digamma(shape) + 1 / strength  # of the variance, and of the mean
        log_weights = digamma(concentration) - digamma(concentration.sum(-1, keepdims=True))
        log_weights -= mean.shape[-1] / 2 * uncertainty
        offset = np.logaddexp.reduce(log_weights, -1)
        weights = np.exp(log_weights - offset[:, None]).clip(np.finfo(float).tiny)
        return Parameters(weights, mean, scale / shape * np.ones_like(weights)), offset

    def compute_kl_divergence(self, prior: Prior) -> np.ndarray:
        """(B,) KL(this ‖ prior)."""
        (concentration, mean, strength, shape, scale), dims = self, self.mean.shape[-1]
        total, count = concentration.sum(-1), concentration.shape[-1]
        log_weights = digamma(concentration) - digamma(total)[:, None]
        weights_kl = gammaln(total) - gammaln(count * prior.concentration) + count * gammaln(prior.concentration)
        weights_kl += ((concentration - prior.concentration) * log_weights - gammaln(concentration)).sum(-1)

        scale_ratio = scale / prior.variance_scale
        variances_kl = (shape - prior.variance_shape) * digamma(shape) - gammaln(shape) + gammaln(prior.variance_shape)
        variances_kl += prior.variance_shape * np.log(scale_ratio) + shape * (1 / scale_ratio - 1)

        ratio, squared_distances = prior.mean_strength / strength, np.square(mean - prior.mean.numpy()).sum(-1)
        means_kl = dims * (ratio - 1 - np.log(ratio)) + prior.mean_strength * shape / scale * squared_distances
        return weights_kl + variances_kl.sum(-1) + means_kl.sum(-1) / 2


class VariationalProblem(MixtureProblem):
    """Its objective is the ELBO. Its model has a `Prior`, no background and nothing fixed."""

    is_sparse = False  # a sparse pass freezes a part of Q, which is not this objective's

    @classmethod
    def from_source(cls, model: MixtureModel, source: Source, copies: int = 1) -> Self:
        """Validate the rows against the model. If that has no prior, set one with `with_prior` before evaluating."""
        data = Data.from_source(source, model.components, copies)
        model.require_dims(data.dims)
        require_counts("VariationalEM", data.total_weight, data.row_count, model.free_parameters(data.dims))
        if data.summary.has_labels:
            raise ValueError("VariationalEM does not combine with labels, since it renumbers the components")
        return cls(model.with_background(False), data)

    def with_prior(self, prior: Prior) -> Self:
        model = self.model
        return self.with_model(
            MixtureModel(model.components, model.tied_variance, prior, model.min_variance, None, False)
        )

    @property
    def prior(self) -> Prior:
        assert self.model.prior is not None
        return self.model.prior

    def to_posterior(self, parameters: Parameters) -> Posterior:
        (weights, means, variances), prior, total = parameters, self.prior, self.data.total_weight[:, None]
        counts = (weights * (total + weights.shape[-1] * prior.concentration) - prior.concentration).clip(0)
        shape = prior.variance_shape + self.data.dims / 2 * (total if self.model.tied_variance else counts)
        scale = shape * variances[:, : shape.shape[1]]
        return Posterior(prior.concentration + counts, means, prior.mean_strength + counts, shape, scale)

    def evaluate(self, parameters: Parameters) -> State:
        """The E-step, and the ELBO at the optimal posterior of the assignments."""
        mixture, offset = (posterior := self.to_posterior(parameters)).to_kernel_parameters()
        statistics = self.data.compute_statistics(mixture)
        expected_log_likelihood = statistics.log_likelihood + offset * self.data.total_weight
        return State(parameters, expected_log_likelihood - posterior.compute_kl_divergence(self.prior), statistics)

    def compute_score(self, objective: np.ndarray, diagnosis: Diagnosis) -> np.ndarray:
        """Without the Dirichlet's normaliser, so that a pruned component counts as an empty one at every K."""
        concentration = self.model.components * self.prior.concentration
        log_normalizer = gammaln(concentration) - gammaln(concentration + self.data.total_weight)
        return super().compute_score(objective, diagnosis) - log_normalizer

    @functools.cached_property
    def _pseudo_counts(self) -> PriorPseudoCounts:
        """With these, the M-step gives the posterior's moments instead of its mode."""
        prior, ones = self.prior, np.ones(self.model.components)
        shares = 2 * ones / (len(ones) if self.model.tied_variance else 1)
        counts = prior.concentration * ones, prior.mean_strength * ones
        variance_terms = prior.variance_scale * shares, prior.variance_shape * shares
        return PriorPseudoCounts(prior.mean.numpy(), *counts, *variance_terms)
