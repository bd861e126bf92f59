"""How a rank ends. Left alone, one that fails would wait in MPI_Finalize for the others for ever.

A program that fails aborts the job. One that ends well goes through, in this order: the user's
other threads, the `at_exit` callbacks, the user's atexit handlers, the `before_finalize` callbacks,
the final barrier with the other ranks, and MPI_Finalize.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from mpirpc._process import exit_status, interrupts, launcher, output

# Launchers drop the output that they have not forwarded when an abort reaches them.
_SECONDS_FOR_OUTPUT = 0.5

_mpi: Any = None
_pid: int | None = None
_stderr = 2
_together = False
_skip_finalize = False
_at_exit: dict[object, Callable[[], object]] = {}
_before_finalize: dict[object, Callable[[], object]] = {}
_final_barrier: dict[object, Callable[[], object]] = {}
_end_others: Callable[[int], None] | None = None


def abort_on_uncaught() -> None:
    """Cover the time from `import mpirpc` to its first use, in one task of several.

    The others would wait in MPI_Init or `init_rpc` for a rank that has failed on its way there.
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
            launcher.abort_before_init(status, _SECONDS_FOR_OUTPUT)

    exit_status.observe()
    atexit.register(check, os.getpid())


@interrupts.uninterruptible
def install(mpi: Any, is_needed: Callable[[], bool]) -> None:
    """Take charge of the end of this process. `is_needed` says whether other ranks count on it."""
    global _mpi, _pid, _stderr
    if _mpi is not None:
        return
    _mpi, _pid = mpi, os.getpid()
    with contextlib.suppress(OSError):
        _stderr = os.dup(2)  # whoever captures output later would never get to show the last words
    exit_status.observe()
    when_main_returns(_when_main_returns)

    # MPI_Finalize deletes the attributes of COMM_SELF first, while everything still works.
    key = mpi.Comm.Create_keyval(delete_fn=lambda *_: _finish())
    mpi.COMM_SELF.Set_attr(key, None)
    atexit.register(_when_python_exits, key)

    def check_os_exit(status: int) -> None:
        # On os._exit(0), MPICH's launcher would kill the other ranks and report success.
        if _has_peers() and is_needed() and not tolerates_faults():
            abort(status or 1, f"called os._exit({status}) without shutting down")

    before_os_exit(check_os_exit)


def at_exit(callback: Callable[[], object]) -> Callable[[], object]:
    """Have `callback` run once when the program ends well. Returns a function that cancels it.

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
    """Set what makes the other ranks exit with a status, where MPI's own abort does not."""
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


def is_forked() -> bool:
    """Whether this is a forked child of a rank."""
    return _pid is not None and _pid != os.getpid()


def tolerates_faults() -> bool:
    """Whether the job can outlive a rank, as under Open MPI's `--with-ft ulfm`."""
    return os.environ.get("OMPI_MCA_mpi_ft_enable", "").lower() in ("1", "true")  # noqa: SIM112


def abort(status: int, message: str | None = None) -> NoReturn:
    """End every rank of the job, with this exit status."""
    try:
        if message is not None:
            rank = f" rank {_mpi.COMM_WORLD.rank}:" if _has_peers() else ""
            more = "" if output.log is None else f". Its output is in {output.log}"
            text = f"mpirpc:{rank} {message}; ending the job{more}\n"
            os.write(_stderr, text.encode(errors="replace"))
        # On a thread, since another may be stuck with a stream's lock.
        try:
            threading.Thread(target=_flush, name="mpirpc-flush", daemon=True).start()
        except RuntimeError:
            _flush()
        time.sleep(_SECONDS_FOR_OUTPUT)
        if _end_others is not None and tolerates_faults() and _has_peers():
            _end_others(status)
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
    while callbacks:
        _, callback = callbacks.popitem()
        try:
            callback()
        except BaseException as error:
            traceback.print_exc()
            abort(1, f"{type(error).__name__} while exiting")


def _users_threads() -> list[threading.Thread]:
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

    # Those threads may still use us, and may be waiting for this one to end.
    with contextlib.suppress(RuntimeError):  # Python 3.12.0 to 3.12.2; `_finish` does it then
        threading.Thread(target=after_the_others, name="mpirpc-exit").start()


def _when_python_exits(key: int) -> None:
    if not is_forked() and not _mpi.Is_finalized():
        _abort_if_failed()
        _finish()
        _mpi.COMM_SELF.Delete_attr(key)
    if is_forked() or _skip_finalize:
        exit_before_finalize(exit_status.current())


def _finish() -> None:
    _run(_at_exit)
    _run(_before_finalize)
    _run(_final_barrier)


exit_now = os._exit


def before_os_exit(callback: Callable[[int], None]) -> None:
    """Have `os._exit(status)` call `callback(status)` first."""

    def _exit(status: int) -> NoReturn:
        callback(status)
        exit_now(status)

    os._exit = _exit


def when_main_returns(callback: Callable[[], None]) -> None:
    """Have `callback` run before Python joins the other threads, which is before `atexit`."""
    # Later hooks run first, and this module's hook joins threads that may be waiting for a peer.
    importlib.import_module("concurrent.futures.thread")
    with contextlib.suppress(RuntimeError):  # the main thread has returned already
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def exit_before_finalize(status: int) -> None:
    """Let Python clean up and close its files, but exit before mpi4py's last hook finalizes MPI."""
    libc = ctypes.CDLL(None)
    # Both kinds of hook run newest first. Python's take no argument, so C's carries the status.
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)
    ctypes.pythonapi.Py_AtExit(libc.exit)
