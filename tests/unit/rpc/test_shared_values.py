"""Values of `put` on many hosts, each of which is one rank in memory, when something goes wrong."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mpirpc
from mpirpc._memory import segments
from mpirpc.rpc import _shared
from mpirpc.rpc._handles import rref as rrefs
from mpirpc.rpc._handles.rref import make_handle
from tests.support import agents, injection
from tests.support.faults import Alarm, forget

VALUE = torch.arange(40_000)
held = {}  # by rank, its handle of the value
pieces = Counter()  # by rank, those that it has sent
before_piece = []
read_piece = _shared.read_piece


def counted_piece(copy, start, size):
    pieces[copy._owner] += 1
    for action in before_piece:
        action(copy._owner, start)
    return read_piece(copy, start, size)


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    monkeypatch.setattr(segments.Segment, "open", lambda *_: None)
    monkeypatch.setattr(_shared, "read_piece", counted_piece)
    monkeypatch.setattr(_shared, "_FREEING_SECONDS", 0)
    yield
    for state in (held, pieces, before_piece):
        state.clear()


def hold(rref):
    held[rref._host.rank] = rref


def hand_out(everyone):
    for rank, agent in enumerate(everyone):
        agent.shared.host, agent.shared.piece_bytes = f"host{rank}", VALUE.nbytes // 4 + 100
    mpirpc.rpc_all(hold, (mpirpc.put(VALUE),))


def read_on(ranks):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return [*threads.map(lambda rank: torch.equal(held[rank].to_here(), VALUE), ranks)]


def test_ten_hosts_get_it_once_each_and_none_sends_it_more_than_four_times():
    with agents.running(10) as (_, everyone):
        hand_out(everyone)
        assert all(read_on([*range(10)] * 2))
        assert pieces.total() == 9 * 4 and max(pieces.values()) == 4 * 4
        held.clear()
        agents.until(lambda: not any(agent.shared.size for agent in everyone))
        agents.shut_down(everyone)


def leave_in_the_middle(agent):
    def action(rank, start):
        if rank == agent.endpoint.rank and start:
            threading.Thread(target=agent.shutdown.close, args=(False,)).start()
            agents.until(lambda: agent.shutdown.is_closed)

    before_piece.append(action)


def test_a_relay_that_is_lost_in_the_middle_is_replaced():
    with agents.running(7) as (_, everyone):
        hand_out(everyone)
        assert all(read_on([1]) + read_on([2, 3, 4]))
        leave_in_the_middle(everyone[1])
        assert all(read_on([5, 6])) and pieces[1]
        agents.until(lambda: len(mpirpc.workers(alive=True)) == 6)
        assert [it.id for it in mpirpc.workers(alive=True)] == [0, 2, 3, 4, 5, 6]


def test_after_the_owners_loss_only_the_ranks_that_have_the_value_can_read_it():
    with agents.running(3) as (_, everyone):
        hand_out(everyone)
        assert all(read_on([1]))
        leave_in_the_middle(everyone[0])
        for _ in range(2):
            with pytest.raises(mpirpc.WorkerLostError, match="worker0"):
                read_on([2])
        assert all(read_on([1]))


def test_a_reader_with_no_memory_fails_alone_and_can_try_again(monkeypatch):
    def refuse(size):
        raise MemoryError("none is available")

    with agents.running(3) as (_, everyone):
        hand_out(everyone)
        with monkeypatch.context() as patch:
            patch.setattr(_shared, "Segment", type("Full", (segments.Segment,), {}))
            patch.setattr(_shared.Segment, "__init__", lambda self, size: refuse(size))
            for _ in range(5):
                with pytest.raises(mpirpc.LimitError, match=r"worker1.*no memory to keep a copy"):
                    read_on([1])
        assert all(read_on([1, 2]))


def test_a_transfer_outlasts_the_timeout_of_its_reader():
    with agents.running() as (_, both):
        hand_out(both)
        go = threading.Event()
        before_piece.append(lambda *_: go.wait(10))
        with pytest.raises(mpirpc.DeadlineError):
            held[1].to_here(timeout=0.05)
        go.set()
        assert all(read_on([1])) and pieces[0] == 4


def test_an_rref_whose_creator_is_lost_before_its_call_arrives_is_done():
    with agents.running(3) as (_, three):
        rref_id = 2 << rrefs.CREATOR_SHIFT
        rref = make_handle(
            three[0].caller, rref_id, 0, three[0].endpoint.rrefs.receive(rref_id, 0, 2)
        )
        assert mpirpc.wait([rref], timeout=0) == ([], [rref])
        three[2].shutdown.close(is_quiet=False)
        assert mpirpc.wait([rref], timeout=10) == ([rref], [])
        with pytest.raises(mpirpc.WorkerLostError, match="never made"):
            rref.to_here()


@pytest.mark.slow
def test_a_signal_at_any_line_loses_nothing():
    source = [injection.SOURCE + it for it in ("rpc/_shared", "rpc/_handles/waits", "_memory/seg")]
    with agents.running() as (_, both):

        def scenario(run):
            theirs = mpirpc.rpc_sync(1, put_there, (mpirpc.remote(1, int),))
            later = mpirpc.rpc_async(1, int)
            outcome = run(lambda: (mpirpc.put(VALUE), theirs.to_here(), mpirpc.wait([later])))
            assert outcome.error is outcome.injected
            forget(outcome.error)
            assert torch.equal(theirs.to_here(), VALUE) and mpirpc.wait([later])[0]

        options = {"error": Alarm, "visits": 1, "source": tuple(source)}
        assert injection.everywhere(scenario, injection.SIGNAL, **options) > 20
        agents.until(lambda: not any(agent.shared.size for agent in both))


def put_there(rref):
    return rref._host.shared.put(VALUE)
