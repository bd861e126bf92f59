"""Signals, frozen ranks, too little memory and bursts, on real ranks."""

import contextlib
import os
import resource
import signal
import threading
from pathlib import Path

import pytest
import torch

import mpirpc
from mpirpc import autograd
from tests.support import peers
from tests.support.peers import echo, eventually, held_on, hold, me, stat

pytestmark = pytest.mark.mpi


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, name):
        ctx.name_to_hold = name
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return hold(ctx.name_to_hold, gradient), None


def gated(tensor, name):
    return Gate.apply(tensor, name)


def backward_through(name):
    with autograd.context() as context:
        result = mpirpc.rpc_sync(1, gated, (torch.ones(3, requires_grad=True), name))
        autograd.backward(context, [result.sum()])


def gated_weight(name):
    return gated(torch.ones(3, requires_grad=True), name)


def backward_in_one_call(name):
    with autograd.context() as context:
        autograd.backward(context, [mpirpc.rpc_sync(1, gated_weight, (name,)).sum()])


def fill_the_window(name):
    for _ in range(100):
        mpirpc.rpc_async(1, hold, (name,))


def relay(name):
    return mpirpc.rpc_sync(1, hold, (name,))


WAITS = {
    "rpc_sync": relay,
    "future": lambda name: mpirpc.rpc_async(1, hold, (name,)).wait(),
    "to_here": lambda name: mpirpc.remote(1, hold, (name,)).to_here(),
    "local_value": lambda name: mpirpc.remote(0, relay, (name,)).local_value(),
    "rpc_all": lambda name: mpirpc.rpc_all(hold, (name,), workers=[1, 1]),
    "rpc_all_async": lambda name: mpirpc.rpc_all_async(hold, (name,), workers=[1, 1]).wait(),
    "window": fill_the_window,
    "backward": backward_through,
    "backward in one call": backward_in_one_call,
    "shutdown": lambda name: (mpirpc.rpc_async(1, hold, (name,)), mpirpc.shutdown()),
}


@pytest.mark.rpc_options(max_calls_in_flight=4, num_worker_threads=4)
@pytest.mark.parametrize("wait", WAITS)
def test_rpc_goes_on_after_a_caught_ctrl_c(rpc, wait):
    name = peers.world().bcast(peers.token())
    if me() == 0:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        main = threading.get_ident()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
            WAITS[wait](name)
        signal.signal(signal.SIGINT, before)
    peers.barrier()
    peers.signal(name)
    for value in range(3):
        sent = torch.full((100_000,), float(value))
        assert torch.equal(rpc.rpc_sync(peers.peer(), echo, (sent,)), sent)


def limit_memory(spare):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (used + spare if spare else most, most))


@pytest.mark.parametrize("short", [0, 1])
def test_a_rank_with_no_memory_fails_that_call_alone(rpc, short):
    if me() == 0:
        huge = 600_000_000
        call = (len, (torch.empty(huge // 4),)) if short else (torch.empty, (huge // 4,))
        rpc.rpc_sync(short, limit_memory, (500_000_000,))
        try:
            with pytest.raises(rpc.LimitError, match=f"worker{short}.*no memory.*{huge:,} bytes"):
                rpc.rpc_sync(1, *call)
        finally:
            rpc.rpc_sync(short, limit_memory, (None,))
        sent = torch.rand(1_000_000)
        assert torch.equal(rpc.rpc_sync(1, echo, (sent,)), sent)


@contextlib.contextmanager
def frozen(rank):
    pid = mpirpc.rpc_sync(rank, os.getpid)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("length", [100, 8000, 20_000])
def test_a_frozen_rank_does_not_cut_its_caller_off_from_the_others(rpc, length):
    if me() == 0:
        sent, futures = torch.ones(length), []
        with frozen(1):
            for at in range(600):
                futures.append(rpc.rpc_async(1, torch.sum, (sent * at,)))
                if at % 10 == 0:
                    assert rpc.rpc_sync(2, len, (sent,), timeout=peers.PATIENCE) == length
        assert [future.wait().item() for future in futures] == [length * at for at in range(600)]


class Counted:
    alive = most = 0

    def __init__(self):
        Counted.alive += 1
        Counted.most = max(Counted.most, Counted.alive)

    def __del__(self):
        Counted.alive -= 1


@pytest.mark.rpc_options(num_worker_threads=1)
def test_dropped_rrefs_are_freed_during_a_burst(rpc):
    if me() == 0:
        for _ in range(4000):
            rpc.remote(1, Counted)
        assert 0 < rpc.rpc_sync(1, getattr, (Counted, "most")) <= 200


@pytest.mark.rpc_options(num_worker_threads=1, max_calls_in_flight=8)
def test_calls_that_timed_out_count_against_the_window(rpc):
    name = peers.world().bcast(peers.token())
    if me() == 0:
        for _ in range(30):
            with pytest.raises(TimeoutError) as caught:
                rpc.rpc_sync(1, hold, (name,), timeout=0.005)
        assert "max_calls_in_flight" in str(caught.value)
    peers.barrier()
    queued = rpc.stats()["queued_handlers"]
    peers.signal(name)
    assert queued <= 12  # with the few that ask for credit back
    assert rpc.rpc_sync(peers.peer(), abs, (-1,)) == 1


def wait_for(rref):
    return rref.to_here()


@pytest.mark.rpc_options(max_waiting_handlers=20)
def test_handlers_past_the_limit_are_named_and_still_reach_the_call_that_they_wait_for(rpc, caplog):
    if me() == 0:
        with held_on(0) as name:
            value = rpc.remote(0, hold, (name, 7))
            futures = [rpc.rpc_async(1, wait_for, (value,)) for _ in range(60)]
            eventually(lambda: stat(1, "running_handlers") == 61)
        assert torch.futures.wait_all(futures) == [7] * 60
    peers.barrier()
    assert ("max_waiting_handlers in Options is 20" in caplog.text) == (me() == 1)
