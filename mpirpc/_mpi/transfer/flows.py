"""Opens a flow: a list of large buffers on its way from one rank to another.

There are two kinds. `bulk.py` moves host memory, and `staged.py` moves memory that has to pass a
GPU's streams. Both put the same messages on the wire, so each end picks its kind for itself, here.

Both kinds have the same interface, and one thread at a time may use a flow:

    is_ready()         whether the device has finished the work that comes before the flow
    post()             start the first pieces, and test none (optional)
    advance()          move what can move now, and return whether the flow has ended
    abandon()          give up; memory that MPI may still touch is leaked
    pieces_moved, pieces_in_flight, bytes_in_flight
                       progress, by which the owner decides how eagerly to poll
    is_intact          on the receiving end, after the flow: whether the data can be trusted
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpirpc._memory.gpu.buffers import GpuLoan
from mpirpc._memory.views import Loan
from mpirpc._mpi.transfer.bulk import HostInflow, HostOutflow
from mpirpc._mpi.transfer.routes import SharedArea
from mpirpc._mpi.transfer.staged import GpuInflow, GpuOutflow

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm

Outflow = HostOutflow | GpuOutflow
Inflow = HostInflow | GpuInflow
Flow = Outflow | Inflow


def open_outflow(
    comm: Comm,
    peer: int,
    tag: int,
    loans: Sequence[Loan],
    piece_bytes: int,
    is_guarded: bool,
    links: Sequence[SharedArea | None] = (),
) -> Outflow:
    """Return the sending end of a flow. Nothing is sent before `post` or `advance`.

    Args:
        comm, peer, tag: Where the pieces go. No other flow to the peer may have the tag meanwhile.
        loans: The buffers.
        piece_bytes: The most that one MPI message carries.
        is_guarded: Whether a last byte tells the receiver if the buffers stayed unchanged.
        links: For each loan, the CUDA IPC link that carries it, or None. It may be empty if there
            are no links. Flows take turns on a link in the order in which they were opened.
    """
    if any(links) or GpuLoan in map(type, loans):
        return GpuOutflow(comm, peer, tag, loans, piece_bytes, is_guarded, links)
    return HostOutflow(comm, peer, tag, loans, piece_bytes, is_guarded)


def open_inflow(
    comm: Comm,
    peer: int,
    tag: int,
    loans: Sequence[Loan],
    piece_bytes: int,
    is_guarded: bool,
    links: Sequence[SharedArea | None] = (),
) -> Inflow:
    """Return the receiving end of a flow. The sizes and the options must match the sender's."""
    if any(links) or GpuLoan in map(type, loans):
        return GpuInflow(comm, peer, tag, loans, piece_bytes, is_guarded, links)
    return HostInflow(comm, peer, tag, loans, piece_bytes, is_guarded)


def advance(flow: Flow) -> int | None:
    """Advance a flow. Return None if it has ended, 0 if nothing moved, else its bytes in flight."""
    before = flow.pieces_moved, flow.pieces_in_flight
    if flow.advance():
        return None
    return 0 if before == (flow.pieces_moved, flow.pieces_in_flight) else flow.bytes_in_flight
