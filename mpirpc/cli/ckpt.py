"""`mpirpc ckpt`: inspect, verify or export a checkpoint, in one process and without MPI."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING

from tqdm import tqdm

from mpirpc.errors import CheckpointError

if TYPE_CHECKING:
    from mpirpc.checkpoint.internal import Source

_SECONDS_BEFORE_PROGRESS = 1.0
_FILES = (".safetensors", ".pt", ".pth")
_OTHER_FILES = (".safetensor", ".bin", ".ckpt", ".gguf", ".onnx", ".h5", ".npz", ".pkl", ".json")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpirpc ckpt", description="Look into a checkpoint.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, job in (
        ("inspect", _inspect, "list the keys, with dtypes, shapes and values"),
        ("verify", _verify, "read every byte, and name what is damaged"),
        ("export", _export, "write it as a Hugging Face folder, or one .safetensors or .pt file"),
    ):
        command = commands.add_parser(name, help=job, description=job)
        command.add_argument(
            "path", help="a checkpoint, a manager's folder, or another program's folder or file"
        )
        command.set_defaults(run=run)
    command.add_argument(
        "output", help="a folder, or a file that ends in .safetensors, .pt or .pth"
    )
    command.add_argument("--key", default="", help="only what is under this key, such as model")
    command.add_argument("--force", action="store_true", help="replace the output if it exists")
    command.add_argument(
        "--max-shard-size", type=_size, default="5GB", help="of a folder's files; 5GB by default"
    )
    options = parser.parse_args(arguments)
    if options.run is _export and options.output.endswith(_OTHER_FILES):
        command.error(f"{options.output} must end in .safetensors, .pt or .pth, or be a folder")

    # Only now, so that --help need not wait for torch.
    from mpirpc.checkpoint import CheckpointManager, internal

    try:
        manager, path = CheckpointManager(options.path), internal.absolute(options.path)
        steps = internal.committed_steps(manager) if os.path.isdir(path) else []
        if steps:
            _say(f"{options.path} has the steps {', '.join(map(str, steps))}; using the last")
        path = manager.path(steps[-1]) if steps else path
        with contextlib.closing(internal.open_source(path)) as source:
            return int(options.run(source, options))
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CheckpointError, OSError, ValueError) as error:
        print(f"mpirpc ckpt: {_printable(str(error))}", file=sys.stderr)
        return 1


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]*\.?[0-9]+) *(?:([KMGT])(I?))?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500MB or 2GiB")
    power = " KMGT".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _printable(text: str) -> str:
    """Keys are data: they must not move the cursor, or forge a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _say(text: str) -> None:
    print(_printable(text))


def _progress(total: int) -> tqdm:
    """A bar, if this is a terminal and the work takes a while."""
    return tqdm(
        total=total,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=None,
        delay=_SECONDS_BEFORE_PROGRESS,
    )


def _totals(source: Source) -> tuple[int, str]:
    from mpirpc.checkpoint import internal

    nbytes = internal.nbytes(source.tensors.values())
    count = len(source.tensors)
    return nbytes, f"{count:,} tensor{'s' * (count != 1)}, {nbytes:,} bytes"


def _inspect(source: Source, options: argparse.Namespace) -> int:
    from mpirpc.checkpoint import internal

    rows = [("format", source.format), ("holds", _totals(source)[1]), *internal.details(source)]
    for table in (rows, [("", "")], list(internal.rows(source))):
        width = min(60, max(len(_printable(key)) for key, _ in table))
        for key, text in table:
            _say(f"{_printable(key):{width}}  {text}".rstrip())
    return 0


def _verify(source: Source, options: argparse.Namespace) -> int:
    from mpirpc.checkpoint import internal

    nbytes, totals = _totals(source)
    with _progress(nbytes) as bar:
        faults, unread = internal.verify(source, bar.update)
    for fault in faults:
        _say(f"damaged: {fault}")
    for message in unread:
        _say(f"not checked: {message}")
    if not faults:
        verdict = "readable, but has no checksums of mpirpc's" if source.foreign else "good"
        _say(f"{options.path} is {verdict}: {totals}")
    return 1 if faults else 0


def _export(source: Source, options: argparse.Namespace) -> int:
    from mpirpc.checkpoint import internal

    output = internal.absolute(options.output)
    is_file = options.output.endswith(_FILES)
    if not is_file:
        internal.check_is_not_ours(output)
    old = [""] * os.path.lexists(output) if is_file else internal.exported_files(output)
    if old and not options.force:
        name = options.output if is_file else os.path.join(options.output, old[0])
        raise CheckpointError(f"{name} exists; pass --force to replace it")
    tree = internal.subtree(source.tree, options.key)
    if tree is None:
        raise CheckpointError(f"no key {options.key!r}; `mpirpc ckpt inspect` lists them")
    with _progress(internal.tree_nbytes(tree)) as bar:
        if is_file:
            left_out = internal.export(source, tree, output, bar.update)
        else:
            size = options.max_shard_size
            left_out = internal.export_folder(source, tree, output, size, bar.update)
    if left_out:
        _say(f"left out, since safetensors holds only tensors: {', '.join(left_out)}")
    _say(f"wrote {options.output}")
    is_models = not is_file or os.path.basename(output) == "model.safetensors"
    if is_models and (prefix := internal.key_of_model(tree)):
        key = f"{options.key}.{prefix}" if options.key else prefix
        warning = (
            f"mpirpc ckpt: warning: names there start with {prefix + '.'!r}, so from_pretrained "
            "may match none and leave the model's weights random. To export the model alone, "
            f"pass --key {shlex.quote(key)} --force"
        )
        print(_printable(warning), file=sys.stderr)
    if not (is_file or os.path.exists(os.path.join(output, "config.json"))):
        _say("from_pretrained also needs the model's config.json there")
    return 0
