import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import pyroem
from pyroem import analysis, plot
from tests.helpers import make_blobs

pd = pytest.importorskip("pandas")

X = make_blobs()[0]


@pytest.fixture
def ax(monkeypatch):
    monkeypatch.setattr(plt, "show", pytest.fail)
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    plt.close("all")


def test_circles_have_radius_two_sigma(ax):
    frame = pd.DataFrame(X, columns=["a", "b"])
    fit = pyroem.fit(frame, 3)
    assert plot.mixture(fit, frame, ax) is ax
    actual = [[*circle.center, circle.radius] for circle in ax.patches]
    np.testing.assert_allclose(actual, np.c_[fit.mixture.means, 2 * fit.mixture.variances.sqrt()])
    assert ax.get_xlabel() == "a"


def test_one_dimensional_density_integrates_to_one(ax):
    grid, density = plot.mixture(pyroem.fit(X[:, 0], 2).mixture, X[:, 0], ax).lines[-1].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)


def test_curves_plot_the_objective_per_row_against_passes(ax):
    result = pyroem.compare(X, 3)
    for line, run in zip(result.plot(ax).lines, result.values(), strict=True):
        np.testing.assert_allclose(line.get_data(), [run.passes, run.fit.history / len(X)])


def test_selection_marks_the_best_component_count(ax):
    assert pyroem.select(X, range(1, 6), tied_variance="both").plot(ax).lines[-1].get_xdata() == [3]


@pytest.mark.parametrize("show", ["outcome", "steps"])
def test_convergence_map_has_the_first_mean_on_the_x_axis(ax, show):
    result = analysis.convergence_map(analysis.Setting(dims=1, sigma_ratio=2).truth(), grid=7)
    actual = plot.convergence_map(result, ax, show=show).collections[0].get_array()
    np.testing.assert_array_equal(actual, getattr(result, show).T)


def test_trend_plots_the_mean_over_trials(ax):
    results = analysis.vary(analysis.subspace, analysis.Setting(trials=3), "dims", [5, 20])
    actual = list(plot.trend(results, "distance in σ", ax).lines[0].get_ydata())
    assert actual == [findings.mean("distance in σ") for findings in results.values()]


def test_default_dims_are_the_columns_in_which_the_means_vary_most(ax):
    frame = pd.DataFrame(np.c_[np.random.default_rng(0).normal(size=len(X)), X], columns=["noise", "a", "b"])
    fit = pyroem.fit(frame, 3)
    assert plot.mixture(fit, frame, ax).get_xlabel() == "a"
    assert plot.mixture(fit, frame, ax, dims=("noise", 2)).get_xlabel() == "noise"
    assert plot.mixture(fit, frame[["b", "a", "noise"]], ax).get_xlabel() == "b"
    np.testing.assert_allclose([circle.center for circle in ax.patches[-3:]], fit.mixture.means[:, [2, 1]])
    with pytest.raises(ValueError, match="columns"):
        plot.mixture(fit, frame[["b", "a"]], ax)


@pytest.mark.parametrize("dims", [1, 2])
def test_an_animation_has_a_frame_for_each_step(dims, tmp_path):
    x = make_blobs(200)[0][:, :dims]
    ax = plt.subplots()[1]
    animation = pyroem.plot.animate_fit(x, 2, pyroem.EM(3, 0), ax, seed=0)
    animation.save(tmp_path / "fit.gif", writer="pillow", dpi=40)
    expected = pyroem.fit(x, 2, pyroem.EM(3, 0), start="random", seed=0).history[-1]
    with Image.open(tmp_path / "fit.gif") as image:
        assert image.n_frames == 4
    assert ax.get_title() == f"step 3: objective {expected:,.1f}"


def test_an_optimizer_has_one_color_in_every_plot():
    fit = pyroem.fit(make_blobs(200)[0], 3, seed=0)
    first, second = (pyroem.plot.curves(dict.fromkeys(names, fit)).lines for names in (["EM", "a"], ["b", "c", "EM"]))
    assert first[0].get_color() == second[2].get_color()
    assert len({line.get_color() for line in second}) == 3
