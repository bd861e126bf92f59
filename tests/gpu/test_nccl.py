"""RPC to a rank whose default stream is held by an NCCL collective.

Rank 0 queues an all-reduce. Rank 1 makes its calls before it joins, so a call that waits for the
collective times out. NCCL needs a GPU for each rank, so these run only on the stand-in.
"""

import asyncio
import contextlib
import re
import time

import pytest
import torch
import torch.distributed as dist

import mpirpc
import mpirpc.distributed
from mpirpc import autograd
from mpirpc._memory.gpu import collectives
from mpirpc.nn import RemoteModule
from mpirpc.rpc._agent.agent import Agent
from tests.support import gpus
from tests.support.gpus import GPU, SIZES, SMALL, holds, late
from tests.support.peers import barrier, eventually, hold, signal, token, world

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.skipif(not gpus.IS_STAND_IN, reason="it needs the stand-in for NCCL"),
    pytest.mark.rpc_options(device_maps=gpus.MAPS, rpc_timeout=20),
]

state = {}


@pytest.fixture
def rank(rpc, monkeypatch):
    monkeypatch.setattr("mpirpc.rpc._calls.nccl_order._LONGEST_DELAY", 30)
    monkeypatch.setattr("mpirpc._memory.gpu.notes._BURST_SECONDS", 1e6)  # so no search is skipped
    dist.init_process_group("cpu:mpi,cuda:nccl")
    all_reduce()  # NCCL's first collective holds the host
    torch.cuda.synchronize()
    barrier()
    yield dist.get_rank()
    torch.cuda.synchronize()
    barrier()
    state.clear()
    dist.destroy_process_group()


def all_reduce(tensor=None):
    dist.all_reduce(torch.ones(4, device=GPU) if tensor is None else tensor)


def waited_for():
    dist.all_reduce(torch.ones(4, device=GPU), async_op=True).wait()


def ddp_step():
    state["ddp"](torch.ones(2, device=GPU)).sum().backward()


@contextlib.contextmanager
def before_rank_1_joins(collective=all_reduce, afterwards=int):
    barrier()
    if world().rank == 0:
        collective()
        afterwards()
    barrier()
    try:
        yield
    finally:
        if world().rank == 1:
            collective()


def get(name):
    return state[name]


def increment(rref):
    rref.local_value().add_(1)


def wrapped(size):
    return mpirpc.RRef(late(size, 4))


class Counter:
    def __init__(self):
        self.tensor = late(SMALL)

    def add(self, step):
        return self.tensor.add_(step)

    def reduce(self):
        all_reduce(self.tensor)


@SIZES
@pytest.mark.parametrize("collective", [all_reduce, waited_for, ddp_step])
def test_fetches_and_handlers_do_not_wait_for_the_collective(rank, collective, size):
    if collective is ddp_step:
        state["ddp"] = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(GPU))
    state["table"] = late(size, 3)
    if rank == 1:
        rref, actor = mpirpc.remote(0, late, (size,)), mpirpc.Actor(0, Counter)
        assert holds(rref.to_here(), size) and holds(actor.rpc_sync().add(0), SMALL)
    with before_rank_1_joins(collective):
        if rank == 1:
            assert holds(rref.to_here(), size)
            assert holds(mpirpc.rpc_sync(0, get, ("table",)), size, 3)
            assert holds(mpirpc.rpc_sync(0, torch.add, (late(size), 2)), size, 2)
            assert holds(mpirpc.remote(0, late, (size, 5)).to_here(), size, 5)
            assert holds(mpirpc.rpc_sync(0, wrapped, (size,)).to_here(), size, 4)
            for count in range(1, 4):
                mpirpc.rpc_sync(0, increment, (rref,))
                assert holds(rref.to_here(), size, count)
                assert holds(actor.rpc_sync().add(1), SMALL, count)


def test_they_do_wait_for_the_work_that_was_queued_before_it(rank):
    with gpus.stalled(torch.cuda.default_stream(GPU)) if rank == 0 else contextlib.nullcontext():
        with before_rank_1_joins():
            if rank == 1:
                future = mpirpc.rpc_async(0, late, (SMALL,))
                check_is_held(future)
        barrier()
    assert rank == 0 or holds(future.wait(), SMALL)


def held_messages():
    return sum(bool(it.message.payload) for it in Agent.current().endpoint.held.get(1, ()))


def check_is_held(*futures):
    eventually(lambda: mpirpc.rpc_sync(0, held_messages) == len(futures))
    assert not any(future.done() for future in futures)


def test_a_value_that_depends_on_the_collective_waits_and_holds_up_no_other(rank):
    values = {name: late(SMALL) for name in ("reduced", "written", "untouched")}
    state.update({name: mpirpc.RRef(value) for name, value in values.items()})

    state["bare"] = values["reduced"]

    def afterwards():
        values["written"].add_(1)
        state["made"] = mpirpc.RRef(late(SMALL, 2))

    with before_rank_1_joins(lambda: all_reduce(values["reduced"]), afterwards):
        if rank == 1:
            rrefs = [mpirpc.rpc_sync(0, get, (name,)) for name in ("reduced", "written", "made")]
            futures = [rref.rpc_async().clone() for rref in rrefs]
            futures.append(mpirpc.rpc_async(0, get, ("bare",)))
            check_is_held(*futures)
            assert holds(mpirpc.rpc_sync(0, get, ("untouched",)).to_here(), SMALL)
    if rank == 1:
        assert all(holds(future.wait(), SMALL, at % 3) for at, future in enumerate(futures))


def doubled(name):
    return state[name] * 2


def increment_global(name):
    return state[name].add_(1)


def test_so_does_a_global_that_was_made_or_written_behind_it(rank):
    state.update({name: late(SMALL) for name in ("reduced", "written", "untouched")})

    def afterwards():
        state["written"].add_(1)
        state["made"] = late(SMALL, 2)

    with before_rank_1_joins(lambda: all_reduce(state["reduced"]), afterwards):
        if rank == 1:
            for count in (1, 2):
                assert holds(mpirpc.rpc_sync(0, increment_global, ("untouched",)), SMALL, count)
            futures = [mpirpc.rpc_async(0, doubled, (it,)) for it in ("reduced", "written", "made")]
            futures.append(mpirpc.rpc_async(0, get, ("made",)))
            check_is_held(*futures)
    if rank == 1:
        assert all(holds(future.wait() / 2, SMALL, at) for at, future in enumerate(futures[:3]))
        assert holds(futures[3].wait(), SMALL, 2)


def is_on_default_stream():
    return torch.cuda.current_stream(GPU) == torch.cuda.default_stream(GPU)


def test_a_caller_that_has_joined_comes_after_the_collective(rank):
    with gpus.stalled(torch.cuda.default_stream(GPU)) if rank == 0 else contextlib.nullcontext():
        with before_rank_1_joins():
            assert mpirpc.rpc_sync(0, is_on_default_stream) == (rank == 0)
        assert mpirpc.rpc_sync(0, is_on_default_stream)
        barrier()


def test_so_does_the_next_call_to_the_actor_that_has_queued_it(rank):
    if rank == 1:
        actor = mpirpc.Actor(0, Counter)
        actor.rpc_sync().reduce()
        check_is_held(future := actor.rpc_async().add(1))
        all_reduce(late(SMALL))
        assert holds(future.wait(), SMALL, 1)


def fail():
    raise KeyError(is_on_default_stream())


def stall_this_stream():
    state["stall"] = stall = contextlib.ExitStack()
    stall.enter_context(gpus.stalled(torch.cuda.current_stream(GPU)))


def test_the_default_stream_comes_after_a_handler_that_went_round_even_if_that_failed(rank):
    with before_rank_1_joins():
        if rank == 1:
            with pytest.raises(KeyError, match="False"):
                mpirpc.rpc_sync(0, fail)
            mpirpc.rpc_sync(0, stall_this_stream)
    barrier()
    if rank == 0:
        with state["stall"]:
            assert not torch.cuda.default_stream(GPU).query()
            assert mpirpc.rpc_sync(0, is_on_default_stream)


def slow(name):
    signal("begun " + name)
    eventually(lambda: collectives.changes > state["changes"])
    time.sleep(0.05)  # in which the collective would be queued, if nothing held it back
    return late(SMALL)


def test_a_handler_that_has_begun_ends_before_the_collective(rank):
    name, state["changes"] = world().bcast(token()), collectives.changes
    barrier()
    if rank == 0:
        hold("begun " + name)
    else:
        assert holds(mpirpc.rpc_sync(0, slow, (name,)), SMALL)
    all_reduce()


def begin_and_hold(name):
    signal("begun " + name)
    hold(name)


@pytest.mark.parametrize("caller_joins", [True, False])
def test_but_one_that_waits_for_the_program_holds_it_back_only_for_a_while(
    rank, caller_joins, monkeypatch, caplog
):
    name = world().bcast(token())
    if not caller_joins:
        monkeypatch.setattr("mpirpc.rpc._calls.nccl_order._LONGEST_DELAY", 0.05)
    if rank == 1:
        future = mpirpc.rpc_async(0, begin_and_hold, (name,))
        if not caller_joins:
            future.wait()
    else:
        hold("begun " + name)
    all_reduce()
    signal(name)
    assert ("has held an NCCL collective back" in caplog.text) == (rank == 0 and not caller_joins)


def doubling():
    layer = torch.nn.Linear(SMALL, SMALL, bias=False)
    layer.weight.data = 2 * torch.eye(SMALL)
    return layer


@pytest.mark.parametrize("has_context", [False, True])
@pytest.mark.parametrize("is_forward_first", [False, True])
def test_a_remote_layers_gradient_comes_back(rank, is_forward_first, has_context):
    if rank == 1:
        layer = RemoteModule(f"worker0/{GPU}", doubling)
    changes = world().bcast(collectives.changes)
    with autograd.context() if has_context else contextlib.nullcontext() as context_id:
        given = torch.ones(SMALL, device=GPU, requires_grad=True)
        if rank == 1 and is_forward_first:
            output = layer(given)
        barrier()
        if rank == 1:
            eventually(lambda: mpirpc.rpc_sync(0, collectives_changes) > changes)
            loss = ((output if is_forward_first else layer(given)) * late(SMALL)).sum()
            if has_context:
                autograd.backward(context_id, [loss])
                given.grad = autograd.get_gradients(context_id)[given]
            else:
                loss.backward()
            assert holds(given.grad / 2, SMALL)
        all_reduce()
        barrier()


def collectives_changes():
    return collectives.changes


async def doubled_later(name):
    await asyncio.sleep(0)
    return doubled(name)


def doubled_twice(name):
    first = doubled(name)
    yield first
    yield first * 1


class Waiter(Counter):
    async def add(self, step):
        await asyncio.sleep(0)
        return self.tensor.add_(step)


def test_coroutines_and_generators_do_not_wait_either(rank):
    state["table"] = late(SMALL)
    if rank == 1:
        actor = mpirpc.Actor(0, Waiter)
        assert holds(actor.rpc_sync().add(0), SMALL)
    with before_rank_1_joins():
        if rank == 1:
            assert holds(mpirpc.rpc_sync(0, doubled_later, ("table",)) / 2, SMALL)
            items = mpirpc.rpc_stream(0, doubled_twice, ("table",), ahead=1)
            assert [holds(each / 2, SMALL) for each in items] == [True, True]
            assert all(holds(actor.rpc_sync().add(1), SMALL, count) for count in (1, 2))


def test_nor_does_a_generator_that_was_paused_when_it_was_queued(rank):
    state["table"] = late(SMALL)
    barrier()
    if rank == 1:
        items = mpirpc.rpc_stream(0, copies, ("table",), ahead=1)
        assert holds(next(items), SMALL)
    with before_rank_1_joins():
        if rank == 1:
            assert [holds(each, SMALL) for each in items] == [True] * 4


def copies(name):
    own = state[name] * 1
    for _ in range(5):
        yield own * 1


def summed(name):
    return state[name].sum().item()  # the host waits, so no message does


def written_behind():
    all_reduce()
    state["table"].add_(0)


def in_a_plain_group():
    dist.all_reduce(torch.ones(4, device=GPU), group=state["plain"])


def a_receive():
    transfer = dist.recv if world().rank == 0 else dist.send
    transfer(torch.ones(4, device=GPU), 1 - world().rank)


def relayed(name):
    """Call by way of a rank that is not late for the collective."""
    return mpirpc.rpc_sync(0, summed, (name,))


@pytest.mark.parametrize(
    ("operation", "function", "report"),
    [
        (
            written_behind,
            summed,
            r"an NCCL collective .* summed waits .* aten.sum.* \[100\]",
        ),
        (all_reduce, relayed, "held by an NCCL collective of the process group"),
        (in_a_plain_group, summed, "held by .* an NCCL operation that a rank has not joined"),
        (a_receive, summed, "held by .* an NCCL operation that a rank has not joined"),
    ],
    ids=["written", "relayed", "plain", "receive"],
)
def test_a_wait_that_remains_is_named_in_the_report(
    rank, operation, function, report, caplog, monkeypatch
):
    monkeypatch.setattr("mpirpc.rpc._agent.status._ROLL_CALL_SECONDS", 10)
    state.update(table=late(SMALL), plain=dist.new_group(backend="nccl"))
    in_a_plain_group()  # the first of each holds the host
    a_receive()
    torch.cuda.synchronize()
    with before_rank_1_joins(operation):
        if rank == 1:
            future = mpirpc.rpc_async(0, function, ("table",))
            eventually(lambda: re.search(report, mpirpc.rpc_sync(0, own_records)))
            with pytest.raises(mpirpc.DeadlineError):
                mpirpc.rpc_sync(0, function, ("table",), timeout=0.1)
            eventually(lambda: re.search(report, caplog.text))
            assert not future.done()
    assert rank == 0 or future.wait() == sum(range(SMALL))


def own_records():
    return " ".join(map(str, Agent.current().status.records()))


def test_a_call_waits_for_an_earlier_collective_on_nccls_own_stream_if_it_needs_that(rank):
    state["table"] = late(SMALL)
    others = [dist.new_group() for _ in range(2)]
    for group in others:
        dist.all_reduce(torch.ones(4, device=GPU), group=group)
    torch.cuda.synchronize()
    barrier()
    if rank == 0:
        work = dist.all_reduce(state["table"], group=others[0], async_op=True)
        agent = Agent.current().callee.nccl
        agent._joined[1].update(collectives.counts)  # as if it were a third rank that is late
    with before_rank_1_joins(lambda: dist.all_reduce(late(4), group=others[1])):
        if rank == 1:
            future = mpirpc.rpc_async(0, doubled, ("table",))
            assert holds(mpirpc.rpc_sync(0, late, (SMALL,)), SMALL)
            assert not future.done()
            work = dist.all_reduce(state["table"], group=others[0], async_op=True)
            assert holds(future.wait() / 2, SMALL)
    work.wait()
