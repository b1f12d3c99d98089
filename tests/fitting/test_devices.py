"""Device-specific behaviour: output devices, host synchronisation counts, TF32, and devices without float64."""

import numpy as np
import pytest
import torch
from pyro import poutine

import pyroem
from pyroem import MixtureModel, Prior, SphericalMixture
from pyroem.data import arrays, source
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs, needs_cuda

X, LABELS = (torch.tensor(array) for array in make_blobs(2000, dtype=np.float32))


def measure_step_cost(fake_cuda, x, optimizer_class, start, **options):
    """Return the kernel launches per step, the host synchronisations per step, and the counts of a 30-step fit."""
    run_counts = []
    for step_count in (10, 30):
        with fake_cuda.count() as counts:
            pyroem.fit(x, len(start.weights), optimizer_class(max_iter=step_count, tol=0), start=start, **options)
        run_counts.append(counts)
    short_run, long_run = run_counts
    return (long_run.launches - short_run.launches) / 20, (long_run.waits - short_run.waits) / 20, long_run


@pytest.mark.parametrize("dimension_count", [2, 32])
def test_step_uploads_parameters_once_and_downloads_statistics_once(fake_cuda, dimension_count):
    means = np.random.default_rng(0).normal(0, 6 / dimension_count**0.5, (16, dimension_count))
    x, start = torch.tensor(make_blobs(5000, means, dtype=np.float32)[0]).cuda(), helpers.make_mixture(means + 0.5)
    launch_count, sync_count, counts = measure_step_cost(fake_cuda, x, pyroem.EM, start)
    assert launch_count <= 40
    assert sync_count <= 2, counts
    _, sync_count, counts = measure_step_cost(fake_cuda, x, pyroem.GradientMAP, start)
    assert sync_count <= 4, counts


def test_blocks_within_a_pass_do_not_synchronize(fake_cuda, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(arrays, "_DEVICE_BLOCK_BYTES", 10_000)
    options = {"labels": LABELS.where(X[:, 0] > 8, -1).int().cuda(), "sample_weight": (1 + LABELS).cuda()}
    start = helpers.make_mixture(X[:3])
    _, sync_count, counts = measure_step_cost(fake_cuda, X.half().cuda(), pyroem.EM, start, **options)
    assert sync_count <= 2, counts


def test_predict_limits_synchronizations_and_reports_the_index_of_a_nan(fake_cuda, monkeypatch):
    monkeypatch.setattr(source, "_DEVICE_CHUNK_ELEMENT_COUNT", 2**18)
    x = torch.randn(100_000, 32).cuda()
    fit = pyroem.fit(x[:500], 4, start="random")
    with fake_cuda.count() as counts:
        fit.predict(x)
    assert counts.waits <= 4, counts
    x[90_000, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN at row 90000, column 3"):
        fit.predict(x)


@pytest.mark.parametrize("start", ["spectral", "auto"])
def test_projection_is_accurate_with_tf32_at_a_large_offset(fake_cuda, start):
    means = 8 * np.eye(4, 200) + 1e4
    x = torch.tensor(make_blobs(1500, means, dtype=np.float32)[0])
    with fake_cuda.tf32():
        fit = pyroem.fit(x.cuda(), 4, start=start, seed=0)
    assert_same_mixture(fit.mixture, pyroem.fit(x, 4, start=helpers.make_mixture(means)).mixture, 2e-3)


@needs_cuda
class TestCuda:
    def test_scores_are_on_the_input_device_with_and_without_requires_grad(self):
        fit = pyroem.fit(X, 3, device="cuda")
        for method in (fit.log_prob, fit.responsibilities):
            torch.testing.assert_close(method(X.clone().requires_grad_()), method(X))

    def test_model_without_data_samples_on_the_device_of_its_prior_or_fit(self):
        cpu_model = MixtureModel(3, prior=Prior([0, 0], 1, 2, 1))
        models = (
            MixtureModel(3, prior=Prior.from_data(X.cuda(), 3)),
            pyroem.fit(X.cuda(), cpu_model).model,
            cpu_model.to("cuda"),
        )
        for program in (*models, models[0].marginal):
            trace = poutine.trace(program).get_trace(rows=5)
            assert trace.log_prob_sum().is_cuda
            for name in ("weights", "means", "variances", "obs"):
                assert trace.nodes[name]["value"].device.type == "cuda", name

    def test_array_arguments_move_to_the_device_of_tensor_arguments(self):
        assert SphericalMixture(torch.ones(2).cuda() / 2, np.eye(2), [1, 2]).means.is_cuda


@pytest.fixture
def x_without_float64(fake_cuda):
    with fake_cuda.no_float64():
        yield X.cuda()


def test_without_float64_distributions_use_float32(x_without_float64):
    x, module = x_without_float64, pyroem.nn.Mixture(3, 2)
    expected = module(X)
    expected_gradient = torch.autograd.grad(expected.sum(), module.means)[0]
    actual = module.cuda()(x)
    actual.sum().backward()
    torch.testing.assert_close((actual, module.means.grad), (expected.cuda(), expected_gradient.cuda()))

    mixture = module.distribution()
    results = [mixture.sample((5000,)), mixture.responsibilities(x), mixture.log_prob(X.double().numpy())]
    results += [pyroem.SphericalNormal(x[:9, None], 1.0).log_prob(x), pyroem.m_step(pyroem.e_step(x, mixture)).means]
    assert {(result.device, result.dtype) for result in results} == {(x.device, torch.float32)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": pyroem.GradientMAP()},
        {"optimizer": pyroem.OnlineEM(warm_up=500)},
        {"model": MixtureModel(3, background=True)},
    ],
    ids=["em", "gradient", "online", "background"],
)
def test_without_float64_fit_runs_on_the_cpu_and_returns_device_tensors(x_without_float64, options):
    x, options = x_without_float64, {"model": 3, "seed": 0} | options
    fit, expected = pyroem.fit(x, **options), pyroem.fit(X, **options)
    assert_same_mixture(fit.mixture, expected.mixture, 0)
    assert (fit.mixture.means.device, fit.bic, repr(fit)) == (x.device, expected.bic, repr(expected))
    for method in ("predict", "log_prob", "responsibilities", "impute"):
        torch.testing.assert_close(getattr(fit, method)(x), getattr(expected, method)(X).cuda())


def test_without_float64_gradients_select_and_bootstrap_return_device_tensors(x_without_float64):
    x = x_without_float64.requires_grad_()
    fit = pyroem.fit(x, MixtureModel(3, prior=Prior.from_data(x, 3)), labels=LABELS.cuda(), differentiable=True)
    fit.mixture.variances.sum().backward()
    best = pyroem.select(x, range(1, 5)).best
    results = (
        x.grad,
        best.mixture.means,
        pyroem.bootstrap(x, best, 10).means.lower,
        pyroem.fit(x.int(), 3).log_prob(x.int()),
    )
    assert {(result.device, result.dtype) for result in results} == {(x.device, torch.float32)}
    assert pyroem.fit(x, 3, start=best.mixture).converged
