"""The members of a group stay in step when a call's sending goes wrong."""

import contextlib

import pytest
import torch

import mpirpc
from mpirpc import ActorGroup, DeadlineError, LimitError, WorkerLostError
from mpirpc._protocol import wire
from tests.support import agents
from tests.support.peers import echo, hold, signal, token


class Trainer:
    def __init__(self):
        self.steps = []

    def step(self, batch):
        self.steps.append(float(torch.as_tensor(batch).mean(dtype=torch.float32)))
        return self.steps


@contextlib.contextmanager
def frozen(agent):
    with agent.scheduler._poll_lock:
        yield


@pytest.mark.parametrize("elements", [1 << 12, 1 << 19])
def test_changing_an_argument_after_a_timeout_leaves_all_members_the_first_value(elements):
    with agents.running(3) as (_, three):
        group, batch = ActorGroup([1, 2], Trainer), torch.ones(elements)
        with frozen(three[2]):
            with pytest.raises(DeadlineError):
                group.rpc_sync(timeout=0.01).step(batch)
            batch.fill_(2)
        assert group.rpc_sync().step(batch) == [[1, 2], [1, 2]]
        agents.shut_down(three)


def test_a_call_for_which_one_member_has_no_memory_runs_on_none(monkeypatch):
    def refuse(size):
        raise MemoryError

    with agents.running(3) as (_, three):
        group = ActorGroup([1, 2], Trainer)
        monkeypatch.setattr(three[2].endpoint.pool, "take", refuse)
        large, small = group.rpc_async().step(torch.ones(1 << 19)), group.rpc_async().step(2)
        with pytest.raises(LimitError, match="no member .* worker2 .* has no memory"):
            large.wait()
        assert small.wait() == [[2], [2]]
        agents.shut_down(three)


def step_and_forget(group, value):
    group.remote().step(value)


@pytest.mark.parametrize(
    ("unsent", "to", "expected"),
    [(wire.CALL, {2}, [2]), (wire.VERDICT, {1, 2}, [2]), (wire.VERDICT, {2}, [1, 2])],
    ids=["the call to one", "the verdict to both", "the verdict to one"],
)
def test_the_last_call_of_a_lost_driver_runs_on_all_members_or_none(unsent, to, expected):
    with agents.running(4) as (_, four):
        group, name = ActorGroup([1, 2], Trainer), token()
        channel, send = four[3].endpoint.channel, four[3].endpoint.channel.send

        def send_some(rank, message, *rest):
            if message[0] != unsent or rank not in to:
                return send(rank, message, *rest)
            return signal(name) or True

        channel.send = send_some
        mpirpc.rpc_sync(3, step_and_forget, (group, 1))
        hold(name)
        later = group.rpc_async().step(2)
        four[3].shutdown.close(is_quiet=False)
        first, second = later.wait()
        assert first == second and sorted(first) == expected


def test_a_shared_group_outlives_a_member():
    with agents.running(4) as (_, four):
        group = mpirpc.rpc_sync(1, echo, (ActorGroup([1, 2, 3], Trainer),))
        with frozen(four[1]):
            waiting = group.rpc_async().step(1)
            four[1].lifetime.is_over = True
        four[1].shutdown.close(is_quiet=False)
        with pytest.raises(WorkerLostError):
            waiting.wait()
        assert group.alive().rpc_sync().step(2) == [[1, 2], [1, 2]]
        group.close()


def test_a_shared_group_outlives_its_maker():
    with agents.running(4) as (_, four):
        group = mpirpc.rpc_sync(3, ActorGroup, ([1, 2], Trainer))
        four[3].shutdown.close(is_quiet=False)
        assert group.rpc_sync().step(1) == [[1], [1]]
