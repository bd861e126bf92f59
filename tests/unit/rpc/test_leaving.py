"""How many messages it takes to end RPC without waiting for calls."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import mpirpc
from mpirpc.rpc._agent import shutdown
from tests.support import agents, memory_mpi

RANKS = 16


@pytest.mark.parametrize("abandon", [False, True])
def test_ranks_that_all_leave_do_not_each_tell_each(monkeypatch, abandon):
    sends, send = [], memory_mpi.Comm._send
    monkeypatch.setattr(shutdown, "_SECONDS_TO_LEAVE", 60)
    monkeypatch.setattr(shutdown, "_LONGEST_TO_LEAVE", 60)
    with agents.running(RANKS) as (_, everyone), ThreadPoolExecutor(RANKS) as threads:
        with monkeypatch.context() as patch:
            patch.setattr(
                memory_mpi.Comm, "_send", lambda *a, **k: sends.append(1) or send(*a, **k)
            )
            list(threads.map(lambda it: it.shutdown.run(abandon, 60, abandon=abandon), everyone))
        assert all(agent.shutdown.is_closed for agent in everyone)
    assert len(sends) <= (3 * RANKS * math.log2(RANKS) if abandon else 0)


def test_a_rank_that_stays_is_told_by_all_that_leave():
    with agents.running(4) as (_, (_, *others)), ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda it: it.shutdown.run(False, 0), others))
        for rank in (1, 2, 3):
            with pytest.raises(mpirpc.WorkerLostError, match="without waiting"):
                mpirpc.rpc_sync(rank, int)
