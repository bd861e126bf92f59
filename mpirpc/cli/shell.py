"""`mpirpc shell`: a Python prompt on rank 0, while the other ranks serve calls.

A launcher gives rank 0 only a pipe for its input, on which line editing does not work, and it ends
the job on Ctrl-C. So with `-n`, this process starts the launcher in a session of its own, and rank
0 opens this process's terminal directly. This process stays, and passes the terminal's signals on
to rank 0.
"""

from __future__ import annotations

import argparse
import code
import contextlib
import importlib.util
import linecache
import os
import signal
import subprocess
import sys
import termios
import types
from collections.abc import Sequence
from typing import Any

from mpirpc._mpi import library
from mpirpc._process import launcher, processes
from mpirpc.errors import LaunchError

_PASSED_ON = (signal.SIGINT, signal.SIGWINCH)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mpirpc shell",
        description="A Python prompt on rank 0, IPython's if it is installed, while the other "
        "ranks serve calls.",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, metavar="RANKS", help="start mpiexec with so many ranks")
    parser.add_argument("--plain", action="store_true", help="Python's own prompt, not IPython's")
    parser.add_argument("--terminal", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    try:
        if options.n is None:
            return _on_rank(options)
        if problem := launcher.why_not_start(options.n):
            parser.error(problem)
        return _launch(options)
    except LaunchError as error:
        print(f"mpirpc shell: {error}", file=sys.stderr)
        return 1


def _launch(options: Any) -> int:
    """Run the job, and return its exit status."""
    command = [*launcher.command(options.n), "-m", "mpirpc", "shell"]
    command += ["--plain"] if options.plain else []
    if not (os.isatty(0) and os.isatty(1) and processes.PROC.is_dir()):
        launcher.become(command)
    settings = termios.tcgetattr(0)
    try:
        job = subprocess.Popen(
            [*command, f"--terminal={os.ttyname(0)}"],
            env=launcher.environment(),
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would end the job
        )
    except OSError as error:
        raise LaunchError(f"cannot start {command[0]}: {error.strerror}") from error

    def pass_on(number: int, _: object) -> None:
        if (pid := _process_at_prompt(job.pid)) is not None:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        elif number == signal.SIGINT:
            job.terminate()

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: job.terminate())
    # Ctrl-Z would stop only us, and rank 0 would read on.
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    status = job.wait()
    with contextlib.suppress(termios.error):
        termios.tcsetattr(0, termios.TCSANOW, settings)
    return status if status >= 0 else 128 - status


def _process_at_prompt(job: int) -> int | None:
    """Return the id of rank 0, or None if it has not taken over our terminal yet.

    Its children read the terminal too, so rank 0 is the reader that is nearest to the launcher.
    """
    depths = {}
    for pid in processes.own_processes():
        above = list(processes.ancestors(pid))
        if job in above and processes.input_of(pid) == processes.input_of(os.getpid()):
            depths[pid] = len(above)
    return min(depths, key=depths.__getitem__, default=None)


def _on_rank(options: Any) -> int:
    rank = library.start().COMM_WORLD.rank
    if rank and launcher.find_launch(os.environ):
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the prompt

    import torch

    import mpirpc

    if "" not in sys.path:
        sys.path.insert(0, "")  # as at any prompt, and the same on every rank
    module = types.ModuleType("__main__")
    vars(module).update(mpirpc=mpirpc, torch=torch)
    mpirpc.init_rpc()
    if rank == 0:
        if options.terminal:
            _take_over(options.terminal)
        size = library.start().COMM_WORLD.size
        workers = f"worker1 to worker{size - 1} serve" if size > 2 else "worker1 serves"
        print(f"This is worker0; {workers if size > 1 else 'no other rank serves'}.", end=" ")
        print("mpirpc and torch are imported.", flush=True)
        with contextlib.suppress(SystemExit):
            _prompt(module, options.plain)
    mpirpc.shutdown(abandon=rank == 0)
    return 0


def _take_over(terminal: str) -> None:
    """Make the terminal this process's standard input, output and error."""
    is_ours = any(processes.input_of(pid) == terminal for pid in processes.ancestors(os.getpid()))
    if not is_ours:
        raise LaunchError(
            "rank 0 is not on the host of your terminal. Run this on the job's first host, or "
            "start it with `srun --pty -n RANKS mpirpc shell`."
        )
    descriptor = os.open(terminal, os.O_RDWR | os.O_NOCTTY)
    for standard in range(3):
        os.dup2(descriptor, standard)
    os.close(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)


class _Console(code.InteractiveConsole):
    """Keeps each statement under a name of its own, so that tracebacks can show its lines."""

    _count = 1

    def runsource(self, source: str, filename: str = "", symbol: str = "single") -> bool:
        name = f"<input {self._count}>"
        linecache.cache[name] = (len(source), None, f"{source}\n".splitlines(True), name)
        is_unfinished = super().runsource(source, name, symbol)
        if not is_unfinished:
            self._count += 1
        return is_unfinished


def _prompt(module: types.ModuleType, is_plain: bool) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    replaced, sys.modules["__main__"] = sys.modules["__main__"], module
    sys.argv[:] = [""]
    if is_plain or importlib.util.find_spec("IPython") is None:
        if os.isatty(0):
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives `input` line editing)
        _Console(vars(module)).interact(banner="", exitmsg="")
    else:
        import IPython

        IPython.start_ipython(["--no-banner", "--no-confirm-exit"], user_ns=vars(module))
    del replaced  # held until now, since our own `__main__` is still running
