"""A job that uses one part of mpirpc, and whose rank 1 comes to a bad end.

victim.py team|backend|checkpoint|rpc FATE [TIMEOUT]
"""

import os
import signal
import sys
import time

from mpirpc._mpi import library


def fail():
    raise KeyError("the fault of rank one")


FATES = {
    "raise": fail,
    "exit0": sys.exit,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


def team(meet_fate, timeout):
    from mpirpc._mpi.teams.create import open_subteam, open_team

    everyone = open_team("test")
    pair = open_subteam(everyone, [1, 0], "pair") if everyone.rank < 2 else everyone
    meet_fate()
    pair.timeout = timeout
    pair.barrier("the meeting")


def backend(meet_fate, timeout):
    from datetime import timedelta

    import torch
    import torch.distributed as dist

    import mpirpc.distributed  # noqa: F401

    dist.init_process_group("mpi")
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=timeout))
    meet_fate()
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    assert total == dist.get_world_size()


def checkpoint(meet_fate, timeout):
    import torch

    from mpirpc import checkpoint

    checkpoint.save({"x": torch.ones(3)}, "saved")
    meet_fate()
    checkpoint.save({"x": torch.zeros(3)}, "saved", timeout=timeout)


def rpc(meet_fate, timeout):
    import mpirpc

    mpirpc.init_rpc()
    meet_fate()
    if mpirpc.get_worker_info().id == 0:
        mpirpc.rpc_sync(1, time.sleep, args=(min(timeout * 2, 20),), timeout=timeout)
    mpirpc.shutdown()


def main(part, fate, timeout="60"):
    def meet_fate():
        if library.start().COMM_WORLD.rank == 1:
            print("rank 1 was here", flush=fate in ("kill", "freeze"))
            FATES[fate]()

    globals()[part](meet_fate, float(timeout))


if __name__ == "__main__":
    main(*sys.argv[1:])
