"""Every use of a GPU's streams and events. Nothing here starts an accelerator that is not in use.

A `Mark` is an event: it tells when the work that is now in a stream has finished. Most functions
below relate a thread's streams to the default streams, on which handlers run. A `Fence` uses both
to pass a value safely from the thread that made it to another thread of the same rank.

Much care goes into not opening a CUDA context on a device that the rank does not use, since a
context takes memory there. torch's events end each call by selecting the thread's device again,
which is device 0 on a new thread, and CUDA then opens a context on it. So an event is only ever
used with its own device selected, and is never freed: it goes to `_spare_events` for reuse.

There is no lock. Streams are per thread, and the shared lists change by single operations.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import accelerator

from mpirpc._memory.gpu import _torch_private

_built_for = accelerator.current_accelerator()
_module: Any = torch.get_device_module(_built_for) if _built_for else None

# The type of device that has streams, such as "cuda", or None. Tensors on any other device are
# copied with blocking calls.
KIND = _built_for.type if _built_for and _torch_private.starts_on_demand(_module) else None
is_started = _torch_private.test_of_start(_module)

_spare_events: defaultdict[int, list[Any]] = defaultdict(list)
_defaults: list[torch.Stream] = []  # by device; see `default_streams`
_DO_NOTHING = [].clear  # unlike a lambda, it runs no Python code

copy_streams: set[torch.Stream] = set()  # those of `own_stream`
detour_streams: set[torch.Stream] = set()
handler_device = 0  # the current device with which each handler begins


def _new_event() -> Any:
    """Return an event that is never freed, not even when Python clears this module at its exit.

    It is of the device's own class, since `torch.Event` keeps the GIL while the driver blocks.
    """
    event = _module.Event()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
    return event


@functools.cache
def _for_events(stream: torch.Stream) -> Any:
    """Return the same stream in the device's own class, which is the one that its events take."""
    return _module.Stream(
        stream_id=stream.stream_id,
        device_index=stream.device_index,
        device_type=stream.device_type,
    )


class Mark:
    """An event that passes when the work that is now in `stream` has finished."""

    _release: Callable[[], object] = _DO_NOTHING  # until there is an event to give back

    def __init__(self, stream: torch.Stream) -> None:
        self.stream, spare = stream, _spare_events[stream.device_index]
        with accelerator.device_index(stream.device_index):
            try:
                self._event = spare.pop()
            except IndexError:
                self._event = _new_event()
            self._release = functools.partial(spare.append, self._event)
            self._event.record(_for_events(stream))

    # Gives the event back to `_spare_events`. An ordinary `__del__` would run Python code, in which
    # a signal's handler could raise, and Python would drop that exception. Here both the lookup of
    # `_release` and the call of it stay in C.
    __del__ = property(operator.attrgetter("_release"))

    def has_passed(self) -> bool:
        with accelerator.device_index(self.stream.device_index):
            return self._event.query()

    def hold_host(self) -> None:
        """Block this thread until the mark has passed."""
        with accelerator.device_index(self.stream.device_index):
            self._event.synchronize()

    def hold_stream(self, stream: torch.Stream) -> None:
        """Have later work in `stream` wait for this mark. The host does not wait."""
        if stream != self.stream:
            with accelerator.device_index(stream.device_index):
                self._event.wait(_for_events(stream))


def mark(device: torch.device) -> Mark:
    """Return a mark on this thread's current stream."""
    return Mark(accelerator.current_stream(device))


@functools.cache
def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    """Return a stream for our copies. It never waits for the program's work, so it is soon idle."""
    return _new_stream(device, copy_streams)


@functools.cache
def detour_stream(device: torch.device, number: int) -> torch.Stream:
    return _new_stream(device, detour_streams)


def _new_stream(device: torch.device, kind: set[torch.Stream]) -> torch.Stream:
    """torch has no private streams: it hands out those of a pool in turn.

    We take from the pool of high priority, which programs seldom use.
    """
    with accelerator.device_index(device.index):
        kind.add(stream := torch.Stream(device, priority=-1))
    return stream


@contextlib.contextmanager
def on(stream: torch.Stream) -> Iterator[None]:
    """Like `with stream`, except that leaving the block opens no context on the earlier device."""
    with accelerator.device_index(stream.device_index):
        outer = accelerator.current_stream(stream.device_index)
        try:
            accelerator.set_stream(stream)
            yield
        finally:
            accelerator.set_stream(outer)


def start() -> None:
    """Start the accelerator in this process, without opening a context on any device."""
    accelerator.current_device_index()


def default_streams() -> list[torch.Stream]:
    """Return each device's default stream, or an empty list while no device is in use.

    torch's first question about streams opens a context on the device of the thread that asks. So
    the question waits until some device has a context, and is then asked on that one.
    """
    if not _defaults:
        devices = range(accelerator.device_count())
        if in_use := [index for index in devices if _torch_private.has_context(str(KIND), index)]:
            # `torch.accelerator` has no name for the defaults, but a new thread starts on them.
            thread = threading.Thread(target=_find_defaults, args=(in_use[0], devices))
            thread.start()
            thread.join()
    return _defaults


def _find_defaults(in_use: int, devices: range) -> None:
    with accelerator.device_index(in_use):
        _defaults[:] = [*map(accelerator.current_stream, devices)]


def side_streams() -> list[torch.Stream]:
    """Return this thread's current streams that are not their device's default."""
    defaults = _defaults or default_streams()
    current = _torch_private.current_streams(len(defaults))
    return [] if current == defaults else [it for it in current if it not in defaults]


def busy_devices() -> list[torch.device]:
    """Return the devices whose default streams have unfinished work. This opens no context."""
    busy = []
    for stream in default_streams():
        if _torch_private.has_context(str(KIND), stream.device_index):
            # The question fails if a kernel has spoiled the context.
            with contextlib.suppress(RuntimeError), accelerator.device_index(stream.device_index):
                if not stream.query():
                    busy.append(stream.device)
    return busy


def is_capturing(device: torch.device) -> bool:
    """Return whether this thread is recording a CUDA graph, in which events cannot be tested."""
    ask = getattr(_module, "is_current_stream_capturing", None)
    with accelerator.device_index(device.index):
        return ask is not None and ask()


class Detour(Protocol):
    """A side stream that a thread uses in place of a default stream, which a collective holds.

    `rpc/_calls/nccl_detour.py` implements this, and explains each member.
    """

    def may_send(self, tensors: Iterable[torch.Tensor]) -> bool: ...

    def lead_default(self) -> None: ...

    def claim_for_default(self, tensor: torch.Tensor) -> None: ...

    def cut_short(self, reason: str) -> None: ...


class _ThreadState(threading.local):
    detour: Detour | None = None


this_thread = _ThreadState()


def end_detour(reason: str = "it sent or used GPU data that may depend on the collective") -> None:
    """Cut this thread's detour short, if it is on one. The reason is for a timeout's report."""
    if (detour := this_thread.detour) is not None:
        detour.cut_short(reason)


def set_stream(stream: torch.Stream) -> None:
    """Make a stream its device's current one, and keep the thread's current device."""
    with accelerator.device_index(stream.device_index):
        accelerator.set_stream(stream)


def follow_default() -> None:
    """Have this thread's later work wait for what is now in the default streams."""
    end_detour()
    for stream in side_streams() if is_started() else ():
        Mark(default_streams()[stream.device_index]).hold_stream(stream)


def lead_default() -> None:
    """Have later work in the default streams wait for what this thread has queued so far."""
    for stream in side_streams() if is_started() else ():
        Mark(stream).hold_stream(default_streams()[stream.device_index])


def keep_device_for_handlers() -> None:
    """Have handlers begin on this thread's current device.

    A new thread is on device 0, where even an optimizer's step would open a context.
    """
    global handler_device
    handler_device = accelerator.current_device_index() if is_started() else 0


def choose_on_start(index: int) -> None:
    """In a rank's child: make a device the current one, if and when the accelerator starts."""
    global handler_device
    if index:
        _torch_private.on_start(_module, functools.partial(_torch_private.go_back_to_device, index))
        handler_device = index


def begin_thread() -> None:
    """Put a new thread that will run handlers on their device."""
    if handler_device:
        _torch_private.go_back_to_device(handler_device)


def reset_thread() -> None:
    """Undo a handler's `set_stream` or `set_device`, which the next handler must not inherit."""
    for stream in side_streams():
        set_stream(default_streams()[stream.device_index])
    _torch_private.go_back_to_device(handler_device)


def thread_state() -> tuple[int, tuple[torch.Stream, ...]]:
    """Return this thread's device and side streams, for `restore_thread`. A detour is left out."""
    side = (each for each in side_streams() if each not in detour_streams)
    return accelerator.current_device_index(), tuple(side)


def restore_thread(device: int, side: Iterable[torch.Stream]) -> None:
    end_detour()
    reset_thread()
    for stream in side:
        set_stream(stream)
    _torch_private.go_back_to_device(device)


def claim(tensors: Iterable[torch.Tensor], stream: torch.Stream | None = None) -> None:
    """Keep the allocator from reusing this memory while a stream may still use it.

    By default, that is this thread's current stream on each tensor's device.
    """
    detour = this_thread.detour if stream is None else None
    for tensor in tensors:
        # Memory that torch does not own cannot be resized, and `cudaMallocAsync` asserts on it.
        if tensor.untyped_storage().resizable():
            tensor.record_stream(stream or accelerator.current_stream(tensor.device))
            if detour is not None:
                detour.claim_for_default(tensor)


class Fence:
    """Orders the use of a value on one thread after the GPU work that made it on another.

    Make the fence just after the value, on the same thread, and call `admit` before each use.

    The obvious way is an event on each device that the value has a tensor on, but only a search of
    everything that the value holds could tell which those are. So the fence marks the maker's side
    streams, of which there are usually none. Work on the default streams needs no mark: a user of a
    default stream is behind it anyway, and `admit` has any other stream wait for the defaults.
    """

    __slots__ = ("_claimed", "_marks")

    def __init__(self, *, is_fresh: bool = True) -> None:
        """Pass `is_fresh=False` if the value is older than all that this thread has queued."""
        if is_fresh and (detour := this_thread.detour) is not None:
            detour.lead_default()
        self._marks = [*map(Mark, side_streams())] if is_fresh else []
        # The sets of side streams that the allocator already knows to use the value. The empty
        # tuple stands for the default streams.
        self._claimed: set[tuple[torch.Stream, ...]] = set() if self._marks else {()}

    def admit(self, value: object) -> None:
        """Let this thread's current streams use the value. The host does not wait."""
        # Each operator is checked anyway, but a kernel of a C++ extension may be no operator.
        if (detour := this_thread.detour) is not None and not detour.may_send(gpu_tensors(value)):
            end_detour()
        for mark in self._marks:
            mark.hold_stream(torch.accelerator.current_stream(mark.stream.device_index))
        mine = tuple(side_streams())
        if mine and not (this_thread.detour is not None and detour_streams.issuperset(mine)):
            follow_default()
        if mine not in self._claimed:
            claim(gpu_tensors(value))
            self._claimed.add(mine)


def device_of(tensors: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
    """Return a block in which the current device is the first GPU that has any of these tensors."""
    indices = (tensor.device.index for tensor in tensors if tensor.device.type == KIND)
    return accelerator.device_index(next(indices, None))


def gpu_tensors(value: object) -> Iterator[torch.Tensor]:
    """Yield the GPU tensors in containers, in modules, and in the attributes of `value` itself."""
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
