"""Checkpoints that survive a kill, are checksummed, and load on any number of ranks.

A save or a load is a few steps that one rank directs and every member performs (`_crew`). To save,
members flatten their state (`_snapshot`), the leader plans who writes what (`_plan`), members write
(`_safetensors`), and the leader commits a manifest (`_manifest`, `_folder`). To load, members match
their state against the saved tree (`_match`), and read the boxes that they want (`_source`).
"""

from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import CheckpointWarning
from mpirpc.checkpoint._index import MetadataIndex, find_state_dict_object
from mpirpc.checkpoint._load import LoadReport, load, read
from mpirpc.checkpoint._manager import CheckpointManager
from mpirpc.checkpoint._save import async_save, save
from mpirpc.checkpoint._signals import watch_signals
from mpirpc.checkpoint._state import PerRank
from mpirpc.errors import CheckpointError, DamagedCheckpointError, StateMismatchError

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointWarning",
    "DamagedCheckpointError",
    "LoadReport",
    "MetadataIndex",
    "PerRank",
    "SaveFuture",
    "StateMismatchError",
    "async_save",
    "find_state_dict_object",
    "load",
    "read",
    "save",
    "watch_signals",
]
