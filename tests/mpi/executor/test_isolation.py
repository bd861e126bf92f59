"""Tasks in child processes. Only rank 0 submits, so that few processes start."""

import asyncio
import ctypes
import functools
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, CancelledError, wait
from pathlib import Path

import numpy
import pytest
import torch

import mpirpc
from mpirpc import Executor, WorkerLostError
from mpirpc._process.processes import Process
from tests.support.peers import echo, eventually, me, stat

pytestmark = pytest.mark.mpi


def on_rank_0(test):
    @functools.wraps(test)
    def run(**fixtures):
        if me() == 0:
            test(**fixtures)

    return run


def isolated(**terms):
    return Executor([1], isolate=True, **terms)


def is_gone(pid):
    return Process.current()._replace(pid=pid).state() == "gone"


def segfault():
    ctypes.string_at(0)


def note(path):
    with open(path, "a") as file:
        print(os.getpid(), file=file)


def noted(path):
    return [*map(int, path.read_text().split())] if path.exists() else []


def hang(path):
    note(path)
    sum(range(10**12))  # which never gives up the GIL


class Deadly:
    def __reduce__(self):
        return segfault, ()


@on_rank_0
def test_a_crash_fails_only_its_task_and_a_new_child_runs_the_initializer(rpc, tmp_path):
    starts = tmp_path / "starts"
    with isolated(initializer=note, initargs=(starts,)) as pool:
        deaths = {
            r"segfault failed on worker1 .* died of SIGSEGV, at:\n.*\n +ctypes.string_at": [
                segfault
            ],
            "died of SIGKILL": [signal.raise_signal, signal.SIGKILL],
            "exited with status 3": [os._exit, 3],
            "died of SIGSEGV": [id, Deadly()],
        }
        futures = [(pool.submit(*call), pool.submit(os.getpid)) for call in deaths.values()]
        for text, (crashed, _) in zip(deaths, futures, strict=True):
            with pytest.raises(WorkerLostError, match=text):
                crashed.result()
        assert [after.result() for _, after in futures] == noted(starts)[1:]
        assert type(pool.submit(sys.exit, 1).exception()) is rpc.RemoteError
        assert stat(1, "child_processes") == 1
    assert all(map(is_gone, noted(starts))) and stat(1, "child_processes") == 0


def crash_until(path, tries):
    note(path)
    return len(noted(path)) if len(noted(path)) >= tries else segfault()


@on_rank_0
def test_a_crash_is_retried_only_if_asked(rpc, tmp_path):
    with isolated(retry_on=OSError) as pool:
        assert type(pool.submit(crash_until, tmp_path / "a", 2).exception()) is WorkerLostError
    with isolated(retries=2) as pool:
        assert pool.submit(crash_until, tmp_path / "b", 3).result() == 3
        error = pool.submit(crash_until, tmp_path / "c", 4).exception()
    assert "SIGSEGV" in str(error) and "crash_until was tried on worker1" in error.__notes__[0]
    assert [len(noted(tmp_path / name)) for name in "abc"] == [1, 3, 3]


@on_rank_0
def test_a_child_that_dies_while_idle_costs_no_task(rpc):
    with isolated() as pool:
        for victim in os.getpid, os.getpid, os.getppid:  # the last is the server that forks them
            pid, child = pool.submit(victim).result(), pool.submit(os.getpid).result()
            os.kill(pid, signal.SIGKILL)
            eventually(functools.partial(is_gone, child))
            assert pool.submit(os.getpid).result() != child


def start_slowly(path):
    note(path)
    time.sleep(1.2)


@pytest.mark.slow
@on_rank_0
def test_a_timeout_kills_the_child_and_the_next_start_does_not_count(rpc, tmp_path):
    with isolated(timeout=1, initializer=start_slowly, initargs=(tmp_path / "starts",)) as pool:
        hung, after = pool.submit(hang, tmp_path / "hung"), pool.submit(os.getpid)
        assert type(hung.exception()) is rpc.DeadlineError
        assert [*noted(tmp_path / "hung"), after.result()] == noted(tmp_path / "starts")
        assert is_gone(*noted(tmp_path / "hung"))


@on_rank_0
def test_cancel_kills_a_running_task_whose_stack_diagnose_shows(rpc, tmp_path):
    with isolated(retries=2) as pool:
        hung = pool.submit(hang, tmp_path / "hung")
        after, dependent = pool.submit(echo, "after"), pool.submit(echo, hung)
        eventually(lambda: re.search(r"in hang\n +sum", rpc.diagnose()))
        (pid,), report = noted(tmp_path / "hung"), rpc.diagnose()
        assert f"rank 1, child process {pid}" in report
        assert re.search(r"has been running hang for [\d.]+ s, called by worker0", report)
        assert hung.cancel() and hung.cancelled() and wait([hung], 0).done
        assert after.result() == "after" and is_gone(pid)
        assert type(dependent.exception()) is CancelledError
        for _ in range(10):  # at any moment of a task's life
            future = pool.submit(echo, 1)
            eventually(lambda future=future: future.running() or future.done())
            assert future.cancel() or future.result() == 1
    assert noted(tmp_path / "hung") == [pid]


@on_rank_0
def test_a_child_that_cannot_start_breaks_the_executor(rpc, tmp_path):
    causes = {segfault: "segfault failed on worker1 .* died of SIGSEGV", abs: "raised TypeError"}
    for initializer, cause in causes.items():
        with isolated(initializer=initializer) as pool, pytest.raises(BrokenExecutor, match=cause):
            pool.submit(int).result()
    (tmp_path / "once").touch()
    with isolated(initializer=Path.unlink, initargs=(tmp_path / "once",)) as pool:
        crashed, queued = pool.submit(segfault), pool.submit(int)
        assert type(crashed.exception()) is WorkerLostError
        assert "FileNotFoundError" in str(queued.exception())


kept = []


async def on_main_thread():
    await asyncio.sleep(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return threading.current_thread() is threading.main_thread()


def write_unflushed(path):
    kept.append(open(path, "w"))  # noqa: SIM115
    kept[-1].write("complete")


@pytest.mark.rpc_options(max_message_bytes=1 << 24)
@on_rank_0
def test_values_and_errors_cross_a_child_as_they_cross_a_call(rpc, tmp_path):
    base = torch.arange(1 << 20)
    value = [base, base[5:], numpy.arange(1 << 17), torch.eye(3).to_sparse(), "x" * (1 << 20)]
    with isolated(initializer=write_unflushed, initargs=(tmp_path / "log",)) as pool:
        whole, view, array, sparse, text = pool.submit(echo, value).result()
        whole += 1
        assert torch.equal(view, base[5:] + 1) and (array == value[2]).all() and text == value[4]
        assert torch.equal(sparse.to_dense(), torch.eye(3))
        assert pool.submit(on_main_thread).result()

        error = pool.submit(divmod, 1, 0).exception()
        assert type(error) is ZeroDivisionError and "in its child process" in str(error.__cause__)
        with pytest.raises(rpc.SerializationError, match="cannot pickle the call"):
            pool.submit(echo, threading.Lock())
        with pytest.raises(rpc.SerializationError, match="cannot pickle the result"):
            pool.submit(threading.Lock).result()
        with pytest.raises(rpc.LimitError, match="max_message_bytes"):
            pool.submit(torch.zeros, 1 << 23).result()
        with pytest.raises(rpc.MpirpcError, match="child of rank 1"):
            pool.submit(mpirpc.rpc_sync, 0, int).result()
        log = []
        with pytest.raises(rpc.MpirpcError, match="has changed 'log'"):
            pool.submit(lambda: log.append(1)).result()
    assert (tmp_path / "log").read_text() == "complete"


def gradient_of_square(x):
    x.square().sum().backward()
    return x.grad


@on_rank_0
def test_a_child_trains_its_own_copy_and_no_gradient_is_lost_in_silence(rpc):
    x = torch.ones(2, requires_grad=True)
    with isolated() as pool:
        assert pool.submit(gradient_of_square, x).result().tolist() == [2, 2]
        with pytest.raises(rpc.MpirpcError, match="backward"):
            pool.submit(gradient_of_square, 2 * x).result()
        with pytest.raises(rpc.MpirpcError, match="backward"):
            pool.submit(torch.neg, x).result().sum().backward()
        with torch.no_grad():
            assert not pool.submit(torch.neg, x).result().requires_grad


def keep(value):
    kept.append(value)


def take():
    return kept.pop()


@on_rank_0
def test_a_child_keeps_an_rref_alive_and_can_return_it(rpc):
    with isolated() as pool:
        pool.submit(keep, rpc.RRef("value")).result()
        rref = pool.submit(take).result()
        assert rref.to_here() == "value"
        with pytest.raises(rpc.MpirpcError, match="child process is no rank"):
            pool.submit(lambda it: it.to_here(), rref).result()
        del rref
        pool.submit(int).result()
        eventually(lambda: rpc.stats()["owned_rrefs"] == 0)
