"""Tests of the fake CUDA backend. They are skipped if it is not installed."""

import copy
import datetime
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as distributed

from tests.helpers import make_mixture

pytestmark = pytest.mark.usefixtures("fake_cuda")

TIMEOUT_SECONDS = 60


def make_ones(*shape, device="cuda", **options):
    return torch.ones(shape, device=device, **options)


def assert_all_equal(actual, expected_value):
    np.testing.assert_array_equal(actual.cpu().numpy(), expected_value)


@pytest.fixture(params=[False, True], ids=["autograd", "inference"])
def _in_each_mode(request):
    with torch.inference_mode(request.param):
        yield


REJECTED_OPERATIONS = {
    "host and device": (lambda: make_ones(2) + torch.ones(2), "same device"),
    "two devices": (lambda: make_ones(2) + make_ones(2, device="cuda:1"), "same device"),
    "in a list": (lambda: torch.cat([make_ones(2), torch.ones(2)]), "same device"),
    "host output": (lambda: torch.add(make_ones(2), 1, out=torch.ones(2)), "same device"),
    "written host scalar": (lambda: torch.tensor(1.0).add_(make_ones()), "same device"),
    "host indexed by device": (lambda: torch.ones(2)[make_ones(1, dtype=torch.long)], "same device"),
    "host generator": (lambda: torch.randn(2, device="cuda", generator=torch.Generator()), "generator"),
    "integer product": (lambda: make_ones(2, 2).long() @ make_ones(2, 2).long(), "not implemented"),
    "numpy": (lambda: make_ones(2).numpy(), "to numpy"),
}


@pytest.mark.usefixtures("_in_each_mode")
@pytest.mark.parametrize("name", REJECTED_OPERATIONS)
def test_operations_that_cuda_rejects_raise(name):
    operation, message = REJECTED_OPERATIONS[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation()


def test_host_scalars_and_indices_are_accepted():
    values = torch.arange(3, device="cuda") * torch.tensor(2)
    assert values[torch.tensor([2, 1])].tolist() == [4, 2]


def test_uninitialized_memory_holds_nan():
    assert_all_equal(torch.empty(3, device="cuda"), torch.nan)
    assert_all_equal(torch.empty_like(make_ones(3)), torch.nan)


@pytest.mark.usefixtures("_in_each_mode")
def test_shapes_change_in_place():
    out = make_ones(0)
    assert torch.add(make_ones(2, 3), 1, out=out) is out
    assert out.t_().unsqueeze_(0).shape == out.cpu().shape == (1, 3, 2)


def test_copies_and_gradients_keep_their_device():
    values = make_ones(2, device="cuda:1", requires_grad=True)
    (gradient,) = torch.autograd.grad(values.cpu().sum(), values)
    for actual in (gradient, copy.deepcopy(values), pickle.loads(pickle.dumps(values))):
        assert actual.tolist() == values.tolist()
        assert actual.device == torch.device("cuda:1")


def test_any_thread_can_use_the_device():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.tensor([1, 2], device="cuda") + make_ones(2)).result().tolist() == [2, 3]


def test_cuda_without_an_index_is_the_current_device():
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == make_ones(1).device.index == torch.ones(1).cuda().device.index == 1
        torch.cuda.set_device(0)
        assert torch.cuda.current_device() == make_ones(1).device.index == 0
        torch.cuda.set_device(1)
    assert torch.cuda.current_device() == 0


# Each operation, and its expected (launches, uploads, downloads).
EXPECTED_COUNTS = {
    "arithmetic": (lambda x: (x @ x + 1).sum(), (3, 0, 0)),
    "views": (lambda x: x.T[0].unsqueeze(0), (0, 0, 0)),
    "allocation": (lambda x: torch.empty(2, device="cuda"), (0, 0, 0)),
    "zeros": (lambda x: torch.zeros(2, device="cuda"), (1, 0, 0)),
    "host only": (lambda x: torch.ones(2).sum().item(), (0, 0, 0)),
    "upload": (lambda x: torch.tensor([1.0], device="cuda"), (0, 1, 0)),
    "upload in place": (lambda x: x.copy_(torch.ones(2, 2)), (0, 1, 0)),
    "download": (lambda x: x.cpu(), (0, 0, 1)),
    "between devices": (lambda x: x.to("cuda:1"), (1, 0, 0)),
    "item": (lambda x: x.sum().item(), (1, 0, 1)),
    "list of scalars": (lambda x: torch.tensor([x[0, 0], x[1, 1]]), (0, 0, 2)),
    "mask": (lambda x: x[x > 0], (2, 0, 1)),
    "host index": (lambda x: x[torch.tensor([0, 1])], (1, 1, 0)),
}


@pytest.mark.usefixtures("_in_each_mode")
@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_operations_have_the_expected_counts(fake_cuda, name):
    (operation, expected), x = EXPECTED_COUNTS[name], make_ones(2, 2)
    with fake_cuda.count() as counts:
        operation(x)
    assert (counts.launches, counts.uploads, counts.downloads) == expected


def test_counts_nest_and_end_with_their_block(fake_cuda):
    x = make_ones(2)
    with fake_cuda.count() as outer:
        with fake_cuda.count() as inner:
            x.cpu()
        x.cpu()
    x.cpu()
    assert (inner.waits, outer.waits) == (1, 2)


def test_counts_list_the_call_sites_of_blocking_transfers(fake_cuda):
    host_mixture = make_mixture([[0.0], [1.0]])
    with fake_cuda.count() as counts:
        host_mixture.to("cuda")
    assert "upload at pyroem." in str(counts)
    assert counts.call_sites.total() == counts.waits


PRODUCTS = {
    "mm": lambda a, b: a @ b,
    "bmm": lambda a, b: a[None] @ b[None],
    "addmm": lambda a, b: torch.addmm(a - a, a, b),
    "baddbmm": lambda a, b: torch.baddbmm(a - a, a[None], b[None]),
    "baddbmm in place": lambda a, b: (a - a)[None].baddbmm_(a[None], b[None]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_tf32_rounds_each_operand_to_ten_mantissa_bits(fake_cuda, name):
    product, exact, rounded = PRODUCTS[name], 1 + 2**-10 + 2**-12, 1 + 2**-10
    values, identity = make_ones(2, 2) * exact, torch.eye(2, device="cuda")
    with fake_cuda.tf32():
        assert_all_equal(product(values, identity), rounded)
        assert_all_equal(product(identity, values.T), rounded)
        assert_all_equal(product(values.double(), identity.double()), exact)
        assert_all_equal(product(values.cpu(), identity.cpu()), exact)
    assert_all_equal(product(values, identity), exact)


def test_tf32_does_not_round_the_addend(fake_cuda):
    addend, zeros = make_ones(2, 2) + 2**-12, make_ones(2, 2) * 0
    with fake_cuda.tf32():
        assert torch.addmm(addend, zeros, zeros).tolist() == addend.tolist()


def test_no_float64_rejects_float64_on_the_device(fake_cuda):
    with fake_cuda.no_float64():
        for operation in (make_ones(2).double, torch.ones(2).double().cuda, lambda: make_ones(2, dtype=torch.float64)):
            with pytest.raises(TypeError, match="float64"):
                operation()
        assert make_ones(2).cpu().double().sum() == 2
    assert make_ones(2).double().sum() == 2


def run_all_reduce(rank, output_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    distributed.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size=2, rank=rank)
    torch.cuda.set_device(rank)
    reduced = make_ones(2) + rank
    distributed.all_reduce(reduced)
    (output_directory / str(rank)).write_bytes(pickle.dumps(reduced))
    distributed.destroy_process_group()


def test_spawned_ranks_use_separate_devices(fake_cuda, tmp_path):
    spawn_context, target = multiprocessing.get_context("spawn"), fake_cuda.worker(run_all_reduce)
    processes = [spawn_context.Process(target=target, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for rank, process in enumerate(processes):
        process.join(2 * TIMEOUT_SECONDS)
        assert process.exitcode == 0
        reduced = pickle.loads((tmp_path / str(rank)).read_bytes())
        assert (reduced.device.index, reduced.tolist()) == (rank, [3, 3])
