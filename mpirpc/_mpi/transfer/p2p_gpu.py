"""The sends and receives of `p2p` whose tensor is on a GPU. The host never waits for its stream.

Each is made on the caller's thread, where a Shortage fails just that one, before anything is sent.
"""

from __future__ import annotations

import torch

from mpirpc._memory.gpu import buffers, streams
from mpirpc._memory.gpu.buffers import GpuLoan
from mpirpc._memory.views import bytes_of, host_tensor
from mpirpc._mpi.transfer import p2p, staged
from mpirpc._mpi.transfer.flows import Flow, open_inflow, open_outflow
from mpirpc._mpi.transfer.p2p import Port, Receive, Send

WHOLE_BYTES = 64 << 10  # up to this, MPI may let a send end before its receive has begun


class GpuSend(Send):
    may_wait = True

    def __init__(self, port: Port, loan: GpuLoan, peer: int, tag: int) -> None:
        self._loan, device, size = loan, loan.tensor.device, len(loan.view)
        # So that its pieces take no slots of the ring before the receiver is there.
        self.is_synchronous = size > WHOLE_BYTES and port.takes_flows
        if self.is_synchronous:
            staged.prepare(device)
            buffer, self._flow_tag = p2p.announce(size)
            self._ready = loan.ready
        else:
            self._room = buffers.pinned((size,), torch.uint8, device)
            buffer = bytes_of(self._room.copy_(loan.tensor, non_blocking=True))
            self._ready = streams.mark(device)
        super().__init__(port, buffer, peer, tag)

    def is_ready(self) -> bool:
        return self._ready.has_passed()

    def test(self) -> bool:
        if not super().test():
            return False
        if not self.is_synchronous:
            return True
        if self.flow is None:
            comm, peer = self._port.beside(self.peer)
            self.flow = open_outflow(
                comm, peer, self._flow_tag, [self._loan], staged.PIECE_BYTES, is_guarded=False
            )
        return self._advance(self.flow)


class GpuReceive(Receive):
    """It is posted at once, into host memory that only a sender on the CPU fills."""

    _copied: streams.Mark | None = None

    def __init__(self, port: Port, loan: GpuLoan, peer: int | None, tag: int) -> None:
        self._loan, device, size = loan, loan.tensor.device, len(loan.view)
        if size > WHOLE_BYTES:
            staged.prepare(device)
            self._room = host_tensor((size,), torch.uint8)  # no page is touched until needed
        else:
            staged.open_streams(device)
            self._room = buffers.pinned((size,), torch.uint8, device)
        super().__init__(port, bytes_of(self._room), peer, tag)

    def test(self) -> bool:
        if not super().test():
            return False
        if self.flow is not None or self.was_cancelled:
            return True
        if self._copied is None:
            if not self._may_write():
                return False
            size = self._status.Get_elements(self._port.mpi.BYTE)  # `count` may end at 2 GiB
            self._copied = staged.start_copy_in(self._loan.tensor[:size], self._room[:size])
        return self._copied.has_passed()

    def _may_write(self) -> bool:
        return self._loan.ready.has_passed()

    def _open(self, size: int, tag: int) -> Flow:
        if size > len(self.buffer):
            return super()._open(size, tag)
        loan = GpuLoan(self._loan.tensor[:size], self._loan.ready)
        comm, source = self._port.beside(self.source)
        return open_inflow(comm, source, tag, [loan], staged.PIECE_BYTES, is_guarded=False)
