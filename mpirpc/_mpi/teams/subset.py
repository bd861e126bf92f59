"""Makes a communicator of some ranks, with a call that only those make, and that blocks.

Open MPI's two public calls for this both fall short. `Create_from_group` is missing under UCX, and
hangs if another thread polls meanwhile. `Create_group` sends on the parent, where a receive with
any tag takes the messages, and refuses a parent with a dead rank. The function behind it accepts
the negative tags that no receive matches, and asks nothing of the ranks that stay out.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm

_HIDDEN_TAG = -5  # between ANY_TAG and the tags of Open MPI's collectives, which a death would fail


def create(comm: Comm, ranks: Sequence[int], tag: int | None) -> Comm:
    """`tag` is None for a communicator of the program's own."""
    mpi, everyone = library.start(), comm.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        inner = open_mpis_own() if tag is None or library.tolerates_faults() else None
        if inner is None:
            return comm.Create_group(members, tag or 0)
        made = ctypes.c_void_p()
        tag = _HIDDEN_TAG if tag is None else tag
        if status := inner(comm.handle, members.handle, tag, ctypes.byref(made)):
            raise mpi.Exception(status if status > 0 else mpi.ERR_INTERN)
        return mpi.Intracomm.fromhandle(made.value)
    finally:
        members.Free()
        everyone.Free()


@functools.cache
def open_mpis_own() -> Callable[..., int] | None:
    """`ompi_comm_create_group`, in the versions whose signature and handles are known."""
    mpi = library.start()
    vendor, version = mpi.get_vendor()
    if vendor != "Open MPI" or version[0] not in (4, 5):
        return None
    function = getattr(ctypes.CDLL(mpi.__file__), "ompi_comm_create_group", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    return function
