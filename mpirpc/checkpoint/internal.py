"""All that `mpirpc ckpt` and the benchmarks may use of checkpoint, beside its public names."""

from mpirpc._state.source import Source
from mpirpc.checkpoint._format.commit import absolute, has_manifest, manifest_path
from mpirpc.checkpoint._format.manifest import nbytes
from mpirpc.checkpoint._format.reader import open_source
from mpirpc.checkpoint._format.safetensors import Seal
from mpirpc.checkpoint._inspect import (
    check_is_not_ours,
    check_suits_loader,
    details,
    export,
    export_folder,
    exported_files,
    key_of_model,
    rows,
    subtree,
    tree_nbytes,
    verify,
    with_plain_names,
)
from mpirpc.checkpoint._manager import CheckpointManager
from mpirpc.checkpoint._save import Destination, Saver, capture, write_and_commit

__all__ = [
    "Destination",
    "Saver",
    "Seal",
    "Source",
    "absolute",
    "capture",
    "check_is_not_ours",
    "check_suits_loader",
    "committed_steps",
    "details",
    "export",
    "export_folder",
    "exported_files",
    "key_of_model",
    "manifest_path",
    "nbytes",
    "open_source",
    "rows",
    "subtree",
    "tree_nbytes",
    "verify",
    "with_plain_names",
    "write_and_commit",
]


def committed_steps(manager: CheckpointManager) -> list[int]:
    """Return the steps that have a manifest, even a damaged one, and are not abandoned."""
    return [step for step in manager._folder.live_steps() if has_manifest(manager.path(step))]
