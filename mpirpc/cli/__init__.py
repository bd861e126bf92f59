"""The `mpirpc` command. Each subcommand is a module here with `main(arguments) -> int`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence

from mpirpc import __version__

_COMMANDS = {
    "run": "run a program written for torch.distributed on MPI",
    "shell": "a prompt on rank 0, while the other ranks serve",
    "status": "show what each rank of a running job is doing",
    "doctor": "check the MPI set-up, and say what to change",
    "bench": "measure mpirpc beside its peers",
    "ckpt": "inspect, verify or export a checkpoint",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mpirpc",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:8}{job}" for name, job in _COMMANDS.items()),
    )
    parser.add_argument("--version", action="version", version=f"mpirpc {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = parser.parse_args(arguments[:1]).command
    return _load(command)(arguments[1:])


def _load(command: str) -> Callable[[list[str]], int]:
    """Import only the command that runs, since most need torch, which takes seconds to import."""
    if command == "run":
        from mpirpc.cli.run import main as run

        return run
    if command == "shell":
        from mpirpc.cli.shell import main as shell

        return shell
    if command == "status":
        from mpirpc.cli.status import main as status

        return status
    if command == "doctor":
        from mpirpc.cli.doctor import main as doctor

        return doctor
    if command == "bench":
        from mpirpc.cli.bench import main as bench

        return bench
    from mpirpc.cli.ckpt import main as ckpt

    return ckpt
