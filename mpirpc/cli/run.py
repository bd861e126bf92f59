"""`mpirpc run`: runs a program as `python` would, after preparing this process for it.

With `-n`, the process first becomes mpiexec, which starts this command again on every rank. A rank
starts MPI, directs its output, registers the backend and installs `compat`.
"""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpirpc._mpi import library
from mpirpc._process import launcher, output
from mpirpc.errors import LaunchError

_replaced_main: list[types.ModuleType] = []  # our own `__main__`, which is still running


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mpirpc run",
        usage="%(prog)s [-h] [-n RANKS] [--trace FILE] [--label | --log-dir DIR]\n"
        "                  (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a program written for mpirpc, torch.distributed.rpc or torchrun, on "
        "MPI's ranks.",
        allow_abbrev=False,
    )
    parser.add_argument("-n", type=int, metavar="RANKS", help="start mpiexec with so many ranks")
    parser.add_argument("--trace", metavar="FILE", help="write every rank's calls, for Perfetto")
    lines = parser.add_mutually_exclusive_group()
    lines.add_argument("--label", action="store_true", help="start each line with its rank")
    lines.add_argument("--log-dir", metavar="DIR", help="add each rank's output to DIR/rank-N.log")
    parser.add_argument("-m", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="and the arguments that it gets")
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name a script, or a module after -m")
    if not options.m and not os.path.isfile(program[0]):
        parser.error(f"there is no file {program[0]!r}; for a module or a package, use -m")
    try:
        if options.n is not None:
            _launch(parser, options, program)
        _direct_output(options, library.start().COMM_WORLD)
    except LaunchError as error:
        print(f"mpirpc run: {error}", file=sys.stderr)
        return 1

    # Imported only now, since they load torch. Importing `distributed` registers the backend.
    from mpirpc import compat, distributed  # noqa: F401
    from mpirpc.rpc.internal import start_trace

    compat.install()
    if options.trace is not None:
        start_trace(Path(options.trace))
    # `runpy` would take `__main__` away when the program ends, but this rank may then still be
    # serving calls of the program's functions.
    module = types.ModuleType("__main__")
    code = _load_module(module, program) if options.m else _load_script(module, program)
    vars(module)["__builtins__"] = builtins
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    exec(code, vars(module))
    return 0


def _launch(parser: argparse.ArgumentParser, options: Any, program: list[str]) -> None:
    """Replace this process by mpiexec, which runs the same command without `-n`."""
    if problem := launcher.why_not_start(options.n):
        parser.error(problem)
    command = [*launcher.command(options.n), "-m", "mpirpc", "run"]
    command += [] if options.trace is None else [f"--trace={options.trace}"]
    command += [] if options.log_dir is None else [f"--log-dir={options.log_dir}"]
    command += ["--label"] if options.label else []
    command += ["-m", "--"] if options.m else ["--"]
    launcher.become([*command, *program])


def _direct_output(options: Any, world: library.Comm) -> None:
    digits = len(str(world.size - 1))
    if options.label:
        output.label(f"[{world.rank:{digits}}] ")
    elif options.log_dir is not None:
        path = Path(options.log_dir, f"rank-{world.rank:0{digits}}.log")
        try:
            output.to_file(path, world.rank)
        except OSError as error:
            text = f"rank {world.rank} cannot write its log {path}: {error.strerror}"
            raise LaunchError(text) from error


def _put_first_on_path(folder: str) -> None:
    """Replace the folder that Python put first on `sys.path`, if it put one there."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder


def _load_script(module: types.ModuleType, program: list[str]) -> Any:
    """Set up `module` and `sys` as `python SCRIPT` does, and return the program's code."""
    path = os.path.abspath(program[0])
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    sys.argv[:] = program
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    return loader.source_to_code(loader.get_data(path), path)


def _load_module(module: types.ModuleType, program: list[str]) -> Any:
    """Set up `module` and `sys` as `python -m MODULE` does, and return the program's code."""
    _put_first_on_path(os.getcwd())
    sys.argv[:] = ["-m", *program[1:]]
    name = program[0]
    spec: Any = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        name = f"{name}.__main__"
        spec = importlib.util.find_spec(name)
    if spec is None:
        raise SystemExit(f"mpirpc run: No module named {name}")
    sys.argv[0] = spec.origin
    vars(module).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return spec.loader.get_code(name)
