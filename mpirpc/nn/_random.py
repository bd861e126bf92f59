"""Lets an owner draw random numbers from its caller's generator, as one process would.

The caller sends the state of its CPU generator, and takes over the state that comes back. An
owner's GPU generator is seeded from that state.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import SimpleNamespace

import torch
import xxhash

from mpirpc.rpc.internal import nesting_depth

_lending = threading.Lock()  # held while an owner has this rank's state
# Held while this rank's generator has a caller's state. There is one for each depth of nesting,
# since with a single lock a call inside a call would wait for itself.
_borrowing: dict[int, threading.Lock] = {}


@contextlib.contextmanager
def lent() -> Iterator[SimpleNamespace]:
    """On the caller: give the `state` to send. Set `state` to the one that comes back."""
    if not _lending.acquire(blocking=False):  # another thread must not get the same numbers
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        yield SimpleNamespace(state=torch.Generator().manual_seed(seed).get_state())
        return
    try:
        yield (loan := SimpleNamespace(state=(sent := torch.get_rng_state())))
        if not torch.equal(loan.state, sent):
            torch.set_rng_state(loan.state)
    finally:
        _lending.release()


@contextlib.contextmanager
def drawing_from(state: torch.Tensor | None, device: str) -> Iterator[SimpleNamespace]:
    """On the owner: run the block with the caller's state, if any. Then give the new `state`."""
    after = SimpleNamespace(state=None)
    if state is None:
        yield after
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_borrowing.setdefault(nesting_depth(), threading.Lock()))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.set_rng_state(state)
        if (gpu := _generator_of(torch.device(device))) is not None:
            stack.callback(gpu.set_state, gpu.get_state())
            seeded = gpu.manual_seed(xxhash.xxh3_64_intdigest(state.numpy().data)).get_state()
        yield after
        if gpu is not None and not torch.equal(gpu.get_state(), seeded):
            torch.rand((), device="cpu")  # or the next call would get the same seed
        after.state = torch.get_rng_state()


def _generator_of(device: torch.device) -> torch.Generator | None:
    kind = torch.get_device_module(device) if device.type not in ("cpu", "meta") else None
    if kind is None or not hasattr(kind, "default_generators"):
        return None
    current = kind.current_device()  # which also fills `default_generators`
    return kind.default_generators[current if device.index is None else device.index]
