"""Workers outlive a signal to the whole job, and still end when their parent says so."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
import torch

from mpirpc import checkpoint
from mpirpc.checkpoint import _signals

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
METHODS = ["fork", "spawn", "forkserver"]


def signal_from_outside(*pids):
    for name in ("-TERM", "-USR1"):
        subprocess.run(["sh", "-c", 'kill "$@"', "sh", name, *map(str, pids)], check=True)


@pytest.fixture
def manager(tmp_path):
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    with checkpoint.CheckpointManager(tmp_path, signals=True, collective=False) as manager:
        yield manager
    for number, handler in before.items():
        signal.signal(number, handler)


def test_a_loader_goes_on_through_a_signal_to_every_process_and_the_step_is_saved(manager):
    loader = torch.utils.data.DataLoader(range(20), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    first = next(batches)
    (worker,) = multiprocessing.active_children()
    signal_from_outside(os.getpid(), worker.pid)
    assert torch.cat([first, *batches]).tolist() == list(range(20))
    assert manager.save_if_preempted(3, {"seen": 20})
    assert manager.latest_step() == 3


@pytest.mark.parametrize("method", METHODS)
def test_a_pools_worker_outlives_the_signal_from_its_start_and_obeys_its_parent(manager, method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        (worker,) = multiprocessing.active_children()
        signal_from_outside(worker.pid)
        assert pool.apply_async(os.getpid).get(60) == worker.pid
        if method == "forkserver":
            signal_from_outside(server := pool.apply(os.getppid))
            assert pool.apply(os.getppid) == server
        pool.apply_async(time.sleep, (600,))
    assert worker.exitcode == 0


@pytest.mark.parametrize("method", METHODS)
def test_a_process_of_the_programs_own_dies_of_sigterm_as_ever(manager, method):
    context = multiprocessing.get_context(method)
    reader, writer = context.Pipe()
    code = "writer.send(1); import time; time.sleep(600)"
    child = context.Process(target=exec, args=(code, {"writer": writer}), daemon=True)
    child.start()
    assert reader.poll(60)
    child.terminate()
    child.join(60)
    assert child.exitcode == -signal.SIGTERM


def test_workers_that_started_too_early_are_named(monkeypatch, caplog):
    monkeypatch.setattr(_signals, "_ever_shielded", set())
    monkeypatch.setattr(_signals, "_wrap_start", lambda: None)
    with multiprocessing.get_context("fork").Pool(1):
        (worker,) = multiprocessing.active_children()
        checkpoint.watch_signals().close()
    assert f"{worker.name} started before signals were watched" in caplog.text
