"""All that importing this package changes in transformers, accelerate and PEFT.

Those libraries offer no hook for any of it, so their functions are wrapped. But for `_train_alone`,
each wrapper leaves a model with no remote blocks alone.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed
from transformers import PreTrainedModel

from mpirpc import _accelerate, checkpoint
from mpirpc._process.imports import after_import
from mpirpc.errors import MpirpcError
from mpirpc.huggingface import _saving
from mpirpc.huggingface._block import only_adapters


def _wrap(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    """Once a module is imported, have `wrapper(original, ...)` called for one of its functions."""

    def install() -> None:
        *outer, name = path.split(".")
        holder = functools.reduce(getattr, outer, importlib.import_module(module))
        original = getattr(holder, name)
        wrapped = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(holder, name, wrapped)

    after_import(module, install)


def _save_by_blocks(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _saving.remote_parts(model):
        return original(model, *args, **kwargs)
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    del options["self"]
    if getattr(model, "_hf_peft_config_loaded", False):
        return _with_only_adapters(original, model, **options)
    if options.pop("state_dict", None) is not None or not options.get("is_main_process", True):
        return original(model, *args, **kwargs)
    if refused := [
        it for it in ("push_to_hub", "variant", "distributed_checkpoint") if options.get(it)
    ]:
        raise ValueError(f"a model with blocks on other workers cannot be saved with {refused[0]}=")
    folder = Path(options.pop("save_directory"))
    return _saving.save(model, folder, lambda to, it: original(model, to, state_dict=it, **options))


def _with_only_adapters(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with only_adapters(
        [*model.peft_config, *(it for it in (*args, *kwargs.values()) if type(it) is str)]
    ):
        return original(model, *args, **kwargs)


def _load_on_owners(
    original: Any, model: Any, folder: str, strict: bool = True, **kwargs: Any
) -> Any:
    """Trainer resumes through this. Its own way would bring the whole model to the caller."""
    if not _saving.remote_parts(model):
        return original(model, folder, strict=strict, **kwargs)
    report = checkpoint.load(model, folder, strict=True, collective=False)
    return SimpleNamespace(missing_keys=report.missing_keys, unexpected_keys=report.unexpected_keys)


def _train_alone(
    original: Any, state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: Any = None
) -> Any:
    """accelerate takes MPI's variables to mean that every rank trains, and waits for them all."""
    if backend is not None or torch.distributed.is_initialized():
        return original(state, cpu, sagemaker_dp, backend)
    from accelerate import DistributedType

    return None, DistributedType.NO


def _refuse_unasked_group(
    original: Any, accelerator: Any, /, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """DDP would wait for the other ranks, which only serve this model's blocks."""
    if _accelerate.has_made_group and _saving.remote_parts(model):
        raise MpirpcError(
            "accelerate has made a process group of all ranks, and would now wait for each to "
            "train this model. To train on this rank alone, import mpirpc.huggingface before you "
            "make TrainingArguments or an Accelerator."
        )
    return original(accelerator, model, *args, **kwargs)


def adapt() -> None:
    _wrap(PreTrainedModel.__module__, "PreTrainedModel.save_pretrained", _save_by_blocks)
    _wrap("transformers.trainer", "load_sharded_checkpoint", _load_on_owners)
    _wrap("accelerate.state", "PartialState._prepare_backend", _train_alone)
    _wrap("accelerate.accelerator", "Accelerator.prepare_model", _refuse_unasked_group)
    _wrap("peft.peft_model", "PeftModel.save_pretrained", _with_only_adapters)
    _wrap("peft.peft_model", "PeftModel.load_adapter", _with_only_adapters)
