"""k-means++ on rows that are far wider than they are many."""

import numpy as np

import pyroem
from tests.helpers import make_blobs


def test_constant_columns_do_not_change_the_seeds():
    x = make_blobs(40)[0]
    wide_x = np.c_[x, np.full((len(x), 7000), 5.0)]
    options = {"model": pyroem.MixtureModel(3, background=False), "optimizer": pyroem.EM(0, 0), "start": "kmeans++"}
    actual, expected = (pyroem.fit(rows, seed=0, **options).mixture.means[:, :2] for rows in (wide_x, x))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
