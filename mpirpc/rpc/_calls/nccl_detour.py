"""Runs a handler's GPU work on a side stream, ahead of an NCCL collective that holds the default.

Meanwhile the program's host code has run ahead. It may have made or written any tensor, with a
kernel that is still queued behind the collective. On the detour that tensor would be stale, or
never written at all. So a `Detour` sees each operator first, and lets it stay only if the notes say
that all its operands are complete (`_memory/gpu/notes.py`). Anything else *cuts the detour short*:
the handler goes on on the default stream. The worst case is thus a wait, and not a wrong value.

The handler may hand a tensor to the program at any moment, through a queue or a lock. So the
default stream follows the detour after each operator, and not only at the end.

The program's use of such a tensor waits behind the collective, even if the tensor is dropped at
once. The allocator would give its memory to the detour's next operator. `record_stream` on every
tensor would prevent that, but each would put an event in the default stream, whose queue is finite
and stands still. So a detour keeps all the memory that it allocates. When it ends, it calls
`record_stream` on what is still in use, and *parks* the rest until the collective has ended.

A detour watches its handler until `close`, even after a cut. What the handler then reads behind the
collective, no later call may write ahead of it. And torch can still put the handler on the detour's
stream, since a backward pass runs on the streams of its forward pass.

    one operator:  admit --------> the operator --> _publish ---------------> count_writes
                   stay, or cut                     note the outputs; the     note the writes
                                                    default stream follows

The autograd engine's threads run a detour's methods too. `notes.lock` guards the notes.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import accelerator

from mpirpc._memory.gpu import notes, streams
from mpirpc._memory.gpu.buffers import bytes_on
from mpirpc._memory.gpu.collectives import Queued
from mpirpc._memory.gpu.notes import Note, Notes, Reading, Storage, dense_parts, storage_of
from mpirpc.rpc._torch_private import (
    UNSAFE_VIEW,
    DispatchMode,
    FunctionMode,
    backward_task,
    is_pure_view,
    never_compiled,
    run_compiled_code_eagerly,
    written_arguments,
)

_STREAMS = 8  # on each device; torch's pool has 32, and then gives out the same ones again
_SECONDS_BETWEEN_LOOKS = 0.002
# Following an operator puts a wait in the default stream's queue. So the detours round one
# collective do that only for so many operators. After that, the host waits for each.
_FOLLOWED_OPERATORS = 256
MOST_PARKED_BYTES = 4 << 30  # beyond this, no new detour goes round a collective

_aten, _Tensor = torch.ops.aten, torch.Tensor
_NO_DATA = (_aten.set_, _aten.record_stream, _aten.is_pinned)  # these touch no tensor's elements
# These make a tensor and read none. `lift_fresh` is how `torch.tensor` presents what it has made.
_MAKERS = (_aten.lift_fresh, _aten.new_empty, _aten.new_zeros, _aten.empty_like, _aten.zeros_like)
# torch may pass a new tensor through one of these, as in `zeros` and `matmul`. The handler then
# gets an alias with another count of writes than the one that was noted.
_RECOUNTS = (_aten.detach.default, UNSAFE_VIEW)
# These read a tensor's memory, or give out its address, where no dispatch mode sees it.
_RAW_READS = frozenset(
    (
        *(_Tensor.data_ptr, _Tensor.__dlpack__, _Tensor.__cuda_array_interface__.__get__),
        *(_Tensor.__repr__, _Tensor.__format__, _Tensor.tolist),
        *(_Tensor.new_tensor, torch.tensor, torch.as_tensor, torch.asarray),
    )
)


class Hold(Notes):
    """A collective that holds a default stream, and what its detours share."""

    def __init__(self, queued: Queued, readings: list[Reading]) -> None:
        super().__init__(readings)
        self.queued, self.device = queued, queued.device
        default = streams.default_streams()[self.device.index]
        # What each operator on a detour comes after: the default stream up to the collective, and
        # the latest operator on each other stream.
        self.marks: dict[torch.Stream, streams.Mark] = {}
        for earlier in notes.pending:
            self.marks |= earlier.marks if earlier.device == self.device else {}
        self.marks[default] = streams.Mark(default)
        self.operators = 0  # that its detours have run
        self.parked: list[Storage] = []
        self.parked_bytes = 0
        self.streams: list[torch.Stream] = []  # of its detours
        self.stream: torch.Stream | None = None  # the one for further detours

    def with_later(self) -> list[Hold]:
        """Return the collectives that a detour round this one goes round."""
        holds = notes.pending
        later = holds[holds.index(self) :] if self in holds else [self]
        return [each for each in later if each.device == self.device]

    def share(self, note: Note) -> None:
        """A detour has written a storage: after the earlier collectives, and before the later."""
        ahead = self.with_later()
        for each in notes.pending:
            if each in ahead:
                each.put(note)
            else:
                each.forget({id(note.storage())})

    def free_stream(self) -> torch.Stream | None:
        if self.stream is None:
            taken = {stream for each in notes.pending for stream in each.streams}
            pool = (streams.detour_stream(self.device, number) for number in range(_STREAMS))
            self.stream = next((each for each in pool if each not in taken), None)
            if self.stream is not None:
                self.streams.append(self.stream)
        return self.stream


class Detour:
    """One handler's way round a collective. One that is never started only watches its handler."""

    def __init__(self, device: torch.device, on_cut: Callable[[str], object]) -> None:
        self.device, self._on_cut = device, on_cut
        self.hold: Hold | None = None  # the collective, for as long as the handler is ahead of it
        self._default = streams.default_streams()[device.index]
        self._stream = self._default
        self._followed: dict[tuple[torch.Stream, torch.Stream], streams.Mark] = {}
        # Operators' writes that torch counts only after the dispatch mode has returned.
        self._uncounted: list[tuple[torch.Tensor, Note | None]] = []
        self._recounted: list[torch.Tensor] = []  # the results of `_RECOUNTS`, likewise
        self._awaited: streams.Mark | None = None  # the host waits for it once they are counted
        self._made: dict[int, Storage] = {}  # the memory that it has allocated, by id
        run_compiled_code_eagerly()  # a compiled kernel is no operator
        self._modes: list[Any] = [_Operators(self), _Functions(self)]
        for mode in self._modes:
            mode.__enter__()

    @property
    def has_started(self) -> bool:
        return self._stream != self._default

    def start(self, hold: Hold, stream: torch.Stream) -> None:
        self.hold, self._stream = hold, stream
        self._follow_marks(hold, stream)
        streams.set_stream(stream)
        streams.this_thread.detour = self

    def cut_short(self, reason: str) -> None:
        """Have the handler's further work come after the collective."""
        if self.hold is not None:
            self._on_cut(reason)
            self.lead_default()
            self.hold = None
            self._hand_memory_over()
        if backward_task() == -1:  # otherwise the engine chooses the streams
            self._leave()

    def _leave(self) -> None:
        if streams.this_thread.detour is self:
            streams.this_thread.detour = None
        if accelerator.current_stream(self.device.index) in streams.detour_streams:
            streams.set_stream(self._default)

    def close(self) -> None:
        """Call this on the handler's thread, however the handler has ended."""
        while self._modes:
            self._modes.pop().__exit__()
        try:
            self.lead_default()
        finally:
            self.hold = None
            self._leave()
        self._hand_memory_over()

    def _hand_memory_over(self) -> None:
        """Keep later detours from reusing memory that the default stream may have to read."""
        made, self._made = self._made, {}
        dropped = {key: each for key, each in made.items() if not notes.has_tensors(each)}
        in_use = [bytes_on(each, 0, 0) for key, each in made.items() if key not in dropped]
        streams.claim(in_use, self._default)
        # A detour round a collective that is queued after now will come after all those reads.
        with notes.lock:
            for hold in notes.pending:
                if hold.device == self.device:
                    hold.parked += dropped.values()
                    hold.parked_bytes += sum(each.nbytes() for each in dropped.values())

    def lead_default(self) -> None:
        """Have the default stream, and other detours, follow what is now in this one's stream."""
        self.count_writes()
        if (hold := self.hold) is not None:
            self._mark(hold, self._stream).hold_stream(self._default)

    def _mark(self, hold: Hold, stream: torch.Stream) -> streams.Mark:
        with notes.lock:
            mark = streams.Mark(stream)
            for each in hold.with_later():
                each.marks[stream] = mark
        return mark

    def _follow_marks(self, hold: Hold, stream: torch.Stream) -> None:
        for source, mark in hold.marks.copy().items():
            if self._followed.get((stream, source)) is not mark:
                mark.hold_stream(stream)
                self._followed[stream, source] = mark

    def claim_for_default(self, tensor: torch.Tensor) -> None:
        """Protect memory that the handler may give to the program, unless `_made` does that."""
        if tensor.device == self.device and id(storage_of(tensor)) not in self._made:
            streams.claim((tensor,), self._default)

    def may_send(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Return whether these tensors are complete on this detour."""
        hold, operands = self.hold, self._operands(tensors)
        return hold is not None and self._objection(hold, operands, ()) is None

    def _operands(self, values: Iterable[object]) -> list[torch.Tensor]:
        """Return the dense tensors on this device that make up these values, and have elements."""
        tensors = (each for each in _tensors_in(values) if each.device == self.device)
        return [part for each in tensors for part in dense_parts(each) if part.numel()]

    def _objection(
        self, hold: Hold, operands: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
    ) -> torch.Tensor | None:
        """Return an operand that needs the collective to have ended, if there is one."""
        self.count_writes()
        targets = {*map(id, notes.storages_of(written))}
        with notes.lock:
            for tensor in operands:
                note = hold.if_complete(storage_of(tensor), self)
                if note is None or not (note.writers or note.knows(tensor) or not note.watches):
                    return tensor
                if note.is_read_behind and id(note.storage()) in targets:
                    return tensor
            earlier = notes.pending[: notes.pending.index(hold)] if hold in notes.pending else []
        # An earlier collective may run on NCCL's own stream, which the detour does not follow.
        for each in earlier:
            if any(each.queued.writes(storage_of(tensor)) for tensor in operands):
                while each in notes.pending and not each.queued.has_ended():
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
        return None

    def admit(
        self, what: object, operands: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()
    ) -> None:
        """Make the current stream fit to run `what` on these operands, by a cut if need be."""
        if (hold := self.hold) is not None:
            stream = accelerator.current_stream(self.device.index)
            if stream == self._default:
                self.cut_short(f"it ran {what} on the default stream")
            elif (tensor := self._objection(hold, operands, written)) is None:
                self._follow_marks(hold, stream)
                return
            else:
                self.cut_short(
                    f"{what} used a tensor of shape {[*tensor.shape]} that is not known to be "
                    "independent of the collective"
                )
        self._go_behind(operands, written)

    def _go_behind(self, operands: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        stream = accelerator.current_stream(self.device.index)
        notes.forget(written)
        with notes.lock:
            for hold in notes.pending:
                for note in filter(None, map(hold.find, notes.storages_of(operands))):
                    note.is_read_behind = True
                if stream in streams.detour_streams:  # it will now wait for the collective
                    hold.stream = None if hold.stream == stream else hold.stream
                    hold.streams += {stream}.difference(hold.streams)
        if stream != self._default:
            streams.Mark(self._default).hold_stream(stream)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operator on the right side of the collective."""
        self.count_writes()
        result = self._run(op, args, kwargs)
        if op in _RECOUNTS:
            self._recounted.append(result)
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        family = getattr(op, "overloadpacket", None)
        if family in _NO_DATA or (is_pure_view(op) and family not in _MAKERS):
            result = op(*args, **kwargs)
            if family is _aten.set_:
                self._uncounted.append((result, None))
            return result
        if self._is_our_copy():
            return op(*args, **kwargs)
        operands = [] if family in _MAKERS else self._operands((*args, *kwargs.values()))
        written = self._operands(targets := written_arguments(op, args, kwargs))
        if operands:
            # A higher-order operator runs others unseen, and a collective's writes are undeclared.
            if "c10d" in op.namespace or op.namespace == "higher_order":
                self.cut_short(f"it ran {op}")
                written = operands
            self.admit(op, operands, written)
        hold, result, awaited, old = self.hold, None, None, notes.storages_of(operands)
        opened = _open(hold, written)
        try:
            result = op(*args, **kwargs)
            return result
        finally:
            try:
                outputs, ids = self._operands((result, targets)), {*map(id, old)}
                new = [each for each in outputs if id(storage_of(each)) not in ids]
                if operands or new:
                    awaited = self._publish(hold, new, opened)
                if targets:  # it has written these too, as through `out=`
                    opened += _open(hold, new)
            finally:
                # This comes last, since any torch function calls `count_writes`.
                self._uncounted += opened
                self._awaited = awaited or self._awaited

    def read_raw(self, name: str, values: Iterable[object]) -> None:
        """Call this before a function reads its arguments in a way that `run` does not see."""
        if (operands := self._operands(values)) and not self._is_our_copy():
            self.admit(name, operands)

    def _is_our_copy(self) -> bool:
        """Whether this thread is moving a message's bytes, as it may while it waits for a call."""
        return accelerator.current_stream(self.device.index) in streams.copy_streams

    def _publish(
        self, hold: Hold | None, new: list[torch.Tensor], opened: list[tuple[torch.Tensor, Note]]
    ) -> streams.Mark | None:
        """Make what an operator has made and written safe for the program and for other calls.

        Return a mark if the host must wait for that before the handler goes on.
        """
        stream = accelerator.current_stream(self.device.index)
        if stream == self._default:
            return None
        for tensor, _ in opened:  # a write may have given it new memory
            self.claim_for_default(tensor)
        if hold is None:
            mark = streams.Mark(stream)
            streams.claim(new, self._default)
        else:
            self._made.update((id(each), each) for each in notes.storages_of(new))
            with notes.lock:
                mark = self._mark(hold, stream)
                notes.note_new(new, hold.with_later(), self)
                hold.operators += 1
            if hold.operators > _FOLLOWED_OPERATORS:
                return mark
        mark.hold_stream(self._default)
        # The program may have queued a read of an older tensor behind the collective. The write
        # must end before the caller hears of it and joins, or that read could see half of it.
        return None if all(note.is_made_by(self) for _, note in opened) else mark

    def count_writes(self) -> None:
        """Finish the last operator, whose writes torch counts only once `run` has returned.

        The notes take those counts, so that a handler's own writes do not cut it short. The host
        waits only afterwards, or they would also take any write that the program made meanwhile.
        """
        if not (self._uncounted or self._recounted or self._awaited):
            return
        with notes.lock:
            uncounted, awaited, hold = self._uncounted, self._awaited, self.hold
            recounted, self._recounted = self._recounted, []
            self._uncounted, self._awaited = [], None
            for tensor in recounted:
                note = None if hold is None else hold.find(storage_of(tensor))
                if note and note.is_made_by(self) and len(note.watches) == 1 and note.knows(tensor):
                    note.add(tensor)
            for _, opened in uncounted:
                if opened is not None:
                    opened.renew()
                    opened.writers -= 1
            for tensor, opened in uncounted:
                if hold is not None and (note := hold.find(storage_of(tensor))) is not None:
                    if note.watches and not note.knows(tensor):
                        note.add(tensor)
                    if note is opened:
                        hold.share(note)
        if awaited is not None:
            awaited.hold_host()


def _open(hold: Hold | None, tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, Note]]:
    """Have these tensors' notes stay valid, whatever torch counts, until `count_writes`."""
    if hold is None or not tensors:
        return []
    with notes.lock:
        opened = [(each, note) for each in tensors if (note := hold.find(storage_of(each)))]
        for _, note in opened:
            note.writers += 1
    return opened


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, _Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _Operators(DispatchMode):
    def __init__(self, detour: Detour) -> None:
        super().__init__()
        self._detour = detour

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._detour.run(op, args, kwargs or {})


class _Functions(FunctionMode):
    def __init__(self, detour: Detour) -> None:
        self._detour = detour

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _RAW_READS:
            self._detour.read_raw(func.__name__, (*args, *kwargs.values()))
        try:
            return func(*args, **kwargs)
        finally:
            self._detour.count_writes()
