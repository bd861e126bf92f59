"""The halves of a remote module or optimizer: what the driver saves, and what an owner does."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from mpirpc._state import remote
from mpirpc._state.stateful import ModuleState, OptimizerState, Stateful
from mpirpc._state.tensors import Chunks

Numbers = Mapping[int, int]  # each owner's number among the participants, by its rank


class LocalModule(ModuleState):
    """A module without the remote modules in it."""

    def state_dict(self) -> dict[str, Any]:
        with remote.left_out():
            return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with remote.left_out():
            super().load_state_dict(state)


class _OwnersRows(ModuleState):
    """One owner's chunks of a remote table."""

    def __init__(self, weight: Chunks, prefix: str) -> None:
        self._state = {f"{prefix}weight": weight}

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Nothing is left to do: the rows were read into place."""

    def ignores(self, key: str) -> bool:
        return False

    def deciders(self) -> dict[str, ModuleState]:
        return {}


def owners_module(prefix: str, values: list[Any], numbers: Numbers) -> Stateful:
    if isinstance(values[0], torch.nn.Module):
        return LocalModule(values[0], prefix)
    return _OwnersRows(_as_chunks(values, values, numbers), prefix)


def _as_chunks(parameters: Sequence[Any], tensors: list[torch.Tensor], numbers: Numbers) -> Chunks:
    """Tensors that have the rows of these chunks of one table."""
    chunks = [chunk for chunk in map(remote.chunk_of, parameters) if chunk is not None]
    places = [place._replace(owner=numbers[place.owner]) for place in chunks[0].places]
    return Chunks([chunk.rows for chunk in chunks], tensors, places)


class DriversOptimizer(OptimizerState):
    """The hyperparameters of a DistributedOptimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, group_sizes: Sequence[int]) -> None:
        super().__init__(optimizer)
        self.group_sizes = group_sizes
        self.parameters, self.kind, self.names = {}, None, []  # the owners know the class

    def state_dict(self) -> dict[str, Any]:
        groups, start = [], 0
        for group, size in zip(self.optimizer.param_groups, self.group_sizes, strict=True):
            groups.append({**group, "params": list(range(start, start + size))})
            start += size
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            group.update(saved, params=group["params"])


class OwnersOptimizer(OptimizerState):
    """The state of one owner's parameters, under their numbers in the whole optimizer.

    The chunks of a table share one number, and their state is rows of the table's state.
    """

    def __init__(
        self,
        part: remote.OptimizerPart,
        group_sizes: Sequence[int],
        optimizers: list[torch.optim.Optimizer],
        numbers: Numbers,
    ) -> None:
        super().__init__(optimizers[0])
        self.group_sizes, self.names = group_sizes, []
        self._part, self._numbers, self._own = part, numbers, self.parameters
        self._positions: dict[int, list[int]] = defaultdict(list)  # here, by number in the whole
        for position, number in zip(self._own, part.numbers, strict=True):
            self._positions[number].append(position)
        self.parameters = {}
        for number, positions in self._positions.items():
            own = [self._own[at] for at in positions]
            is_table = positions[0] in part.chunks
            self.parameters[number] = _as_chunks(own, own, numbers) if is_table else own[0]

    def state_of(self, number: int) -> dict[Any, Any]:
        own = [self._own[at] for at in self._positions[number]]
        return self._joined(number, [self.optimizer.state.get(each, {}) for each in own])

    def _joined(self, number: int, entries: list[Any]) -> Any:
        if (chunk := self._part.chunks.get(self._positions[number][0])) is None:
            return entries[0]
        table = self.parameters[number]
        return {
            name: replace(table, tensors=[entry[name] for entry in entries])
            if chunk.is_by_row(value)
            else value
            for name, value in entries[0].items()
        }

    def state_dict(self) -> dict[str, Any]:
        state, whole = super().state_dict()["state"], {}
        for number, positions in self._positions.items():
            if positions[0] not in state:
                continue
            entry = self._joined(number, [state[at] for at in positions])
            chunks = [self._part.chunks[at] for at in positions if at in self._part.chunks]
            # One owner saves a table's count of steps: a step under way may have reached only some.
            if chunks and all(chunk.number for chunk in chunks):
                entry = {name: each for name, each in entry.items() if isinstance(each, Chunks)}
            whole[number] = entry
        return {"state": whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        entries = {}
        for number, positions in self._positions.items():
            if (entry := state["state"].get(keys[number])) is not None:
                for turn, at in enumerate(positions):
                    entries[at] = _one_chunks(entry, turn) if at in self._part.chunks else entry
        groups = [
            {**whole, "params": own["params"]}
            for whole, own in zip(
                state["param_groups"], super().state_dict()["param_groups"], strict=True
            )
        ]
        super().load_state_dict({"state": entries, "param_groups": groups})


def _one_chunks(entry: dict[str, Any], turn: int) -> dict[str, Any]:
    """The state of the owner's chunk number `turn`, with a count of steps of its own."""
    return {
        name: value.tensors[turn] if isinstance(value, Chunks) else copy.deepcopy(value)
        for name, value in entry.items()
    }
