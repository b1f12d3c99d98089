"""Each move alone escapes a local optimum that EM stays in, and the driver keeps only what scores higher."""

import numpy as np
import pytest
import torch

import pyroem
from pyroem.core import Parameters
from pyroem.data import open_source
from pyroem.optimizers import loop
from pyroem.problems import MixtureProblem, VariationalProblem
from pyroem.search import SearchConfig, SearchContext
from pyroem.search.driver import Move, Proposals, converge, run_search
from pyroem.search.moves import Exchange, Insertion, LocalSplitMerge, RandomSwap, SplitMerge
from pyroem.search.moves.pruning import Pruning, run_coarse_em
from pyroem.search.moves.rare import RareInsertion, RareSplit
from pyroem.search.moves.reinitialization import reinitialize_collapsed
from pyroem.search.moves.resize import resize
from pyroem.utils import batches
from pyroem.utils.arrays import disable_autograd_and_autocast
from tests import helpers
from tests.helpers import make_blobs

CONFIG = SearchConfig()


@pytest.fixture(autouse=True)
def _numerical_settings_of_a_fit():
    with disable_autograd_and_autocast(torch.device("cpu")):
        yield


def make_parameters(means):
    means = np.asarray(means, float)[None]
    return Parameters(np.full(means.shape[:2], 1 / means.shape[1]), means, np.ones(means.shape[:2]))


def converge_from(x, means):
    """Return the problem on `x`, and the optimum that EM reaches from `means`."""
    problem = MixtureProblem.from_source(pyroem.MixtureModel(len(means)), open_source(x))
    return problem, converge(problem, make_parameters(means), CONFIG)


def make_context():
    return SearchContext(CONFIG, np.random.default_rng(0))


def count_missed_means(solution, true_means, tolerance):
    distances = np.linalg.norm(np.asarray(true_means)[:, None] - solution.parameters.means[0], axis=-1)
    return (distances.min(1) > tolerance).sum()


def assert_move_finds_means(move, x, initial_means, true_means, tolerance=0.5):
    problem, local_optimum = converge_from(x, initial_means)
    assert count_missed_means(local_optimum, true_means, tolerance) > 0
    solution = run_search(problem, local_optimum, [move], make_context())
    assert count_missed_means(solution, true_means, tolerance) == 0


@pytest.mark.parametrize("move_type", [SplitMerge, Exchange, RandomSwap])
def test_a_redundant_component_moves_to_a_merged_pair(move_type):
    means = [[0, 0], [30, 0], [30, 8]]
    assert_move_finds_means(move_type(), make_blobs(1500, means)[0], [[-1, 0], [1, 0], [30, 4]], means)


@pytest.mark.parametrize(
    "move", [Insertion(), RareInsertion(min_gain=10), Exchange()], ids=lambda move: type(move).__name__
)
def test_an_insertion_finds_a_narrow_cluster_inside_a_broad_one(move):
    x = np.r_[make_blobs(4000, [[0, 0], [20, 0]])[0], make_blobs(100, [[21, 1]], 0.05)[0]]
    assert_move_finds_means(move, x, [[-1, 0], [1, 0], [20, 0]], [[0, 0], [20, 0], [21, 1]], 0.2)


def test_an_exchange_gives_each_dataset_of_a_batch_its_own_move():
    all_means = np.array([[[0, 0], [30, 0], [30, 8]], [[0, 0], [0, 8], [30, 0]]])
    x = np.stack([make_blobs(1500, means)[0] for means in all_means])
    problem = MixtureProblem.from_source(pyroem.MixtureModel(3), open_source(x, batched=True))
    starts = [make_parameters([[-1, 0], [1, 0], [30, 4]]), make_parameters([[0, 4], [29, 0], [31, 0]])]
    solution = run_search(problem, converge(problem, batches.concatenate(starts), CONFIG), [Exchange()], make_context())
    assert [count_missed_means(batches.take(solution, [i]), all_means[i], 0.5) for i in range(2)] == [0, 0]


def test_a_rare_split_separates_two_rare_clusters():
    rare_means = [[40, 0], [40, 12]]
    x = np.r_[make_blobs(5000, [[0, 0]])[0], make_blobs(60, rare_means)[0]]
    assert_move_finds_means(RareSplit(min_gain=10), x, [[-1, 0], [1, 0], [40, 6]], [[0, 0], *rare_means], 0.7)


def test_local_moves_repair_several_defects_in_the_sparse_regime():
    means = 20.0 * np.mgrid[:13, :12].reshape(2, -1).T
    initial_means = means.copy()
    initial_means[[0, 40, 80]] = means[[20, 60, 100]] + 0.5
    assert_move_finds_means(LocalSplitMerge(), make_blobs(15_600, means)[0], initial_means, means, 1)


@pytest.mark.parametrize(("separation", "expected"), [(2, True), (10, False)])
def test_random_swaps_apply_only_to_overlapping_clusters(separation, expected):
    means = [[0, 0], [separation, 0], [0, 30]]
    assert RandomSwap().select_datasets(*converge_from(make_blobs(3000, means)[0], means), CONFIG).tolist() == [
        expected
    ]


@pytest.mark.parametrize("initial_means", [[[3, 3]], [[-1, 0], [1, 0], [10, 0], [0, 9], [0, 11]]])
def test_resize_reaches_the_true_clusters_from_either_side(initial_means):
    means = [[0, 0], [10, 0], [0, 10]]
    solution = resize(*converge_from(make_blobs(900, means)[0], initial_means), 3, make_context())
    assert solution.parameters.weights.shape == (1, 3)
    assert count_missed_means(solution, means, 0.3) == 0


class ScriptedMove(Move):
    """Proposes each of `all_means` in turn, and counts the proposals that the driver requests."""

    def __init__(self, *all_means):
        self.all_means, self.request_count = all_means, 0

    def propose(self, problem, current, context):
        for means in self.all_means:
            self.request_count += 1
            yield Proposals(make_parameters(means), min_gain=1.0)


TRUE_MEANS, POOR_MEANS = [[0, 0], [30, 0], [30, 8]], [[-1, 0], [1, 0], [30, 4]]
X = make_blobs(900, TRUE_MEANS)[0]


def test_the_driver_rejects_a_lower_score():
    problem, optimum = converge_from(X, TRUE_MEANS)
    solution = run_search(problem, optimum, [ScriptedMove(POOR_MEANS)], make_context())
    np.testing.assert_array_equal(solution.parameters.means, optimum.parameters.means)


def test_the_driver_repeats_a_move_until_it_makes_no_progress():
    move = ScriptedMove(TRUE_MEANS, POOR_MEANS)
    solution = run_search(*converge_from(X, POOR_MEANS), [move], make_context())
    assert move.request_count == 3  # one that is accepted, and then both in vain
    expected = helpers.compute_log_prob(X, *(field[0] for field in solution.parameters)).sum()
    np.testing.assert_allclose(solution.score, expected)
    assert count_missed_means(solution, TRUE_MEANS, 0.3) == 0


def test_the_driver_stops_at_the_attempt_limit():
    move = ScriptedMove(*[POOR_MEANS] * 10)
    run_search(*converge_from(X, TRUE_MEANS), [move], make_context(), max_attempt_count=4)
    assert move.request_count == 4


def test_a_collapsed_component_is_reinitialized_on_a_missed_cluster():
    means = [[0, 0], [9, 0], [0, 9]]
    x = make_blobs(600, means)[0]
    problem = MixtureProblem.from_source(pyroem.MixtureModel(3), open_source(x))
    start = make_parameters([[4.5, 0], [0, 9], x[0]])._replace(variances=np.array([[10, 1, 1e-12]]))
    collapsed = loop.solve(pyroem.EM(), problem, start)
    assert collapsed.diagnosis.is_collapsed.tolist() == [[False, False, True]]
    solution = reinitialize_collapsed(problem, collapsed, pyroem.EM(), make_context())
    assert solution.diagnosis.is_collapsed.sum() == 0
    assert count_missed_means(solution, means, 0.5) == 0


def test_pruning_removes_the_components_that_share_a_cluster():
    means = [[0, 0], [9, 0], [0, 9]]
    x = make_blobs(900, means)[0]
    problem = VariationalProblem.from_source(pyroem.MixtureModel(9), open_source(x))
    problem = problem.with_prior(pyroem.Prior(x.mean(0), 0.01, 1, 1, concentration=0.1))
    start = make_parameters(np.repeat(means, 3, 0) + np.random.default_rng(0).normal(size=(9, 2)))
    solution = run_search(problem, run_coarse_em(problem, start), [Pruning()], make_context())
    assert solution.parameters.weights.shape == (1, 3)
    assert count_missed_means(solution, means, 0.5) == 0
