"""A size past a documented limit is refused before anything is allocated for it."""

import itertools
import tracemalloc

import numpy as np
import pytest

import pyroem
from tests.helpers import make_blobs

X = make_blobs(500)[0]
WEIGHTS = np.full(len(X), 10**6)
FIT = pyroem.fit(X, 3, seed=0)

OVERSIZED_CALLS = {
    "range": (lambda: pyroem.select(X, range(1, 10**9)), "at most 10,000 values"),
    "endless range": (lambda: pyroem.select(X, itertools.count(1)), "at most 10,000 values"),
    "K in a range": (lambda: pyroem.select(X, [1, 10**9]), "at most 262,144"),
    "restarts": (lambda: pyroem.fit(X, 3, restarts=10**9), "restarts must be at most 10,000"),
    "bootstrap": (lambda: pyroem.bootstrap(X, FIT, 10**10), "replicates must be at most 1,000,000"),
    "test replicates": (lambda: pyroem.likelihood_ratio_test(X, 1, 2, 10**10), "replicates must be at most 1,000,000"),
    "test alternative": (lambda: pyroem.likelihood_ratio_test(X, 1, 10**9), "alternative must be at most 262,144"),
    "K": (lambda: pyroem.fit(X, 10**6, sample_weight=WEIGHTS), "at most 262,144"),
    "K above the rows": (lambda: pyroem.fit(X, 10**5, sample_weight=WEIGHTS), "100000 components to 500 rows"),
}


@pytest.mark.parametrize("name", OVERSIZED_CALLS)
def test_oversized_argument_is_refused_without_allocation(name):
    call, message = OVERSIZED_CALLS[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
