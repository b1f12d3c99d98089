"""A start that consists of means only."""

import numpy as np
import pytest
import torch

import pyroem
from tests import helpers

MEANS = np.array([[0.0, 7], [7, 0], [0, 0]])
X = helpers.make_blobs(600, MEANS, scales=[0.3, 1, 0.6])[0]


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_weights_and_variances_come_from_the_nearest_rows(scale, dtype):
    x, means = torch.tensor(X * scale, dtype=dtype), torch.tensor(MEANS * scale, dtype=dtype, requires_grad=True)
    start = pyroem.fit(x, 3, pyroem.EM(0, 0), start=means).mixture
    squared_distances = ((X[:, None] - MEANS) ** 2).mean(-1)
    is_nearest = squared_distances == squared_distances.min(1, keepdims=True)
    torch.testing.assert_close(start.means, means)
    np.testing.assert_allclose(start.weights, is_nearest.mean(0), rtol=0.01)
    np.testing.assert_allclose(start.variances / scale**2, squared_distances.mean(0, where=is_nearest), rtol=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"x": list(torch.tensor(X).split(200))},
        {"x": np.stack([X, X + 50]), "start": np.stack([MEANS, MEANS + 50]), "batched": True},
        {"x": X[:, 0] - X[:, 1], "start": np.array([-7, 7, 0])},
        {"model": pyroem.MixtureModel(3, tied_variance=True, background=True)},
        {"optimizer": pyroem.GradientMAP()},
        {"optimizer": pyroem.VariationalEM()},
        {"optimizer": pyroem.OnlineEM(warm_up=300)},
    ],
    ids=["default", "stream", "batch", "1-D", "background", "gradient", "variational", "online"],
)
def test_fit_converges_near_the_given_means(options):
    options = {"x": X, "model": 3, "start": MEANS + 0.2} | options
    means = pyroem.fit(**options).mixture.means.numpy()
    np.testing.assert_allclose(means, options["start"].reshape(means.shape), atol=0.5)


@pytest.mark.parametrize(
    ("start", "message"),
    [(MEANS[:2], "has 2 components"), (MEANS * np.nan, "finite"), (torch.tensor(1.0), r"shape \(K, D\)")],
)
def test_invalid_means_raise(start, message):
    with pytest.raises(ValueError, match=message):
        pyroem.fit(X, 3, start=start)
