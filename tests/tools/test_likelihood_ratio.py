import numpy as np
import pytest
import torch
from scipy import stats

import pyroem
from tests.helpers import make_blobs


def test_rejects_a_false_null_and_retains_a_true_null(device):
    x = torch.tensor(make_blobs(300, [[0, 0], [4, 0], [0, 4]])[0], device=device)
    false_null, true_null = (pyroem.likelihood_ratio_test(x, null, replicates=99, seed=0) for null in (2, 3))
    expected_statistic = 2 * (pyroem.fit(x, 3).log_likelihood - pyroem.fit(x, 2).log_likelihood).item()
    assert false_null.statistic == pytest.approx(expected_statistic, abs=0.3)
    assert (false_null.p_value, len(false_null.replicates)) == (0.01, 99)
    assert true_null.p_value > 0.05
    assert "2 against 3 components" in repr(false_null)


@pytest.mark.parametrize("quantization_step", [1e-9, 0.5], ids=["exact", "rounded"])
def test_p_values_are_uniform_under_the_null(quantization_step):
    datasets = quantization_step * np.round(np.random.default_rng(0).normal(size=(40, 60)) / quantization_step)
    p_values = [pyroem.likelihood_ratio_test(x, 1, 2, 39, seed=seed).p_value for seed, x in enumerate(datasets)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_same_seed_gives_the_same_replicates():
    x = make_blobs(80)[0]
    first, second = (pyroem.likelihood_ratio_test(x, 1, 2, 9, seed=1) for _ in range(2))
    assert first.replicates.tolist() == second.replicates.tolist()


def test_alternative_must_exceed_the_null():
    x = make_blobs(80)[0]
    with pytest.raises(ValueError, match="alternative must be at least 3"):
        pyroem.likelihood_ratio_test(x, 2, 2)


def test_detects_a_small_dense_cluster_next_to_a_broad_one():
    x = np.r_[make_blobs(400, [[0, 0], [8, 8]])[0], make_blobs(25, [[2, 0]], 0.25)[0]]
    p_values = [pyroem.likelihood_ratio_test(x, 2, 3, 39, seed=seed).p_value for seed in range(4)]
    np.testing.assert_array_less(p_values, 0.05)
