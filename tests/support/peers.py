"""Who is who in a test, and ways to hold a handler until the test lets it go."""

import contextlib
import threading
import time
import uuid

import mpirpc

PATIENCE = 30.0

_events = {}


def me():
    return mpirpc.get_worker_info().id


def size():
    return len(mpirpc.workers())


def peer(step=1):
    return (me() + step) % size()


def echo(value):
    return value


def token():
    return uuid.uuid4().hex


def event(name):
    return _events.setdefault(name, threading.Event())


def signal(name):
    event(name).set()


def hold(name, value=None):
    assert event(name).wait(PATIENCE), "the signal never came"
    return value


@contextlib.contextmanager
def held_on(rank):
    """A name for `hold` to wait for on that rank, until the block ends."""
    name = token()
    try:
        yield name
    finally:
        mpirpc.rpc_sync(rank, signal, (name,))


def eventually(condition):
    """For what no event announces, such as a count in `stats()`."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def stat(rank, name):
    return mpirpc.rpc_sync(rank, mpirpc.stats)[name]


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def barrier():
    """Unlike MPI's blocking barrier, this leaves the cores to the ranks that still work."""
    eventually(world().Ibarrier().Test)
