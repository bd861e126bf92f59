"""The first half of the ranks publishes, and the rest subscribe, unless a test says otherwise."""

import asyncio
import contextlib
import itertools
import random
import re
import threading
import time

import pytest
import torch
from torch import nn

import mpirpc
from mpirpc import checkpoint
from mpirpc._memory import segments
from mpirpc._mpi.teams.team import Team
from mpirpc.sharding import ChunkShardingSpec
from mpirpc.weights import (
    Publisher,
    Region,
    StateMismatchError,
    Subscriber,
    _side,
    _source,
    _store,
)
from tests.support import cuts, injection, peers
from tests.support.faults import forget
from tests.support.peers import barrier, eventually, me, size

pytestmark = pytest.mark.mpi


@pytest.fixture
def half(rpc, world):
    comm = world.Split(int(not is_trainer()), me())
    yield comm
    comm.Free()


@pytest.fixture
def alone():
    from mpi4py import MPI

    return MPI.COMM_SELF


@pytest.fixture(params=["by messages", "by shared memory"])
def either_way(request, monkeypatch):
    """The states here are too small to be shared, unless this says otherwise."""
    if request.param == "by shared memory":
        monkeypatch.setattr(segments, "_SMALLEST", 0)


def is_trainer():
    return me() < size() // 2


def rows(whole):
    return cuts.cut(whole, ChunkShardingSpec(0, cuts.cpus(range(size() // 2))))


def columns(comm, height, width):
    mine = torch.arange(width).tensor_split(comm.size)[comm.rank]
    return Region(torch.zeros(height, len(mine)), (0, int(mine[0])), (height, width))


def test_any_cut_arrives_in_any_other(rpc, world, monkeypatch, either_way):
    """Every rank has both roles."""
    monkeypatch.setattr(_source, "BATCH_BYTES", 40)
    publisher, subscriber = Publisher(comm=world), Subscriber(0, comm=world)
    assert subscriber.pull({}) is None
    for version in range(12):
        rng = random.Random(version // 2)  # so that every plan is used again
        wholes = {key: cuts.counting(*cuts.random_shape(rng)) + version for key in "abc"}
        sent, held = (
            {
                k: cuts.cut(scale * it, cuts.random_spec(rng, it.shape, size()))
                for k, it in wholes.items()
            }
            for scale in (1, 0)
        )
        whole, got = torch.tensor([version, 2**40]), torch.zeros(2, dtype=torch.int64)
        publisher.publish(version, {**sent, "whole": [whole, "text"], "step": version})
        for shard in (shard for each in sent.values() for shard in each.local_shards()):
            shard.tensor.fill_(-1)
        held |= {"whole": [got, None], "step": None}
        assert subscriber.pull(held) == subscriber.version == version
        for key, expected in wholes.items():
            cuts.assert_holds(held[key], expected)
        assert (got.tolist(), held["whole"][1], held["step"]) == (whole.tolist(), "text", version)
        assert subscriber.fetch(held) is None
    publisher.close()


def test_a_trainer_that_never_pauses_gives_no_torn_version(half, monkeypatch, either_way):
    monkeypatch.setattr(_source, "BATCH_BYTES", 20_000)
    if is_trainer():
        publisher = Publisher(comm=half, keep=2)
        state = {at: rows(torch.zeros(101, 150)) for at in range(4)}
        for version in range(150):
            for shard in (shard for each in state.values() for shard in each.local_shards()):
                shard.tensor.fill_(version)
            publisher.publish(version, state)
    else:
        subscriber, seen = Subscriber("worker0", comm=half), [-1]
        state = {at: columns(half, 101, 150) for at in range(4)}
        while seen[-1] < 149:
            seen.append(subscriber.pull(state, at_least=seen[-1] + 1))
            assert all(region.tensor.eq(seen[-1]).all() for region in state.values())
        assert half.allgather(seen) == [seen] * half.size


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 5), nn.BatchNorm1d(5), nn.Linear(5, 9))
    model[2].weight = model[0].weight
    return model


def test_fetch_changes_nothing_and_apply_keeps_addresses_ties_and_order(rpc, alone):
    publisher = Publisher(comm=alone, dtype=torch.bfloat16)
    barrier()
    subscriber, model = Subscriber(peers.peer(), comm=alone), tied_model(0)
    updates = []
    for version in (1, 2):
        publisher.publish(version, tied_model(version))
        updates.append(subscriber.fetch(model, at_least=version))
        barrier()
    torch.testing.assert_close(model.state_dict(), tied_model(0).state_dict())
    assert subscriber.version is None and [update.version for update in updates] == [1, 2]
    model[2].bias.data = torch.zeros(9)  # an engine may remake its memory
    addresses = [each.data_ptr() for each in model.parameters()]
    stale = model[2](torch.ones(5, requires_grad=True)).sum()
    updates[1].apply()
    with pytest.raises(ValueError, match="of version 1, and 2 has been applied"):
        updates[0].apply()
    torch.testing.assert_close(
        model.state_dict(), tied_model(2).bfloat16().float().state_dict(), rtol=0, atol=0
    )
    assert addresses == [each.data_ptr() for each in model.parameters()]
    assert model[2].weight is model[0].weight
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_fused_and_repeated_weights_need_no_hooks(half):
    wholes = {name: cuts.counting(4, 3) * (at + 1) for at, name in enumerate("qk")}
    if is_trainer():
        Publisher(comm=half).publish(0, {name: rows(whole) for name, whole in wholes.items()})
    else:
        fused, at = torch.zeros(3, 3, dtype=torch.float16), 2 * (half.rank % 2)
        state = {"q": Region(fused[:2], (at, 0), (4, 3)), "k": Region(fused[2:], (1, 0), (4, 3))}
        assert Subscriber(0, comm=half).pull(state, at_least=0) == 0
        assert torch.equal(fused, torch.cat([wholes["q"][at : at + 2], wholes["k"][1:2]]).half())


def test_every_wrong_key_and_shape_is_listed_on_every_rank_and_nothing_changes(half):
    if is_trainer():
        Publisher(comm=half).publish(7, {key: torch.ones(2) for key in "abcd"})
        return
    subscriber = Subscriber(0, comm=half)
    state = {"a": torch.zeros(2), "b": torch.zeros(2), "c": torch.zeros(2)}
    wrong = (
        {**state, "b": torch.zeros(3), "e": torch.zeros(2)} if half.rank == half.size - 1 else state
    )
    with pytest.raises(StateMismatchError) as caught:
        subscriber.pull(wrong, at_least=0)
    for part in ("'e' is not published", "'b' has the shape [3]", "'d' is unexpected"):
        assert part in str(caught.value)
    lenient = Subscriber(0, comm=half, strict=False)
    for bad in (wrong, {"model": state}):
        with pytest.raises(StateMismatchError):
            lenient.pull(bad)
    update = subscriber.fetch(changing := {**state, "d": torch.zeros(2)})
    changing["d"] = torch.zeros(1)
    with pytest.raises(StateMismatchError, match="changed since the fetch"):
        update.apply()
    assert subscriber.version is None and not any(each.any() for each in state.values())
    assert lenient.pull({**state, "e": torch.zeros(2)}) == 7 and state["c"].all()


def test_a_publish_that_fails_on_one_rank_fails_on_all_and_leaves_the_last_version(
    rpc, world, alone
):
    publisher, good = Publisher(comm=world, dtype=torch.float16, keep=2), {"w": torch.ones(2)}
    publisher.publish(5, good)
    last = me() == size() - 1
    for version, state, kind, text in [
        (5, good, ValueError, "must rise, and 5 came after 5"),
        (6 + last, good, ValueError, "rank 0 gave 6 as the version, but rank . 7"),
        (6.5 if last else 6, good, TypeError, "whole number"),
        (6, {"w": checkpoint.PerRank(1) if last else 1}, mpirpc.CheckpointError, "'w'.*PerRank"),
        (6, {"w": torch.eye(2).to_sparse()}, mpirpc.CheckpointError, "'w'.*sparse"),
        (6, {"w": Region(torch.ones(1), (0,), (2,))}, mpirpc.CheckpointError, "only be filled"),
        (6, {"w": torch.full((2,), 1e6)}, ValueError, "'w' has values that overflow float16"),
    ]:
        with pytest.raises(kind, match=text):
            publisher.publish(version, state)
    got, subscriber = {"w": torch.zeros(2)}, Subscriber(0, comm=alone)
    assert subscriber.pull(got) == 5 and got["w"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="publisher named 'weights' here already"):
        Publisher(comm=world)
    with pytest.raises(ValueError, match="its first publishing worker, worker0"):
        Subscriber(1, comm=alone).pull(got)
    publisher.publish(6, {"w": torch.full((2,), 2.0)})
    assert subscriber.pull(got) == 6 and got["w"].tolist() == [2, 2]
    barrier()
    publisher.close()
    with pytest.raises(rpc.MpirpcError, match="no version 7.*closed, and the last published is 6"):
        subscriber.pull(got, at_least=7)
    with pytest.raises(rpc.MpirpcError, match="has been closed"):
        publisher.publish(7, good)


def test_a_shard_outside_comm_is_named(rpc, alone):
    sharded = cuts.cut(torch.ones(8), ChunkShardingSpec(0, cuts.cpus(range(size()))))
    with pytest.raises(rpc.MpirpcError, match="no publishing rank has some shards of 'w'"):
        Publisher(comm=alone).publish(0, {"w": sharded})


def test_a_wait_for_a_version_ends_at_the_timeout_and_can_be_tried_again(half):
    if is_trainer():
        publisher = Publisher("policy", comm=half)
        publisher.publish(1, {"w": torch.ones(1)})
    else:
        subscriber, state = Subscriber(0, "policy", comm=half, timeout=2), {"w": torch.zeros(1)}
    barrier()
    if not is_trainer():
        with pytest.raises(TimeoutError, match="version 2 of 'policy'.*last published is 1"):
            subscriber.pull(state, at_least=2)
        with pytest.raises(TimeoutError, match=r"no publisher of that name, only \['policy'\]"):
            Subscriber(0, comm=half, timeout=2).pull(state, at_least=0)
        assert subscriber.version is None and subscriber.pull(state) == 1


def test_a_start_that_one_rank_never_came_to_can_be_tried_again(rpc, monkeypatch):
    monkeypatch.setattr(_side, "_GRACE_SECONDS", 0)
    if me() == 0:
        with pytest.raises(TimeoutError, match="rank 1 never entered"):
            Subscriber(0, comm=[1, 0], timeout=0.1)
    barrier()
    if me() < 2:
        assert Subscriber(0, comm=[1, 0], timeout=60).pull({"w": torch.zeros(1)}) is None


@contextlib.contextmanager
def stalled(monkeypatch, subscriber, state):
    """A fetch on a thread, which stops with its pin before it asks for any data."""
    has_pin, go, results, receive = threading.Event(), threading.Event(), [], _source.receive

    def late(received, name, slot, batches, relay, _):
        has_pin.set()
        assert go.wait(peers.PATIENCE)
        receive(received, name, slot, batches, relay, time.monotonic() + peers.PATIENCE)

    def fetch():
        try:
            results.append(subscriber.pull(state))
        except TimeoutError as error:
            results.append(error)

    thread = threading.Thread(target=fetch)
    with monkeypatch.context() as patch:
        patch.setattr(_source, "receive", late)
        thread.start()
        assert has_pin.wait(peers.PATIENCE)
    try:
        yield results
    finally:
        go.set()
        thread.join()


def valued(version):
    return {"w": torch.full((3,), float(version))}


def test_after_a_rollback_a_new_publishers_versions_are_taken_however_low(rpc, alone):
    publisher, subscriber, state = Publisher(comm=alone), Subscriber(me(), comm=alone), valued(0)
    publisher.publish(8, valued(8))
    early = subscriber.fetch(state)
    publisher.publish(9, valued(9))
    assert subscriber.pull(state) == 9
    publisher.close()
    assert subscriber.pull(state, at_least=4) == 9
    Publisher(comm=alone).publish(4, valued(4))
    assert subscriber.pull(state, at_least=4) == 4 and state["w"].tolist() == [4] * 3
    with pytest.raises(ValueError, match="of version 8, and 4 has been applied"):
        early.apply()


def test_a_second_module_gets_the_version_too_and_overlapping_memory_is_refused(rpc, alone):
    Publisher(comm=alone).publish(1, stack(1)[0])
    subscriber, fused = Subscriber(me(), comm=alone), torch.zeros(42)
    with pytest.raises(StateMismatchError, match="'weight' and 'bias' overlap"):
        subscriber.pull({"weight": fused[:35].view(7, 5), "bias": fused[34:41]})
    for model in (stack(2)[0], stack(3)[0]):
        assert subscriber.pull(model, at_least=1) == 1
        torch.testing.assert_close(model.state_dict(), stack(1)[0].state_dict())


def test_a_slow_reader_is_named_and_still_gets_its_version(rpc, alone, monkeypatch):
    publisher, state = Publisher(comm=alone, keep=2, timeout=2), valued(0)
    publisher.publish(1, valued(1))
    with stalled(monkeypatch, subscriber := Subscriber(me(), comm=alone), state) as results:
        publisher.publish(2, valued(2))
        with pytest.raises(TimeoutError, match=rf"worker{me()}.*still fetching the versions \[1\]"):
            publisher.publish(3, valued(3))
        with pytest.raises(rpc.MpirpcError, match="another thread"):
            subscriber.fetch(state)
    assert results == [1] and state["w"].tolist() == [1] * 3
    publisher.publish(3, valued(3))
    assert subscriber.pull(state) == 3


def test_a_reader_that_outlasts_its_pin_gets_an_error_and_not_another_version(
    rpc, alone, monkeypatch
):
    publisher, state = Publisher(comm=alone, keep=1), valued(0)
    publisher.publish(1, valued(1))
    subscriber = Subscriber(me(), comm=alone, timeout=2)
    with stalled(monkeypatch, subscriber, state) as results:
        publisher.publish(2, valued(2))
    assert "withdrawn" in str(results[0])
    assert subscriber.version is None and not state["w"].any()
    assert subscriber.pull(state) == 2


def test_an_error_in_the_middle_of_one_ranks_fetch_fails_all_and_frees_the_pin(half, monkeypatch):
    if is_trainer():
        publisher = Publisher(comm=half, keep=1)
        publisher.publish(1, {"w": torch.tensor([1.0, 1e6])})
        barrier()
        publisher.publish(2, {"w": torch.tensor([2.0, 2.0])})
        return
    dtype = torch.float16 if half.rank == half.size - 1 else torch.float32
    subscriber, state = Subscriber(0, comm=half), {"w": torch.zeros(2, dtype=dtype)}
    with pytest.raises(ValueError, match="overflow float16"):
        subscriber.pull(state, at_least=1)
    assert subscriber.version is None and not state["w"].any()
    barrier()
    assert subscriber.pull(state, at_least=2) == 2 and state["w"].tolist() == [2, 2]


@pytest.mark.parametrize("fate", ["kept", "dropped"])
def test_later_replicas_read_from_earlier_ones_or_else_from_the_trainers(half, monkeypatch, fate):
    monkeypatch.setattr(_source, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(_source, "_PATIENCE_SECONDS", 30)
    whole = cuts.counting(400, 400)
    if is_trainer():
        Publisher(comm=half).publish(0, {"w": rows(whole)})
    barrier()
    before, replicas = mpirpc.stats()["bytes_sent"], []
    barrier()
    for _ in range(0 if is_trainer() else 9):
        replicas = [*replicas * (fate == "kept"), Subscriber(0, comm=half)]
        replicas[-1].pull({"w": (region := columns(half, 400, 400))})
        start = region.offsets[1]
        assert torch.equal(region.tensor, whole[:, start : start + region.tensor.shape[1]])
    barrier()
    if is_trainer():
        shares = (mpirpc.stats()["bytes_sent"] - before) / (whole.nbytes / half.size)
        assert round(shares) == (4 if fate == "kept" else 9)
    eventually(lambda: not is_trainer() or not _store.stores["weights"].versions.pins)


def stack(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def test_uneven_fsdp2_shards_arrive_as_columns_after_every_step(rpc, world, half):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from mpirpc import distributed  # noqa: F401

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, 5)).square().sum().backward()
        optimizer.step()

    model = stack(0)
    if not is_trainer():  # whose ranks in their process group are not those in the job
        ranks = ",".join(map(str, range(size() // 2, size())))
        torch.distributed.init_process_group("mpi", init_method=f"mpi://?ranks={ranks}")
        try:
            fully_shard(model, mesh=init_device_mesh("cpu", (half.size,)))
            publisher, optimizer = Publisher(comm=half), torch.optim.SGD(model.parameters(), 0.1)
            for version in range(3):
                step(model, optimizer)
                publisher.publish(version, model)
                barrier()
        finally:
            torch.distributed.destroy_process_group()
        return
    subscriber, optimizer = (
        Subscriber(size() // 2, comm=half),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    state = {
        key: columns(half, *value.shape) if value.dim() == 2 else torch.zeros_like(value)
        for key, value in model.state_dict().items()
    }
    for version in range(3):
        step(model, optimizer)
        assert subscriber.pull(state, at_least=version) == version
        for key, expected in model.state_dict().items():
            if isinstance(got := state[key], Region):
                got, expected = got.tensor, expected.narrow(1, got.offsets[1], got.tensor.shape[1])
            torch.testing.assert_close(got, expected)
        barrier()


class Engine:
    """It fetches on a thread while it serves, and applies between two calls."""

    def __init__(self):
        self.state = {at: torch.zeros(20_000) for at in range(3)}
        self.subscriber = Subscriber(0, comm=[me()])

    async def refresh(self, version):
        update = await asyncio.to_thread(self.subscriber.fetch, self.state, version)
        update.apply()

    def serve(self):
        return self.subscriber.version or 0, torch.cat(list(self.state.values())).unique().tolist()


def test_an_actor_serves_whole_versions_while_it_fetches(rpc):
    if me() == 0:
        publisher, engine = Publisher(comm=[0]), rpc.Actor(1, Engine)
        for version in range(1, 20):
            done = engine.rpc_async().refresh(version)
            publisher.publish(version, {at: torch.full((20_000,), version) for at in range(3)})
            while not done.done():
                held, values = engine.rpc_sync().serve()
                assert values == [held]
            done.wait()
        assert engine.rpc_sync().serve() == (19, [19])
        engine.close()


def test_a_signal_anywhere_leaves_one_whole_version_and_both_sides_working(rpc, alone, monkeypatch):
    """One tensor comes through shared memory, and the other in a message."""
    if me():
        return
    views = _source.HostSlots.views
    monkeypatch.setattr(segments, "_SMALLEST", 0)
    monkeypatch.setattr(_source, "BATCH_BYTES", 8)
    monkeypatch.setattr(
        _source.HostSlots,
        "views",
        lambda slots, batch: views(slots, batch) if batch.wanted[0][0] == "a" else None,
    )
    publisher, subscriber = Publisher(comm=alone, timeout=5), Subscriber(0, comm=alone)
    state, numbers = {key: torch.zeros(2) for key in "ab"}, itertools.count(1)

    def move():
        version = next(numbers)
        publisher.publish(version, {key: torch.full((2,), float(version)) for key in "ab"})
        return subscriber.pull(state) == version

    def scenario(run):
        outcome = run(move)
        assert outcome.error is outcome.injected
        forget(outcome.error)
        assert torch.cat(list(state.values())).eq(subscriber.version).all()
        subscriber.pull(state)
        assert torch.cat(list(state.values())).eq(subscriber.version).all()
        assert move() and move()

    source = (injection.SOURCE + "weights", injection.SOURCE + "_protocol/versions")
    assert injection.everywhere(scenario, injection.SIGNAL, visits=1, source=source) > 300


def test_a_rank_that_is_stopped_inside_a_collective_cannot_join_the_wrong_one(
    rpc, world, monkeypatch
):
    publisher = Publisher(comm=world)
    publisher.publish(1, valued(1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Team, "broadcast", lambda *_: 1 / 0)
        publisher.publish(2, valued(2))
    with pytest.raises(rpc.MpirpcError, match="out of step"):
        publisher.publish(2, valued(2))


def test_a_ctrl_c_on_one_rank_fails_the_others_at_once_and_all_can_go_on(rpc, world):
    class Interrupted(nn.Module):
        def state_dict(self):
            raise KeyboardInterrupt

    publisher, is_last = Publisher(comm=world), me() == size() - 1
    with pytest.raises(KeyboardInterrupt if is_last else rpc.MpirpcError):
        publisher.publish(1, Interrupted() if is_last else valued(1))
    publisher.publish(1, valued(1))
    state = valued(0)
    assert Subscriber(0, comm=world).pull(state) == 1 and state["w"].all()


def test_a_long_wait_for_a_version_warns_ever_less_often(rpc, alone, monkeypatch, caplog):
    monkeypatch.setattr("mpirpc.weights._subscriber._POLL_SECONDS", 0.02)
    Publisher(comm=alone).publish(10, {"w": torch.ones(2)})
    subscriber = Subscriber(rpc.get_worker_info(), comm=alone, timeout=1)
    subscriber._patience = 0.1
    with pytest.raises(rpc.DeadlineError):
        subscriber.pull({"w": torch.zeros(2)}, at_least=11)
    pattern = r"has waited (\S+) s for version 11 of 'weights' from .*: the last published is 10"
    waited = re.findall(pattern, caplog.text)
    assert waited and waited == ["0.1", "0.2", "0.4", "0.8"][: len(waited)]
