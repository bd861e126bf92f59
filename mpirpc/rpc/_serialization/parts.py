"""`Encoded`, a value that is ready to be sent: its body, and the `Parts` that go beside that."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mpirpc._memory.views import Loan
from mpirpc._protocol.wire import TensorRecord
from mpirpc.rpc._serialization.encoder import CarriedRRef, GpuTensor
from mpirpc.rpc._serialization.gpu_payload import GpuPayload


class Parts:
    """All of an encoded value that is not in its body: its RRefs, its loans and its layout."""

    __slots__ = (
        "blocks",
        "gpu_payload",
        "gpu_tensors",
        "is_borrowed",
        "linked",
        "loans",
        "rrefs",
        "size",
        "tensors",
    )

    def __init__(
        self,
        rrefs: Sequence[CarriedRRef],
        gpu_tensors: Sequence[GpuTensor],
        loans: Sequence[Loan] = (),
    ) -> None:
        self.rrefs = rrefs
        self.linked: Sequence[torch.Tensor] = ()  # see `Encoder.linked`
        self.gpu_tensors = gpu_tensors  # until the endpoint packs them into `gpu_payload`
        self.gpu_payload: GpuPayload | None = None
        self.tensors: Sequence[TensorRecord] | bytes = ()
        self.blocks: list[int] = []  # this and `tensors` are as in `wire.Envelope`
        self.loans = loans
        self.is_borrowed = bool(loans)  # the loans are the program's own memory, not copies
        self.size = 0  # the bytes of the loans and of the GPU payload
        for loan in loans:
            self.blocks.append(-len(loan.view))
            self.size += len(loan.view)

    def with_rref(self, rref: CarriedRRef) -> Parts:
        """Return a copy with one more RRef. `copy.copy` would take five times as long."""
        made = Parts([*self.rrefs, rref], self.gpu_tensors)
        made.linked, made.gpu_payload, made.size = self.linked, self.gpu_payload, self.size
        made.tensors, made.blocks = self.tensors, self.blocks
        made.loans, made.is_borrowed = self.loans, self.is_borrowed
        return made


Encoded = tuple[bytes, Parts | None]  # the body, and the rest if there is any


def carrying(encoded: Encoded, rref: CarriedRRef) -> Encoded:
    """Return the same encoded value with one more RRef, which its body does not mention."""
    data, parts = encoded
    return data, Parts([rref], ()) if parts is None else parts.with_rref(rref)
