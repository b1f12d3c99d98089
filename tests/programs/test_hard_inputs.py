import copy
import functools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroParam
from scipy import optimize, stats
from scipy.special import logsumexp
from torch.distributions import constraints

import pyroem
from tests.programs import hard_cases

POSITIVE = constraints.positive


@pytest.mark.parametrize("make_case", hard_cases.FACTORIES, ids=lambda make_case: make_case.__name__)
def test_default_fit_reaches_the_optimum_near_the_truth(make_case):
    x, program, truth = make_case(0)
    expected = pyroem.fit(x, program, pyroem.GradientMAP(), start=truth)
    fit = pyroem.fit(x, program, seed=0)
    assert (fit.status, expected.status) == ("converged", "converged")
    assert fit.history[-1].item() == pytest.approx(expected.history[-1].item(), abs=0.02)


def test_many_rows_are_searched_on_a_sample():
    x, program, truth = hard_cases.make_crossing_lines(0, row_count=5000)
    slopes = pyroem.fit(x, program, pyroem.GradientMAP(), seed=0).values["coefficients"][:, 1]
    np.testing.assert_allclose(slopes.sort().values, np.sort(truth["coefficients"][:, 1]), atol=0.02)


def test_program_that_vmap_cannot_batch_is_looped():
    x, program, truth = hard_cases.make_crossing_lines(0, row_count=60)

    def branching_program(x):
        program(x)
        assert pyro.param("scales").min().item() >= 0

    expected = pyroem.fit(x, program, start=truth).log_likelihood.item()
    assert pyroem.fit(x, branching_program, seed=0).log_likelihood.item() == pytest.approx(expected, abs=1e-3)


def test_labels_and_a_partial_start_fix_the_order_of_the_components():
    x, program, _ = hard_cases.make_crossing_lines(0, row_count=80)
    is_rising = (x[:, 0] * x[:, 1] > 0).long()
    labels = is_rising.where(x[:, 0].abs() > 2.5, -1)
    fit = pyroem.fit(x, program, labels=labels.numpy(), seed=0)
    np.testing.assert_allclose(fit.values["coefficients"][:, 1], [-2, 2], atol=0.15)
    start = {"coefficients": torch.tensor([[0.0, 1.5], [0.0, -1.5]]).double()}
    steps = []
    fit = pyroem.fit(x, program, start=start, callback=steps.append)
    torch.testing.assert_close(steps[0].values["coefficients"], start["coefficients"])
    np.testing.assert_allclose(fit.values["coefficients"][:, 1], [2, -2], atol=0.15)
    for options, message in [
        ({"labels": labels + 1}, "from -1 to 1, not 2"),
        ({"labels": labels[1:]}, "each of 80 rows"),
        ({"start": {"scale": [1, 1]}}, "'scale'"),
        ({"start": {"scales": [1, -1]}}, r"start\['scales'\] must be finite and lie in"),
    ]:
        with pytest.raises(ValueError, match=message):
            pyroem.fit(x, program, **options)


@pytest.mark.parametrize("parameter", ["gate", "gate_logits"])
def test_zero_inflated_poisson_solves_its_likelihood_equation(parameter):
    x, _, _ = hard_cases.make_zero_inflated_counts(0)

    def program(x):
        logit, rate = pyro.param("logit", torch.tensor(0.0)), pyro.param("rate", torch.tensor(1.0), constraint=POSITIVE)
        gate = {parameter: logit.sigmoid() if parameter == "gate" else logit}
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.ZeroInflatedPoisson(rate, **gate), obs=x)

    fit = pyroem.fit(x, program, seed=0)
    rate = optimize.brentq(lambda rate: rate / -np.expm1(-rate) - x[x > 0].numpy().mean(), 0.1, 10)
    assert fit.values["rate"].item() == pytest.approx(rate, rel=1e-3)
    assert fit.predict(x).tolist() == (x > 0).long().tolist()


def test_scale_that_collapses_from_a_given_start_is_flagged():
    x, program, _ = hard_cases.make_log_counts(0)
    with pytest.warns((pyroem.CollapseWarning, pyroem.ConvergenceWarning)):
        fit = pyroem.fit(x, program, pyroem.EM(50), start={"weights": [0.7, 0.3], "mean": 0, "scale": 0.05, "rate": 4})
    assert fit.collapsed.tolist() == [False, True]
    assert fit.bic > pyroem.fit(x, program, start=hard_cases.make_log_counts(0)[2]).bic


def test_frequency_table_has_the_bic_and_errors_of_the_expanded_rows():
    x, program, truth = hard_cases.make_zero_inflated_counts(0)
    values, counts = x.unique(return_counts=True)
    expected, fit = (
        pyroem.fit(x, program, start=truth),
        pyroem.fit(values, functools.partial(program, counts=counts), seed=0),
    )
    errors = pyroem.compute_standard_errors(values, fit)
    torch.testing.assert_close(errors, pyroem.compute_standard_errors(x, expected), rtol=1e-3, atol=0)
    assert (fit.observations.item(), fit.bic.item()) == pytest.approx((500, expected.bic.item()), abs=1e-3)


def test_groups_count_as_rows_whether_indexed_or_nested():
    rng = np.random.default_rng(0)
    y = torch.tensor(rng.normal(3 * (np.arange(22) % 2), 1, (2, 22)))
    group = torch.arange(22).repeat(2)

    def program(y, is_indexed, component_count=2):
        means = pyro.param("means", torch.zeros(component_count))
        with pyro.plate("groups", 22, dim=-1):
            z = pyro.sample("z", dist.Categorical(torch.ones(component_count)))
            if not is_indexed:
                with pyro.plate("visits", 2, dim=-2):
                    return pyro.sample("y", dist.Normal(means[z], 1.0), obs=y)
        with pyro.plate("rows", 44):
            return pyro.sample("y", dist.Normal(means[z][group], 1.0), obs=y.flatten())

    for is_indexed in (False, True):
        fit = pyroem.fit(y, functools.partial(program, is_indexed=is_indexed), start={"means": [0, 3]})
        log_joint = np.log(0.5) + stats.norm.logpdf(y[..., None], fit.values["means"]).sum(0)
        np.testing.assert_allclose(fit.log_prob(y), logsumexp(log_joint, 1), rtol=1e-6)
        assert fit.bic.item() == pytest.approx(2 * np.log(22) - 2 * logsumexp(log_joint, 1).sum())
        assert "on 22 rows" in repr(fit)
        single = pyroem.fit(y, functools.partial(program, is_indexed=is_indexed, component_count=1))
        assert single.bic.item() == pytest.approx(np.log(22) - 2 * stats.norm.logpdf(y, y.mean()).sum())


@pytest.mark.parametrize("uses_wrapper", [False, True])
def test_masked_nan_rows_equal_dropped_rows(uses_wrapper):
    x, _, _ = hard_cases.make_ordered_means(0)
    x = x.where(torch.arange(300) % 7 > 0, torch.nan)

    def program(x, is_masked=True):
        means, scale = pyro.param("means", torch.zeros(2)), pyro.param("scale", torch.tensor(1.0), constraint=POSITIVE)
        mask = ~x.isnan() | (not is_masked)
        with pyro.plate("rows", len(x)):
            likelihood = dist.Normal(means[pyro.sample("z", dist.Categorical(torch.ones(2)))], scale)
            with poutine.mask(mask=uses_wrapper or mask):
                pyro.sample("obs", likelihood.mask(mask) if uses_wrapper else likelihood, obs=x)

    expected = pyroem.fit(x[~x.isnan()], program, start={"means": [-5, 0], "scale": 1})
    assert pyroem.fit(x, program, seed=0).bic.item() == pytest.approx(expected.bic.item(), abs=0.01)
    with pytest.raises(ValueError, match=r"'obs' observes NaN.*poutine.mask"):
        pyroem.fit(x, functools.partial(program, is_masked=False))


class GatedMixture(PyroModule):
    def __init__(self):
        super().__init__()
        self.gate = PyroModule[torch.nn.Linear](1, 1)
        self.means = torch.nn.Parameter(torch.zeros(2))
        self.scale = PyroParam(torch.tensor(1.0), POSITIVE)

    def forward(self, x):
        observe_gated_rows(x, self.gate, self.means, self.scale)


def observe_gated_rows(x, gate, means, scale):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Bernoulli(logits=gate(x[:, :1])[:, 0]))
        pyro.sample("y", dist.Normal(means[z.long()], scale), obs=x[:, 1])


@pytest.mark.parametrize("kind", ["pyro.module", "PyroModule", "local PyroModule"])
def test_module_parameters_are_fitted_and_left_as_found(kind):
    t = torch.randn(200)
    z = torch.bernoulli((2 * t).sigmoid())
    x = torch.stack([t, 20 * z + torch.randn(200)], 1)

    def program(x):
        gate = pyro.module("gate", module, update_module_params=True)
        observe_gated_rows(x, gate, pyro.param("means", torch.zeros(2)), 1.0)

    with pyro.settings.context(module_local_params=kind == "local PyroModule"):
        module = torch.nn.Linear(1, 1) if kind == "pyro.module" else GatedMixture()
        state, parameters = copy.deepcopy(module.state_dict()), list(module.parameters())
        fit = pyroem.fit(x, program if kind == "pyro.module" else module, start="kmeans++", seed=0)
    slope = fit.values["gate$$$weight" if kind == "pyro.module" else "gate.weight"].item()
    signs, covariate = 2 * z.double().numpy() - 1, t.double().numpy()
    expected = optimize.minimize(lambda w: np.logaddexp(0, -signs * (w[0] * covariate + w[1])).sum(), [0, 0]).x[0]
    assert abs(slope) == pytest.approx(expected, rel=5e-3)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert [id(p) for p in module.parameters()] == [id(p) for p in parameters]
    assert (list(pyro.get_param_store().keys()), [p.grad for p in parameters]) == ([], [None] * len(parameters))


def chain_model(x, loop=pyro.markov):
    means, z = pyro.param("means", torch.zeros(2)), 0
    for index in loop(range(len(x))):
        z = pyro.sample(f"z{index}", dist.Categorical(torch.tensor([[0.9, 0.1], [0.1, 0.9]])[z]))
        pyro.sample(f"x{index}", dist.Normal(means[z], 1.0), obs=x[index])


def sequential_plate_model(x):
    means = pyro.param("means", torch.zeros(2))
    for index in pyro.plate("rows", len(x)):
        z = pyro.sample(f"z{index}", dist.Categorical(torch.ones(2)))
        pyro.sample(f"x{index}", dist.Normal(means[z], 1.0), obs=x[index])


def discrete_hmm_model(x):
    emissions = dist.Normal(pyro.param("means", torch.zeros(2)), 1.0)
    pyro.sample("obs", dist.DiscreteHMM(torch.zeros(2), torch.zeros(2, 2), emissions), obs=x)


def neighbour_model(x):
    with pyro.plate("groups", len(x)):
        means = pyro.param("means", torch.zeros(2))[pyro.sample("z", dist.Categorical(torch.ones(2)))]
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.Normal(means + means.roll(1), 1.0), obs=x)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (chain_model, "^Hidden Markov models are out of scope"),
        (functools.partial(chain_model, loop=iter), "Hidden Markov models are out of scope"),
        (discrete_hmm_model, "^Hidden Markov models are out of scope"),
        (sequential_plate_model, "sequential plate.*with pyro.plate"),
        (neighbour_model, "depends on several values of 'z'"),
    ],
)
def test_unsupported_dependence_is_named(program, message):
    with pytest.raises(TypeError, match=message):
        pyroem.fit(torch.randn(70), program)


def test_bootstrap_agrees_with_standard_errors():
    x, program, truth = hard_cases.make_crossing_lines(0)
    fit = pyroem.fit(x, program, start=truth)
    result = pyroem.bootstrap(x, fit, 200, seed=0)
    for name, error in pyroem.compute_standard_errors(x, fit).items():
        torch.testing.assert_close(result[name].standard_error, error, rtol=0.3, atol=0)
        torch.testing.assert_close(result[name].upper - result[name].lower, 3.92 * error, rtol=0.35, atol=0)
    assert "coefficients[1, 1]" in repr(result)


def test_bootstrap_undoes_label_switching():
    class SwitchingEM:
        """Exchanges the two components at the start of the first call only."""

        max_iter, tol, is_first = 100, 1e-6, True

        def init(self, problem, start):
            order, self.is_first = [1, 0, 4, 5, 2, 3, 7, 6] if self.is_first else slice(None), False
            return problem.evaluate(start._replace(coordinates=start.coordinates[:, order]))

        def step(self, problem, state):
            return pyroem.EM().step(problem, state)

    x, program, truth = hard_cases.make_crossing_lines(0)
    result = pyroem.bootstrap(x, pyroem.fit(x, program, start=truth), 8, optimizer=SwitchingEM(), seed=0)
    np.testing.assert_allclose(result.replicates["coefficients"][..., 1], [[2, -2]] * 8, atol=0.1)


def test_bootstrap_resamples_whole_groups():
    x, program, truth = hard_cases.make_groups(0)
    result = pyroem.bootstrap(x, pyroem.fit(x, program, start=truth), 200, seed=0)
    assert result["weights"].standard_error[0].item() == pytest.approx((0.25 / 22) ** 0.5, rel=0.3)


def test_select_finds_the_number_of_lines():
    x, program, truth = hard_cases.make_crossing_lines(0, row_count=80)
    selection = pyroem.select(x, range(1, 4), program=lambda k: functools.partial(program, component_count=k), seed=0)
    assert selection.best.bic.item() == pytest.approx(pyroem.fit(x, program, start=truth).bic.item(), abs=1e-3)
    residuals = x[:, 1].numpy() - np.polyval(np.polyfit(*x.numpy().T, 1), x[:, 0].numpy())
    assert selection.table[0]["log_likelihood"] == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std()).sum())
    assert repr(selection).splitlines()[2].endswith("best")
    assert selection.plot().get_legend_handles_labels()[1] == ["program", "best: K=2"]
    with pytest.raises(ValueError, match="program does not combine with tied_variance"):
        pyroem.select(x, [1], program=lambda k: program, tied_variance=True)
