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
    """Escape control characters, so that a key cannot move the cursor or forge a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _say(text: str) -> None:
    print(_printable(text))


def _progress(total: int) -> tqdm:
    """Return a bar that shows only on a terminal, and only if the work takes a while."""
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
    return nbytes, f"{count:,} {'tensor' if count == 1 else 'tensors'}, {nbytes:,} bytes"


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
    folder = os.path.dirname(output) if is_file else output
    is_for_loader = not is_file or os.path.basename(output) == "model.safetensors"
    # A key that names a wrapper, such as model.module, is found only among the saved names.
    trees = internal.with_plain_names(source, source.tree), source.tree
    found = (internal.subtree(each, options.key) for each in trees)
    if (tree := next((each for each in found if each is not None), None)) is None:
        raise CheckpointError(f"no key {options.key!r}; `mpirpc ckpt inspect` lists them")
    if not is_file:
        internal.check_is_not_ours(output)
    has_config, wrong_names = os.path.exists(os.path.join(folder, "config.json")), ""
    if is_for_loader:
        internal.check_suits_loader(folder, tree)
        if prefix := internal.key_of_model(tree):
            key = f"{options.key}.{prefix}" if options.key else prefix
            wrong_names = (
                f"the exported names start with {prefix + '.'!r}, so from_pretrained may match "
                f"none and leave the model's weights random. To export the model alone, pass --key "
                f"{shlex.quote(key)} --force"
            )
    if wrong_names and has_config:
        raise CheckpointError(wrong_names)
    if is_file and os.path.lexists(output) and not options.force:
        raise CheckpointError(f"{options.output} exists; pass --force to replace it")
    if not is_file and not options.force and (old := internal.exported_files(output)):
        name = os.path.join(options.output, old[0])
        raise CheckpointError(f"{name} exists; pass --force to replace it")
    with _progress(internal.tree_nbytes(tree)) as bar:
        if is_file:
            left_out = internal.export(source, tree, output, bar.update)
        else:
            size = options.max_shard_size
            left_out = internal.export_folder(source, tree, output, size, bar.update)
    if left_out:
        _say(f"left out, since safetensors holds only tensors: {', '.join(left_out)}")
    _say(f"wrote {options.output}")
    if wrong_names:
        print(_printable(f"mpirpc ckpt: warning: {wrong_names}"), file=sys.stderr)
    if not (is_file or has_config):
        _say("from_pretrained also needs the model's config.json there")
    return 0
