"""The base of the agent: values into messages and back, and the state that they touch."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from mpirpc._memory.pool import StoragePool
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.transfer.channel import Transport
from mpirpc._protocol import wire
from mpirpc.errors import LimitError, SerializationError
from mpirpc.rpc._grad.contexts import Context, Contexts
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.rref_table import Cell, References
from mpirpc.rpc._options import Options
from mpirpc.rpc._serialization import codec
from mpirpc.rpc._serialization.codec import Codec, Parts
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.scheduler import Scheduler
from mpirpc.rpc._workers import Directory

_pack_header = wire.HEADER.pack
_HEADROOM = 1024  # for a header, an envelope and a short pickle


class Place(NamedTuple):
    """What the ranks agreed on at start-up."""

    team: Team
    workers: Directory
    order: list[int]  # each worker's rank in the team
    epoch: int
    inline_bytes: int


class Parcel(Latch):
    """A value that goes from the poller straight to the thread that waits for it."""

    message: wire.Message | None = None


class Messenger:
    scheduler: Scheduler

    def __init__(self, place: Place, options: Options) -> None:
        team, workers, order, epoch, inline_bytes = place
        self.team = team
        self.workers = workers
        self.rank = workers.me.id
        self.order = order
        self.epoch = epoch
        self.closed = False
        self.pool = StoragePool(options.buffer_pool_bytes)
        self.transport = Transport(
            team,
            order,
            epoch,
            message_bytes=2 * inline_bytes + _HEADROOM,
            piece_bytes=options.piece_bytes,
            pool=self.pool,
        )
        table = options.pickler.dispatch_table if options.pickler else {}
        self.codec = Codec(table, inline_bytes, self.transport.max_buffers, self.pool)
        self.references = References(self.rank)
        self.contexts = Contexts(self.rank)
        self.parcels: dict[Any, Parcel] = {}  # those that are expected, by label
        self._max_bytes = options.max_message_bytes

    def encode(
        self,
        value: Any,
        what: str,
        context: Context | None = None,
        devices: Any = None,
        copy: bool = False,
    ) -> tuple[bytes, Parts | None]:
        try:
            data, parts = self.codec.encode(value, context, devices)
        except Exception as error:
            raise SerializationError(
                f"{self.workers.label(self.rank)}: cannot pickle {what}: "
                f"{type(error).__name__}: {error}"
            ) from error
        size = len(data) if parts is None else len(data) + parts.size
        if size > self._max_bytes:
            raise LimitError(
                f"{self.workers.label(self.rank)}: {what} would take {size:,} bytes, and "
                f"max_message_bytes in Options is {self._max_bytes:,}. Send it in parts, or raise "
                "the limit."
            )
        if copy and parts is not None and parts.buffers:
            self.codec.copy_buffers(parts)
        return data, parts

    def rref_handle(self, rref_id: int, owner: int, cell: Cell | None) -> rref.RRef[Any]:
        """The object for a handle that has been counted."""
        made: Any = object.__new__(rref.RRef)
        made._id, made._owner, made._cell, made._agent = rref_id, owner, cell, self
        return made

    def handles(self, message: wire.Message) -> list[Any]:
        """Take over the RRefs that a message carries. This must happen once for each message."""
        receive = self.references.receive
        return [
            self.rref_handle(rref_id, owner, receive(rref_id, owner, message.source))
            for rref_id, owner in message.envelope.rrefs
        ]

    def decode(self, message: wire.Message, what: str) -> Any:
        try:
            return codec.decode(message, self.handles(message) if message.envelope.rrefs else ())
        except Exception as error:
            hint = ""
            if isinstance(error, AttributeError | ImportError):
                hint = (
                    ". The RPC pickler does not serialize the code of module-level functions and "
                    "classes: define them on both ranks, before init_rpc."
                )
            raise SerializationError(
                f"{self.workers.label(self.rank)}: cannot unpickle {what} from "
                f"{self.workers.label(message.source)}: {type(error).__name__}: {error}{hint}"
            ) from error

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
        devices: Any = None,
        label: Any = None,
    ) -> None:
        envelope: tuple[Any, ...]
        if parts is not None:
            rrefs = [(rref._id, rref._owner) for rref in parts.rrefs]
            if rrefs:
                self.references.lend(rrefs)
            envelope = (context, creates, rrefs, parts.tensors, parts.blocks, devices, label)
            message = b"".join(
                (wire.pack(kind, flags, depth, call_id, envelope), data, *parts.inline)
            )
            self.transport.send(to, message, parts.buffers, parts.keep)
            if parts.buffers:
                self.scheduler.expect()
        elif context is None and creates is None and devices is None and label is None:
            self.transport.send(to, _pack_header(kind, flags, depth, 0, call_id) + data)
        else:
            envelope = (context, creates, (), (), (), devices, label)
            self.transport.send(to, wire.pack(kind, flags, depth, call_id, envelope) + data)

    def post(self, to: int, kind: int, number: int = 0, body: bytes = b"") -> None:
        """Send a message that has no pickle."""
        message = _pack_header(kind, 0, 0, 0, number) + body
        self.transport.send(to, message, counted=kind < wire.WAVE)

    def send_parcel(self, to: int, label: Any, value: Any, copy: bool) -> None:
        """The value may hold no RRefs: it is dropped unread if the receiver does not expect it."""
        self.send(to, wire.PARCEL, 0, *self.encode(value, "a parcel", copy=copy), label=label)

    def end_context(self, context_id: int) -> None:
        self.finish_context(self.contexts.end(context_id))

    def finish_context(self, context: Context | None) -> None:
        if context is not None:
            for rank in list(context.called):
                self.post(rank, wire.CONTEXT_END, context.id)
            self.contexts.clear(context)

    def flush(self, seconds: float) -> None:
        """Give unfinished sends some time to leave."""
        end = time.monotonic() + seconds
        self.scheduler.expect()
        while self.transport.transferring and time.monotonic() < end:
            time.sleep(0.001)
