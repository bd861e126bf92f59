"""What a state may hold beside tensors and plain values, and how each kind is opened."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from mpirpc._public import exported_by
from mpirpc._state.tensors import is_tensor
from mpirpc._state.values import Path, check_depth


@exported_by("mpirpc.checkpoint")
@dataclass
class PerRank:
    """Marks state that differs between ranks: each rank saves its own and gets its own back.

    `on_resize` says what to load on another number of ranks: "error"; "keep", which leaves `value`
    as it is; "wrap", the value of the saved rank `rank % saved_ranks`; or a function from the list
    of all saved values to this rank's new one.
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


class ModuleState:
    """A module, or part of one. Its keys are fixed, even if there are none."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state)


class OptimizerState:
    """An optimizer, or part of one. Its state comes into being as it loads."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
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
        state = OptimizerState(value)
        return state if all(map(is_tensor, state.parameters.values())) else value
    # A dict that offers its keys as attributes may raise anything for one that it lacks.
    owner = type(value) if isinstance(value, Mapping | type) else value
    methods = (getattr(owner, name, None) for name in ("state_dict", "load_state_dict"))
    return value if all(map(callable, methods)) else None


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
