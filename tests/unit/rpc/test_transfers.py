"""What becomes of a message whose receiver is frozen, lost or out of memory. Rank 0 calls."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mpirpc
from mpirpc._mpi.transfer import outbox
from mpirpc._protocol import wire
from mpirpc.rpc._threads import scheduler
from tests.support import agents, injection, memory_mpi
from tests.support.peers import echo

LARGE = 1000


def total(tensor):
    _totals.append(tensor.sum().item())


_totals = []


def run_out_of_memory(monkeypatch, agent, above):
    take = agent.endpoint.pool.take

    def take_little(size):
        if size > above:
            raise MemoryError
        return take(size)

    monkeypatch.setattr(agent.endpoint.pool, "take", take_little)


@pytest.mark.parametrize(("short", "what"), [(1, "a call"), (0, "the result")])
@pytest.mark.parametrize("value", [torch.ones(5000), bytes(20_000)], ids=["tensor", "pickle"])
def test_no_memory_fails_one_call_of_many_and_frees_its_rrefs(monkeypatch, short, what, value):
    with agents.running(piece_bytes=512) as (_, both):
        run_out_of_memory(monkeypatch, both[short], 4 * LARGE)
        fits = [torch.full((LARGE,), float(at)) for at in range(6)]
        futures = [mpirpc.rpc_async(1, echo, (each,)) for each in fits[:3]]
        doomed = mpirpc.rpc_async(1, echo, ([fits[0], value, mpirpc.RRef(0)],), copy=False)
        futures += [mpirpc.rpc_async(1, echo, (each,)) for each in fits[3:]]
        message = rf"worker{short}.* has no memory for {what} of 24,\d\d\d bytes from worker"
        with pytest.raises(mpirpc.LimitError, match=message):
            doomed.wait()
        torch.testing.assert_close([future.wait() for future in futures], fits)
        agents.until(lambda: not any(map(agents.leftovers, both)))


@pytest.mark.parametrize(
    "let_go",
    [
        lambda tensor: None,
        lambda tensor: tensor.set_(torch.zeros(1)),
        lambda tensor: setattr(tensor, "data", torch.zeros(1)),
    ],
    ids=["dropped", "set_", "data"],
)
def test_memory_outlives_its_tensor_until_it_has_been_read(let_go):
    with agents.running(frozen=[1]) as (job, both):
        tensor = job.guard(torch.ones(LARGE))
        future = mpirpc.rpc_async(1, torch.sum, (tensor,), copy=False)
        let_go(tensor)
        del tensor
        gc.collect()
        both[1].start()
        assert future.wait() == LARGE


@pytest.mark.parametrize("is_changed", [False, True])
def test_an_argument_changed_after_a_timeout_never_reaches_the_handler(is_changed):
    _totals.clear()
    with agents.running(frozen=[1]) as (_, both):
        tensor = torch.ones(LARGE)
        with pytest.raises(TimeoutError):
            mpirpc.rpc_sync(1, total, (tensor,), timeout=0.01)
        tensor[-1] += is_changed
        both[1].start()
        agents.shut_down(both)
    assert _totals == ([] if is_changed else [LARGE])


def test_a_storage_that_is_freed_before_its_turn_fails_the_call():
    with agents.running(frozen=[1], piece_bytes=256) as (job, both):
        first, last = torch.ones(LARGE), job.guard(torch.ones(LARGE))
        future = mpirpc.rpc_async(1, torch.add, (first, last), copy=False)
        last.untyped_storage().resize_(0)
        both[1].start()
        with pytest.raises(mpirpc.SerializationError, match="resized while it was being sent"):
            future.wait()
        assert mpirpc.rpc_sync(1, torch.sum, (first,)) == LARGE


def test_a_frozen_rank_takes_few_of_mpis_buffers_and_then_gets_all_in_order():
    _totals.clear()
    with agents.running(3, frozen=[1], num_worker_threads=1) as (job, three):
        sent = [torch.full((1 if at % 3 else LARGE,), float(at)) for at in range(200)]
        for tensor in sent:
            mpirpc.rpc_async(1, total, (tensor,))
        assert mpirpc.rpc_sync(2, torch.sum, (sent[3],)) == 3 * LARGE
        assert job.unmatched(1) <= 2 * (outbox._BUFFERS_PER_RECEIPT + outbox._PIECES_IN_FLIGHT)
        three[1].start()
        agents.shut_down(three)
    assert _totals == [tensor.sum().item() for tensor in sent]


def test_a_burst_of_calls_leaves_in_batches_and_its_last_calls_need_no_wait(monkeypatch):
    sends, send = [], memory_mpi.Comm._send

    def count(comm, *args, **kwargs):
        sends.append(comm.rank)
        return send(comm, *args, **kwargs)

    monkeypatch.setattr(memory_mpi.Comm, "_send", count)
    _totals.clear()
    with agents.running(frozen=[0, 1], num_worker_threads=1) as (_, (caller, callee)):
        caller.scheduler._work, callee.scheduler._work = caller, callee
        with monkeypatch.context() as patch:
            patch.setattr(caller.scheduler, "drain", int)
            for at in range(200):
                mpirpc.rpc_async(1, total, (torch.tensor([at]),))
                callee.scheduler.drain()  # so it is never behind, which would make batches too
        assert sends.count(0) < 80 and caller.endpoint.channel.is_busy
        caller.start(), callee.start()
        agents.until(lambda: len(_totals) == 200)
    assert _totals == [*range(200)]


def test_one_poll_receives_a_large_message_and_the_next_takes_no_memory_before_its_turn():
    with agents.running(frozen=[1], num_worker_threads=1) as (_, (_, callee)):
        callee.scheduler._work, taken, take = callee, [], callee.endpoint.pool.take
        callee.endpoint.pool.take = lambda size: taken.append(size) or take(size)
        sizes = [LARGE + at for at in range(20)]  # so many that the last ones leave as one batch
        futures = [mpirpc.rpc_async(1, len, (torch.ones(size),)) for size in sizes]
        assert callee.scheduler.poll() and len(callee.scheduler.fresh) == 1
        while len(callee.scheduler.fresh) < len(sizes):
            before = len(callee.scheduler.fresh)
            callee.scheduler.poll()
            assert len(taken) <= before + 1
        callee.start()
        assert [future.wait() for future in futures] == sizes
        assert taken == [4 * size for size in sizes]


def test_a_receive_that_fails_with_its_senders_death_is_never_delivered(monkeypatch):
    with agents.running(frozen=[1]) as (_, (caller, callee)):
        delivered, receiver, receives = [], callee.endpoint.channel, []
        receive = memory_mpi.Message.Irecv

        def receive_slowly(message, buffer):
            receives.append(request := receive(message, buffer))
            request.done = False
            return request

        with monkeypatch.context() as patch:
            patch.setattr(memory_mpi.Message, "Irecv", receive_slowly)
            patch.setattr(receiver, "deliver", lambda _, data, __: delivered.append(bytes(data)))
            patch.setattr(receiver, "_is_death", lambda _: True)
            for message in (b"whole", b"cut off"):
                caller.endpoint.channel.send(1, message, is_counted=False)
                assert not receiver.poll()
            receives[0].done = receives[1].done = True
            receives[1].error = memory_mpi.ERR_OTHER
            assert [receiver.poll(), receiver.poll()] == [True, False]
        assert delivered == [b"whole"] and not receiver.is_busy


def test_each_call_times_out_at_its_own_deadline_whatever_is_answered_before():
    with agents.running(3, frozen=[2]):
        assert mpirpc.rpc_async(1, int, timeout=5).wait() == 0
        futures = [mpirpc.rpc_async(2, int, timeout=it) for it in (600, 0.2, 0, 0.01, 0.1)]
        for future in (futures[1], *futures[3:]):
            with pytest.raises(mpirpc.DeadlineError, match="more than its timeout"):
                future.wait(30)
        assert not futures[0].done() and not futures[2].done()
        assert mpirpc.stats()["deadlines"] == 1


def test_a_message_that_never_leaves_pins_nothing():
    with agents.running(frozen=[1]) as (_, both):
        kept = [mpirpc.rpc_async(1, int) for _ in range(30)]  # later calls wait in the outbox
        kept += [mpirpc.rpc_async(1, id, (mpirpc.RRef(at),)) for at in range(5)]
        both[1].shutdown.close(is_quiet=False)
        for future in kept:
            with pytest.raises(mpirpc.WorkerLostError):
                future.wait()
        for value in (0, torch.ones(LARGE)):
            with pytest.raises(mpirpc.WorkerLostError):
                mpirpc.rpc_sync(1, slice, (mpirpc.RRef(0), value))
        with pytest.raises(mpirpc.SerializationError):
            mpirpc.rpc_sync(0, slice, (mpirpc.RRef(0), threading.Lock()))
        gc.collect()
        agents.until(lambda: mpirpc.stats()["owned_rrefs"] == 0)


def test_an_empty_call_takes_few_python_calls(monkeypatch):
    """Counted on both ranks, since their number is most of its time. Idle polls are left out."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(injection.SOURCE):
            calls.append(frame.f_code.co_name)

    with agents.running(frozen=[0, 1]) as (_, (caller, callee)):
        caller.scheduler._work, callee.scheduler._work = caller, callee
        spin = scheduler.Scheduler._spin

        def serve_and_spin(*args):
            assert callee.scheduler.poll() and callee.scheduler._run_task(None)
            spin(*args)

        monkeypatch.setattr(scheduler.Scheduler, "_spin", serve_and_spin)
        assert mpirpc.rpc_sync(1, int) == 0
        sys.setprofile(count)
        try:
            mpirpc.rpc_sync(1, int)
        finally:
            sys.setprofile(None)
    assert 0 < len(calls) <= 45, " ".join(calls)


def test_a_call_waits_for_the_import_that_another_call_has_begun(tmp_path, monkeypatch):
    source = "import time\ndef value():\n    return LAST\ntime.sleep(0.2)\nLAST = 7\n"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with agents.running(frozen=[1]) as (_, both):
        futures = [mpirpc.rpc_async(1, __import__("slow_to_import").value) for _ in range(8)]
        del sys.modules["slow_to_import"]
        both[1].start()
        assert [future.wait() for future in futures] == [7] * 8
    del sys.modules["slow_to_import"]


def test_a_fetch_that_overtakes_the_call_that_makes_its_value_is_answered(monkeypatch):
    with agents.running(3) as (_, three):
        held = []
        with monkeypatch.context() as patch:
            patch.setitem(three[1].receive_callbacks, wire.CALL, held.append)
            rref = mpirpc.remote(1, abs, (-7,))
            future = mpirpc.rpc_async(2, mpirpc.RRef.to_here, (rref,))
            agents.until(lambda: held and three[1]._received[2] and three[1].scheduler.is_idle)
            gc.collect()  # the waiting fetch and the value's place refer only to each other
            three[1].endpoint.release_rrefs()
        three[1].callee.on_request(held.pop())
        assert future.wait() == 7


def test_no_memory_to_pack_a_call_is_a_limit():
    with agents.running(), pytest.raises(mpirpc.LimitError, match="worker0.*no memory to pack"):
        mpirpc.rpc_sync(1, len, (Unpackable(),))


class Unpackable:
    def __reduce__(self):
        return torch.empty(1 << 60, dtype=torch.uint8)


def test_a_shutdown_that_abandons_calls_ends_although_its_last_wave_never_arrives():
    with agents.running() as (_, (first, second)), ThreadPoolExecutor(1) as pool:
        on_wave = second.receive_callbacks[wire.WAVE]
        second.receive_callbacks[wire.WAVE] = lambda it: first.shutdown._waves.done or on_wave(it)
        other = pool.submit(second.shutdown.run, True, 10, abandon=True)
        mpirpc.shutdown(abandon=True)
        other.result()
        assert second.shutdown.is_closed and 0 in second.pending.lost
