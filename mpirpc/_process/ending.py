"""How a rank ends: a failure aborts the job, and a good end cleans up in a fixed order.

Left alone, a rank that fails would wait in MPI_Finalize for the others, while they wait for it in
some collective, for ever. So we hook into Python's exit, learn the status from `exit_status.py`,
and call MPI_Abort if it is not 0.

A program that ends well goes through these stages:

    1. its other threads end
    2. the `at_exit` callbacks, while threads can still be started
    3. its own atexit handlers
    4. the `before_finalize` callbacks
    5. the final barrier with the other ranks
    6. MPI_Finalize

A program that calls MPI_Finalize itself gets stages 2, 4 and 5 at that call. The functions at the
end of the file are the hooks into the interpreter that all this needs.

There is no lock. A callback is popped from its dict before it runs, so it runs only once.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from mpirpc._process import exit_status, interrupts, launcher, output, shared_memory

# Launchers drop the output that they have not forwarded when an abort reaches them.
_SECONDS_FOR_OUTPUT = 0.5
_SECONDS_FOR_OTHER_HOSTS = 1.5

exit_now = os._exit  # the real one, which `before_os_exit` wraps

_mpi: Any = None  # the module `mpi4py.MPI`, once MPI runs
_pid: int | None = None  # of the rank, to tell it from a forked child
stderr = 2  # a descriptor of the standard error that the process had when MPI started
_together = False
_skip_finalize = False
_at_exit: dict[object, Callable[[], object]] = {}
_before_finalize: dict[object, Callable[[], object]] = {}
_final_barrier: dict[object, Callable[[], object]] = {}
_end_others: Callable[[int], None] | None = None
clear_other_hosts: Callable[[], None] | None = None  # has them run `remove_leftovers`


def abort_on_uncaught() -> None:
    """Have a failure end the job also between `import mpirpc` and the first use of MPI.

    The other ranks would otherwise wait, in MPI_Init or in `init_rpc`, for one that has failed on
    its way there. `install` takes over from this.
    """

    def check(pid: int) -> None:
        global _mpi, _pid
        if _mpi is not None or pid != os.getpid() or not (status := exit_status.current()):
            return
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is not None and mpi.Is_initialized():
            _mpi, _pid = mpi, pid
            _abort_if_failed()
        elif os.environ.get(launcher.ALLOW_SINGLE) != "1":
            _flush()
            shared_memory.remove_leftovers()
            launcher.abort_before_init(status, _SECONDS_FOR_OUTPUT)

    exit_status.observe()
    atexit.register(check, os.getpid())


@interrupts.uninterruptible
def install(mpi: Any, is_needed: Callable[[], bool]) -> None:
    """Take charge of the end of this process, now that MPI runs.

    `is_needed()` tells whether other ranks still count on this one.
    """
    global _mpi, _pid, stderr
    if _mpi is not None:
        return
    _mpi, _pid = mpi, os.getpid()
    with contextlib.suppress(OSError):
        # Our own copy, since a tool that captures output later, as pytest does, would never get to
        # show the message of an abort.
        stderr = os.dup(2)
    exit_status.observe()
    when_main_returns(_when_main_returns)

    # In case the program calls MPI_Finalize itself. That first deletes the attributes of COMM_SELF,
    # while all of MPI still works, which is the standard's way to hook into it.
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _finish())
    mpi.COMM_SELF.Set_attr(key, None)
    atexit.register(_when_python_exits, key)

    def check_os_exit(status: int) -> None:
        # On os._exit(0), MPICH's launcher would kill the other ranks and report success.
        if _has_peers() and is_needed() and not tolerates_faults():
            abort(status or 1, f"called os._exit({status}) without shutting down")

    before_os_exit(check_os_exit)


def at_exit(callback: Callable[[], object]) -> Callable[[], object]:
    """Have `callback` run once when the program ends well. Return a function that cancels this.

    Callbacks run newest first, while MPI works and threads can be started, and not always on the
    main thread. They do not run in forked children, nor when the job is aborted.
    """
    key = object()
    _at_exit[key] = callback
    return lambda: _at_exit.pop(key, None)


def before_finalize(callback: Callable[[], object]) -> None:
    """Have `callback` run once, like `at_exit`, but after the user's atexit handlers."""
    _before_finalize[callback] = callback


def set_final_barrier(callback: Callable[[], object]) -> None:
    """Set the very last thing to do before MPI is finalized."""
    _final_barrier[None] = callback


def set_way_to_end_others(end_others: Callable[[int], None]) -> None:
    """Set the function that makes the other ranks exit with a status, for where MPI_Abort fails."""
    global _end_others
    _end_others = end_others


def exit_together() -> None:
    """Say that every rank is about to exit, so that a failure status need not abort the job."""
    global _together
    _together = True


def skip_finalize() -> None:
    """End without MPI_Finalize, which can hang once a rank has died."""
    global _skip_finalize
    _skip_finalize = True


def is_rank() -> bool:
    """Return whether MPI has been started in this very process."""
    return _pid == os.getpid()


def is_forked() -> bool:
    """Return whether this process is a forked child of a rank."""
    return _pid is not None and _pid != os.getpid()


def tolerates_faults() -> bool:
    """Return whether the job can outlive a rank, as under Open MPI's `--with-ft ulfm`."""
    if _mpi is not None and _has_ulfm_on():
        return True
    word = os.environ.get("OMPI_MCA_mpi_ft_enable", "").strip().lower()  # noqa: SIM112
    is_number = word.lstrip("+-").isdecimal()
    return bool(word.strip("+-0")) if is_number else word in ("true", "t", "yes", "y", "enabled")


@functools.cache
def _has_ulfm_on() -> bool:
    """Ask the running library, since one of Open MPI's files of parameters can turn ULFM on too."""
    try:
        return ctypes.c_bool.in_dll(ctypes.CDLL(_mpi.__file__), "ompi_ftmpi_enabled").value
    except (AttributeError, OSError, ValueError):
        return False


def abort(status: int, message: str | None = None) -> NoReturn:
    """End every rank of the job, with this exit status."""
    try:
        if message is not None:
            rank = f" rank {_mpi.COMM_WORLD.rank}:" if _has_peers() else ""
            more = "" if output.log is None else f". Its output is in {output.log}"
            text = f"mpirpc:{rank} {message}; ending the job{more}\n"
            os.write(stderr, text.encode(errors="replace"))
        # Flush on a new thread, since some other thread may be stuck holding stdout's lock.
        try:
            threading.Thread(target=_flush, name="mpirpc-flush", daemon=True).start()
        except RuntimeError:
            _flush()
        time.sleep(_SECONDS_FOR_OUTPUT)
        if _end_others is not None and tolerates_faults() and _has_peers():
            _end_others(status)
        elif clear_other_hosts is not None and _has_peers():
            # On a thread, since nothing may keep the abort from happening, not even a stuck MPI.
            with contextlib.suppress(RuntimeError):
                thread = threading.Thread(target=clear_other_hosts, name="mpirpc-exit", daemon=True)
                thread.start()
                thread.join(_SECONDS_FOR_OTHER_HOSTS)
        if not is_forked():
            shared_memory.remove_leftovers()
    finally:
        # Under ULFM, Abort ends only its caller, and can make the launcher hang or report success.
        if _has_peers() and not tolerates_faults():
            _mpi.COMM_WORLD.Abort(status)
        exit_now(status)  # MPICH's Abort can return


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()


def _has_peers() -> bool:
    """Return whether this process is a rank, with MPI running, in a job of several."""
    return _pid == os.getpid() and not _mpi.Is_finalized() and _mpi.COMM_WORLD.size > 1


def _abort_if_failed() -> None:
    status = exit_status.current()
    if status and _has_peers():
        error = exit_status.uncaught()
        if error is not None:
            abort(status, f"uncaught {type(error).__name__}")
        if not _together:
            abort(status, f"exited with status {status}")


def _run(callbacks: dict[object, Callable[[], object]]) -> None:
    """Run and remove the callbacks, newest first. An exception in one aborts the job."""
    while callbacks:
        _, callback = callbacks.popitem()
        try:
            callback()
        except BaseException as error:
            traceback.print_exc()
            abort(1, f"{type(error).__name__} while exiting")


def _users_threads() -> list[threading.Thread]:
    """Return the program's other threads that Python will wait for before it exits."""
    return [
        thread
        for thread in threading.enumerate()
        if not thread.daemon
        and thread is not threading.current_thread()
        and not thread.name.startswith("mpirpc")
        and thread.is_alive()
    ]


def _when_main_returns() -> None:
    if is_forked():
        return
    _abort_if_failed()
    if not _users_threads():
        _run(_at_exit)
        return

    def after_the_others() -> None:
        while threads := _users_threads():
            threads[0].join()
        _run(_at_exit)

    # Those threads may still use mpirpc, so the callbacks must come after them. But they may be
    # waiting for the main thread to end, so it cannot join them. Python 3.12.0 to 3.12.2 cannot
    # start a thread now, and `_finish` runs the callbacks there.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=after_the_others, name="mpirpc-exit").start()


def _when_python_exits(key: int) -> None:
    if not is_forked() and not _mpi.Is_finalized():
        _abort_if_failed()
        _finish()
        _mpi.COMM_SELF.Delete_attr(key)
        if tolerates_faults() and _mpi.COMM_WORLD.Get_failed().size:
            skip_finalize()  # also for a rank that no monitor was watching
    if is_forked() or _skip_finalize:
        exit_before_finalize(exit_status.current())


def _finish() -> None:
    _run(_at_exit)
    _run(_before_finalize)
    _run(_final_barrier)


def before_os_exit(callback: Callable[[int], None]) -> None:
    """Have `os._exit(status)` call `callback(status)` first."""

    def _exit(status: int) -> NoReturn:
        callback(status)
        exit_now(status)

    os._exit = _exit


def when_main_returns(callback: Callable[[], None]) -> None:
    """Have `callback` run when the main thread has finished, before Python joins other threads.

    `atexit` would be too late: after a failure, those threads may be waiting for a peer for ever.
    """
    # Hooks run newest first. That module's hook joins threads, so it must be older than ours.
    importlib.import_module("concurrent.futures.thread")
    with contextlib.suppress(RuntimeError):  # the main thread has returned already
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def exit_before_finalize(status: int) -> None:
    """Let Python clean up and close its files, but exit before mpi4py's last hook finalizes MPI.

    `os._exit` would skip that cleanup. So we register C's `exit` as a `Py_AtExit` hook, which runs
    before mpi4py's because it is newer. Such a hook gets no argument, so its status is arbitrary. A
    C exit handler, which `exit` runs first, therefore calls `_exit` with the right one.
    """
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)
    ctypes.pythonapi.Py_AtExit(libc.exit)
