"""Loads Hugging Face's files into a model as `from_pretrained` and PEFT would.

The keys in such a file are often not the model's. transformers adds or drops a prefix, renames old
layers and fuses experts, and PEFT leaves out the adapter's name. Both libraries have tables for
that, which this file asks, so it knows no architecture. It is the only file of the checkpoint code
that uses either library, and it imports one only for a model that came from that library.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from mpirpc._memory import uninitialized
from mpirpc._state import modules, remote
from mpirpc._state.source import Saved, SavedTensor, Source, Translation
from mpirpc._state.stateful import ModuleState
from mpirpc.checkpoint._format.derived import derive
from mpirpc.checkpoint._format.io import parsing
from mpirpc.errors import StateMismatchError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"

# The settings of an adapter that change what its weights mean, and not their names or shapes.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "use_rslora", "alpha_pattern")

_Flat = dict[Hashable, Saved]


class Naming(NamedTuple):
    """How a model's keys relate to those in its files. A driver sends it to the model's owners."""

    transforms: list[Any]  # transformers' own renamings and converters
    config: Any
    base_prefix: str  # the name of the base model inside a model that has a head
    obsolete: list[str]  # patterns of saved keys that the model no longer has
    optional: list[str]  # patterns of the model's keys that need not have been saved
    ties: Mapping[str, str]  # from a key to the one whose weights it shares


def _is_transformers(module: object) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(loaded, "PreTrainedModel", ()))


def naming_of(module: torch.nn.Module) -> Naming | None:
    """Return the naming of a model from transformers, or None for any other module."""
    if not _is_transformers(modules.unwrapped(module)):
        return None
    model, transforms = modules.plain_copy(module), []
    if _has_conversions():
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(model)
    # Older releases saved buffers that the model now computes, such as `rotary_emb.inv_freq`.
    computed = {".".join(name.split(".")[-2:]) for name in modules.non_persistent_names(model)}
    return Naming(
        transforms=transforms,
        config=model.config,
        base_prefix=model.base_model_prefix,
        obsolete=[
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"(^|\.){re.escape(name)}$" for name in computed),
        ],
        optional=list(model._keys_to_ignore_on_load_missing or ()),
        ties=getattr(model, "all_tied_weights_keys", {}),
    )


def _has_conversions() -> bool:
    """Whether this is transformers 5 or later. Earlier releases have no tables of conversions."""
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def translate(
    source: Source, module: ModuleState, state: Mapping[Hashable, Any], saved: _Flat, is_hubs: bool
) -> Translation | None:
    """Return the saved weights under a module's keys, or None unless it is one of the libraries'.

    `is_hubs` says that `from_pretrained` would read this very file. Some conversions change a
    weight and keep its name, so any other file is converted only if more of its keys then match.
    """
    model = modules.unwrapped(module.module)
    naming: Any = module.naming or (None if module.prefix else naming_of(model))
    has_adapter = "peft" in sys.modules and isinstance(getattr(model, "peft_config", None), dict)
    if naming is None and not has_adapter:
        return None
    ddp_prefixes = [*module.survey()[0].ddp_prefixes, *modules.leading_ddp(state)]
    own_keys = {plain: key for key, plain in modules.plain_names(state, ddp_prefixes).items()}
    own = {str(plain): state[key] for plain, key in own_keys.items()}
    names = modules.plain_names(saved, modules.leading_ddp(saved))
    saved = {str(names[key]): leaf for key, leaf in saved.items()}
    found = _adapter(source, model, own, saved) if has_adapter else None
    if found is None and naming is not None:
        whole = None if module.prefix else modules.plain_copy(model)
        found = _pretrained(source, naming, own, saved, whole)
        if naming.transforms and not is_hubs:
            as_is = _pretrained(source, naming._replace(transforms=[]), own, saved, whole)
            found = max(as_is, found, key=lambda it: len(own.keys() & it.saved.keys()))
    return found and found._replace(
        saved={own_keys.get(key, key): leaf for key, leaf in found.saved.items()},
        optional=[own_keys[key] for key in found.optional],
    )


def _pretrained(
    source: Source, naming: Naming, own: dict[str, Any], saved: _Flat, model: Any
) -> Translation:
    """`model` is None on the owner of a remote part, which cannot judge the keys of the rest."""
    result: _Flat = {}
    used, spare = [], []
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by the first key that each fills
    transforms = copy.deepcopy(naming.transforms)  # some of them remember the keys they have seen
    for key, renamed, pattern in _renamed(transforms, naming.base_prefix, own, saved):
        if renamed not in own:
            if _matches_any(naming.obsolete, key, renamed):
                used.append(saved[key])
            elif model is not None and _is_of_another_head(model, renamed):
                spare.append(saved[key])
            else:
                result.setdefault(key if key not in own else f"{key} (as saved)", saved[key])
        elif pattern is not None:
            groups[renamed].append((key, pattern))
        elif key == renamed or renamed not in result:
            result[renamed] = saved[key]
    for target, members in groups.items():
        result.update(_converted(source, transforms, naming.config, own, target, members, saved))
        used += [saved[key] for key, _ in members]
    # `to_empty` unties weights, and the file has only one of each tied pair.
    for pair in naming.ties.items():
        for key, other in (pair, pair[::-1]):
            if key in own and key not in result and other in result:
                result[key] = result[other]
    optional = [key for key in own if _matches_any(naming.optional, key)]
    if model is not None and not _was_initialized(model):
        optional = []  # they would keep whatever `to_empty` left in their memory
    return Translation(result, used, spare, optional)


def _renamed(
    transforms: list[Any], base_prefix: str, own: dict[str, Any], saved: _Flat
) -> list[tuple[str, str, str | None]]:
    """Return each saved key with its name in the model, and any converter's pattern it fits."""
    if not _has_conversions():
        return [(str(key), str(key), None) for key in saved]
    from transformers import core_model_loading as loading

    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found = []
    for key in sorted(map(str, saved), key=loading.dot_natural_key):  # so experts are in order
        renamed, pattern = loading.rename_source_key(key, renamings, converters, base_prefix, own)
        if renamed not in own and key in own:
            renamed, pattern = key, None
        found.append((key, renamed, pattern))
    return found


def _converted(
    source: Source,
    transforms: list[Any],
    config: Any,
    own: dict[str, Any],
    target: str,
    members: Sequence[tuple[str, str]],
    saved: _Flat,
) -> _Flat:
    """Return what one converter makes of some saved keys, each given with its pattern."""
    converters = [each for each in transforms if hasattr(each, "operations")]
    template = next(each for each in reversed(converters) if members[0][1] in each.source_patterns)
    model = SimpleNamespace(get_parameter=own.__getitem__, config=config)

    def conversion(tensors: list[Any]) -> dict[str, Any]:
        converter = copy.deepcopy(template)
        for (key, pattern), tensor in zip(members, tensors, strict=True):
            converter.add_tensor(target, key, pattern, tensor)
        results = converter.convert(target, model=model, config=config)
        return {name: it[0] if isinstance(it, list) else it for name, it in results.items()}

    try:
        leaves: list[Any] = [saved[key] for key, _ in members]
        derived = derive(source, [leaf.stored for leaf in leaves], conversion)
    except Exception as error:
        raise StateMismatchError(
            f"transformers cannot make {target!r} from {members[0][0]!r} and the like in "
            f"{source.path}, so nothing was loaded: {type(error).__name__}: {error}"
        ) from error
    return {name: SavedTensor(stored) for name, stored in derived.items()}


def _matches_any(patterns: Sequence[str], *keys: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns for key in keys)


def _is_of_another_head(model: Any, key: str) -> bool:
    """Whether a key belongs to a layer for another task, such as BERT's `cls` or its `pooler`.

    Such a layer is named at the top of the model or one level down, and this model has none of that
    name. A further numbered block, or a further tensor in a layer that exists, is a real mismatch.
    """
    parts = key.split(".")[:-1]
    if parts[:1] == [model.base_model_prefix] and model.base_model is model:
        parts = parts[1:]
    elif parts and not hasattr(model, parts[0]) and hasattr(model.base_model, parts[0]):
        model = model.base_model
    for part in parts[:2]:
        if remote.has_parts(model):
            return False
        if (model := getattr(model, part, None)) is None:
            return not part.isdecimal()
    return False


def _adapter(source: Source, model: Any, own: dict[str, Any], saved: _Flat) -> Translation | None:
    """Return an adapter's weights under the keys of the model's active one. None if it is none."""
    import peft

    plain = modules.plain_copy(model)
    active = plain.active_adapters
    name = (active() if callable(active) else active)[0]
    # PEFT renames the entries of a state dict and keeps its tensors, which shows the mapping.
    markers = {
        key: torch.empty(it.shape, device="meta") for key, it in own.items() if hasattr(it, "shape")
    }
    keys = {id(marker): key for key, marker in markers.items()}
    as_saved = peft.get_peft_model_state_dict(plain, markers, name, save_embedding_layers=False)
    prefix = "" if isinstance(plain, peft.PeftModel) else "base_model.model."
    names = {prefix + key: keys[id(it)] for key, it in as_saved.items() if id(it) in keys}
    if not any(key in names and key not in own for key in saved):
        return None
    _check_adapter(source.path, plain, name)
    return Translation(
        saved={names.get(str(key), str(key).removeprefix(prefix)): it for key, it in saved.items()},
        optional=own.keys() - names.values(),  # the base model's weights stay as they are
    )


def _check_adapter(folder: str, model: Any, name: str) -> None:
    """Raise if the model would not compute with the adapter's weights as they were trained."""
    if any(name in getattr(each, "merged_adapters", ()) for each in model.modules()):
        raise StateMismatchError(
            f"the adapter {name!r} is merged into the model's weights, so loading it would have no "
            "effect. Call unmerge_adapter() first."
        )
    if not os.path.isfile(path := os.path.join(folder, ADAPTER_CONFIG)):
        return
    with open(path, "rb") as file, parsing(path):
        settings = dict(json.load(file))
    for setting in _ADAPTER_SETTINGS:
        own = getattr(model.peft_config[name], setting, None)
        if (theirs := settings.get(setting, own)) != own and (theirs or own):
            raise StateMismatchError(
                f"{path} has {setting}={theirs!r}, and the model's adapter has {own!r}, so nothing "
                "was loaded. Build the adapter from PeftConfig.from_pretrained of that folder."
            )


def _was_initialized(model: Any) -> bool:
    """False for a model that was built on the meta device, where transformers skips that."""
    return bool(vars(model).get("_is_hf_initialized"))


def compute_buffers(module: torch.nn.Module, model: Any = None) -> None:
    """Give values to the non-persistent buffers that `to_empty` has left without any.

    `from_pretrained` computes them in `_init_weights`. That also draws random weights, so here it
    gets a copy of the layer in which all other tensors are on the meta device. `model` is the
    nearest model from transformers that contains the module.
    """
    if "transformers.modeling_utils" not in sys.modules:
        return
    model = module if _is_transformers(module) else model
    for child in torch.nn.Module.children(module):
        compute_buffers(child, model)
    if model is None or not (buffers := _buffers_to_compute(module, model)):
        return
    fresh = {id(buffer): torch.empty_like(buffer) for buffer in buffers.values()}
    for each in fresh.values():
        uninitialized.mark(each)
    layer = modules.plain_copy(module, functools.partial(_fresh_or_meta, fresh))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model._init_weights(layer)
        for name, buffer in buffers.items():
            if not uninitialized.is_marked(computed := getattr(layer, name)):
                buffer.copy_(computed)


def _buffers_to_compute(module: torch.nn.Module, model: Any) -> dict[str, torch.Tensor]:
    buffers = dict(uninitialized.non_persistent_buffers(module))
    names: Any = uninitialized.buffers_of(module)
    # `to_empty` leaves no trace if it ran before mpirpc was imported, but transformers does.
    is_unseen = bool(buffers) and not (_was_initialized(model) or _was_initialized(module))
    if is_unseen and not any(map(uninitialized.was_emptied, modules.modules_in(model))):
        names = buffers if type(module).__module__.startswith("transformers.") else ()
    return {name: buffers[name] for name in names if not buffers[name].is_meta}


def _fresh_or_meta(fresh: Mapping[int, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    if id(tensor) in fresh:
        return fresh[id(tensor)]
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.nn.Parameter(empty, False) if isinstance(tensor, torch.nn.Parameter) else empty
