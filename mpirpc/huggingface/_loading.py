"""Loads a model from transformers with its blocks on other workers.

transformers itself builds the model, on the meta device. So every argument, the dtypes and the
report of missing keys are its own. Each block then goes to its owner without data, and every rank
reads its own weights by `mpirpc.checkpoint`. The owners do not call `from_pretrained`, which
changes torch's global settings while it runs.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch.nn import Module, Parameter
from transformers.dynamic_module_utils import init_hf_modules

import mpirpc
from mpirpc import RRef, checkpoint
from mpirpc._memory.room import check_room
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._state.modules import modules_in
from mpirpc._text import FEW
from mpirpc.errors import CheckpointError, StateMismatchError
from mpirpc.huggingface import _placement
from mpirpc.huggingface._block import Configs, RemoteBlock, configs_in
from mpirpc.huggingface._placement import Place, bytes_in
from mpirpc.nn.internal import CHILDREN, FORWARD_HOOKS, forward_hooks
from mpirpc.rpc.internal import wait_for_all

_LOADED = "_is_hf_initialized"  # transformers' mark on a tensor or a layer that needs no values
_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token")
_REFUSED = (
    *("device_map", "max_memory", "offload_folder", "tp_plan", "distributed_config"),
    *("quantization_config", "gguf_file", "state_dict", "key_mapping", "variant", "use_kernels"),
)


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    devices: Sequence[str] | Mapping[str, str],
    **kwargs: Any,
) -> Any:
    """Load a model from transformers, with its blocks on other workers. Call it on one rank.

    The embeddings, the head and all else that is no block stay on this rank, on the CPU.

    Args:
        model_class: Such as `transformers.AutoModelForCausalLM`.
        name_or_path: A name on the Hub, or a folder. Every owner must see that folder or, for a
            name, the Hub's cache.
        devices: Places such as "worker1/cuda:0", over which the blocks are spread in order and by
            size. Or a dict from a module's name to its place.
        **kwargs: For `model_class.from_pretrained`.

    Returns:
        What `model_class.from_pretrained` returns.

    Raises:
        ValueError: A place does not exist, the model cannot be split so or is quantized, or an
            argument does not apply to such a model.
        CheckpointError: An owner cannot see or read the files.
        MemoryError: The weights do not fit in one of the places.
    """
    places = _placement.parse(devices)
    if refused := [name for name in _REFUSED if kwargs.get(name)]:
        raise ValueError(f"a model with its blocks on other workers cannot take {refused[0]}=")
    wants_report = kwargs.pop("output_loading_info", False)
    with torch.random.fork_rng(devices=[]):
        options = kwargs | {"device_map": "meta", "use_kernels": False, "output_loading_info": True}
        model, report = model_class.from_pretrained(name_or_path, **options)
    if getattr(model, "hf_quantizer", None) or getattr(model, "peft_config", None):
        raise ValueError(
            f"{name_or_path} is quantized, or holds an adapter. Load the unquantized base model, "
            "and then add any adapter with peft.PeftModel.from_pretrained."
        )
    vars(model).pop("hf_device_map", None)
    plan, folder = _placement.plan(model, places), _folder_of(name_or_path, kwargs)
    in_files = {key for key, it in model.state_dict(keep_vars=True).items() if _is_loaded(it)}
    _initialize_the_rest(model)
    with contextlib.ExitStack() as undo:
        _spread(model, plan, folder, undo)
        found = checkpoint.load(model, folder, strict=False, collective=False)
        if unread := sorted(in_files.intersection([*found.missing_keys, *found.mismatched_keys])):
            raise StateMismatchError(f"found no weights for {', '.join(unread[:FEW])} in {folder}")
        undo.pop_all()
    return (model, report) if wants_report else model


def _folder_of(name_or_path: str | os.PathLike[str], kwargs: dict[str, Any]) -> str:
    if os.path.isdir(name_or_path):
        return os.path.abspath(os.path.join(name_or_path, kwargs.get("subfolder") or ""))
    options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    file = transformers.utils.cached_file(
        name_or_path, transformers.CONFIG_NAME, local_files_only=True, **options
    )
    return os.path.dirname(os.path.abspath(str(file)))


def _is_loaded(tensor: object) -> bool:
    return getattr(tensor, _LOADED, False)


def _give_memory(
    layers: Iterable[Module], device: str, wants: Callable[[torch.Tensor], bool] = lambda _: True
) -> None:
    """Unlike `to_empty`, this keeps tied weights tied, and leaves the tensors that have values."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for layer in layers:
        options: Any = {"recurse": False, "remove_duplicate": False}
        for name, old in [*layer.named_parameters(**options), *layer.named_buffers(**options)]:
            if old not in made and wants(old):
                new = (
                    torch.empty_like(old, device=device) if old.is_meta else old.detach().to(device)
                )
                made[old] = Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
                vars(made[old]).update(vars(old))
            setattr(layer, name, made.get(old, old))


def _initialize_the_rest(model: Any) -> None:
    """Compute what is in no file, as transformers does: a new head, or rotary frequencies."""
    _give_memory(model.modules(), "cpu", wants=lambda tensor: not _is_loaded(tensor))
    for layer in model.modules():
        vars(layer).pop(_LOADED, None)
    model.initialize_weights()


def _start(function: Callable[..., Any], place: Place, *arguments: object) -> Any:
    """The call may take as long as importing transformers does."""
    return mpirpc.rpc_async(place.rank, function, (place, *arguments), timeout=DEFAULT_TIMEOUT)


def _spread(model: Module, plan: dict[str, Place], folder: str, undo: contextlib.ExitStack) -> None:
    """Give every tensor memory in its place, and put a RemoteBlock where each block was."""
    blocks: dict[Place, list[Module]] = defaultdict(list)
    for block, place in {model.get_submodule(name): it for name, it in plan.items()}.items():
        blocks[place].append(block)
    leaving = {layer for own in blocks.values() for block in own for layer in modules_in(block)}
    calls = [_start(_examine, place, folder, os.listdir(folder)) for place in blocks]
    hosts = dict(zip(blocks, wait_for_all(calls), strict=True))
    needs = Counter({socket.gethostname(): bytes_in(model) - bytes_in(*leaving)})
    for place, own in blocks.items():
        needs[hosts[place]] += bytes_in(*own) if place.device == "cpu" else 0
    here = Place(mpirpc.get_worker_info().id, "cpu")
    _allocate(
        here, [it for it in model.modules() if it not in leaving], needs[socket.gethostname()]
    )
    # Some models collect activations by forward hooks, which must go on running here.
    hooks = {layer: forward_hooks(layer) for layer in leaving}
    for layer in leaving:
        vars(layer)[FORWARD_HOOKS].clear()
    configs = {place: configs_in(own) for place, own in blocks.items()}
    calls = [_start(_receive, it, blocks[it], configs[it], needs[hosts[it]]) for it in blocks]
    for call in calls:
        undo.callback(_discard, call)
    replacements: dict[Module, Any] = {}
    for place, (copies, replies) in zip(blocks, wait_for_all(calls), strict=True):
        shared = Configs(configs[place], copies)
        for block, (rref, ids) in zip(blocks[place], replies, strict=True):
            replacements[block] = RemoteBlock.replacing(block, place.device, rref, ids, shared)
    for layer, own_hooks in hooks.items():
        for hook, takes_kwargs in own_hooks:
            replacements.get(layer, layer).register_forward_hook(hook, with_kwargs=takes_kwargs)
    for parent in set(model.modules()) - leaving:
        for name, child in [*vars(parent)[CHILDREN].items()]:
            if child in replacements:
                parent.register_module(name, replacements[child])


def _examine(place: Place, folder: str, names: list[str]) -> str:
    """On an owner: check its device and its view of the files. Return the name of its host."""
    try:
        torch.empty(0, device=place.device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"there is no place {place}: {error}") from error
    if not all(os.path.lexists(os.path.join(folder, name)) for name in names):
        raise CheckpointError(
            f"{place}, on {socket.gethostname()}, cannot see the files in {folder}. Use a folder "
            "that all hosts share. For a name on the Hub, set HF_HOME or cache_dir= to one."
        )
    init_hf_modules()  # so that this rank can import a model's own code
    return socket.gethostname()


def _allocate(place: Place, layers: list[Module], on_this_host: int) -> None:
    try:
        check_room(on_this_host)
        _give_memory(layers, place.device)
    except (MemoryError, RuntimeError) as error:
        for layer in layers:  # the traceback would keep what they already have
            layer.to_empty(device="meta", recurse=False)
        raise MemoryError(f"the model's share does not fit on {place}: {error}") from None


def _receive(
    place: Place, blocks: list[Module], configs: list[Any], on_this_host: int
) -> tuple[RRef[list[Any]], list[tuple[RRef[Module], list[int]]]]:
    _allocate(place, [layer for block in blocks for layer in modules_in(block)], on_this_host)
    return RRef(configs), [(RRef(block), [*map(id, modules_in(block))]) for block in blocks]


def _discard(receiving: Any) -> None:
    """Free an owner's blocks now, since a traceback may keep their RRefs for long."""
    with contextlib.suppress(Exception):
        blocks = [rref for rref, _ in receiving.wait()[1]]
        mpirpc.rpc_sync(blocks[0].owner(), _free, (blocks,))


def _free(blocks: list[RRef[Module]]) -> None:
    for block in blocks:
        block.local_value().to_empty(device="meta")
