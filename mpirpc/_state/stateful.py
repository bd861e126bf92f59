"""The objects that a state may hold beside tensors and plain values, behind one interface."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from mpirpc._mpi.teams.team import Team
from mpirpc._public import exported_by
from mpirpc._state import _torch_private, in_use, modules, remote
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

    mounts: Sequence[tuple[Path, object]]  # its values, each with its path in the whole state
    # With collective=False: by path, the driver's own half of an object that is partly remote.
    stand_ins: dict[Path, Stateful] = field(default_factory=dict)
    rank: int = 0  # in the job: shards are placed by it, and files numbered
    job_size: int = 1
    position: int = 0  # among the ranks that called
    callers: int = 1
    collective: bool = False
    team: Team | None = None  # of the callers, for a phase that moves data between them
    timeout: float | None = None

    def new_pause(self, is_load: bool) -> in_use.Pause:
        """Return a pause for this share, not yet started. A driver's covers its owners too."""
        if self.rank and not self.collective:
            return in_use.Pause()
        return in_use.trainers.pause([value for _, value in self.mounts], self.timeout, is_load)


class ModuleState:
    """A module, or a part of one whose keys start with `prefix`. Its set of keys is fixed."""

    # On the owner of a remote part: what the driver has learned of the whole model's key names.
    naming: object = None

    def __init__(self, module: torch.nn.Module, prefix: str = "") -> None:
        self.module = module
        self.prefix = prefix
        self.saved_versions: dict[str, int] = {}  # those that differ from the present, by name
        self._metadata: Any = _UNKNOWN

    def state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        self._metadata = modules.metadata_of(state)
        return {self.prefix + key: value for key, value in state.items()} if self.prefix else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.prefix:
            state = {key.removeprefix(self.prefix): value for key, value in state.items()}
        if type(state) is dict or self.saved_versions:
            if self._metadata is _UNKNOWN:
                self.state_dict()
            state = OrderedDict(state)
            _torch_private.set_metadata(state, self._saved_metadata())
        # Only in inference mode can torch write the tensors of a module that was built in it.
        was_built_so = any(map(_is_inference, modules.tensors_in(self.module)))
        with torch.inference_mode() if was_built_so else contextlib.nullcontext():
            self.module.load_state_dict(state)

    def _saved_metadata(self) -> Any:
        """Return the module's own metadata, with the versions under which the state was saved."""
        if not (self.saved_versions and self._metadata):
            return self._metadata
        metadata = OrderedDict(self._metadata)
        for name, entry in self._metadata.items():
            if (version := self.saved_versions.get(self._bare(name))) is not None:
                metadata[name] = {**entry, "version": version}
        return metadata

    def _bare(self, name: str) -> str:
        return modules.bare(f"{self.prefix}{name}".removesuffix("."))

    def compare_versions(self, saved: Mapping[str, int], saved_keys: Iterable[Hashable]) -> None:
        """Note the layers that were saved under another `_version`, and may convert their keys."""
        own = modules.versions_in(self._metadata or {}, self.prefix)
        if names := {n for n in (*own, *saved) if own.get(n, 1) != saved.get(n, 1)}:
            parents = (modules.bare(str(key)).split(".")[:-1] for key in saved_keys)
            present = {".".join(parts[:end]) for parts in parents for end in range(len(parts) + 1)}
            self.saved_versions = {name: saved.get(name, 1) for name in names & present}

    def survey(self) -> tuple[modules.ModuleNote, set[str]]:
        """After `state_dict`: return the module's note, and the bare names of its buffers."""
        buffers, ddp_prefixes = modules.survey(self.module, self.prefix)
        versions = modules.versions_in(self._metadata or {}, self.prefix)
        return modules.ModuleNote(versions, ddp_prefixes), buffers

    def custom_loaders(self) -> dict[str, ModuleState]:
        """Return the outermost modules here that have loading code of their own, by prefix."""
        if overrides(self.module, "load_state_dict"):
            return {self.prefix: self}
        found: dict[str, ModuleState] = {}
        latest = None
        for name, module in self.module.named_modules(remove_duplicate=False):
            prefix = f"{self.prefix}{name}." if name else self.prefix
            if (latest is not None and prefix.startswith(latest)) or remote.has_parts(module):
                continue
            if _torch_private.has_loading_code(module):
                latest, found[prefix] = prefix, type(self)(module, prefix)
                found[prefix].saved_versions = self.saved_versions
        return found


class OptimizerState:
    """An optimizer, or part of one. Unlike a module, a new one has no tensors to load into yet."""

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
        """Return what the optimizer now holds for one of `parameters`."""
        return self.optimizer.state.get(self.parameters[number], {})

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


class ZeroState(OptimizerState):
    """This rank's share of a ZeroRedundancyOptimizer, with parameters numbered as in the whole."""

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


def _is_inference(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.is_inference()


def _is_zero(optimizer: Any) -> bool:
    """Whether it is a ZeroRedundancyOptimizer with a plain share, unlike `overlap_with_ddp`'s."""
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


def has_stand_ins(value: object) -> bool:
    """Whether this is a plain optimizer, some of whose parameters are on other workers."""
    groups = getattr(value, "param_groups", ()) if isinstance(value, torch.optim.Optimizer) else ()
    return any(remote.is_stand_in(each) for group in groups for each in group["params"])


class _GatheredOptimizer:
    """Such an optimizer, with all its state brought to this rank."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.load_state_dict, self._optimizer = optimizer.load_state_dict, optimizer

    def state_dict(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()
        # A deep copy of a stand-in is its value.
        return state | {"state": copy.deepcopy(state["state"])}


def as_stateful(value: Any) -> Stateful | None:
    """Return an object with `state_dict` and `load_state_dict` for this value, or None."""
    if isinstance(value, torch.nn.Module):
        return ModuleState(value)
    if isinstance(value, torch.Generator):
        return _GeneratorState(value)
    if isinstance(value, torch.optim.Optimizer):
        if not hasattr(value, "param_groups"):  # it only wraps optimizers
            return value
        if has_stand_ins(value) and not remote.has_parts(value):
            return _GatheredOptimizer(value)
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


def is_custom_loader(stateful: Stateful) -> bool:
    """Whether an object's own code should judge saved keys and shapes that differ from its own.

    torch's schedulers accept anything without looking at it, so they are not trusted with that.
    """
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
