"""Distributed fits in three processes on loopback. They run every case once, and each test reads one result."""

import datetime
import multiprocessing
import os
import pickle
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as distributed

import pyroem
from pyroem.data import streams
from tests.helpers import assert_same_mixture, make_blobs, make_mixture

MEANS = [[0, 0], [5, 0], [0, 5], [5, 5]]
INITIAL_MIXTURE = make_mixture(np.add(MEANS, 1))
TIMEOUT_SECONDS = 60


def make_sorted_blobs(row_count):
    x, labels = make_blobs(row_count, MEANS)
    return x[labels.argsort()], np.sort(labels)


SMALL_DATA, LARGE_DATA = make_sorted_blobs(900), make_sorted_blobs(40_000)
OUTLIER_DATA = np.insert(LARGE_DATA[0], [10, 30_000], -999, 0), None
MANY_COMPONENT_DATA = make_blobs(30_000, np.random.default_rng(0).normal(0, 6, (130, 8)))
POINT_MASS_DATA = np.r_[SMALL_DATA[0], np.full((50, 2), 12.0)], None
FIT_CASES = {
    "em": (LARGE_DATA, {"start": INITIAL_MIXTURE}),
    "gradient": (LARGE_DATA, {"start": INITIAL_MIXTURE, "optimizer": pyroem.GradientMAP()}),
    "enumerated": (SMALL_DATA, {"start": INITIAL_MIXTURE, "optimizer": pyroem.GradientMAP(enumerate=True)}),
    "prior": (SMALL_DATA, {"start": INITIAL_MIXTURE, "model": pyroem.MixtureModel(4, prior=pyroem.Prior(0, 1, 2, 3))}),
    "small search": (SMALL_DATA, {"restarts": 2}),
    "large search": (LARGE_DATA, {}),
    "missing values, weights and labels": (LARGE_DATA, {"missing": "marginalize"}),
    "outliers": (OUTLIER_DATA, {}),
    "background": (OUTLIER_DATA, {"start": INITIAL_MIXTURE, "model": pyroem.MixtureModel(4, background=True)}),
    "many components": (MANY_COMPONENT_DATA, {"model": pyroem.MixtureModel(130, tied_variance=True)}),
    "variational": (
        LARGE_DATA,
        {"model": pyroem.MixtureModel(9, prior=pyroem.Prior(0, 1, 2, 3)), "optimizer": pyroem.VariationalEM()},
    ),
    "point mass": (POINT_MASS_DATA, {"model": 5}),
}


def make_fit_arguments(name, row_slice=slice(None)):
    (x, labels), options = FIT_CASES[name]
    arguments = {"x": x[row_slice], "model": 4, "seed": 0} | options
    if name == "missing values, weights and labels":
        row_indices = np.arange(len(x))
        arguments["x"] = np.where(row_indices[:, None] % 7 == [0, 1], np.nan, x)[row_slice]
        arguments["sample_weight"] = (row_indices % 3)[row_slice]
        arguments["labels"] = np.where(row_indices % 1000 == 1, labels, -1)[row_slice]
    return arguments


class ChangingStream:
    """Omits its first row from the sixth pass on."""

    pass_count = 0

    def __iter__(self):
        self.pass_count += 1
        return iter([SMALL_DATA[0][self.pass_count > 5 :]])


def run_worker(rank, output_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    streams.MAX_CACHED_BYTES = 0
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    distributed.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size=3, rank=rank)
    small_x, results = SMALL_DATA[0], {}

    def record_fit(name, **arguments):
        """Store the fit, or the exception that it raises, as `results[name]`."""
        try:
            results[name] = pyroem.fit(**{"model": 4} | arguments, group=distributed.group.WORLD)
        except Exception as error:
            results[name] = error

    def write_results():
        (output_directory / str(rank)).write_bytes(pickle.dumps(results))

    for name, ((x, _), _) in FIT_CASES.items():
        row_slices = [slice(len(x) // 10), slice(0), slice(len(x) // 10, None)]
        record_fit(name, **make_fit_arguments(name, row_slices[rank]))
    record_fit("stream", x=[[], np.array_split(small_x[:300], 4), small_x[300:]][rank], start=INITIAL_MIXTURE)
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as spy:
        record_fit("instrumented", x=small_x[rank::3], start=INITIAL_MIXTURE, optimizer=pyroem.EM(10, 0))
    results["all-reduce sizes"] = [call.args[0].numel() for call in spy.call_args_list]
    record_fit("nan", x=small_x * (np.nan if rank == 1 else 1))
    record_fit("text", x="rows" if rank == 2 else small_x)
    record_fit("different dimensions", x=small_x[:, : 1 + (rank > 0)])
    record_fit("different models", x=small_x, model=3 + (rank == 1))
    record_fit("changing stream", x=ChangingStream() if rank == 1 else small_x, start=INITIAL_MIXTURE)
    record_fit("no rows", x=small_x[:0])

    def exit_on_rank_two(step):
        if rank == 2 and step.index == 2:
            write_results()
            os._exit(1)

    start_time = time.monotonic()
    record_fit("rank exit", x=small_x, start=INITIAL_MIXTURE, callback=exit_on_rank_two)
    results["seconds until failure"] = time.monotonic() - start_time
    write_results()


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_worker, args=(rank, output_directory), daemon=True) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(4 * TIMEOUT_SECONDS)
    return [pickle.loads((output_directory / str(rank)).read_bytes()) for rank in range(3)]


@pytest.mark.parametrize("name", [*FIT_CASES, "stream"])
def test_every_rank_matches_the_single_process_fit(results_by_rank, name):
    if name == "stream":
        arguments = {"x": SMALL_DATA[0], "model": 4, "start": INITIAL_MIXTURE}
    else:
        arguments = make_fit_arguments(name)
    expected = pyroem.fit(**arguments)
    # From equal initial parameters, fits agree to rounding. The search samples other rows, and agrees to `tol`.
    tolerance = 1e-9 if "start" in arguments else 1e-4
    for results in results_by_rank:
        actual = results[name]
        assert isinstance(actual, pyroem.Fit), actual
        assert_same_mixture(actual.mixture, results_by_rank[0][name].mixture, 0)
        assert_same_mixture(actual.mixture, expected.mixture, tolerance)
        assert actual.bic.item() == pytest.approx(expected.bic.item(), rel=1e-8)


def test_each_pass_makes_one_small_all_reduce(results_by_rank):
    fit, all_reduce_sizes = results_by_rank[0]["instrumented"], results_by_rank[0]["all-reduce sizes"]
    assert len(all_reduce_sizes) <= fit.passes
    assert max(all_reduce_sizes) < 2 * fit.free_parameters


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nan", "On rank 1: x has NaN at row 0"),
        ("text", "On rank 2: x must hold real numbers"),
        ("different dimensions", "shards differ"),
        ("different models", "same model"),
        ("changing stream", "On rank 1: The stream changed"),
        ("no rows", "no rows"),
    ],
)
def test_invalid_input_on_one_rank_raises_on_all_ranks(results_by_rank, name, message):
    for results in results_by_rank:
        assert isinstance(results[name], ValueError | TypeError)
        assert message in str(results[name])


def test_exit_of_one_rank_raises_on_the_other_ranks(results_by_rank):
    for results in results_by_rank[:2]:
        assert isinstance(results["rank exit"], RuntimeError)
        assert results["seconds until failure"] < TIMEOUT_SECONDS + 10
