"""Child processes in whole jobs: the script's names, signals, and the end of their rank."""

import signal
import sys

from mpirpc._process.processes import Process
from tests.support.launch import mpiexec, run, succeeded, write_script
from tests.support.peers import eventually

START = """
        import os, re, signal, subprocess, sys, threading, time
        import pytest
        import mpirpc
        from mpirpc.rpc._agent.agent import Agent
        from mpirpc.rpc._children.child import Child

        def new_child():
            return Child(Agent.current().endpoint)
"""


def test_a_child_has_the_scripts_names_and_output_but_does_not_run_it(tmp_path):
    source = """
        import collections, dataclasses, enum, functools, typing
        from random import random, uniform
        import numpy, torch
        from numpy.random import rand

        print("the script runs", flush=True)
        torch.set_default_dtype(torch.float64)
        model, lock = None, threading.Lock()

        class Color(enum.Enum):
            RED = 1

        class Pair(typing.NamedTuple):
            left: int

        @dataclasses.dataclass
        class Config:
            color: Color = Color.RED

        class Net(torch.nn.Linear):
            class Error(Exception):
                pass

            def fail(self):
                raise Net.Error

            def __init__(self):
                super().__init__(2, 2)

        CONFIG, Config.other, Net.other = Config(), Net, Config

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def load():
            global model
            model = Net()

        @torch.no_grad()
        def use(pair, config):
            assert isinstance(model, Net) and config == CONFIG and Config.other is Net
            print("from the child", end="")
            return Pair(fibonacci(pair.left)), CONFIG, model(torch.ones(2)).dtype

        def locked():
            with lock:
                pass

        def draw():
            return random(), uniform(0, 1), rand(), numpy.random.rand(), torch.rand(1).item()

        def inherited():
            names = [name for name in os.environ if name.startswith(("PMI", "OMPI"))]
            return names, len(os.listdir("/proc/self/fd")), threading.current_thread().name

        with mpirpc.init_rpc() as me:
            if me.id == 1:
                child, other = new_child(), new_child()
                child.call(load)
                assert child.call(use, (Pair(30), CONFIG)) == (Pair(832040), CONFIG, torch.float64)
                assert model is None
                with pytest.raises(Net.Error):
                    child.call(Net().fail)
                with pytest.raises(mpirpc.SerializationError, match="global 'lock'"):
                    child.call(locked)
                assert not {*child.call(draw)} & {*other.call(draw)}
                # The three standard ones, the link, the file for stacks, and the listing's own.
                assert other.call(inherited) == ([], 6, "MainThread")
                for call in mpirpc.workers, mpirpc.init_rpc, mpirpc.stats, mpirpc.Executor:
                    with pytest.raises(mpirpc.MpirpcError, match="is a child of rank 1"):
                        child.call(call)
                child.close()
                other.close()
    """
    out = succeeded(mpiexec(2, write_script(tmp_path, START + source)))
    assert (out.count("the script runs"), out.count("from the child")) == (2, 1)


def test_a_child_shares_its_ranks_signals_and_dies_with_it_even_after_sigkill(tmp_path):
    source = """
        from mpirpc._process.processes import Process

        def hang(path):
            sleeper = subprocess.Popen(["sleep", "100"])
            with open(path, "w") as file:
                print(os.getppid(), os.getpid(), sleeper.pid, file=file)
            sum(range(10**12))

        mpirpc.init_rpc()
        child, doomed = new_child(), new_child()
        starter = threading.Thread(target=child.call, args=(os.getpid,))
        starter.start()
        starter.join()
        with pytest.raises(mpirpc.WorkerLostError, match="died of SIGTERM"):
            doomed.call(signal.raise_signal, (signal.SIGTERM,))
        signal.signal(signal.SIGTERM, lambda *_: None)
        pids = child.call(os.getpid), child.call(os.getppid)
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        assert child.call(os.getpid) == pids[0]

        threading.Thread(target=child.call, args=(hang, (sys.argv[1],)), daemon=True).start()
        while not re.search(r"in hang\\n +sum", mpirpc.diagnose()):
            time.sleep(0.01)
        if not os.fork():  # which keeps the rank's sockets open, until the child is gone
            while Process.current()._replace(pid=pids[0]).state() != "gone":
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = run([sys.executable, write_script(tmp_path, START + source), tmp_path / "pids"])
    assert job.returncode == -signal.SIGKILL, job.stderr
    pids = [*map(int, (tmp_path / "pids").read_text().split())]
    assert len(pids) == 3
    eventually(lambda: all(Process.current()._replace(pid=it).state() == "gone" for it in pids))
