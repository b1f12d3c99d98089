"""The contract that every kernel must satisfy, and random inputs to check it on."""

import numpy as np
import torch
from scipy.special import logsumexp

from pyroem.core import Parameters, Rows
from pyroem.core.e_step import compute_statistics
from pyroem.kernels import allocate_scores
from pyroem.utils.arrays import download_fields, to_numpy
from tests import helpers

SCORE_NAMES = ("log_prob", "component", "responsibilities")


def make_inputs(shape, dtype, spread=2.0, batch_size=1, scale=1.0, seed=0):
    """Random rows and parameters of `shape` (N, D, K). Means have norms near `spread`, and σ is near `scale`."""
    row_count, dims, component_count = shape
    rng = np.random.default_rng(seed)
    means = rng.normal(0, spread / dims**0.5, (batch_size, component_count, dims))
    assignments = rng.integers(component_count, size=(batch_size, row_count))
    x = means[0, assignments] + rng.normal(size=(batch_size, row_count, dims)) * scale
    weights = rng.dirichlet(np.full(component_count, 5), batch_size)
    variances = rng.uniform(0.8, 1.3, (batch_size, component_count)) * scale**2
    rounded_means = torch.tensor(means).to(torch.promote_types(dtype, torch.float32)).double()
    return Rows(torch.tensor(x).to(dtype)), Parameters(torch.tensor(weights), rounded_means, torch.tensor(variances))


def run_kernel(backend, rows, parameters):
    """Run `backend`, a (kernel type, device) pair. Returns the statistics as arrays, and the scores as tensors."""
    kernel_type, device = backend
    rows = rows.map(lambda field: field.to(device))
    if rows.dataset_index is not None:
        rows = rows._replace(dataset_index=rows.dataset_index.to(device))
    kernel = kernel_type(to_numpy(parameters), device)
    scores = allocate_scores(SCORE_NAMES, rows, parameters)
    kernel.score_rows(rows, scores)
    return download_fields(kernel.compute_statistics(rows)), scores


def assert_contract(backend, rows, parameters):
    """Compare the results of `backend` with NumPy formulas and, where it supports the input, `core/e_step.py`."""
    statistics, scores = run_kernel(backend, rows, parameters)
    tolerance = 100 * torch.finfo(rows.dtype).eps if rows.dtype == torch.float32 else 1e-11

    for b in range(len(parameters.weights)):
        x, row_weights, labels = _get_dataset(rows, b)
        weights, means, variances = (parameter[b].numpy() for parameter in parameters)
        is_allowed = (labels < 0)[:, None] | (labels[:, None] == np.arange(len(weights)))
        log_joint = np.where(is_allowed, helpers.compute_log_joint(x, weights, means, variances), -np.inf)
        log_prob = logsumexp(log_joint, 1)
        responsibilities = np.exp(log_joint - log_prob[:, None])
        weighted = row_weights[:, None] * responsibilities
        differences = x[:, None] - means
        squared_distances = np.where(np.isnan(differences), variances[:, None], differences**2).sum(-1)

        # Each statistic's per-row terms, and a floor. Its error is relative to Σ|term| + floor.
        terms_and_floors = {
            "log_likelihood": (row_weights * log_prob, 1),
            "entropy": (-row_weights * np.log(responsibilities.max(1)), len(x)),
            "counts": (weighted, 1),
            "offsets": (weighted[..., None] * np.nan_to_num(differences), variances.min() ** 0.5),
            "squares": (weighted * squared_distances, variances.min()),
        }
        references = {"NumPy": {name: terms.sum(0) for name, (terms, _) in terms_and_floors.items()}}
        if rows.labels is None and not rows.missing and (row_weights >= 0).all():
            operands = x, row_weights, np.log(weights), means, variances
            references["the textbook"] = to_numpy(compute_statistics(*map(torch.tensor, operands)))._asdict()
        for name, (terms, floor) in terms_and_floors.items():
            actual, magnitude = getattr(statistics, name)[b], abs(terms).sum(0) + floor
            np.testing.assert_equal(actual.dtype, np.dtype(np.float64), err_msg=name)
            for reference_name, expected in references.items():
                np.testing.assert_allclose(
                    actual / magnitude,
                    expected[name] / magnitude,
                    rtol=0,
                    atol=tolerance,
                    equal_nan=False,
                    err_msg=f"{name} / (Σ|term| + floor) of mixture {b}, compared with {reference_name}",
                )

        np.testing.assert_allclose(scores["log_prob"][b].cpu(), log_prob, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(scores["responsibilities"][b].cpu(), responsibilities, atol=tolerance)
        assigned_responsibilities = responsibilities[np.arange(len(x)), scores["component"][b].cpu().numpy()]
        np.testing.assert_allclose(assigned_responsibilities, responsibilities.max(1), atol=tolerance)


def _get_dataset(rows, mixture_index):
    """One mixture's values (N, D), row weights (N,) and labels (N,). An uninformative row has weight 0."""
    index = mixture_index if rows.dataset_index is None else int(rows.dataset_index[mixture_index])
    x = rows.values[index % len(rows.values)].double().numpy()
    row_weights = np.ones(len(x)) if rows.weights is None else rows.weights[index % len(rows.weights)].double().numpy()
    labels = np.full(len(x), -1) if rows.labels is None else rows.labels[index % len(rows.labels)].numpy()
    return x, row_weights * ((labels >= 0) | ~np.isnan(x).all(1)), labels
