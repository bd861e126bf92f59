"""Groups too large for direct exchange, as threads on an MPI in memory."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from mpirpc._mpi.transfer import collectives, failures, rounds
from mpirpc.distributed._group import Group
from mpirpc.errors import MpirpcError
from tests.support import memory_mpi
from tests.support.data import reduced, same, values
from tests.support.faults import attempt


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(collectives, "SMALL_BYTES", 8)
    monkeypatch.setattr(collectives, "PIECE_BYTES", 192)
    monkeypatch.setattr(rounds, "SLICE_BYTES", 64)
    monkeypatch.setattr(rounds, "RELAYED_BYTES", 160)
    monkeypatch.setattr(collectives, "TREE_BYTES", 100)


def set_radix(monkeypatch, radix):
    monkeypatch.setattr(rounds, "RADIX", radix)
    monkeypatch.setattr(rounds, "TREE_RADIX", radix)


@contextlib.contextmanager
def groups(size):
    with memory_mpi.Job(size, eager_bytes=16) as job:
        made = [Group("mpi", team, dist.HashStore()) for team in job.teams(timeout=60)]
        try:
            yield made
        finally:
            for group in made:
                group.abort()


def on_each(made, action):
    with ThreadPoolExecutor(len(made)) as pool:
        return list(pool.map(action, made, range(len(made))))


@pytest.mark.parametrize(("size", "radix"), [(5, 2), (6, 4), (7, 3), (11, 8)])
def test_uneven_blocks_arrive_and_reduce_as_in_one_process(size, radix, monkeypatch):
    set_radix(monkeypatch, radix)
    lengths = [(0, 1, 50, 17, 40, 48)[rank % 6] for rank in range(size)]
    table = [[values(99 * a + b, (lengths[b],)) for b in range(size)] for a in range(size)]
    own, root = [table[rank][rank] for rank in range(size)], size - 2

    def run(group, rank):
        def blank():
            return [torch.full_like(each, -9) for each in own]

        for length in (20, 333):
            group.broadcast(output := values(rank, (length,)), root).wait()
            same(output, values(root, (length,)))
        group.allgather(outputs := blank(), own[rank]).wait()
        same(torch.cat(outputs), torch.cat(own))
        outputs = blank() if rank == root else []
        group.gather([outputs], own[rank], root).wait()
        if rank == root:
            same(torch.cat(outputs), torch.cat(own))
        group.scatter(output := blank()[rank], [table[root] if rank == root else []], root).wait()
        same(output, table[root][rank])
        group.alltoall(outputs := [blank()[rank] for _ in own], table[rank]).wait()
        same(torch.cat(outputs), torch.cat([row[rank] for row in table]))
        group.reduce_scatter(output, table[rank], ReduceOp.MAX).wait()
        same(output, reduced("MAX", [row[rank] for row in table]))

    with groups(size) as made:
        on_each(made, run)


@pytest.mark.parametrize(("size", "radix"), [(7, 2), (9, 8)])
def test_partial_results_lose_nothing_on_their_way(size, radix, monkeypatch):
    set_radix(monkeypatch, radix)
    # Their sums are exact in float32, and far from it in bfloat16.
    floats = torch.randint(-255, 256, (size, 300), generator=torch.manual_seed(0)).bfloat16()
    integers = [[-(2**63), 2**63 - 1, 2**63 - 1 - rank, rank - 5] for rank in range(size)]
    totals = [sum(column) for column in zip(*integers, strict=True)]

    def run(group, rank):
        group.allreduce(total := floats[rank].clone()).wait()
        same(total, floats.double().sum(0).bfloat16())
        group.reduce(mean := floats[rank].clone(), 1, ReduceOp.AVG).wait()
        same(mean, floats.float().mean(0).bfloat16() if rank == 1 else floats[rank])
        group.allreduce(mean := torch.tensor(integers[rank]), ReduceOp.AVG).wait()
        assert mean.tolist() == [abs(each) // size * (1 if each > 0 else -1) for each in totals]

    with groups(size) as made:
        on_each(made, run)


@pytest.mark.parametrize("hosts", ["aaabbb", "aabbc"])
def test_large_collectives_reduce_within_a_host_first(hosts, monkeypatch):
    size, here = len(hosts), threading.local()
    inputs, far = values(0, (size, 96 * size)), []
    send, swap = memory_mpi.Comm.Isend, collectives.Collectives.swap

    def counted(comm, buffer, peer, tag):
        far.append(len(buffer) * (hosts[peer] != hosts[comm.rank]))
        return send(comm, buffer, peer, tag)

    def swap_on_a_host(transport, *arguments):
        here.name = hosts[transport.rank]
        swap(transport, *arguments)

    def run(group, rank):
        group.allreduce(torch.ones(size * 9)).wait()  # so that its thread has a host
        group.allreduce(total := inputs[rank].bfloat16()).wait()
        same(total.float(), inputs.sum(0))
        group.reduce_scatter_single(part := torch.empty(96), inputs[rank]).wait()
        same(part, inputs.sum(0).chunk(size)[rank])
        group.broadcast(copy := inputs[rank].clone(), 2).wait()
        same(copy, inputs[2])

    monkeypatch.setattr(rounds, "HOST_AWARE_BYTES", 400)
    monkeypatch.setattr(rounds, "socket", SimpleNamespace(gethostname=lambda: here.name))
    monkeypatch.setattr(collectives.Collectives, "swap", swap_on_a_host)
    with groups(size) as made:
        on_each(made, run)
        monkeypatch.setattr(memory_mpi.Comm, "Isend", counted)
        on_each(made, lambda group, rank: group.allreduce(inputs[rank].clone()).wait())
    assert sum(far) == 2 * (len(set(hosts)) - 1) * inputs[0].nbytes


def test_a_rank_talks_to_few_others(monkeypatch):
    set_radix(monkeypatch, 2)
    pairs, send = set(), memory_mpi.Comm.Isend

    def counted(comm, buffer, peer, tag):
        pairs.add((comm.rank, peer))
        return send(comm, buffer, peer, tag)

    def run(group, rank):
        whole, part = torch.ones(64), torch.ones(4)
        parts = [whole.chunk(16) if rank == 0 else []]
        group.allreduce(whole).wait()
        group.reduce(whole, 0).wait()
        group.broadcast(whole, 0).wait()
        group.reduce_scatter_single(part, whole).wait()
        group.all_gather_single(whole, part).wait()
        group.gather(parts, part, 0).wait()
        group.scatter(part, parts, 0).wait()

    monkeypatch.setattr(memory_mpi.Comm, "Isend", counted)
    with groups(16) as made:
        on_each(made, run)
    assert Counter(sender for sender, _ in pairs) == dict.fromkeys(range(16), 4)


@pytest.mark.parametrize("radix", [2, 8])
def test_blocks_whose_errors_would_cancel_in_a_sum_are_refused_on_all_ranks(radix, monkeypatch):
    set_radix(monkeypatch, radix)

    def run(group, rank):
        outputs = [torch.zeros(4) for _ in range(3)] if rank == 0 else []
        return attempt(group.gather([outputs], torch.ones((4, 3, 5)[rank]), 0).wait)

    with groups(3) as made:
        for error in on_each(made, run):
            assert "rank 1 sends 3 of torch.float32, but rank 0 expects 4 of" in error


def test_a_relay_passes_on_nothing_from_a_rank_that_has_broken_off(monkeypatch):
    """Rank 0 scatters through rank 2 to rank 3, to which its notice is still on its way."""
    set_radix(monkeypatch, 2)
    with groups(4) as made:
        receive = made[2]._team.comm.Irecv

        def break_off_and_receive(*arguments):
            made[0]._transport.notices._tell([2], failures._BROKE_OFF, 0)
            return receive(*arguments)

        monkeypatch.setattr(made[2]._team.comm, "Irecv", break_off_and_receive)
        monkeypatch.setattr(made[2]._transport.notices, "send", lambda _: None)
        outputs = [torch.zeros(1) for _ in made]
        works = [
            group.scatter(output, [[torch.ones(1)] * 4 if group is made[0] else []], 0)
            for group, output in zip(made, outputs, strict=True)
        ]
        with pytest.raises(MpirpcError, match="rank 2: .*rank 0 was interrupted"):
            works[2].wait()
        assert not made[2]._team.comm.context.unmatched[3] and not works[3].is_completed()
