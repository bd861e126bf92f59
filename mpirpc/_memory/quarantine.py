"""Memory that MPI may still touch.

A send or a collective cannot be cancelled, so the memory of one that was given up on must stay
for as long as the process lives.
"""

_kept: list[object] = []


def leak(owner: object) -> None:
    """`owner` must hold storages, not just tensors: a tensor can be given other memory."""
    _kept.append(owner)
