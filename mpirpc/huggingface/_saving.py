"""Writes a Hugging Face folder from a model with remote blocks, one block at a time.

transformers' own `save_pretrained` would first bring the whole state dict to the caller. Here it is
called once for each block and once for the rest, each time with that part as its `state_dict`. So
it still does all the renaming and writing. Its files become the shards of one index.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch.nn import Module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from mpirpc._parameters import pauses
from mpirpc._state import remote
from mpirpc._state.modules import named_modules_in

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def remote_parts(model: Module) -> dict[str, Module]:
    """Return the remote modules in a model, by the prefixes of their keys."""
    return {prefix: it for prefix, it in named_modules_in(model) if remote.has_parts(it)}


def _states(model: Module) -> Iterator[dict[str, Any]]:
    with remote.left_out():
        local = model.state_dict()
    yield local
    for prefix, part in remote_parts(model).items():
        yield part.state_dict(prefix=prefix)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


def save(model: Any, folder: Path, save_part: Callable[[Path, dict[str, Any]], object]) -> None:
    """The folder changes only once every part has been written, and its index comes last."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        scratch, size = Path(name), 0
        shards: list[Path] = []
        with pauses.at_one_step(*pauses.contents_of(model)), _without_progress_bars():
            for state in _states(model):
                save_part(scratch / "part", state)
                state.clear()
                for file in sorted((scratch / "part").glob("model*.safetensors")):
                    shards.append(file.rename(scratch / str(len(shards))))
                (scratch / "part" / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
        names = [f"model-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
        files = {}
        for shard, name in zip(shards, names, strict=True):
            with safetensors.safe_open(shard, "pt") as opened, shard.open("rb") as raw:
                files.update(dict.fromkeys(opened.keys(), name))
                size += shard.stat().st_size - 8 - int.from_bytes(raw.read(8), "little")
        totals = {"total_parameters": model.num_parameters(), "total_size": size}
        index = scratch / SAFE_WEIGHTS_INDEX_NAME
        index.write_text(json.dumps({"metadata": totals, "weight_map": files}, indent=2), "utf-8")
        old = filter(_SHARD.fullmatch, os.listdir(folder))
        for name in (SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, *old):
            (folder / name).unlink(missing_ok=True)
        others = {file: file.name for file in (scratch / "part").iterdir()}
        for file, name in {
            **dict(zip(shards, names, strict=True)),
            **others,
            index: index.name,
        }.items():
            file.replace(folder / name)
