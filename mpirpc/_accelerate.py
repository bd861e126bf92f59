"""Keeps accelerate from making a process group that only the driver would join.

On the CPU, accelerate takes MPI's variables to mean that every rank trains. So `TrainingArguments`
makes a process group of all ranks, and on an RPC driver it would wait for them in silence.
`mpirpc.huggingface` has the driver train alone instead. But that must not happen to a program that
has not asked for it: if all its ranks do train, they would stop averaging their gradients. So until
that import, a rank that runs RPC gets an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mpirpc.errors import MpirpcError

has_made_group = False  # accelerate has made a process group that the program did not ask for
is_rpc_running: Callable[[], bool] | None = None  # `mpirpc.rpc` sets this when it is imported


def watch() -> None:
    """Wrap accelerate's choice of a backend. `accelerate.state` has been imported."""
    import torch.distributed
    from accelerate.state import DistributedType, PartialState

    if (original := getattr(PartialState, "_prepare_backend", None)) is None:
        return  # a program that only has both packages must not fail because of this

    @functools.wraps(original)
    def prepare_backend(state: Any, *args: Any, **kwargs: Any) -> Any:
        global has_made_group
        choice = original(state, *args, **kwargs)
        names_backend = any((*args[2:3], kwargs.get("backend")))
        is_asked_for = names_backend or torch.distributed.is_initialized()
        if choice[1] == DistributedType.MULTI_CPU and not is_asked_for:
            _refuse_beside_rpc()
            has_made_group = True
        return choice

    PartialState._prepare_backend = prepare_backend


def _refuse_beside_rpc() -> None:
    if is_rpc_running is not None and is_rpc_running():
        raise MpirpcError(
            "accelerate has read MPI's variables, and would now wait for every rank to train. To "
            "train on this rank alone, import mpirpc.huggingface before you make TrainingArguments "
            "or an Accelerator. To train on all ranks, first call init_process_group on each."
        )
