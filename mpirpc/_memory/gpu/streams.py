"""Every use of streams and events. Nothing here starts an accelerator that is not in use.

torch's events end each call by choosing the thread's device again, which is 0 on a new thread, and
CUDA then opens a context there. So events are used only under their own device, and never freed.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import accelerator

from mpirpc._memory.gpu import _torch_private

_built_for = accelerator.current_accelerator()
_module = torch.get_device_module(_built_for) if _built_for else None

# The type of device that has streams, such as "cuda". Any other gets blocking copies.
KIND = _built_for.type if _built_for and _torch_private.starts_on_demand(_module) else None
is_started = _torch_private.test_of_start(_module)

_spare_events: defaultdict[int, list[torch.Event]] = defaultdict(list)
_defaults: list[torch.Stream] = []


class Mark:
    """The end of the work that is now in a stream."""

    _release: Callable[[], object] = int

    def __init__(self, stream: torch.Stream) -> None:
        self.stream, spare = stream, _spare_events[stream.device_index]
        try:
            self._event = spare.pop()
        except IndexError:
            self._event = torch.Event(stream.device)
        self._release = functools.partial(spare.append, self._event)
        with accelerator.device_index(stream.device_index):
            self._event.record(stream)

    # It runs no Python code, in which a signal's exception would be lost.
    __del__ = property(operator.attrgetter("_release"))

    def has_passed(self) -> bool:
        with accelerator.device_index(self.stream.device_index):
            return self._event.query()

    def hold_host(self) -> None:
        with accelerator.device_index(self.stream.device_index):
            self._event.synchronize()

    def hold_stream(self, stream: torch.Stream) -> None:
        """Have later work in that stream wait for this. The host goes on."""
        if stream != self.stream:
            with accelerator.device_index(stream.device_index):
                self._event.wait(stream)


def mark(device: torch.device) -> Mark:
    """For this thread's current stream."""
    return Mark(accelerator.current_stream(device))


@functools.cache
def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    """A stream for our copies. It never waits for a user's work, so it is soon through.

    torch hands out the streams of a pool in turn. Programs seldom use the one of high priority.
    """
    with accelerator.device_index(device.index):
        return torch.Stream(device, priority=-1)


@contextlib.contextmanager
def on(stream: torch.Stream) -> Iterator[None]:
    """`with stream`, but the end opens no context on the thread's earlier device."""
    with accelerator.device_index(stream.device_index):
        outer = accelerator.current_stream(stream.device_index)
        try:
            accelerator.set_stream(stream)
            yield
        finally:
            accelerator.set_stream(outer)


def start() -> None:
    """This opens no context."""
    accelerator.current_device_index()


def default_streams() -> list[torch.Stream]:
    """By device. It is empty while no device is in use, since torch's first question about streams
    opens a context on the device of the thread that asks."""
    if not _defaults:
        devices = range(accelerator.device_count())
        if in_use := [index for index in devices if _torch_private.has_context(str(KIND), index)]:
            # They are those of a new thread. `torch.accelerator` has no other name for them.
            thread = threading.Thread(target=_find_defaults, args=(in_use[0], devices))
            thread.start()
            thread.join()
    return _defaults


def _find_defaults(in_use: int, devices: range) -> None:
    with accelerator.device_index(in_use):
        _defaults[:] = [*map(accelerator.current_stream, devices)]


def side_streams() -> list[torch.Stream]:
    """This thread's current streams that are not their device's default."""
    defaults = _defaults or default_streams()
    current = _torch_private.current_streams(len(defaults))
    return [] if current == defaults else [it for it in current if it not in defaults]


def follow_default() -> None:
    """Have this thread's later work wait for what handlers have queued so far."""
    for stream in side_streams() if is_started() else ():
        Mark(default_streams()[stream.device_index]).hold_stream(stream)


def lead_default() -> None:
    """Have handlers' later work wait for what this thread has queued so far."""
    for stream in side_streams() if is_started() else ():
        Mark(stream).hold_stream(default_streams()[stream.device_index])


def reset_thread() -> None:
    """Undo a handler's `set_stream` or `set_device`, which the next one must not inherit."""
    for stream in side_streams():
        with accelerator.device_index(stream.device_index):
            accelerator.set_stream(default_streams()[stream.device_index])
    _torch_private.go_back_to_device(0)


def thread_state() -> tuple[int, tuple[torch.Stream, ...]]:
    """This thread's device and side streams, for `restore_thread`."""
    return accelerator.current_device_index(), tuple(side_streams())


def restore_thread(device: int, side: Iterable[torch.Stream]) -> None:
    reset_thread()
    for stream in side:
        with accelerator.device_index(stream.device_index):
            accelerator.set_stream(stream)
    _torch_private.go_back_to_device(device)


def claim(tensors: Iterable[torch.Tensor]) -> None:
    """Keep the allocator from reusing this memory while this thread's streams may still use it."""
    for tensor in tensors:
        tensor.record_stream(accelerator.current_stream(tensor.device))


class Fence:
    """Made just after the value. The default streams need no mark, since every user follows them.

    So it need not know the value's devices, which only a search of all that it holds could tell.
    """

    __slots__ = ("_claimed", "_marks")

    def __init__(self, is_fresh: bool = True) -> None:
        """Unless `is_fresh`, the value is older than anything that this thread has queued."""
        self._marks = [*map(Mark, side_streams())] if is_fresh else []
        self._claimed: set[tuple[torch.Stream, ...]] = set() if self._marks else {()}

    def admit(self, value: object) -> None:
        """Let this thread's current streams use the value. The host does not wait."""
        for mark in self._marks:
            mark.hold_stream(torch.accelerator.current_stream(mark.stream.device_index))
        if mine := tuple(side_streams()):
            follow_default()
        if mine not in self._claimed:
            claim(gpu_tensors(value))
            self._claimed.add(mine)


def gpu_tensors(value: object) -> Iterator[torch.Tensor]:
    """Those in containers, modules and the attributes of the outermost object."""
    pending, seen = [value, getattr(value, "__dict__", None)], set()
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            is_plain = type(each) in (torch.Tensor, torch.nn.Parameter)
            is_plain = is_plain and not (each.is_nested or each.is_quantized)
            if is_plain and each.layout is torch.strided and each.device.type == KIND:
                yield each
        elif isinstance(each, torch.nn.Module):
            pending.append(vars(each))
        elif isinstance(each, list | tuple | dict):
            pending += each.values() if isinstance(each, dict) else each
