"""Actors, streams and the executor, when a signal comes at each line, or a worker is lost."""

import itertools
from concurrent.futures import BrokenExecutor

import pytest

import mpirpc
from mpirpc import Actor, ActorGroup, Executor, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._tracing import spans
from tests.support import agents, injection
from tests.support.faults import Alarm, forget
from tests.support.peers import echo, event, hold, signal, token

pytestmark = pytest.mark.slow

OURS = tuple(
    injection.SOURCE + "rpc/" + name
    for name in ("_actors", "_streams", "_executor", "_calls/group_caller")
)
FUTURES = tuple(injection.SOURCE + "rpc/" + it for it in ("_handles/future", "_handles/waits"))


def everywhere(scenario, source=OURS):
    def checked(run):
        def run_checked(action):
            outcome = run(action)
            assert outcome.error is outcome.injected
            forget(outcome.error)
            return outcome

        scenario(run_checked)
        assert mpirpc.rpc_sync(1, echo, (1,)) == 1

    assert (
        injection.everywhere(checked, injection.SIGNAL, error=Alarm, visits=1, source=source) > 20
    )


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_group_call_reaches_all_members_or_none(is_shared):
    with agents.running() as (_, both):
        group, numbers = ActorGroup([0, 1], list), itertools.count()
        if is_shared:
            mpirpc.rpc_sync(1, len, (group,))

        def scenario(run):
            number = next(numbers)
            run(lambda: [it().append(number) for it in (group.rpc_async, group.rpc_sync)])
            first, second = group.rpc_sync().copy()
            assert first == second

        everywhere(scenario)
        agents.shut_down(both)


def has_no_actor_or_stream(agent):
    lasting = {agent.callee.coroutines, agent.callee.nccl, agent.endpoint.gpu_queue}
    return agent.endpoint.background_work == lasting


def test_an_actor_that_was_half_made_or_half_closed_is_freed():
    with agents.running() as (_, both):
        everywhere(lambda run: run(lambda: Actor(1, list).close()))
        agents.until(lambda: has_no_actor_or_stream(both[1]))
        agents.shut_down(both)


def test_a_stream_gives_each_item_once():
    def read(stream, items):
        items.extend(stream)  # it keeps those before an exception

    with agents.running() as (_, both):

        def scenario(run):
            streams, items = [], []
            run(
                lambda: (
                    streams.append(mpirpc.rpc_stream(1, range, (5,), ahead=2))
                    or read(*streams, items)
                )
            )
            for stream in streams:
                read(stream, items)
                assert items == list(range(5))

        everywhere(scenario)
        agents.until(lambda: all(map(has_no_actor_or_stream, both)))
        agents.shut_down(both)


def test_an_executor_runs_each_task_once_and_keeps_its_slots():
    with agents.running() as (_, both):
        pool = Executor()

        def scenario(run):
            futures, name = [], token()

            def work():
                futures.extend(pool.submit(hold, name, at) for at in range(3))
                futures[2].cancel()
                signal(name)
                return [futures[0].result(), *pool.map(echo, [7])]

            outcome = run(work)
            signal(name)
            assert outcome.error or outcome.result == [0, 7]
            assert all(it.cancelled() or it.result() == at for at, it in enumerate(futures))

        everywhere(scenario)
        pool.shutdown()
        agents.shut_down(both)


def test_a_future_is_cancelled_or_gives_its_value():
    with agents.running(num_worker_threads=1) as (_, both):

        def scenario(run):
            name = token()
            futures = [mpirpc.rpc_async(1, hold, (name,)), mpirpc.rpc_async(1, signal, ((name,),))]

            def work():
                futures[1].cancel()
                signal(name)
                return [*mpirpc.as_completed(futures, timeout=10)], futures[0].wait(timeout=10)

            run(work)
            signal(name)
            assert len([*mpirpc.as_completed(futures)]) == 2
            assert futures[1].cancelled() == (futures[1].exception() is not None)
            assert futures[1].cancelled() != event((name,)).is_set()

        everywhere(scenario, FUTURES)
        agents.shut_down(both)


def test_an_interrupted_cancel_of_several_calls_leaves_none_held():
    with agents.running(num_worker_threads=1) as (_, both):

        def scenario(run):
            name = token()
            busy = mpirpc.rpc_async(1, hold, (name,))
            future = mpirpc.rpc_all_async(signal, ((name,),), workers=[1, 1])
            run(future.cancel)
            signal(name)
            assert len([*mpirpc.as_completed([busy, future], timeout=5)]) == 2
            assert future.cancelled() == (future.exception() is not None)
            assert future.cancelled() != event((name,)).is_set()

        everywhere(scenario, FUTURES)
        agents.shut_down(both)


@pytest.mark.parametrize(
    "use",
    [
        lambda: Executor().submit(echo, [0, 1]).result(),
        lambda: list(mpirpc.rpc_stream(1, range, (2,), ahead=1)),
    ],
    ids=["executor", "stream"],
)
def test_any_other_exception_leaves_rpc_working_or_failed_as_a_whole(use):
    def scenario(run):
        with agents.running() as (_, both):
            outcome = run(use)
            assert outcome.error or outcome.result == [0, 1]
            forget(outcome.error)
            if both[0].lifetime.failure is None:
                assert use() == [0, 1]
                agents.until(
                    lambda: all(it.is_idle for it in both[0].endpoint.background_work.copy())
                )

    source = tuple(injection.SOURCE + "rpc/" + it for it in ("_executor/dispatcher", "_streams"))
    assert injection.everywhere(scenario, injection.BARE, visits=1, source=source) > 20


def test_a_trace_joins_each_kind_of_call_to_its_handler(monkeypatch):
    monkeypatch.setattr(spans, "tracer", tracer := spans.Tracer())
    with agents.running() as (_, both):
        Actor(1, list).rpc_sync().copy()
        assert list(mpirpc.rpc_stream(1, range, (20,))) == list(range(20))
        assert Executor().submit(abs, -1).result() == 1
        agents.shut_down(both)
    handled = {span.call: span.function for span in tracer.spans if span.is_handler}
    joined = {handled[span.call] for span in tracer.spans if not span.is_handler}
    assert joined >= {"list", "list.copy", "range", "abs"}


def lose(agent):
    agent.shutdown.close(is_quiet=False)


def counting(name):
    try:
        yield from itertools.count()
    finally:
        signal(name)


def test_a_lost_worker_fails_its_actors_calls_and_streams():
    with agents.running(3) as (_, three):
        group, name = ActorGroup([1, 2], dict, ({"hold": hold},)), token()
        stream = mpirpc.rpc_stream(2, counting, (name,))
        assert next(stream) == 0
        lose(three[2])
        for use in (lambda: list(stream), group[1].rpc_sync().copy, group.rpc_sync().copy):
            with pytest.raises(WorkerLostError, match="worker2"):
                use()
        with pytest.raises(WorkerLostError):
            next(group[1].rpc_stream().keys())
        assert group.alive().rpc_sync().__len__() == [1]
        group.close()


def test_a_lost_reader_closes_its_stream():
    with agents.running() as (_, both):
        name = token()
        stream = mpirpc.rpc_stream(1, counting, (name,))
        next(stream)
        lose(both[0])
        hold(name)


def where(name):
    rank = Agent.current().workers.me.id
    signal((name, rank))
    return hold(name, rank)


def test_only_running_tasks_are_charged_for_a_loss():
    with agents.running(4) as (_, four):
        name, pool = token(), Executor(retries=1)
        futures = [pool.submit(where, name) for _ in range(6)]
        hold((name, 1))
        lose(four[1])
        agents.until(lambda: mpirpc.stats()["queued_tasks"] == 4)
        signal(name)
        assert {future.result() for future in futures} <= {2, 3}

        name = token()
        poison = pool.submit(where, name)
        for _ in range(2):
            agents.until(lambda: event((name, 2)).is_set() or event((name, 3)).is_set())
            rank = 2 if event((name, 2)).is_set() else 3
            event((name, rank)).clear()
            lose(four[rank])
        with pytest.raises(BrokenExecutor, match="no worker is left") as caught:
            poison.result()
        assert "where was tried on worker" in str(caught.value.__cause__)
        with pytest.raises(BrokenExecutor):
            pool.submit(int)
        signal(name)


def test_by_default_a_task_that_kills_its_worker_is_not_tried_again():
    with agents.running(3) as (_, three):
        name, pool = token(), Executor(retry_on=OSError)
        poison = pool.submit(where, name)
        hold((name, 1))
        lose(three[1])
        with pytest.raises(WorkerLostError, match=r"where was tried on worker1 \(rank 1\)$"):
            poison.result()
        signal(name)
        assert pool.submit(where, name).result() == 2


def test_tasks_fail_while_every_worker_is_silent_and_run_once_one_answers(monkeypatch):
    monkeypatch.setattr("mpirpc.rpc._executor.slot_keeper.SECONDS_TO_STOP", 0)
    monkeypatch.setattr("mpirpc.rpc._executor.slot_keeper._SECONDS_TO_ANSWER", 0)
    with agents.running(frozen=[1]) as (_, both):
        pool = Executor(timeout=0.5)
        sent, queued = pool.submit(int), pool.submit(int)
        assert "more than its timeout" in str(sent.exception())
        for future in queued, pool.submit(int):
            with pytest.raises(mpirpc.DeadlineError, match="did not run"):
                future.result()
        both[1].start()
        agents.until(lambda: pool.submit(int).exception() is None)
        agents.shut_down(both)


def test_leaving_at_once_fails_the_tasks_that_are_left():
    with agents.running() as (_, both):
        name, pool = token(), Executor()
        futures = [pool.submit(hold, name) for _ in range(3)]
        lose(both[0])
        signal(name)
        assert all("shut down" in str(future.exception(0)) for future in futures)


@pytest.mark.parametrize("wait", [mpirpc.rpc_sync, lambda *call: mpirpc.rpc_async(*call).wait()])
def test_a_timeout_says_whether_the_call_had_started(monkeypatch, wait):
    with agents.running(3, frozen=[2], num_worker_threads=1):
        with pytest.raises(TimeoutError, match="did not say whether the call had started"):
            wait(2, int, (), None, 0.001)
        monkeypatch.setattr("mpirpc.rpc._calls.pending._SECONDS_TO_SAY_WHY", 10)
        name = token()
        with pytest.raises(TimeoutError, match="The call had started"):
            wait(1, where, (name,), None, 2)
        with pytest.raises(TimeoutError, match="had not started, and will still run"):
            wait(1, where, (name,), None, 0.01)
        signal(name)
