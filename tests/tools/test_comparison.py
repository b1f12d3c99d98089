import functools

import pyro
import pytest
import torch

import pyroem
from tests import helpers
from tests.helpers import make_blobs


def test_runs_have_equal_initial_and_final_objectives():
    optimizers = [pyroem.EM(accelerate=False), pyroem.EM(), pyroem.GradientMAP()]
    result = pyroem.compare(make_blobs(800, [[0], [3]])[0], 2, optimizers, seed=0)
    assert list(result) == ["EM 1", "EM 2", "GradientMAP"]
    em_history = result["EM 1"].fit.history
    for name, run in result.items():
        assert run.fit.history[[0, -1]].tolist() == pytest.approx(em_history[[0, -1]].tolist(), abs=1e-4)
        assert len(run.passes) == len(run.seconds) == len(run.fit.history)
        assert name in repr(result)
    assert result["EM 1"].passes.tolist() == list(range(1, len(em_history) + 1))
    assert em_history[-1] > em_history[0] + 1


def test_unknown_option_raises():
    with pytest.raises(TypeError, match="sample_weights"):
        pyroem.compare(make_blobs()[0], 3, sample_weights=None)


def test_unguarded_adam_matches_a_reference_training_loop():
    x = torch.tensor(make_blobs(500)[0])
    mixture = helpers.make_mixture([[1, 1], [5, 1], [1, 5]], 2.0)
    adam = functools.partial(torch.optim.Adam, lr=0.3)
    gradient_map = pyroem.GradientMAP(adam, 40, 0, guard=False, scaled=False)
    run = pyroem.compare(x, 3, [gradient_map], start=mixture)["GradientMAP"]

    logits, means, log_variances = (
        tensor.clone().requires_grad_() for tensor in (mixture.weights.log(), mixture.means, mixture.variances.log())
    )
    optimizer, expected = adam([logits, means, log_variances]), []
    for _ in range(41):
        normal = torch.distributions.Normal(means, (log_variances / 2).exp()[:, None])
        log_likelihood = (logits.log_softmax(0) + normal.log_prob(x[:, None]).sum(-1)).logsumexp(-1).sum()
        expected.append(log_likelihood.item())
        optimizer.zero_grad()
        (-log_likelihood / 500).backward()
        optimizer.step()
    assert run.fit.history.tolist() == pytest.approx(expected, rel=1e-6)
    assert run.fit.history.diff().min() < -1


def test_minibatch_and_online_runs_have_exact_histories():
    x, rng_state = make_blobs(12_000)[0], torch.get_rng_state()
    optimizers = [pyroem.EM(), pyroem.MinibatchSVI(0.02, 2000, 3), pyroem.OnlineEM(warm_up=1000)]
    runs = pyroem.compare(x, 3, optimizers, seed=0)
    assert list(pyro.get_param_store().keys()) == []
    torch.testing.assert_close(torch.get_rng_state(), rng_state)
    for run in runs.values():
        assert run.fit.history[0] == runs["EM"].fit.history[0]
        expected = helpers.compute_log_prob(x, *helpers.get_parameter_arrays(run.fit.mixture)).sum()
        assert run.fit.history[-1].item() == pytest.approx(expected)
        assert abs(runs["EM"].fit.history[-1] - run.fit.history[-1]) < 0.01 * len(x)
        assert run.passes.shape == run.seconds.shape == run.fit.history.shape
    assert (runs["OnlineEM"].passes[-1], runs["MinibatchSVI"].passes[-1]) == (1, 4)


def test_restarts_run_every_optimizer_from_the_same_starts():
    x = make_blobs(600, [[0, 0], [9, 0], [18, 0], [0, 9]])[0]
    comparison = pyroem.compare(x, 4, start="random", restarts=6, seed=0)
    em_starts, gradient_starts = ([run.fit.history[0].item() for run in runs] for runs in comparison.runs.values())
    assert em_starts == pytest.approx(gradient_starts)
    assert len(set(em_starts)) == 6
    optimum = pyroem.fit(x, 4, seed=0).log_likelihood.item()
    for row in comparison.table:
        expected = sum(abs(run.fit.log_likelihood.item() - optimum) < 0.1 for run in comparison.runs[row["optimizer"]])
        assert row["successes"] == expected
        assert f"{expected}/6" in repr(comparison)
    assert [len(points.get_offsets()) for points in comparison.plot().collections] == [6, 6]


def test_one_start_says_when_the_optima_differ():
    x = make_blobs(600, [[0, 0], [20, 0], [40, 0], [0, 20]])[0]
    runs = pyroem.compare(x, 4, [pyroem.EM()], start="random", restarts=8, seed=0).runs["EM"]
    worst, *_, best = sorted(runs, key=lambda run: run.score)
    assert "different local optima" in repr(pyroem.Comparison({"a": [best], "b": [worst]}))
    assert "different local optima" not in repr(pyroem.Comparison({"a": [best], "b": [best]}))
