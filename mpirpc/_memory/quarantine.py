"""Keeps alive the memory that MPI may still touch.

A send or a collective cannot be cancelled. If one is given up, MPI may read or write its memory at
any later time, so that memory must stay for as long as the process lives.
"""

_kept: list[object] = []


def leak(owner: object) -> None:
    """Keep `owner` alive for good.

    It must hold storages, not just tensors, since a tensor can be given another storage.
    """
    _kept.append(owner)
