"""A fit does not depend on or modify global state, and its memory use is bounded."""

import multiprocessing
import os
import shutil
import sys
import textwrap
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch

import pyroem
from pyroem.utils import checks
from tests.helpers import assert_same_mixture, make_blobs, run_python

X_LARGE = make_blobs(30_000, dtype=np.float32)[0]


def test_seed_determines_the_fit_and_preserves_the_global_rng_state(optimizer):
    x, fits = make_blobs()[0], []
    for seed in (1, 2):
        pyro.set_rng_seed(seed)
        expected_state = torch.get_rng_state()
        fits.append(pyroem.fit(x, 4, optimizer, seed=5))
        torch.testing.assert_close(torch.get_rng_state(), expected_state, rtol=0, atol=0)
    torch.testing.assert_close(fits[0].history, fits[1].history, rtol=0, atol=0)


def test_fit_without_a_seed_uses_the_global_torch_generator():
    def draw_initial_means(seed):
        torch.manual_seed(seed)
        return pyroem.fit(X_LARGE, 3, pyroem.EM(0, 0), start="random").mixture.means.tolist()

    assert draw_initial_means(1) == draw_initial_means(1)
    assert draw_initial_means(1) != draw_initial_means(2)


@pytest.mark.parametrize("optimizer", [pyroem.EM(), pyroem.GradientMAP(), pyroem.GradientMAP(enumerate=True)], ids=repr)
def test_fit_inside_a_pyro_model_adds_no_sites_or_parameters(optimizer):
    def model():
        pyro.param("means", torch.ones(1))
        return [pyroem.fit(make_blobs()[0], k, optimizer, seed=0) for k in (2, 3)]

    trace = pyro.poutine.trace(pyro.poutine.scale(model, 0.1)).get_trace()
    assert set(trace.nodes) == {"_INPUT", "means", "_RETURN"}
    assert list(pyro.get_param_store().keys()) == ["means"]
    actual = trace.nodes["_RETURN"]["value"][1]
    expected = pyroem.fit(make_blobs()[0], 3, optimizer, seed=0)
    torch.testing.assert_close(actual.history, expected.history, rtol=0, atol=0)


class ShrinkageModel(pyroem.MixtureModel):
    def sample_parameters(self, x):
        weights, means, variances = super().sample_parameters(x)
        variances.clamp_(min=0.1)
        with pyro.plate("components", self.components):
            if pyro.poutine.get_mask() is not False:
                pyro.factor("shrinkage", -pyro.subsample(means, event_dim=1).square().sum(-1))
        return weights, means, variances


@pytest.mark.parametrize("use_enumeration", [False, True])
def test_fit_ignores_enclosing_plates_and_masks(use_enumeration):
    def run_fit():
        optimizer = pyroem.GradientMAP(max_iter=5, tol=0, enumerate=use_enumeration)
        return pyroem.fit(make_blobs(200)[0], ShrinkageModel(3), optimizer, seed=0)

    with pyro.plate("outer", 5, subsample_size=2), pyro.poutine.mask(mask=False):
        actual = run_fit()
    torch.testing.assert_close(actual.history, run_fit().history, rtol=0, atol=0)
    assert actual.history[-1].item() == pytest.approx(actual.log_likelihood - actual.mixture.means.square().sum())


def test_fit_between_enumerated_sites_preserves_their_enumeration_dimensions():
    def model():
        first = pyro.sample("first", pyro.distributions.Bernoulli(0.5), infer={"enumerate": "parallel"})
        pyroem.fit(make_blobs(50)[0], 2, pyroem.GradientMAP(max_iter=1, tol=0, enumerate=True), seed=0)
        return first, pyro.sample("second", pyro.distributions.Bernoulli(0.5), infer={"enumerate": "parallel"})

    assert [value.shape for value in pyro.poutine.enum(model, first_available_dim=-3)()] == [(2, 1, 1), (2, 1, 1, 1)]


def test_loss_releases_the_input_storage_after_backward():
    x = torch.randn(500, 4)
    storage_reference = weakref.ref(x.untyped_storage())
    loss = pyroem.nn.Mixture(3, 4)(x).mean()
    loss.backward()
    del x
    assert storage_reference() is None


def test_concurrent_fits_in_threads_match_sequential_fits(optimizer, threads):
    threads(2)
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda k: pyroem.fit(X_LARGE, k, optimizer, seed=0), [2, 3, 1] * 2))
    for fit in fits:
        assert_same_mixture(fit.mixture, pyroem.fit(X_LARGE, fit.model.components, optimizer, seed=0).mixture)


def fit_in_worker(optimizer):
    torch.set_num_threads(1)
    return pyroem.fit(X_LARGE, 3, optimizer, seed=0).log_likelihood.item()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_fits_in_worker_processes_match_the_parent_process(method, threads):
    threads(2)
    expected = pyroem.fit(X_LARGE, 3, seed=0).log_likelihood.item()
    with multiprocessing.get_context(method).Pool(1) as pool:
        actual = pool.map_async(fit_in_worker, [pyroem.EM(), pyroem.GradientMAP()]).get(120)
    assert actual == pytest.approx([expected] * 2)


@pytest.mark.parametrize("start", ["search", "spectral", "random"])
@pytest.mark.parametrize(("row_count", "dimension_count"), [(500, 40), (15_000, 40), (20_000, 130)])
def test_no_tensor_is_allocated_on_the_default_device(optimizer, start, row_count, dimension_count):
    x, labels = (torch.tensor(array) for array in make_blobs(row_count, 8 * np.eye(3, dimension_count)))
    x[::7, 1], labels[5:] = torch.nan, -1
    model = pyroem.MixtureModel(3, prior=pyroem.Prior(0, 0.01, 2, 1), fixed={"weights": {0: 0.3}})
    options = {"labels": labels, "missing": "marginalize", "sample_weight": torch.ones(row_count), "restarts": 2}
    with torch.device("meta"):
        fit = pyroem.fit(x, model, optimizer, start=start, **options)
        results = fit.predict(x), fit.impute(x), fit.mixture.sample((3,)), fit.bic, fit.history
    assert {result.device.type for result in results} == {"cpu"}


def test_small_fit_imports_no_compiler_or_plotting_library():
    code = """
        import sys, torch, pyroem
        x = torch.randn(3000, 4) + 8 * torch.randint(4, (3000, 1))
        pyroem.fit(x, 4, restarts=3).predict(x)
        print(*sorted({"numba", "triton", "matplotlib", "sklearn"} & sys.modules.keys()))
    """
    assert run_python(code).strip() == ""


def test_fit_runs_without_a_writable_cache_directory(tmp_path):
    # A regular file at each cache path prevents creating the directory. Permission bits would not apply to root.
    package_directory = shutil.copytree(
        Path(pyroem.__file__).parent, tmp_path / "pyroem", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in (package_directory / "kernels" / "numba" / "__pycache__", tmp_path / "home"):
        path.touch()
    environment = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    code = "import torch, pyroem; print(pyroem.__file__, pyroem.fit(torch.randn(50_000, 2), 1).status)"
    output = run_python(code, cwd=tmp_path, env=environment | {"HOME": str(tmp_path / "home")})
    assert output.split() == [str(package_directory / "__init__.py"), "converged"]


def measure_peak_overhead_mb(setup_code):
    """Return the peak RSS increase in `run_workload(x)`, minus its result size. `setup_code` defines both names."""
    code = """
        def read_status_mb(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
        open("/proc/self/clear_refs", "w").write("5")
        baseline_mb = read_status_mb("VmRSS")
        result = run_workload(x)
        print(read_status_mb("VmHWM") - baseline_mb - result.nbytes / 1e6)
    """
    preamble = "import re, torch, pyroem; torch.manual_seed(0)"
    return float(run_python(preamble + textwrap.dedent(setup_code) + textwrap.dedent(code)))


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@needs_linux
@pytest.mark.parametrize("dtype_name", ["float32", "float16"])
def test_memory_does_not_grow_with_the_row_count(dtype_name):
    setup_code = f"""
        def run_workload(x):
            pyroem.fit(x, 4, pyroem.GradientMAP(max_iter=2, tol=0))
            return pyroem.fit(x, 4).predict(x)
        x = torch.empty(14_000_000, 8, dtype=torch.{dtype_name}).normal_()
        x.view(-1, 4, 8).add_(9 * torch.arange(4)[:, None])
        run_workload(x[:50_000])
    """
    assert measure_peak_overhead_mb(setup_code) < 100


@needs_linux
def test_memory_is_bounded_with_thousands_of_components():
    setup_code = """
        def run_workload(x):
            return pyroem.fit(x, len(x) // 20, pyroem.EM(1, 0)).history
        x = 30 * torch.randn(2000, 16).repeat(20, 1) + torch.randn(40_000, 16)
        pyroem.fit(x, 2, pyroem.EM(1, 0))
    """
    assert measure_peak_overhead_mb(setup_code) < 100


@needs_linux
def test_memory_is_bounded_with_a_large_batch_size():
    setup_code = """
        def run_workload(x):
            return pyroem.fit(x, 2, start="kmeans++", batched=True).history
        x = torch.randn(100_000, 50, 2).add_(9 * (torch.arange(50) % 2)[:, None])
        run_workload(x[:1000])
    """
    assert measure_peak_overhead_mb(setup_code) < 100


@needs_linux
def test_memory_is_bounded_with_wide_rows():
    setup_code = """
        def run_workload(x):
            return pyroem.fit(x, 4).predict(x)
        x = torch.randn(2000, 10_000)
        x.view(-1, 4, 10_000).add_(torch.randn(4, 10_000))
        run_workload(x[:, :500])
    """
    assert measure_peak_overhead_mb(setup_code) < 100


def test_threads_never_overlap_in_catch_warnings(monkeypatch):
    """It swaps the filters of the whole process, so overlapping calls leave them changed. pandas uses it to read."""
    frame = pytest.importorskip("pandas").DataFrame(make_blobs(100)[0])  # pandas' arrays are read-only

    def run_calls():
        fit = pyroem.fit(frame, 3, seed=0)
        fit.predict(frame)
        pyroem.bootstrap(frame, fit, 5, seed=0)
        pyroem.compare(frame, 3, [pyroem.EM()], seed=0)
        pyroem.likelihood_ratio_test(frame, 1, replicates=3, seed=0)

    def record_caller(context):
        if not checks.WARNING_FILTER_LOCK._is_owned():
            unlocked_callers.append(sys._getframe(1).f_code)
        return enter(context)

    run_calls()  # imports and Numba's compiler use `catch_warnings` once
    unlocked_callers, enter = [], warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", record_caller)
    run_calls()
    assert unlocked_callers == []


def test_threads_leave_the_warning_filters_unchanged():
    frame = pytest.importorskip("pandas").DataFrame(X_LARGE)
    fit = pyroem.fit(frame, 3, seed=0)
    fit.predict(frame)
    expected = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit.predict, [frame] * 200))
    assert warnings.filters == expected
