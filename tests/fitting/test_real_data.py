"""Runs the checks of `tests.real_data` with two seeds. `python -m benchmarks.real_data` uses twenty."""

import pytest

from tests.real_data import CHECKS, check_training_loop


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", [name for name, check in CHECKS.items() if check.func is not check_training_loop])
def test_default_fit_passes_check(name, seed):
    CHECKS[name](seed)


def test_warm_starts_in_a_training_loop_give_finite_gradients():
    check_training_loop(seed=2)
