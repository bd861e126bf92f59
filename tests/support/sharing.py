"""A job with isolated and named actors that read one value of 64 MiB, and that ends on SIGUSR1.

sharing.py [FOLDER]

With a folder, it makes two actors busy, prints a line, and waits for the signal.
"""

import ctypes
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import torch

import mpirpc

BYTES = 64 << 20


class Reader:
    def total(self, rref):
        return int(rref.to_here().sum())

    def segments(self, rref):
        """The host, and the memory in which the value lies."""
        value = rref.to_here()
        maps = Path("/proc/self/maps").read_text().splitlines()
        (line,) = (it for it in maps if it.startswith(f"{value.data_ptr():x}-"))
        return socket.gethostname(), line.partition("memfd:")[2]

    def crash(self):
        ctypes.string_at(0)

    def spin(self, file):
        file.touch()
        while True:
            torch.ones(64, 64).mm(torch.ones(64, 64))
            time.sleep(0.001)


def drive(folder):
    rref = mpirpc.put(torch.ones(BYTES // 4, dtype=torch.int32))
    readers = mpirpc.ActorGroup(mpirpc.workers(), Reader, isolate=True, max_restarts=1)
    places = set(readers.rpc_sync().segments(rref))
    assert len(places) == len(dict(places)) and all(dict(places).values()), places
    crashed = readers[-1].rpc_async().crash()
    assert [*readers.map("total", [rref] * 8)] == [BYTES // 4] * 8
    assert mpirpc.wait([crashed])[0] and "SIGSEGV" in str(crashed.exception())
    mpirpc.Actor(len(readers) - 1, Reader, name="reader")
    assert mpirpc.rpc_all(total_by_name, (rref,)) == [BYTES // 4] * len(readers)
    if folder is not None:
        spinners = readers[-1], mpirpc.get_actor("reader")
        files = folder / "child", folder / "thread"
        calls = [it.rpc_async(0).spin(file) for it, file in zip(spinners, files, strict=True)]
        while not all(map(Path.exists, files)):
            assert not mpirpc.wait(calls, timeout=0.01)[0]
        print("both spin", flush=True)
        assert preempted.wait(100)
        assert readers[0].rpc_sync().total(rref) == BYTES // 4
        for spinner, call in zip(spinners, calls, strict=True):
            spinner.kill()
            assert mpirpc.wait([call])[0] and "has been killed" in str(call.exception())
    print(f"one copy on each of {len(places)} hosts")


def total_by_name(rref):
    return mpirpc.get_actor("reader").rpc_sync().total(rref)


if __name__ == "__main__":
    preempted = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: preempted.set())
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            drive(Path(sys.argv[1]) if sys.argv[1:] else None)
    assert mpirpc.stats()["shared_bytes"] == mpirpc.stats()["actors"] == 0
