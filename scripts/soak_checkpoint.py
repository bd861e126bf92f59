"""Kills jobs with SIGKILL at random moments of their saves, and checks what is left each time.

    python scripts/soak_checkpoint.py [--kills 200] [--seed 0] [--folder DIR]

Every job is a real one under mpiexec, on two or three ranks. It resumes from what the last job left
and saves until it is killed. After each kill the checkpoint must be whole, and must be the last
that a rank saw succeed, or the next. After each job's first save no debris may remain.

Importing torch would take most of the time. So mpiexec starts only a stub for each rank, which
hands its environment to this process over a local socket, and a fork of this one acts as the rank.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from mpirpc import checkpoint, sharding
from mpirpc._mpi import library
from mpirpc._process import launcher

ROWS, COLUMNS, TENSORS = 600, 512, 4
PATIENCE = 60.0

STUB = """
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
link.connect(sys.argv[1])
inherited = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
socket.send_fds(link, [json.dumps(dict(os.environ)).encode()], inherited)
link.recv(1)
os._exit(1)
"""


def whole(step: int) -> dict[str, Any]:
    """The state of a step. Every element depends on the step, so that no mixture can pass."""
    base = torch.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)
    tensors = {f"w{number}": base * (number + 1) + step for number in range(TENSORS)}
    return {"step": step, "replicated": base - step, **tensors}


def shards(step: int, spec: sharding.ShardingSpec) -> dict[str, Any]:
    state = whole(step)
    for number in range(TENSORS):
        state[f"w{number}"] = sharding.shard_tensor(state[f"w{number}"], spec)
    return state


def work(folder: Path, mode: str, link: socket.socket) -> NoReturn:
    """One rank of a job. It reports each step whose save has returned."""
    world = library.start().COMM_WORLD
    placements = [f"rank:{rank}/cpu" for rank in range(world.size)]
    state = shards(0, sharding.ChunkShardingSpec(world.size % 2, placements))
    manager = checkpoint.CheckpointManager(folder, keep=1)
    if mode == "manager":
        manager.restore(state)
    else:
        checkpoint.load(state, folder)
    first = state["step"] + 1
    while True:
        state["step"] += 1
        state["replicated"] -= 1
        for number in range(TENSORS):
            state[f"w{number}"].local_tensor().add_(1)
        if mode == "manager":
            manager.save(state["step"], state)
        elif mode == "async":
            checkpoint.async_save(state, folder).result()
        else:
            checkpoint.save(state, folder)
        if state["step"] == first and world.rank == 0:
            assert not has_debris(folder), f"debris outlived a save: {list(folder.rglob('*'))}"
        link.send(b"%d" % state["step"])


def has_debris(folder: Path) -> bool:
    names = [path.name for path in folder.rglob("*")]
    return any(
        sum(name.startswith(start) for name in names) > 1 for start in ("step", "generation")
    )


def fork_rank(stub: socket.socket, job: Callable[[], NoReturn]) -> int:
    environment, inherited, _, _ = socket.recv_fds(stub, 1 << 20, 1)
    if pid := os.fork():
        for descriptor in inherited:
            os.close(descriptor)
        return pid
    try:
        os.environ.update(json.loads(environment))
        if inherited:
            os.environ["PMI_FD"] = str(inherited[0])
        job()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def mpichs_shared_memory(pids: list[int]) -> set[str]:
    """The files that these ranks have mapped, and that MPICH leaves behind when it is killed."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(re.findall(r"/dev/shm/mpich_\w+$", maps, re.MULTILINE))


def run_and_kill(listener: socket.socket, folder: Path, mode: str, dice: random.Random) -> int:
    """Returns the last step that a rank saw saved."""
    ranks, pids, stubs = dice.choice([2, 3]), [], []
    reports, link = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    command = [*launcher.command(ranks), "-S", "-c", STUB, listener.getsockname()]
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    # Open MPI's launcher would wait a second for ranks that are dead already.
    environment = {**launcher.environment(), "PRTE_MCA_odls_base_sigkill_timeout": "0"}
    shared_memory: set[str] = set()

    def job() -> NoReturn:
        reports.close()  # so that the rank ends if this process does
        work(folder, mode, link)

    with reports, link, subprocess.Popen(command, env=environment, **quiet):
        try:
            for _ in range(ranks):
                stubs.append(listener.accept()[0])
                pids.append(fork_rank(stubs[-1], job))
            reports.settimeout(PATIENCE)
            steps = [int(reports.recv(32)) for _ in range(ranks)]
            shared_memory = mpichs_shared_memory(pids)
            began = time.monotonic()
            steps += [int(reports.recv(32)) for _ in range(ranks)]
            one_save = time.monotonic() - began
            time.sleep(dice.uniform(0, 1.5 * one_save))
            if dice.random() < 0.5:  # a launcher takes a moment to kill the others
                os.kill(dice.choice(pids), signal.SIGKILL)
                time.sleep(dice.uniform(0, one_save))
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            for pid in pids:
                os.waitpid(pid, 0)
            for stub in stubs:
                stub.close()
            for name in shared_memory:
                Path(name).unlink(missing_ok=True)
        reports.setblocking(False)
        while True:
            try:
                steps.append(int(reports.recv(32)))
            except BlockingIOError:
                return max(steps)


def check(folder: Path, mode: str, last_seen: int) -> str:
    path: Any = folder
    if mode == "manager":
        manager = checkpoint.CheckpointManager(folder)
        path = manager.path(manager.steps()[-1])
    state = checkpoint.read(path)
    assert state["step"] - last_seen in (0, 1), f"step {state['step']}, after {last_seen}"
    torch.testing.assert_close(state, whole(state["step"]), rtol=0, atol=0)
    if state["step"] > last_seen:
        return "the new checkpoint, before the save returned"
    return "the old checkpoint, beside debris" if has_debris(folder) else "the old checkpoint alone"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to save, to test that file system")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    dice, outcomes = random.Random(options.seed), Counter[str]()
    with (
        tempfile.TemporaryDirectory() as private,
        tempfile.TemporaryDirectory(dir=options.folder) as root,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(os.path.join(private, "ranks"))
        listener.listen()
        listener.settimeout(PATIENCE)
        modes = ["save", "async", "manager"]
        for mode in modes[:2]:
            checkpoint.save(whole(0), Path(root, mode), collective=False)
        checkpoint.CheckpointManager(Path(root, "manager"), collective=False).save(0, whole(0))
        for kill in range(options.kills):
            mode = modes[kill % len(modes)]
            folder = Path(root, mode)
            outcomes[check(folder, mode, run_and_kill(listener, folder, mode, dice))] += 1
    print(f"{outcomes.total()} kills, and each left a whole checkpoint:")
    for outcome, count in outcomes.most_common():
        print(f"{count:6}  {outcome}")


if __name__ == "__main__":
    main()
