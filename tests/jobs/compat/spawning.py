"""A stock torch program for three ranks. Every process notes what it saw, in the folder given."""

import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc
import torch.multiprocessing as mp
from torch.multiprocessing import spawn

import __main__

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def note(name, **facts):
    (Path(sys.argv[1]) / f"{name}.json").write_text(json.dumps(facts))


def place():
    return [os.environ[name] for name in PLACE]


def with_gloo(index, label, parents_pid, counts, queue):
    dist.init_process_group("gloo")  # and left open, as many programs leave it
    rpc.init_rpc(f"worker{index}", rank=index, world_size=dist.get_world_size())
    total = torch.tensor(index + 1)
    dist.all_reduce(total)
    counts[index] += 1
    queue.put(index)
    pids = rpc.api._all_gather(os.getpid())
    note(
        f"{label}{index}",
        place=place(),
        total=total.item(),
        pids=[pids[name] for name in sorted(pids)],
        parent=[parents_pid, os.environ["PARENTS_PID"]],
    )
    if index:
        sys.exit(0)  # without a shutdown


def beside_the_parent(index, world_size):
    rpc.init_rpc(f"child{index}", rank=index, world_size=world_size)
    rpc.shutdown()


class Pids(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return os.getpid()


if __name__ == "__main__":
    rank = os.environ["RANK"]
    note(
        f"start{rank}",
        place=place(),
        pid=os.getpid(),
        argv=sys.argv,
        path=sys.path[0],
        main=[__main__.__file__, __main__.note is note],
        master=[os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]],
    )
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()

    os.environ["PARENTS_PID"] = str(os.getpid())
    counts, queue = torch.zeros(3), mp.get_context("spawn").SimpleQueue()
    for label, nprocs in (("three", 3), ("two", 2)):
        with socket.create_server(("127.0.0.1", 0)) as probe:  # each rank finds another port
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
        spawn(with_gloo, args=(label, os.getpid(), counts, queue), nprocs=nprocs)
    try:
        mp.spawn(print, nprocs=3, join=False)
    except RuntimeError as error:
        note(f"refused{rank}", error=str(error), place=place())

    children = mp.spawn(beside_the_parent, args=(3,), nprocs=2, join=False)
    rpc.init_rpc("parent", rank=2, world_size=3)
    pids = [rpc.rpc_sync(f"child{index}", os.getpid) for index in range(2)]
    was_done = children.join(timeout=0.01)
    rpc.shutdown()
    is_done = children.join()
    mp.spawn(beside_the_parent, args=(2,), nprocs=2, join=False).join()
    mp.spawn(lambda index: note(f"late{index}", pid=os.getpid()), nprocs=3)

    loaders = [
        torch.utils.data.DataLoader(Pids(), num_workers=1, multiprocessing_context=method)
        for method in ("fork", "spawn")
    ]
    note(
        f"end{rank}",
        counts=counts.tolist(),
        queued=sorted(queue.get() for _ in range(5)),
        children=[pids, children.pids(), was_done, is_done],
        loaders=[int(pid) for loader in loaders for pid in loader],
    )
