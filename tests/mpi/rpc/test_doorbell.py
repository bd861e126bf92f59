"""A sleeping rank is woken by its bell. Naps last a minute here, so a lost ring fails a test."""

import time

import pytest
import torch

import mpirpc
from mpirpc._protocol import pacing
from mpirpc.rpc._agent.agent import Agent
from tests.support.models import driver
from tests.support.peers import echo, size

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi, pytest.mark.rpc_options(rpc_timeout=30)]


@pytest.fixture
def long_naps(monkeypatch):
    monkeypatch.setattr(pacing, "UNTIL_RUNG", 60)


def slowly(value):
    time.sleep(0.02)
    return value


def reaches_all():
    return Agent.current().scheduler._bells.reach_all


@pytest.mark.parametrize("length", [1, 1 << 11, 1 << 20])
@driver
def test_calls_and_late_answers_wake_a_sleeping_rank(long_naps, rpc, length):
    value = torch.arange(length)
    for to in range(size()):
        assert mpirpc.rpc_sync(to, reaches_all)
        for function in (echo, slowly):
            time.sleep(0.02)
            assert torch.equal(mpirpc.rpc_sync(to, function, (value,)), value)
            time.sleep(0.02)
            assert torch.equal(mpirpc.rpc_async(to, function, (value,)).wait(), value)


@driver
def test_a_deadline_passes_during_a_nap(long_naps, rpc):
    future = mpirpc.rpc_async(1, time.sleep, (0.5,), timeout=0.05)
    with pytest.raises(mpirpc.DeadlineError, match="more than its timeout"):
        future.wait()
