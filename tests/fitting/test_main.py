import pickle

import numpy as np
import pytest
import torch

import pyroem
from tests import helpers
from tests.helpers import assert_same_mixture, make_blobs


@pytest.mark.filterwarnings("ignore::pyroem.CollapseWarning")
def test_more_restarts_never_decrease_the_penalized_log_likelihood(optimizer):
    x = make_blobs(400, 12 * np.mgrid[:4, :4].reshape(2, -1).T)[0]
    fits = [pyroem.fit(x, 16, optimizer, start="random", restarts=count, seed=0) for count in (1, 2, 6)]
    scores = [round((fit.log_likelihood - fit.discount).item(), 6) for fit in fits]
    assert scores == sorted(scores)
    assert scores[0] < scores[-1]
    parameters = helpers.get_parameter_arrays(fits[-1].mixture)
    assert fits[-1].history[-1].item() == pytest.approx(helpers.compute_log_prob(x, *parameters).sum())
    assert fits[-1].predict(x).tolist() == helpers.compute_log_joint(x, *parameters).argmax(1).tolist()


@pytest.mark.parametrize("start", ["auto", "kmeans++", "spectral"])
def test_batched_fit_matches_separate_fits(optimizer, start, device):
    x = np.stack([10.0**seed * make_blobs(300, [[0, 0], [4 + seed, 0]], seed=seed)[0] for seed in range(6)])
    x = torch.tensor(x, device=device).view(2, 3, 300, 2)
    fit = pyroem.fit(x, 2, optimizer, start=start, batched=True, restarts=2)
    assert fit.status == [["converged"] * 3] * 2
    assert fit.converged.shape == fit.bic.shape == fit.history.shape[:2] == fit.mixture.batch_shape == (2, 3)
    for index in np.ndindex(2, 3):
        expected_fit = pyroem.fit(x[index], 2, optimizer)
        actual_mixture = pyroem.SphericalMixture(
            fit.mixture.weights[index], fit.mixture.means[index], fit.mixture.variances[index]
        )
        assert_same_mixture(actual_mixture, expected_fit.mixture, 1e-3)
        torch.testing.assert_close(fit.log_prob(x)[index], actual_mixture.log_prob(x[index]))
        assert fit.history[index][-1].item() == pytest.approx(expected_fit.log_likelihood.item())


def test_batched_fit_reports_a_status_per_dataset():
    x = np.stack([make_blobs(300, [[0], [30]])[0], make_blobs(300, [[0], [2]])[0], np.ones((300, 1))])
    with pytest.warns((pyroem.ConvergenceWarning, pyroem.CollapseWarning), match="1 of 3 fits"):
        fit = pyroem.fit(x, 2, pyroem.EM(max_iter=5), start="kmeans++", batched=True)
    assert fit.status == ["converged", "max_iter", "converged"]
    assert fit.collapsed.any(-1).tolist() == [False, False, True]
    assert "2 converged, 1 max_iter" in repr(fit)


def test_batch_of_subsampled_datasets_recovers_the_variances():
    x = np.stack([make_blobs(30_000, seed=seed, dtype=np.float32)[0] + 100 * seed for seed in range(3)])
    fit = pyroem.fit(x, 3, batched=True)
    np.testing.assert_allclose(fit.mixture.variances, 1, atol=0.05)


def test_variance_at_min_variance_is_not_reported_as_collapsed(optimizer):
    fit = pyroem.fit(make_blobs(scales=[0.1, 1, 1.5])[0], pyroem.MixtureModel(3, min_variance=0.5), optimizer)
    assert fit.mixture.variances.min() == 0.5
    assert not fit.collapsed.any()


def test_unpickled_fit_has_a_summary_repr():
    x = make_blobs()[0]
    fit = pickle.loads(pickle.dumps(pyroem.fit(x, pyroem.MixtureModel(3, prior=pyroem.Prior.from_data(x, 3)))))
    assert "3 components on 600 rows of D=2: converged" in repr(fit)
    assert f"{fit.log_prob(x).sum():,.2f}" in repr(fit)


def test_progress_bar_is_shown_only_on_request(capsys):
    pyroem.fit(make_blobs()[0], 3)
    assert capsys.readouterr().err == ""
    pyroem.fit(make_blobs()[0], 3, progress=True)
    assert "Fitting" in capsys.readouterr().err


def test_keyboard_interrupt_carries_the_last_accepted_mixture(optimizer):
    x, mixtures = make_blobs(600, [[0], [2]])[0], []

    def interrupt_at_step_three(step):
        mixtures.append(step.mixture)
        if step.index == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as exception_info:
        pyroem.fit(x, 2, optimizer, callback=interrupt_at_step_three)
    assert_same_mixture(exception_info.value.mixture, mixtures[-1], 0)


def test_numpy_error_state_applies_only_to_the_callback(optimizer):
    x, underflow_modes = make_blobs()[0] * 1e3, []
    with np.errstate(all="raise"):
        fit = pyroem.fit(x, 3, optimizer, callback=lambda _: underflow_modes.append(np.geterr()["under"]))
    assert fit.converged
    assert set(underflow_modes) == {"raise"}


def test_column_major_initial_means_give_the_same_fit(optimizer):
    x, means = make_blobs()[0], torch.tensor([[1.0, 6, 1], [1, 1, 6]]).double().T
    original_means = means.clone()
    actual = pyroem.fit(x, 3, optimizer, start=helpers.make_mixture(means))
    expected = pyroem.fit(x, 3, optimizer, start=helpers.make_mixture(means.contiguous()))
    torch.testing.assert_close(actual.history, expected.history)
    assert actual.mixture.means.is_contiguous()
    torch.testing.assert_close(means, original_means, rtol=0, atol=0)
