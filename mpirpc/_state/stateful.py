"""What a state may hold beside tensors and plain values, and how each kind is opened."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from mpirpc._mpi.teams.team import Team
from mpirpc._public import exported_by
from mpirpc._state import _torch_private, remote
from mpirpc._state.tensors import is_tensor
from mpirpc._state.values import Path, check_depth

_UNKNOWN = object()


@exported_by("mpirpc.checkpoint")
@dataclass
class PerRank:
    """Marks state that differs between ranks: each rank saves its own and gets its own back.

    Args:
        value: Anything that a state may hold. A load fills or replaces it.
        on_resize: What to load on another number of ranks: "error"; "keep", which leaves `value` as
            it is; "wrap", the value of the saved rank `rank % saved_ranks`; or a function from the
            list of all saved values to this rank's new one.

    Raises:
        ValueError: `on_resize` is none of those.
    """

    value: Any
    on_resize: Literal["error", "keep", "wrap"] | Callable[[list[Any]], Any] = "error"

    def __post_init__(self) -> None:
        if not callable(self.on_resize) and self.on_resize not in ("error", "keep", "wrap"):
            raise ValueError(
                f"on_resize must be 'error', 'keep', 'wrap' or a function, not {self.on_resize!r}"
            )


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass
class LocalState:
    """One participant's share of a state, and its place among the others."""

    mounts: Sequence[tuple[Path, object]]  # values, and where in the whole state each belongs
    stand_ins: dict[Path, Stateful] = field(default_factory=dict)  # local halves of remote objects
    rank: int = 0  # in the job: shards are placed by it, and files numbered
    job_size: int = 1
    position: int = 0  # among the ranks that called
    callers: int = 1
    collective: bool = False
    team: Team | None = None  # of the callers, for a step that moves data between them


class ModuleState:
    """A module, or part of one, under the keys that its parent gives it. Those are fixed."""

    def __init__(self, module: torch.nn.Module, prefix: str = "") -> None:
        self.module = module
        self._prefix = prefix
        self._versions: object = _UNKNOWN

    def state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        self._versions = _torch_private.versions_in(state)
        return (
            {self._prefix + key: value for key, value in state.items()} if self._prefix else state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._prefix:
            state = {key.removeprefix(self._prefix): value for key, value in state.items()}
        if type(state) is dict:  # it has lost the versions of the modules
            if self._versions is _UNKNOWN:
                self.state_dict()
            state = OrderedDict(state)
            _torch_private.set_versions(state, self._versions)
        self.module.load_state_dict(state)

    def ignores(self, key: str) -> bool:
        """Whether a model from transformers expects to find this key, which it no longer has."""
        patterns = getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, key) for pattern in patterns)

    def deciders(self) -> dict[str, ModuleState]:
        """The outermost modules here that have loading code of their own, by their prefixes."""
        if overrides(self.module, "load_state_dict"):
            return {self._prefix: self}
        found: dict[str, ModuleState] = {}
        latest = None
        for name, module in self.module.named_modules(remove_duplicate=False):
            prefix = f"{self._prefix}{name}." if name else self._prefix
            if (latest is not None and prefix.startswith(latest)) or remote.has_parts(module):
                continue
            if _torch_private.has_loading_code(module):
                latest, found[prefix] = prefix, type(self)(module, prefix)
        return found


class OptimizerState:
    """An optimizer, or part of one. Its state comes into being as it loads."""

    sharers = 1  # how many ranks hold a share of it

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.kind: str | None = type(optimizer).__name__
        self.names = [group.get("param_names", []) for group in optimizer.param_groups]
        self.group_sizes: Sequence[int] = [len(group["params"]) for group in optimizer.param_groups]
        self.parameters: dict[int, Any] = dict(
            enumerate(param for group in optimizer.param_groups for param in group["params"])
        )

    def state_of(self, number: int) -> dict[Any, Any]:
        """What the optimizer holds for one of `parameters` now."""
        return self.optimizer.state.get(self.parameters[number], {})

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


class ZeroState(OptimizerState):
    """This rank's share of a ZeroRedundancyOptimizer, under its numbers in the whole."""

    def __init__(self, whole: Any) -> None:
        super().__init__(whole)
        self.whole, self.optimizer, self.sharers = whole, whole.optim, whole.world_size
        self.kind = type(whole.optim).__name__
        numbers = {parameter: number for number, parameter in self.parameters.items()}
        own = OptimizerState(whole.optim).parameters.values()
        self.parameters = {numbers[parameter]: parameter for parameter in own}

    def state_dict(self) -> dict[str, Any]:
        numbers, own = list(self.parameters), super().state_dict()["state"]
        groups = torch.optim.Optimizer.state_dict(self.whole)["param_groups"]
        return {"state": {numbers[at]: entry for at, entry in own.items()}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, entries = state["param_groups"], state["state"]
        keys = [key for group in saved for key in group["params"]]
        own = {at: entries[keys[n]] for at, n in enumerate(self.parameters) if keys[n] in entries}
        pairs = zip(saved, super().state_dict()["param_groups"], strict=True)
        groups = [{**group, "params": share["params"]} for group, share in pairs]
        super().load_state_dict({"state": own, "param_groups": groups})
        for group, share in zip(self.whole.param_groups, self.optimizer.param_groups, strict=True):
            group.update(share, params=group["params"])


def _is_zero(optimizer: Any) -> bool:
    """Not with `overlap_with_ddp`, under which the share is not an Optimizer."""
    module = sys.modules.get("torch.distributed.optim")  # which is slow to import
    kind = getattr(module, "ZeroRedundancyOptimizer", ())
    is_zero = isinstance(optimizer, kind)
    return is_zero and isinstance(getattr(optimizer, "optim", None), torch.optim.Optimizer)


class _GeneratorState:
    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["state"])


def as_stateful(value: Any) -> Stateful | None:
    """An object with `state_dict` and `load_state_dict` for this value, or None."""
    if isinstance(value, torch.nn.Module):
        return ModuleState(value)
    if isinstance(value, torch.Generator):
        return _GeneratorState(value)
    if isinstance(value, torch.optim.Optimizer):
        if not hasattr(value, "param_groups"):  # it only wraps optimizers
            return value
        state = ZeroState(value) if _is_zero(value) else OptimizerState(value)
        return state if all(map(is_tensor, state.parameters.values())) else value
    # A dict that offers its keys as attributes may raise anything for one that it lacks.
    owner = type(value) if isinstance(value, Mapping | type) else value
    methods = (getattr(owner, name, None) for name in ("state_dict", "load_state_dict"))
    return value if all(map(callable, methods)) else None


def overrides(value: object, *methods: str) -> bool:
    """Whether any of these methods comes from outside torch."""
    homes = (getattr(getattr(value, name, None), "__module__", None) for name in methods)
    return any(not (home or "").startswith("torch.") for home in homes)


def decides(stateful: Stateful) -> bool:
    """Whether an object may be given other keys and shapes than it has. Schedulers take any."""
    if isinstance(stateful, torch.optim.lr_scheduler.LRScheduler):
        return overrides(stateful, "load_state_dict")
    return not isinstance(stateful, ModuleState | _GeneratorState)


def is_plain(value: object, path: Path) -> bool:
    """Whether a value holds no tensor, no stateful object and no PerRank, at any depth."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return True
    if is_tensor(value) or isinstance(value, PerRank) or as_stateful(value) is not None:
        return False
    if not isinstance(value, Mapping | list | tuple):
        return True
    check_depth(path)
    children = value.items() if isinstance(value, Mapping) else enumerate(value)
    return all(is_plain(child, (*path, key)) for key, child in children)
