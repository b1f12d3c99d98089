"""Detection of a `DataLoader` that shuffles or drops rows, and of a stream that changes between passes."""

import pytest
import torch
from torch.utils import data

import pyroem
from tests.helpers import assert_same_mixture, make_blobs

X = torch.tensor(make_blobs(202)[0])
FIT = pyroem.fit(X, 3, seed=0)


class ShufflingDataset(data.IterableDataset):
    def __iter__(self):
        return iter(X[torch.randperm(len(X))])


class CustomBatchSampler:
    def __init__(self, indices, batch_stop=None):
        self.indices, self.batch_stop = indices, batch_stop

    def __iter__(self):
        return iter(self.indices.split(50)[: self.batch_stop])


SHUFFLING_LOADERS = {
    "shuffle": lambda: data.DataLoader(X, 50, shuffle=True),
    "subset": lambda: data.DataLoader(X, 50, sampler=data.SubsetRandomSampler(range(100))),
    "distributed": lambda: data.DataLoader(X, 50, sampler=data.DistributedSampler(X, 2, 0)),
    "batch sampler": lambda: data.DataLoader(X, batch_sampler=data.BatchSampler(data.RandomSampler(X), 50, False)),
    "batch sampler as sampler": lambda: data.DataLoader(
        X, None, sampler=data.BatchSampler(data.RandomSampler(X), 50, False)
    ),
    "custom batch sampler": lambda: data.DataLoader(X, batch_sampler=CustomBatchSampler(torch.randperm(len(X)))),
    "collate_fn": lambda: data.DataLoader(X, 50, collate_fn=lambda rows: torch.stack(rows)[torch.randperm(len(rows))]),
    "iterable": lambda: data.DataLoader(ShufflingDataset(), 50),
}


@pytest.mark.parametrize("name", SHUFFLING_LOADERS)
def test_shuffling_loader_raises_in_per_row_methods_and_warns_in_log_prob(name):
    for method in (FIT.predict, FIT.responsibilities, FIT.outliers, FIT.impute):
        with pytest.raises(ValueError, match="cannot be matched to rows"):
            method(SHUFFLING_LOADERS[name]())
    with pytest.warns(UserWarning, match="sum and mean of the results are unaffected"):
        actual = FIT.log_prob(SHUFFLING_LOADERS[name]())
    expected = FIT.log_prob(X)
    assert set(actual.float().tolist()) <= set(expected.float().tolist())


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"batch_size": 50, "sampler": data.DistributedSampler(X, 2, 1, shuffle=False)}, slice(1, None, 2)),
        ({"batch_size": 50, "sampler": range(200)}, slice(200)),
        ({"batch_size": 2, "sampler": [9, 3, 5]}, [9, 3, 5]),
        ({"batch_size": 50, "in_order": False}, slice(None)),
        ({"batch_size": 50, "collate_fn": torch.stack}, slice(None)),
        ({"batch_size": 101, "drop_last": True}, slice(None)),
        ({"batch_sampler": CustomBatchSampler(torch.arange(len(X)))}, slice(None)),
    ],
)
def test_loader_with_a_known_order_is_scored(options, expected_indices):
    actual = FIT.predict(data.DataLoader(X, **options))
    torch.testing.assert_close(actual, FIT.predict(X[expected_indices]), rtol=0, atol=0)


def test_fit_accepts_a_shuffling_loader():
    assert_same_mixture(pyroem.fit(SHUFFLING_LOADERS["iterable"](), 3, seed=0).mixture, FIT.mixture, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": data.BatchSampler(data.SequentialSampler(X), 50, True)},
        {"batch_sampler": data.BatchSampler(range(120), 50, True)},
        {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(X), 50, True)},
        {"batch_sampler": CustomBatchSampler(torch.arange(len(X)), -1)},
        {"batch_size": 500, "drop_last": True},
    ],
)
def test_fit_rejects_a_loader_that_drops_rows(options):
    with pytest.raises(ValueError, match="drops its last"):
        pyroem.fit(data.DataLoader(X, **options), 3)


@pytest.mark.parametrize(
    "permute_values",
    [
        lambda x, weights: (x.flip(1), weights),
        lambda x, weights: (torch.stack([x[:, 0].roll(1), x[:, 1]], 1), weights),
        lambda x, weights: (x, weights.roll(1)),
    ],
    ids=["columns swapped", "one column shifted", "weights shifted"],
)
def test_fit_rejects_a_stream_that_permutes_values_between_passes(permute_values):
    class ChangingStream:
        fields = X, 1.0 + torch.arange(len(X)) % 3

        def __iter__(self):
            self.fields = permute_values(*self.fields)
            return iter([{"x": self.fields[0], "sample_weight": self.fields[1]}])

    with pytest.raises(ValueError, match="The stream changed"):
        pyroem.fit(ChangingStream(), 3)


class WorkerDataset(data.IterableDataset):
    def __init__(self, is_sharded):
        self.is_sharded = is_sharded

    def __iter__(self):
        return iter(X.split(101)[data.get_worker_info().id] if self.is_sharded else X)


# Forked workers start at once, and these use no threads.
WORKER_OPTIONS = {"batch_size": 101, "num_workers": 2, "multiprocessing_context": "fork"}
allows_workers = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


@allows_workers
@pytest.mark.parametrize("dataset", [X, WorkerDataset(is_sharded=True)], ids=["map", "iterable"])
def test_workers_are_ordered_only_with_in_order(dataset):
    actual = FIT.predict(data.DataLoader(dataset, **WORKER_OPTIONS))
    torch.testing.assert_close(actual, FIT.predict(X), rtol=0, atol=0)
    with pytest.raises(ValueError, match="in_order=True"):
        FIT.predict(data.DataLoader(dataset, in_order=False, **WORKER_OPTIONS))


@allows_workers
def test_workers_that_repeat_an_iterable_dataset_raise():
    with pytest.raises(ValueError, match="every batch 2 times"):
        pyroem.fit(data.DataLoader(WorkerDataset(is_sharded=False), **WORKER_OPTIONS), 3)
