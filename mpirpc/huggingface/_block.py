"""The RemoteModule that takes the place of a block in a model from transformers.

Beside what any RemoteModule does, it

- leaves its part of a KV cache on its owner (`_cache.py`);
- gives its results on the device that its input came from, where the rest of the model is;
- draws its dropout from the caller's generator, so that a seed or a resumed run repeats;
- sends on changes to the model's config, which a block reads at every call.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import Module
from transformers import Cache, PreTrainedConfig

import mpirpc
from mpirpc import RRef
from mpirpc._state.modules import modules_in
from mpirpc.errors import MpirpcError
from mpirpc.huggingface import _cache
from mpirpc.nn import RemoteModule
from mpirpc.nn.internal import Hooked, Mirror, Route, State, drawing_from, lent, mapped, substituted

_adapters: ContextVar[Collection[str]] = ContextVar("mpirpc.adapters", default=())


def configs_in(modules: Iterable[Module]) -> list[PreTrainedConfig]:
    found: dict[int, PreTrainedConfig] = {}
    holders: list[Any] = [layer for module in modules for layer in modules_in(module)]
    for holder in holders:
        for value in vars(holder).values():
            if isinstance(value, PreTrainedConfig) and id(value) not in found:
                found[id(value)] = value
                holders.append(value)
    return [*found.values()]


class Configs:
    """The configs that one owner's blocks read: the caller's objects, and an RRef to the copies."""

    def __init__(self, own: list[PreTrainedConfig], copies: RRef[list[PreTrainedConfig]]) -> None:
        self._own, self._copies = own, copies
        self._sent = copy.deepcopy([*map(vars, own)])

    def send_changes(self) -> None:
        if (now := [*map(vars, self._own)]) != self._sent:
            mpirpc.rpc_sync(self._copies.owner(), _set_configs, (self._copies, now))
            self._sent = copy.deepcopy(now)


def _set_configs(copies: RRef[list[PreTrainedConfig]], states: list[dict[str, Any]]) -> None:
    for config, state in zip(copies.local_value(), states, strict=True):
        vars(config).update({k: v for k, v in state.items() if not isinstance(v, PreTrainedConfig)})


class _CacheNumber(NamedTuple):
    """Takes the place of a cache in a call's arguments and in its result."""

    number: int


class _Visit(NamedTuple):
    """Runs on the owner, around a block's forward."""

    caches: list[_cache.Sent]
    device: str
    random_state: torch.Tensor | None
    answers_on_cpu: bool

    def __call__(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        opened = [_cache.Opened(each, torch.device(self.device)) for each in self.caches]
        caches = [each.cache for each in opened]
        args, kwargs = _swapped(args, kwargs, _CacheNumber, lambda it: caches[it.number])
        with drawing_from(self.random_state, self.device) as after:
            result = run(*args, **kwargs)
        numbers = {id(cache): _CacheNumber(at) for at, cache in enumerate(caches)}
        if numbers and not isinstance(result, torch.Tensor):
            result = substituted(result, lambda it: numbers.get(id(it), it))
        if self.answers_on_cpu and self.device != "cpu":
            result = mapped(torch.Tensor.cpu, result)
        return result, [each.changes() for each in opened], after.state


def _swapped(args: Any, kwargs: Any, kind: type, swap: Callable[[Any], Any]) -> tuple[Any, Any]:
    return (
        (*(swap(it) if isinstance(it, kind) else it for it in args),),
        {name: swap(it) if isinstance(it, kind) else it for name, it in kwargs.items()},
    )


class _BlockRoute(Route):
    configs: Configs
    cache_layers: set[int]  # the layers of a cache that the block is expected to use
    is_training = False

    def send(
        self,
        mirror: Mirror,
        rref: RRef[Module],
        args: Any,
        kwargs: Any,
        hooked: Hooked,
        around: Any = None,
    ) -> Any:
        self.configs.send_changes()
        given = (*args, *kwargs.values())
        home = next(
            (it.device for it in given if isinstance(it, torch.Tensor)), torch.device("cpu")
        )
        caches = [*{id(it): it for it in given if isinstance(it, Cache)}.values()]
        numbers = {id(cache): _CacheNumber(at) for at, cache in enumerate(caches)}
        args, kwargs = _swapped(args, kwargs, Cache, lambda it: numbers[id(it)])
        sent = [_cache.pack(cache, self.cache_layers) for cache in caches]
        with lent() if self.is_training else contextlib.nullcontext() as loan:
            visit = _Visit(sent, self.device, getattr(loan, "state", None), home.type == "cpu")
            result, changes, state = super().send(mirror, rref, args, kwargs, hooked, visit)
            if loan is not None:
                loan.state = state
        for cache, own in zip(caches, changes, strict=True):
            _cache.apply(cache, own, self.cache_layers)
        if home.type != "cpu":
            result = mapped(lambda tensor: tensor.to(home), result)
        return substituted(result, lambda it: caches[it.number] if type(it) is _CacheNumber else it)


class RemoteBlock(RemoteModule):
    _route_class = _BlockRoute
    _route: _BlockRoute
    _replaces_local = True

    @classmethod
    def replacing(
        cls, block: Module, device: str, rref: RRef[Module], identities: list[int], configs: Configs
    ) -> RemoteBlock:
        """`rref` is the owner's copy of `block`. `identities` are the ids of its layers there."""
        layers = modules_in(block)
        indices = {getattr(layer, "layer_idx", None) for layer in layers}
        wanted = {index for index in indices if type(index) is int and index >= 0}
        made = _attached(type(block), device, rref, configs, wanted, block.training)
        made._mirror.take_over(layers, identities)
        return made

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """transformers finds blocks by `isinstance`, as when it collects their hidden states."""
        return vars(self).get("_block_class", RemoteBlock)

    def _is_remote_attribute(self, name: str) -> bool:
        return True

    def train(self, mode: bool = True) -> RemoteBlock:
        super().train(mode)
        self._route.is_training = mode
        return self

    def _fetch_state(self) -> State:
        if not (adapters := _adapters.get()):
            return super()._fetch_state()
        self._mirror.send_changes()
        return mpirpc.rpc_sync(self.on, _adapters_state, (self.module_rref, [*adapters]))

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise MpirpcError(
            "a model whose blocks are on other workers cannot be copied. Call "
            "mpirpc.huggingface.from_pretrained again, and then load_state_dict."
        )

    def __reduce__(self) -> Any:
        super().__reduce__()
        route = self._route
        facts = self.device, self.module_rref, route.configs, route.cache_layers, self.training
        return _attached, (self.__class__, *facts)


def _attached(
    kind: type, device: str, rref: RRef[Module], configs: Configs, layers: set[int], training: bool
) -> RemoteBlock:
    block = RemoteBlock.__new__(RemoteBlock)
    vars(block)["_block_class"] = kind
    block._attach(rref.owner().id, device, rref)
    block._route.configs, block._route.cache_layers = configs, layers
    block.training = block._route.is_training = training
    return block


@contextlib.contextmanager
def only_adapters(names: Collection[str]) -> Iterator[None]:
    """In this context, a state dict has meta tensors for the blocks' frozen matrices.

    PEFT takes a whole state dict and picks its adapters' few entries, which would bring the whole
    model to the caller.
    """
    token = _adapters.set(names)
    try:
        yield
    finally:
        _adapters.reset(token)


def _adapters_state(rref: RRef[Module], adapters: list[str]) -> State:
    state = {}
    for key, value in rref.local_value().state_dict(keep_vars=True).items():
        is_wanted = value.requires_grad or value.dim() < 2 or {*adapters} & {*key.split(".")}
        state[key] = value.detach().to("cpu" if is_wanted else "meta")
    return state, {}
