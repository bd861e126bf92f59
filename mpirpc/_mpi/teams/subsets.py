"""Makes a communicator of only some ranks, with Open MPI's private functions where it must.

MPI's call for this blocks. Under ULFM that will not do, because of three faults of Open MPI 5.0:

- If a member dies during the call, it never returns on the others. So `create_in_steps` goes
  through the same steps as Open MPI's own function, in their nonblocking forms.
- The last step, the activation, is a barrier during which the communicator is half built. If news
  of a member's death arrives then, the process crashes. The same holds for `Idup`. So each member
  activates by itself, which takes microseconds, and the caller supplies the barrier.
- A process makes one communicator at a time, and one that fails or is given up keeps its turn. All
  later ones, for any ranks, would wait for ever. `release_turn` takes the turn away.

This file has no lock.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

from mpirpc._mpi import library

if TYPE_CHECKING:
    from mpirpc._mpi.library import Comm

# For use on the program's own communicators. It lies between ANY_TAG and the tags of Open MPI's
# collectives, whose messages would fail after any rank's death.
_HIDDEN_TAG = -5
# Open MPI 5.0's OMPI_COMM_FLAG_GLOBAL_INDEX, OMPI_COMM_CID_INTRA and OMPI_COMM_CID_GROUP.
_GLOBAL_INDEX, _AMONG_PARENT, _AMONG_GROUP = 2, 0x20, 0x200
_FIRST_RELEASE, _LONGEST_RELEASE = (
    0.05,
    1.0,
)  # seconds of waiting between two calls of `release_turn`


def create_subset(comm: Comm, ranks: Sequence[int], tag: int | None) -> Comm:
    """Return a communicator of these ranks of `comm`. Only they call this, and it blocks.

    `tag` is a free tag on `comm`, or None if `comm` is the program's own, where no tag is free.

    Open MPI's two public calls for this both fall short. `Create_from_group` is missing under UCX,
    and hangs if another thread polls meanwhile. `Create_group` sends on the parent, where a receive
    with ANY_TAG takes its messages, and it refuses a parent that has a dead rank. So in those two
    cases we call the private function behind it. That function accepts the negative tags that no
    receive matches, and asks nothing of the ranks that stay out.
    """
    mpi, everyone = library.start(), comm.Get_group()
    members = everyone.Incl(list(ranks))
    try:
        inner = open_mpi_create_group() if tag is None or library.tolerates_faults() else None
        if inner is None:
            return comm.Create_group(members, tag or 0)
        made = ctypes.c_void_p()
        tag = _HIDDEN_TAG if tag is None else tag
        _check(inner(comm.handle, members.handle, tag, ctypes.byref(made)))
        return mpi.Intracomm.fromhandle(made.value)
    finally:
        members.Free()
        everyone.Free()


def _check(status: int) -> None:
    """Raise for the result of a private function, unless it is 0. Those below 0 are not MPI's."""
    if status:
        mpi = library.start()
        raise mpi.Exception(status if status > 0 else mpi.ERR_INTERN)


@functools.cache
def open_mpi_create_group() -> Callable[..., int] | None:
    """Return `ompi_comm_create_group`, or None unless this is an Open MPI whose ABI we know."""
    mpi = library.start()
    vendor, version = mpi.get_vendor()
    if vendor != "Open MPI" or version[0] not in (4, 5):
        return None
    function = getattr(ctypes.CDLL(mpi.__file__), "ompi_comm_create_group", None)
    if function is not None:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    return function


@functools.cache
def can_create_in_steps() -> bool:
    """Return whether this job runs under ULFM, on an Open MPI whose private ABI we know."""
    if not library.tolerates_faults() or open_mpi_create_group() is None:
        return False
    return bool(library.start().get_vendor()[1][:2] == (5, 0))


def create_in_steps(
    comm: Comm, ranks: Sequence[int], tag: int | None
) -> Generator[Callable[[], object], None, Comm]:
    """Like `create_subset`, but yield a test for each step, and return the communicator.

    A test raises MPI's error once a member has died. Open MPI holds pointers to this generator's
    variables, so one that is given up must be kept alive. So must its `tag` stay unused.

    With a `tag`, no member may send on the result until it knows that all have got it. Without one
    the members could not tell each other so, and Open MPI's own barrier is used.
    """
    mpi, pointer, everyone = library.start(), ctypes.c_void_p, comm.Get_group()
    open_mpi, members = ctypes.CDLL(mpi.__file__), everyone.Incl(list(ranks))
    made, request, parent = pointer(), pointer(), pointer(comm.handle)
    own_tag = ctypes.c_int(_HIDDEN_TAG if tag is None else tag)

    def start(function: Any, *arguments: object) -> Callable[[], bool]:
        _check(function(*arguments, ctypes.byref(request)))
        pending = mpi.Request.fromhandle(request.value) if request.value else mpi.REQUEST_NULL

        def test() -> bool:
            is_over = pending.Get_status()
            if not set(library.failed_ranks(comm)).isdisjoint(ranks):
                raise mpi.Exception(mpi.ERR_PROC_FAILED)
            return bool(is_over and pending.Test())

        return test

    # After the new and the old communicator: the local and the remote ranks, each as a count and an
    # array, then the attributes, the error handler, the local and the remote group, and the flags.
    handler, group = pointer(mpi.ERRORS_RETURN.handle), pointer(members.handle)
    rest = len(ranks), None, 0, None, None, handler, group, None, _GLOBAL_INDEX
    yield start(open_mpi.ompi_comm_set_nb, ctypes.byref(made), parent, *rest)
    rest_of_both = parent, None, ctypes.byref(own_tag), None, False, _AMONG_GROUP
    yield start(open_mpi.ompi_comm_nextcid_nb, made, *rest_of_both)
    if tag is None:
        yield start(open_mpi.ompi_comm_activate_nb, ctypes.byref(made), *rest_of_both)
    else:
        alone = pointer(mpi.COMM_SELF.handle), None, None, None, False, _AMONG_PARENT
        _check(open_mpi.ompi_comm_activate(ctypes.byref(made), *alone))
    members.Free()
    everyone.Free()
    result: Comm = mpi.Intracomm.fromhandle(made.value)
    return result


def release_turn() -> None:
    """Let this process make communicators again, if one that failed still has the turn.

    The turn goes to the lowest number, which Open MPI computes from the parent and the tag. With a
    negative tag it is lower than any other. So a communicator of this rank alone, with such a tag,
    takes the turn at once, and frees it at its end.
    """
    if can_create_in_steps():
        create_subset(library.start().COMM_SELF, [0], None).Free()


def releasing_turn(done: Callable[[], object]) -> Callable[[], object]:
    """Wrap the test of a wait for a communicator, so that it calls `release_turn` now and then.

    Once is not enough: a late message can bring a communicator that was given up back to life.
    """
    if not can_create_in_steps():
        return done
    pause = _FIRST_RELEASE
    due = time.monotonic() + pause

    def test() -> object:
        nonlocal pause, due
        if time.monotonic() >= due:
            release_turn()
            pause = min(2 * pause, _LONGEST_RELEASE)
            due = time.monotonic() + pause
        return done()

    return test
