import functools
import re
import subprocess
import sys

import pytest
import torch

import pyroem
from pyroem.problems import MixtureProblem
from pyroem.validation import Case, validate
from tests.helpers import make_blobs


def test_built_in_optimizers_pass(device, dtype):
    report = validate(device=device, dtype=dtype, seed=1)
    assert report.passed, report


@pytest.mark.parametrize(
    "factory", [functools.partial(torch.optim.Adam, lr=0.5), functools.partial(torch.optim.SGD, lr=5)]
)
def test_torch_optimizers_pass_with_backtracking(factory):
    report = validate(pyroem.GradientMAP(optimizer=factory), problems=pyroem.validation.cases()[:3])
    assert report.passed, report


def test_enumeration_passes(device):
    report = validate(pyroem.GradientMAP(enumerate=True), device=device, problems=pyroem.validation.cases()[5:9])
    assert report.passed, report


def test_adam_without_backtracking_fails():
    report = validate(pyroem.GradientMAP(functools.partial(torch.optim.Adam, lr=0.5), guard=False))
    for result in report.results:
        assert "dropped" in result.failures


@pytest.mark.parametrize("factor", [0.9, 1.02])
def test_m_step_with_scaled_variances_fails(monkeypatch, factor):
    original_m_step = MixtureProblem.m_step

    def run_scaled_m_step(problem, *arguments):
        parameters = original_m_step(problem, *arguments)
        return problem.constraints.project(parameters._replace(variances=parameters.variances * factor))

    monkeypatch.setattr(MixtureProblem, "m_step", run_scaled_m_step)
    report = validate(pyroem.EM(accelerate=False))
    failure_count = sum(bool(result.failures) for result in report.results)
    assert failure_count >= len(report.results) - 1


def test_damped_m_step_fails_although_it_converges_to_the_optimum(monkeypatch):
    original_m_step = MixtureProblem.m_step

    def run_damped_m_step(problem, statistics, current):
        updated = original_m_step(problem, statistics, current)
        return updated._replace(means=(updated.means + current.means) / 2)

    monkeypatch.setattr(MixtureProblem, "m_step", run_damped_m_step)
    report = validate(pyroem.EM(accelerate=False), dtype=torch.float64, problems=pyroem.validation.cases()[:3])
    assert {result.failures for result in report.results} == {("did not maximise Q",)}


def test_custom_case_accepts_one_dimensional_data():
    report = validate(problems=[Case("column", make_blobs(300, [[0], [3]])[0][:, 0], pyroem.MixtureModel(2))])
    assert report.passed, report


def test_optimizer_that_misreports_the_objective_fails():
    class MisreportingEM(pyroem.EM):
        def step(self, problem, state):
            return state._replace(objective=state.objective + 1)

    for result in validate(MisreportingEM(max_iter=3)).results:
        assert "did not rise" in result.failures


def test_command_line_reports_that_all_checks_pass():
    result = subprocess.run([sys.executable, "-m", "pyroem.validation"], capture_output=True, text=True, check=True)
    assert re.search(r"\b(\d+) of \1 checks hold", result.stdout)


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda mixture: mixture._replace(weights=2 * mixture.weights), "infeasible weights"),
        (lambda mixture: mixture._replace(weights=0.99 * mixture.weights), "infeasible weights"),
        (lambda mixture: mixture._replace(variances=-mixture.variances), "infeasible variances"),
        (lambda mixture: mixture.covariances, "raised AttributeError"),
    ],
)
def test_faulty_optimizer_fails_without_losing_the_report(corrupt, expected):
    class FaultyEM(pyroem.EM):
        def step(self, problem, state):
            return problem.evaluate(corrupt(problem.m_step(state.statistics, state.parameters)))

    report = validate({"faulty": FaultyEM(20), "EM": pyroem.EM()}, problems=pyroem.validation.cases()[:1])
    assert expected in repr(report)
    assert [bool(result.failures) for result in report.results] == [True, False]


def test_invalid_case_raises():
    with pytest.raises(ValueError, match="Cannot fit 3 components"):
        validate(problems=[Case("two rows", make_blobs(2)[0], pyroem.MixtureModel(3))])
