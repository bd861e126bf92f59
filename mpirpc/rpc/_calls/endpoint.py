"""What the caller and the callee of one rank share: the channel, the codec, RRefs and contexts.

`encode` and `decode` turn values into messages and back, and turn whatever goes wrong there into a
SerializationError or a LimitError that names the rank. They run users' code, and any exception may
stop them. `send` adds the header and the envelope, counts the RRefs that leave, and hands the
message to the channel.

A user's thread may call `send` and `post` only inside a critical section, because a signal's
exception in the middle would leave counts that do not match what was sent. The endpoint has no
lock: each of its parts guards itself.
"""

from __future__ import annotations

import functools
import marshal
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._memory.gpu.buffers import Shortage
from mpirpc._memory.gpu.collectives import fellows
from mpirpc._memory.pool import StoragePool
from mpirpc._memory.views import is_out_of_memory
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer.channel import Channel
from mpirpc._mpi.transfer.doorbell import Bells
from mpirpc._process.interrupts import atomic_or_fatal, came_from_handler
from mpirpc._protocol import wire
from mpirpc._protocol.wire import DeviceMap, Message
from mpirpc.errors import LimitError, SerializationError
from mpirpc.rpc._calls.gpu_queue import GpuQueue, Outgoing
from mpirpc.rpc._grad import call_graphs
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._grad.contexts import Context, Contexts, Linking
from mpirpc.rpc._handles.rref import RRef
from mpirpc.rpc._handles.rref_table import RRefTable
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization import plain
from mpirpc.rpc._serialization.codec import PICKLE, Codec, unpickle
from mpirpc.rpc._serialization.gpu_payload import GpuPayload
from mpirpc.rpc._serialization.packed import Packed, same_devices
from mpirpc.rpc._serialization.parts import Encoded, Parts
from mpirpc.rpc._serialization.returned import ChangedError, Returned
from mpirpc.rpc._threads.lifetime import BackgroundWork, Lifetime
from mpirpc.rpc._threads.scheduler import Scheduler
from mpirpc.rpc._tracing.spans import SpanRecorder
from mpirpc.rpc._workers import Directory

_pack_header = wire.HEADER.pack
_HEADROOM = 1024  # bytes for a header, an envelope and a short pickle


# Is given the value being sent, and the GPU of a tensor in it that the device map does not name. If
# it returns, the tensor arrives on the CPU. It may raise `Unmapped` instead.
UnmappedCheck = Callable[[Any, torch.device], object]


class Topology(NamedTuple):
    """What the ranks agreed on at start-up."""

    team: Team
    workers: Directory
    order: list[int]  # each worker's rank in the team
    epoch: int  # the number of this `init_rpc`
    inline_bytes: int
    bells: Bells
    serial: frozenset[int] = frozenset()  # the workers that have one thread for handlers


class Unmapped(SerializationError):
    """A tensor is on a GPU that the device map does not name, and an `UnmappedCheck` refuses
    that."""


class Endpoint:
    def __init__(
        self, topology: Topology, options: Options, lifetime: Lifetime, scheduler: Scheduler
    ) -> None:
        self.team, self.workers, self.order, epoch, inline_bytes, bells, serial = topology
        self.rank = self.workers.me.id
        self.label = self.workers.label(self.rank)
        self.lifetime, self.scheduler, self.on_broken = lifetime, scheduler, lifetime.on_broken
        self.spans = SpanRecorder(self.workers, epoch)
        self.pool = StoragePool(options.buffer_pool_bytes)
        self.rrefs = RRefTable(self.rank)
        self.contexts = Contexts(self.rank)
        # What calls do with no context. torch's own RPC links nothing, so `compat` sets both to
        # None.
        self.for_arguments: Linking = Contextless.ARGUMENTS
        self.for_results: Linking = Contextless.RESULT
        self.gpu_queue = GpuQueue(self.workers, serial, self.rrefs.released)
        self.held = self.gpu_queue.held
        self.background_work: set[BackgroundWork] = {self.gpu_queue}
        self.before_send: Callable[[int, int], None]  # `NcclOrder` sets this
        self._max_bytes = options.max_message_bytes
        self.reducers = options.pickler.dispatch_table if options.pickler else {}
        self.inline_bytes = inline_bytes
        self.codec = Codec(self.reducers, inline_bytes, self.pool, RRef)
        # A message up to this size goes as one MPI send, and a larger one as a flow.
        self._small_bytes = 16 * inline_bytes + _HEADROOM
        self._small_gpu_bytes = 2 * inline_bytes + _HEADROOM  # the same, if it has GPU tensors
        self.channel = Channel(
            self.team,
            self.order,
            epoch,
            bells=bells,
            message_bytes=self._small_bytes,
            piece_bytes=options.piece_bytes,
            pool=self.pool,
            on_unsent=self.rrefs.released,
            on_broken=lifetime.on_broken,
        )
        self.channel.to_come, self.channel.ask_for_more = self.held, self.gpu_queue.advance

    def encode(
        self,
        value: object,
        what: str,
        context: Linking = None,
        devices: DeviceMap | None = None,
        copy: bool = False,
        on_unmapped: UnmappedCheck | None = None,
    ) -> Encoded:
        """Encode a value for `send`. `what` names it in errors, as in "the result".

        Large tensors are sent from where they lie, unless `copy` is set. Of a `Returned`, just
        those are copied that something else could change.
        """
        size = 0
        try:
            if type(value) is Returned:  # a variable for its value would make that count as shared
                encoded = self.codec.encode(value.value, context, devices, value)
            else:
                encoded = self.codec.encode(value, context, devices, None)
            data, parts = encoded
            if parts is None:
                size = len(data)
            elif (size := len(data) + parts.size) <= self._max_bytes:
                if type(value) is Returned and parts.loans:
                    parts.loans = value.copy_shared(parts.loans, self.pool)
                    parts.is_borrowed = False
                elif copy and parts.is_borrowed:
                    self.codec.copy_loans(parts)
                if parts.gpu_tensors:
                    size = self._pack_gpu_tensors(value, encoded, copy, on_unmapped)
            if size <= self._max_bytes:
                return encoded
        except Shortage as error:
            raise LimitError(f"{self.label} has {error}, so it cannot send {what}") from None
        except Exception as error:
            if came_from_handler(error) or type(error) is Unmapped:
                raise
            # The size is known only after pickling, so it was the copy that failed.
            if size and isinstance(error, MemoryError):
                hint = (" Pass copy=False to send it without a copy.") if copy else ""
                raise LimitError(
                    f"{self.label} has no memory for a copy of {what}, of {size:,} bytes.{hint}"
                ) from None
            if is_out_of_memory(error):
                raise LimitError(f"{self.label} has no memory to pack {what}: {error}") from error
            hint = ""
            if getattr(error, "is_about_generator", False):
                hint = ". Use rpc_stream for a result's items, or else send a list."
            raise SerializationError(
                f"{self.label}: cannot pickle {what}: {type(error).__name__}: {error}{hint}"
            ) from error
        raise self._too_large(what, size)

    def within_limit(self, encoded: Encoded, what: str) -> Encoded:
        """Return a value that a child process has encoded, or raise if it is too large to send."""
        data, parts = encoded
        if (size := len(data) + (parts.size if parts else 0)) > self._max_bytes:
            raise self._too_large(what, size)
        return encoded

    def _too_large(self, what: str, size: int) -> LimitError:
        return LimitError(
            f"{self.label}: {what} would take {size:,} bytes, and max_message_bytes in Options is "
            f"{self._max_bytes:,}. Send it in parts, or raise the limit."
        )

    def encode_result(
        self,
        returned: Returned,
        what: str,
        context: Linking,
        devices: DeviceMap | None,
        on_unmapped: UnmappedCheck | None = None,
    ) -> Encoded:
        """Encode a result as it is now, so that no later change reaches the message."""
        try:
            return returned.encode(
                lambda it: self.encode(it, what, context, devices, False, on_unmapped), self.pool
            )
        except ChangedError:
            raise SerializationError(
                f"{self.label}: another thread wrote to the tensors of {what} before they had been "
                "copied. Clone them while you still hold the lock that guards them."
            ) from None

    def pack(self, value: object, what: str) -> Packed:
        """Return a frozen copy of a value. Its tensors keep their devices, but not their graphs."""
        encoded = self.encode(value, what, Contextless.STRANDED, same_devices())
        try:
            return Packed.copy_of(encoded, self.pool.take)
        except MemoryError:
            raise LimitError(f"{self.label} has no memory for a copy of {what}") from None

    def _pack_gpu_tensors(
        self, value: object, encoded: Encoded, copy: bool, on_unmapped: UnmappedCheck | None
    ) -> int:
        """Start copying out the tensors that are on a GPU at either end.

        Return the size of the whole message. If that is over the limit, nothing has been started.
        """
        data, parts = encoded
        assert parts is not None
        gpu_tensors, parts.gpu_tensors = parts.gpu_tensors, ()
        detour = streams.this_thread.detour
        if detour is not None and not detour.may_send([tensor for tensor, _ in gpu_tensors]):
            streams.end_detour()
        returned = value if type(value) is Returned else None
        if returned is not None:
            copy = returned.shares_gpu_tensors(gpu_tensors, self.pool)
        for tensor, target in gpu_tensors:
            if target is None and on_unmapped is not None:
                on_unmapped(value if returned is None else returned.value, tensor.device)
        parts.gpu_payload = gpu_payload = GpuPayload(gpu_tensors)
        parts.size += gpu_payload.size
        if (size := len(data) + parts.size) > self._max_bytes:
            return size
        if size <= self._small_gpu_bytes and not parts.loans:
            gpu_payload.start_inline()
        else:
            parts.is_borrowed |= gpu_payload.start_beside(copy)
            parts.loans = [*parts.loans, *gpu_payload.loans]
        if returned is not None:
            returned.was_copied_on_gpu()
        return size

    def decode(self, message: Message, what: str) -> Any:
        """Return the value in a message. `what` names it in errors, as in "the result"."""
        if not message.is_intact:
            if message.missing_bytes:
                raise self._no_memory(message, what, message.missing_bytes)
            raise SerializationError(
                f"{self.label}: {what} from {self.workers.label(message.source)} was spoiled: a "
                "tensor or an array in it was resized while it was being sent, or changed after "
                "its sender had stopped waiting"
            )
        try:
            value = unpickle(message) if message.body[0] == PICKLE else plain.decode(message)
            if message.arrivals or message.aliases:
                _link(message, self.contexts)
            return value
        except Shortage as error:
            raise self._no_memory(message, what, size=0, lack=str(error)) from None
        except Exception as error:
            if came_from_handler(error):
                raise
            if is_out_of_memory(error):
                raise self._no_memory(message, what, message.size()) from error
            hint = ""
            if isinstance(error, AttributeError | ImportError):
                hint = (
                    ". The RPC pickler does not serialize the code of module-level functions and "
                    "classes: define them on both ranks, before init_rpc."
                )
            raise SerializationError(
                f"{self.label}: cannot unpickle {what} from "
                f"{self.workers.label(message.source)}: {type(error).__name__}: {error}{hint}"
            ) from error

    def _no_memory(self, message: Message, what: str, size: int, lack: str = "") -> LimitError:
        sender = self.workers.label(message.source)
        if lack := lack or message.shortage:
            return LimitError(f"{self.label} has {lack}, so it cannot take {what} from {sender}")
        return LimitError(f"{self.label} has no memory for {what} of {size:,} bytes from {sender}")

    def send(
        self,
        to: int,
        kind: int,
        call_id: int,
        data: bytes,
        parts: Parts | None,
        flags: int = 0,
        depth: int = 0,
        context: int | None = None,
        creates: int | None = None,
        devices: DeviceMap | None = None,
        label: Hashable = None,
    ) -> None:
        """Start to send an encoded value. This never waits, and the poller finishes the send."""
        if fellows:
            self.before_send(to, kind)
        lent = None  # the ids of its RRefs; the channel releases them if the message never leaves
        if parts is not None:
            rrefs = []
            if parts.rrefs:
                rrefs = [(rref._id, rref._owner) for rref in parts.rrefs]
                self.rrefs.lend(lent := [rref_id for rref_id, _ in rrefs])
            gpu_payload = parts.gpu_payload
            gpu_layout = None if gpu_payload is None else gpu_payload.describe()
            envelope = (
                context,
                creates,
                rrefs,
                parts.tensors,
                parts.blocks,
                devices,
                label,
                gpu_layout,
            )
            head = wire.pack(kind, flags, depth, call_id, envelope)
            if gpu_payload is not None or self.held:
                self._send_in_turn(to, head, data, parts, lent)
                return
            if parts.loans:
                self.channel.send_large(to, head, data, parts.loans, parts.is_borrowed, lent)
                self.scheduler.end_nap()
                return
        elif context is None and creates is None and devices is None and label is None:
            head = _pack_header(kind, flags, depth, 0, call_id)
        else:
            bare = (context, creates, (), (), (), devices, label, None)
            head = wire.pack(kind, flags, depth, call_id, bare)
        if self.held:
            self._send_in_turn(to, head, data, None, lent)
        elif len(data) > self._small_bytes:
            self.channel.send_large(to, head, data, (), False, lent)
        elif self.channel.send(to, head + data, lent):
            return
        self.scheduler.end_nap()

    def _send_in_turn(
        self, to: int, head: bytes, data: bytes, parts: Parts | None, lent: list[int] | None
    ) -> None:
        """Send a message that may have to wait for a GPU, or behind another message that does."""
        payload = parts.gpu_payload if parts else None
        if parts and payload:
            self.channel.expect(parts.size)
        send = functools.partial(self._hand_to_channel, to, head, data, parts, lent)
        self.gpu_queue.add(to, Outgoing(head, bool(data), payload, lent, send))
        self.scheduler.end_nap()

    def _hand_to_channel(
        self, to: int, head: bytes, data: bytes, parts: Parts | None, lent: object
    ) -> None:
        payload = parts.gpu_payload if parts else None
        if parts and parts.loans:
            ends = payload.ends if payload else ()
            self.channel.send_large(to, head, data, parts.loans, parts.is_borrowed, lent, ends)
        elif len(data) > self._small_bytes and not payload:
            self.channel.send_large(to, head, data, (), False, lent)
        else:
            self.channel.send(
                to, b"".join((head, data, *(payload.inline if payload else ()))), lent
            )

    def post(self, to: int, kind: int, number: int = 0, body: bytes = b"") -> None:
        """Send a control message, which has no envelope and no pickle.

        `number` goes where a call's id would, and is the id of a call or of a context.
        """
        message = _pack_header(kind, 0, 0, 0, number) + body
        if self.held and kind not in wire.UNCOUNTED:
            send = functools.partial(self.channel.send, to, message)
            self.gpu_queue.add(to, Outgoing(message, True, None, None, send))
            self.scheduler.end_nap()
        elif not self.channel.send(to, message, None, kind not in wire.UNCOUNTED):
            self.scheduler.end_nap()

    def deliver(
        self,
        to: int,
        context_id: int,
        label: Hashable,
        value: object,
        copy: bool,
        devices: DeviceMap | None,
    ) -> None:
        """Send a value to the thread that waits for it under `label`, in an autograd context.

        The receiver drops it if that context is not live there.
        """
        self._deliver(to, context_id, label, self.encode(value, "a delivery", None, devices, copy))

    @atomic_or_fatal
    def _deliver(self, to: int, context_id: int, label: Hashable, encoded: Encoded) -> None:
        self.send(to, wire.DELIVERY, context_id, *encoded, label=label)

    def on_delivery(self, message: Message) -> None:
        context = self.contexts.live.get(message.call_id)
        if context is not None and not (delivery := context.delivery(message.envelope.label)).done:
            delivery.message = message
            delivery.set()

    def release_rrefs(self) -> list[Any]:
        """Send a RELEASE for each RRef that is no longer held here.

        Return the values of this rank that have thereby died. Their finalizers are users' code, so
        the caller decides on which thread to drop them.
        """
        releases, freed = self.rrefs.collect()
        for rank, rref_ids in releases.items():
            self.post(rank, wire.RELEASE, 0, marshal.dumps(rref_ids))
        return freed

    @atomic_or_fatal
    def end_context(self, context_id: int) -> None:
        """End an autograd context here, and on the ranks that this one has called in it."""
        if context := self.contexts.end(context_id):
            self._finish_context(context)

    def on_context_end(self, message: Message) -> None:
        if context := self.contexts.end(message.call_id):
            # Freeing its graphs can run users' code, which a receive callback may not.
            self.scheduler.urgent.append((self._finish_context, context))

    def _finish_context(self, context: Context) -> None:
        for rank in list(context.called):
            self.post(rank, wire.CONTEXT_END, context.id)
        self.contexts.clear(context)

    def flush(self, seconds: float) -> None:
        """Give unfinished sends some time to leave."""
        end = time.monotonic() + seconds
        while self.channel.is_busy and not self.lifetime.is_over and time.monotonic() < end:
            self.scheduler.end_nap()
            time.sleep(0.001)


def _link(message: Message, contexts: Contexts) -> None:
    """Give the tensors of a message that has just been unpickled their places in a graph."""
    if message.arrivals and type(message.arrivals[0][1]) is tuple:  # Parameters, in a context
        for leaf, link in message.arrivals:
            contexts.receive_leaf(leaf, link)
    elif message.arrivals and message.kind != wire.RESULT:
        message.graph_end = call_graphs.Arguments(message.arrivals)
    elif message.arrivals:
        label: Any = message.envelope.label
        needs = call_graphs.Dependencies(*marshal.loads(label))
        call = call_graphs.AnsweredCall(*message.graph_end or ())
        call_graphs.link_results(message.arrivals, message.rrefs[-1], needs, call)
        message.graph_end = None
    for group in message.aliases:
        if any(tensor.grad_fn is not None for tensor in group):
            call_graphs.guard_aliases(group)
    message.arrivals = message.aliases = ()
