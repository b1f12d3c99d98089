"""Ranks whose rows are on different devices, in two processes with the fake CUDA backend."""

import datetime
import multiprocessing
import os
import pickle
from unittest import mock

import torch
import torch.distributed as distributed

import pyroem
from tests.helpers import assert_same_mixture, make_blobs

X = torch.tensor(make_blobs(600)[0])
TIMEOUT_SECONDS = 60


def run_worker(rank, output_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    distributed.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size=2, rank=rank)
    local_rows, results, collective_devices = X[rank::2].to(f"cuda:{1 - rank}"), {}, set()

    def fit_shard(x):
        mixture = pyroem.fit(x, 3, group=distributed.group.WORLD, seed=0).mixture
        return mixture.to("cpu"), str(mixture.means.device)

    results["cpu and cuda"] = fit_shard(local_rows if rank else X[::2])
    results["empty stream"] = fit_shard(X.cuda() if rank else [])

    def wrap_collective(collective):
        def record_device_and_call(*arguments, **options):
            if torch.is_tensor(arguments[0]):
                collective_devices.add(("all_reduce", str(arguments[0].device)))
            else:
                collective_devices.add(("all_gather_object", f"cuda:{torch.cuda.current_device()}"))
                assert b"cuda" not in pickle.dumps(arguments[1])
            return collective(*arguments, **options)

        return record_device_and_call

    # gloo transfers the data, but the group reports NCCL's configuration after `init_process_group()` with defaults.
    collectives = {name: wrap_collective(getattr(distributed, name)) for name in ("all_reduce", "all_gather_object")}
    with mock.patch.multiple(distributed, get_backend_config=lambda _: "cuda:nccl", **collectives):
        results["nccl"] = fit_shard(local_rows)
    (output_directory / str(rank)).write_bytes(pickle.dumps((results, collective_devices)))


def test_ranks_with_rows_on_different_devices_agree(fake_cuda, tmp_path):
    context, target = multiprocessing.get_context("spawn"), fake_cuda.worker(run_worker)
    processes = [context.Process(target=target, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(2 * TIMEOUT_SECONDS)
    expected_mixture = pyroem.fit(X, 3, seed=0).mixture
    for rank, expected_devices in enumerate([("cpu", "cpu", "cuda:1"), ("cuda:0", "cuda:0", "cuda:0")]):
        results, collective_devices = pickle.loads((tmp_path / str(rank)).read_bytes())
        for (actual_mixture, actual_device), expected_device in zip(results.values(), expected_devices, strict=True):
            assert_same_mixture(actual_mixture, expected_mixture, 1e-4)
            assert actual_device == expected_device
        nccl_device = expected_devices[2]
        assert collective_devices == {("all_reduce", nccl_device), ("all_gather_object", nccl_device)}
