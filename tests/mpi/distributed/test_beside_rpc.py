"""The backend and RPC in one process."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mpirpc
import mpirpc.autograd
from mpirpc._mpi import library
from tests.support.faults import slow_to_set_its_group

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc", "no_group")]

TIMEOUT = timedelta(seconds=60)


def table():
    return nn.Embedding.from_pretrained(torch.arange(40.0).reshape(10, 4).sin(), freeze=False)


def look_up(embedding, indices):
    return embedding.local_value()(indices)


def table_gradient(embedding, context):
    return mpirpc.autograd.get_gradients(context)[embedding.local_value().weight]


@pytest.mark.near_mpi
def test_calls_and_collectives_interleave():
    dist.init_process_group("mpi", timeout=TIMEOUT)
    rank, size = dist.get_rank(), dist.get_world_size()
    for step in range(20):
        tensor = torch.full((1 + 20_000 * step,), float(step))
        reply = mpirpc.rpc_async((rank + 1) % size, torch.neg, args=(tensor.clone(),))
        work = dist.all_reduce(tensor, async_op=step % 2 == 1)
        assert reply.wait().eq(-step).all()
        assert work is None or work.wait()
        assert tensor.eq(step * size).all()


def test_a_call_right_after_init_process_group_finds_the_callees_group(world, monkeypatch):
    if world.rank == 1:
        slow_to_set_its_group(monkeypatch)
    dist.init_process_group("mpi", timeout=TIMEOUT)
    if world.rank == 0:
        assert mpirpc.rpc_sync(1, dist.get_rank) == 1
    dist.barrier()


def test_a_rank_serves_calls_while_it_waits_in_a_collective():
    dist.init_process_group("mpi", timeout=TIMEOUT)
    tensor = torch.zeros(1)
    if dist.get_rank() == 0:
        tensor += mpirpc.rpc_sync(1, dist.get_rank)
    dist.all_reduce(tensor)
    assert tensor == 1


@pytest.mark.parametrize("server_joins", [False, True])
def test_trainers_under_ddp_with_a_parameter_server_outside_their_group(server_joins):
    job = library.start().COMM_WORLD
    trainers, group = list(range(1, job.size)), None
    if server_joins:
        dist.init_process_group("mpi", timeout=TIMEOUT)
        group = dist.new_group(trainers)
    elif job.rank > 0:
        members = ",".join(map(str, trainers))
        dist.init_process_group("mpi", f"mpi://?ranks={members}", TIMEOUT)
    if job.rank == 0:
        return

    torch.manual_seed(0)
    whole, head = table(), nn.Linear(4, 2)
    data = torch.randint(10, (len(trainers), 6))
    reference, model = copy.deepcopy(head), DistributedDataParallel(head, process_group=group)
    reference(whole(data)).square().mean().backward()
    (expected,) = torch.autograd.grad(
        reference(whole(data[job.rank - 1])).square().mean(), whole.weight
    )

    embedding = mpirpc.remote(0, table)
    with mpirpc.autograd.context() as context:
        rows = mpirpc.rpc_sync(0, look_up, args=(embedding, data[job.rank - 1]))
        mpirpc.autograd.backward(context, [model(rows).square().mean()])
        gradients = mpirpc.autograd.get_gradients(context)
        torch.testing.assert_close(gradients[head.weight], reference.weight.grad)
        on_server = mpirpc.rpc_sync(0, table_gradient, args=(embedding, context))
        torch.testing.assert_close(on_server, expected)
