"""Checkpoints that survive a kill, are checksummed, and load on any number of ranks.

A save or a load is a few phases, which one rank directs and every participant runs. `_save` and
`_load` hold the phases, and `_scope` picks the participants. `mpirpc._state` turns a state into
boxes of tensors and back, and `_format` holds all that reads or writes a checkpoint's files.
"""

from mpirpc._state.stateful import PerRank
from mpirpc.checkpoint._background import SaveFuture
from mpirpc.checkpoint._errors import CheckpointWarning
from mpirpc.checkpoint._index import MetadataIndex, find_state_dict_object
from mpirpc.checkpoint._load import LoadReport, load, read
from mpirpc.checkpoint._manager import CheckpointManager
from mpirpc.checkpoint._save import async_save, save
from mpirpc.checkpoint._signals import watch_signals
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
