"""Fits of many components: the tree, sparse EM and the local search, against NumPy and the truth."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem import MixtureModel, kernels
from pyroem.core import Parameters
from pyroem.data import open_source
from pyroem.kernels.numba import shortlists
from pyroem.problems import MixtureProblem
from pyroem.search import sparse
from pyroem.search.moves import local
from pyroem.validation import validate
from tests import helpers
from tests.helpers import fit_and_assert_monotone, make_blobs

MEANS = np.random.default_rng(0).normal(0, 4, (150, 12))
X, LABELS = make_blobs(9000, MEANS, np.random.default_rng(1).uniform(0.6, 1.2, 150), dtype=np.float32)


def count_missed_means(fit, means=MEANS):
    return int((torch.cdist(torch.tensor(means), fit.mixture.means.double().cpu()).amin(1) > 1.5).sum())


@pytest.fixture
def _force_sparse_regime(monkeypatch):
    monkeypatch.setattr(kernels, "estimate_break_even_count", lambda dims: 1)
    monkeypatch.setattr(kernels, "_SMALL_ROW_COUNT", 0)
    monkeypatch.setattr(shortlists, "_MIN_ROW_COUNT", 0)
    monkeypatch.setattr(shortlists, "_MAX_SHORTLIST_FRACTION", 1)


@pytest.mark.usefixtures("_force_sparse_regime")
@pytest.mark.parametrize("reach", [shortlists._SHORTLIST_MARGIN, 2])
def test_the_validation_suite_passes_with_lists_however_short(dtype, reach, monkeypatch):
    monkeypatch.setattr(shortlists, "_SHORTLIST_MARGIN", reach)
    report = validate({"plain": pyroem.EM(tol=1e-8, accelerate=False), "sparse": pyroem.EM(tol=1e-8)}, dtype=dtype)
    assert report.passed, report


@pytest.mark.parametrize("tied", [False, True])
def test_the_default_fit_finds_every_cluster_and_its_history_is_exact(tied, device):
    seen = []
    fit = fit_and_assert_monotone(torch.tensor(X, device=device), MixtureModel(150, tied), seed=0, callback=seen.append)
    assert (count_missed_means(fit), fit.converged, fit.mixture.means.device) == (0, True, device)
    for step in seen:
        assert step.objective.item() == pytest.approx(
            helpers.compute_log_prob(X, *helpers.get_parameter_arrays(step.mixture)).sum(), rel=1e-6
        )


@pytest.mark.parametrize("dims", [2, 30])
def test_sparse_em_ends_where_textbook_em_has_little_left(dims):
    x = np.tanh(np.random.default_rng(0).normal(size=(10_000, 2)) @ np.eye(2, dims) + 0.01 * np.arange(dims))
    x += np.random.default_rng(1).normal(0, 0.02, x.shape)
    fit = fit_and_assert_monotone(x, MixtureModel(130, tied_variance=True), seed=0)
    refined = fit.mixture
    for _ in range(5):
        refined = pyroem.m_step(pyroem.e_step(x, refined), fit.model)
    gain = pyroem.e_step(x, refined).log_likelihood - fit.log_likelihood
    assert -1e-6 < gain < 0.02**2 / 2 * fit.free_parameters


@pytest.mark.parametrize(
    "options",
    [
        {"x": np.array_split(X, 3)},
        {"x": X.astype(np.float16)},
        {"x": np.where(np.random.default_rng(0).random(X.shape) < 0.02, np.nan, X), "missing": "marginalize"},
        {"sample_weight": np.arange(9000) % 3},
        {"labels": np.where(np.arange(9000) < 20, LABELS, -1)},
        {"model": MixtureModel(150, prior=pyroem.Prior(0, 0.01, 2, 1), fixed={"means": {7: MEANS[7]}})},
        {"optimizer": pyroem.GradientMAP(), "start": "search"},
        {"restarts": 2},
    ],
    ids=["stream", "half", "gaps", "weights", "labels", "prior and fixed", "gradient", "restarts"],
)
def test_it_combines_with(options):
    assert count_missed_means(fit_and_assert_monotone(**{"x": X, "model": 150, "seed": 0} | options)) == 0


@pytest.mark.parametrize("start", ["auto", "tree", "kmeans++"])
def test_far_rows_go_to_a_background(start):
    x = np.r_[X, np.full((1, 12), -999), np.full((1, 12), 5000)].astype(np.float32)
    fit = pyroem.fit(x, MixtureModel(150, tied_variance=True), start=start, seed=0)
    assert fit.outliers(x).nonzero().flatten().tolist() == [9000, 9001]


def test_far_rows_cost_the_search_no_cluster():
    x = np.r_[X, np.full((1, 12), -999), np.full((1, 12), 5000)].astype(np.float32)
    assert count_missed_means(pyroem.fit(x, MixtureModel(150, tied_variance=True), seed=0)) == 0


def test_a_point_mass_a_rare_cluster_and_repeats():
    rare = make_blobs(12, np.full((1, 12), 20.0))[0]
    x = np.r_[X, np.zeros((400, 12)), rare, X[:300].repeat(3, 0)].astype(np.float32)
    fit = fit_and_assert_monotone(x, 152, seed=0)
    assert count_missed_means(fit, np.r_[MEANS, np.zeros((1, 12)), rare.mean(0, keepdims=True)]) == 0


def test_fewer_distinct_rows_than_components_is_a_collapse_and_no_error():
    with pytest.warns(pyroem.CollapseWarning):
        fit = pyroem.fit(X[:100].repeat(100, 0), 150, seed=0)
    assert fit.log_prob(X[:100]).isfinite().all()


def test_units_do_not_matter():
    fits = [pyroem.fit(X * unit, 150, start="tree", seed=0) for unit in (1, 2**-20)]
    torch.testing.assert_close(fits[1].mixture.means * 2**20, fits[0].mixture.means, atol=1e-3, rtol=0)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("components", [1, 3])
def test_the_tree_serves_few_components_too(components, batched, device):
    x = torch.tensor(make_blobs(600)[0], device=device)
    x = x.view(2, 300, 2) if batched else x
    fit, expected = (pyroem.fit(x, components, start=start, batched=batched, seed=0) for start in ("tree", "auto"))
    torch.testing.assert_close(fit.log_likelihood, expected.log_likelihood)


def test_the_trees_leaves_are_a_partition_of_the_rows():
    weights, means, variances = helpers.get_parameter_arrays(
        pyroem.fit(X, MixtureModel(150, True), pyroem.EM(0, 0), start="tree").mixture
    )
    np.testing.assert_allclose(weights * 9000, (weights * 9000).round(), atol=1e-2)
    np.testing.assert_allclose(weights @ means, X.mean(0), atol=1e-4)
    assert weights @ (variances + np.square(means - X.mean(0)).mean(-1)) == pytest.approx(X.var(0).mean(), rel=0.01)


@pytest.mark.parametrize("tied", [False, True])
def test_in_many_dimensions_the_annealed_tree_is_as_good_as_k_means(tied):
    rng = np.random.default_rng(0)
    x = np.tanh(rng.normal(size=(12_000, 8)) @ rng.normal(0, 0.35, (8, 128))).astype(np.float32)
    means = pyroem.fit(x, MixtureModel(128, tied), pyroem.EM(0, 0), start="tree", seed=0).mixture.means
    error = torch.cdist(torch.tensor(x), means).amin(1).square().sum()
    cluster = pytest.importorskip("sklearn.cluster")
    assert error < 1.03 * cluster.KMeans(128, random_state=0).fit(x).inertia_


def test_a_sparse_pass_reads_every_row_where_only_some_lists_are_long():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(3000, 12)), X + 100]
    means = np.r_[rng.normal(0, 0.1, (150, 12)), MEANS + 100]
    mixture = Parameters(np.full((1, 300), 1 / 300), means[None], np.ones((1, 300)))
    data = MixtureProblem.from_source(MixtureModel(300), open_source(x)).data
    exact = [data.compute_statistics(mixture) for _ in range(2)][-1]
    np.testing.assert_allclose(
        data.compute_sparse_statistics(mixture, np.ones(300, bool)).counts, exact.counts, rtol=1e-4
    )


def test_far_more_components_than_the_data_support_converge_with_none_collapsed():
    fit = fit_and_assert_monotone(np.random.default_rng(0).uniform(size=(20_000, 2)), 130, seed=0)
    assert fit.converged
    assert not fit.collapsed.any()


def test_a_move_frees_collapsed_components_before_those_that_are_only_never_the_likeliest():
    means = np.r_[MEANS[:3], MEANS]  # the first three are lighter twins
    weights = np.r_[np.full(3, 0.1), np.ones(150)]
    mixture = Parameters(weights[None] / weights.sum(), means[None], np.ones((1, 153)))
    problem, collapsed = MixtureProblem.from_source(MixtureModel(153), open_source(X)), np.arange(153)[None] == 100
    with np.errstate(all="ignore"):
        moved, count = local.move_locally(problem, mixture, collapsed, 1, False, np.random.default_rng(0))
    assert count == 1
    assert np.linalg.norm(moved.means[0, 100] - means[100]) > 3


def test_the_search_shows_progress_and_can_be_interrupted(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(local, "move_locally", interrupt)
    with pytest.raises(pyroem.Interrupted) as stop:
        pyroem.fit(X, 150, progress=True)
    assert stop.value.mixture.means.shape == (150, 12)
    assert "searching" in capsys.readouterr().err


def test_a_search_on_a_sample_still_meets_a_far_row_and_a_rare_cluster(monkeypatch, device):
    monkeypatch.setattr(sparse, "_MAX_IN_PLACE_ROW_COUNT", 0)
    rare = make_blobs(12, np.full((1, 12), 20.0))[0]
    x = torch.tensor(
        np.r_[make_blobs(40_000, MEANS)[0], rare, np.full((1, 12), -999)], dtype=torch.float32, device=device
    )
    fit = pyroem.fit(x, 151, seed=0)
    assert count_missed_means(fit, np.r_[MEANS, rare.mean(0, keepdims=True)]) == 0
    assert fit.outliers(x).nonzero().flatten().tolist() == [len(x) - 1]


@pytest.mark.parametrize("start", ["auto", "tree"])
@pytest.mark.parametrize("case", ["far rows", "point mass", "repeats", "rounded", "gaps", "weights", "tiny units"])
def test_annealing_on_real_data(case, start):
    rng, options, unit = np.random.default_rng(0), {}, 2**-20 if case == "tiny units" else 1
    means = rng.normal(0, 2, (130, 48))
    x = make_blobs(6000, means, rng.uniform(0.2, 1.2, 130), dtype=np.float32)[0]
    if case == "far rows":
        x[:2] = [[-999], [1e6]]
    elif case == "point mass":
        x[:500], means = 0, np.r_[means, np.zeros((1, 48))]
    elif case == "repeats":
        x = np.r_[x, x[:300].repeat(4, 0)]
    elif case == "rounded":
        x = x.round()
    elif case == "gaps":
        x[rng.random(x.shape) < 0.02], options = np.nan, {"missing": "marginalize"}
    elif case == "weights":
        options = {"sample_weight": np.arange(6000) % 4}
    restarts = 6 if start == "tree" else 1  # one tree misses from 7 to 33 of the means, depending on its seed
    fit = fit_and_assert_monotone(x * unit, len(means), start=start, restarts=restarts, seed=0, **options)
    distances = torch.cdist(torch.tensor(means), fit.mixture.means.double() / unit).amin(1)
    assert (distances > 3).sum() <= (0 if start == "auto" else 20)  # the true means are about 20 apart
    outliers = fit.outliers(x * unit).nonzero().flatten().tolist()
    assert outliers == ([0, 1] if case == "far rows" else [])
