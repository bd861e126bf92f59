"""The GPU of tests/gpu: CUDA's, which may be `cuda_stand_in`, or else the simulated one.

It is a pytest plugin only so that `-p tests.support.gpus` loads it before anything of mpirpc.
"""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support import simulated_gpu

IS_SIMULATED = not torch.cuda.is_available()
IS_STAND_IN = "CUDA_STAND_IN" in os.environ
CAN_STALL = IS_SIMULATED or IS_STAND_IN  # for as long as a test likes
if IS_STAND_IN:
    stand_in = ctypes.CDLL("libcuda.so.1")
    stand_in.stand_in_pinned_bytes.restype = ctypes.c_long
    GPU = torch.device("cuda", 1)
elif IS_SIMULATED:
    library = simulated_gpu.install()
    controls = library.controls
    GPU = torch.device(simulated_gpu.NAME, 1)  # so that a context on device 0 shows
else:
    GPU = torch.device("cuda", 0)

MAPS = {name: {GPU: GPU} for name in ("worker0", "worker1")}
SMALL, LARGE = 100, 1_200_000  # elements: inside the message, and over two slots of the ring
SIZES = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])

_DELAY_CYCLES = 10_000_000 if IS_STAND_IN else 100_000_000
_STALL_CYCLES = 2_000_000_000


def simulated_only(test):
    return pytest.mark.skipif(not IS_SIMULATED, reason="it steers the simulated GPU")(test)


def stand_in_only(test):
    return pytest.mark.skipif(not IS_STAND_IN, reason="it needs the stand-in for CUDA")(test)


@contextlib.contextmanager
def on(stream=None):
    """A new stream, or this one. The block opens no context on the thread's earlier device."""
    with torch.accelerator.device_index(GPU.index), stream or torch.Stream(GPU) as current:
        yield current


def delay():
    """Hold up the current stream for a while. A simulated one is always late."""
    if not IS_SIMULATED:
        torch.cuda._sleep(_DELAY_CYCLES)


def numbers(size, first=0):
    return torch.arange(size, dtype=torch.float32) + first


def late(size, first=0):
    """`numbers`, which the current stream has yet to write."""
    tensor = torch.zeros(size, device=GPU)
    delay()
    return torch.arange(size, out=tensor).add_(first)


def holds(tensor, size, first=0):
    """Whether it is on the GPU, and is `numbers` for the current stream."""
    return tensor.device == GPU and torch.equal(tensor.detach().cpu(), numbers(size, first))


@contextlib.contextmanager
def stalled(stream=None):
    """A stream that runs nothing during the block, which fails if anything has waited for it."""
    with on(stream) as stream:
        if IS_SIMULATED:
            library.simulated_stall()
        elif IS_STAND_IN:
            stand_in.stand_in_stall(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        else:
            torch.cuda._sleep(_STALL_CYCLES)
        end = stream.record_event()
    try:
        yield stream
        assert not end.query() and not end.query(), "something waited for the stalled stream"
    finally:
        if IS_SIMULATED:
            controls.is_stalled = False
        elif IS_STAND_IN:
            stand_in.stand_in_end_stalls()


@contextlib.contextmanager
def steered(**values):
    """Set the simulated GPU's controls for the block. On a real one this does nothing."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items() if IS_SIMULATED else ():
            patch.setattr(controls, name, value)
        yield


def empty_the_ring():
    from mpirpc._memory.gpu.buffers import ring

    ring.write_off(len(ring._free))
    ring._free.clear()


def needs(*waits):
    """Mark an ordering test. It also runs once without each of these, and must then fail.

    A wait is named by the place that asks for it and what it calls, as "streams.admit:hold_stream".
    Several in one string are removed together.
    """
    removed = [None, *(waits if IS_SIMULATED else ())]
    ids = [f"without {wait}" if wait else "whole" for wait in removed]

    def mark(test):
        return pytest.mark.parametrize("removed_wait", removed, ids=ids, indirect=True)(test)

    return mark


def remove_wait(patch, wait):
    from mpirpc._memory.gpu import streams

    place, name = wait.split(":")
    owner = streams.Mark if hasattr(streams.Mark, name) else streams
    real = getattr(owner, name)

    def skipped(*arguments):
        frame = sys._getframe(1)
        code = (frame.f_back if frame.f_code is skipped.__code__ else frame).f_code
        path = Path(code.co_filename)
        module = path.parent.name if path.stem == "__init__" else path.stem
        return f"{module}.{code.co_name}" == place or real(*arguments)

    patch.setattr(owner, name, skipped)


def leads(test):
    """Run the test on rank 0, while the others serve."""

    @functools.wraps(test)
    def on_rank_0(*args, **kwargs):
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 0:
            test(*args, **kwargs)

    return on_rank_0
