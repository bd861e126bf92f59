"""DistributedOptimizer: one torch optimizer on each worker that owns some of the parameters."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

import mpirpc
from mpirpc import RRef
from mpirpc._parameters import pauses
from mpirpc._public import exported_by
from mpirpc._state.remote import Chunk, OptimizerPart, group_sizes
from mpirpc.autograd.internal import inside
from mpirpc.errors import MpirpcError
from mpirpc.optim import _owner, _torch_private
from mpirpc.optim._owner import ParamGroup, Recipe, numbered, settings_of, without_parameters
from mpirpc.rpc.internal import call_each, error_of


@exported_by("mpirpc.optim")
class DistributedOptimizer(torch.optim.Optimizer):
    """One torch optimizer on each worker that owns some of the parameters.

    `param_groups` lives here and its settings go with every step, so torch's learning-rate
    schedulers work on this as on any optimizer. It can be sent over RPC.

    Args:
        optimizer_class: What builds each owner's optimizer, such as `torch.optim.SGD`.
        params_rref: RRefs to parameters, or groups of them as torch's optimizers take them.
        *args: For `optimizer_class`, after the parameters.
        concurrent: Let several trainers use and step these parameters at once. Each autograd
            context keeps the weights that it first saw, until its own step.
        **kwargs: For `optimizer_class`.

    Raises:
        TypeError: A parameter is not given as an RRef, or is no `Parameter` with `concurrent`.
        ValueError: There is no parameter, or the optimizer needs the whole of a table that is cut.
        Exception: What `optimizer_class` raised on an owner.
    """

    _step_supports_amp_scaling = True  # so torch's GradScaler leaves the gradients to `step`

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[Any],
        *args: Any,
        concurrent: bool = False,
        **kwargs: Any,
    ) -> None:
        # Not the base's constructor, which takes only local tensors.
        given = list(params_rref)
        if not (given and all(isinstance(group, dict) for group in given)):
            given = [{"params": given}]
        groups = [_checked(group) for group in given]
        if not any(group["params"] for group in groups):
            raise ValueError(
                "DistributedOptimizer got an empty parameter list. A RemoteModule's are in its "
                "remote_parameters(), not in its parent's parameters()."
            )
        if isinstance(optimizer_class, torch.optim.Optimizer):
            raise TypeError(
                "DistributedOptimizer takes a class, such as torch.optim.SGD, not an optimizer: "
                "each owner builds its own"
            )
        self._recipe = Recipe(optimizer_class, args, kwargs, concurrent, _owner.new_token())
        self._parts: list[OptimizerPart] = []
        self.param_groups = []
        self.state = defaultdict(dict)  # stays empty: the owners have it
        self._add(groups)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of parameters. If one owner refuses it, none keeps it.

        Args:
            param_group: Its settings, and under `"params"` RRefs with any owners.

        Raises:
            TypeError: It is no dict, or a parameter is not given as an RRef.
            MpirpcError: Another copy of this optimizer has had a group added.
            Exception: What an owner's optimizer raised.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        self._add([_checked(param_group)])

    def _add(self, groups: list[ParamGroup]) -> None:
        parts = {part.optimizer.owner().id: part for part in self._parts}
        for rref in itertools.chain.from_iterable(group["params"] for group in groups):
            parts.setdefault(
                rref.owner().id, OptimizerPart(None, [[] for _ in self.param_groups], {})
            )
        earlier, token, calls = settings_of(self), _owner.new_token(), []
        for owner, part in parts.items():
            own = [
                {**g, "params": [r for r in g["params"] if r.owner().id == owner]} for g in groups
            ]
            calls.append((owner, (part.optimizer, self._recipe, earlier, own, token)))
        try:
            added: list[_owner.Added] = call_each(_owner.add_groups, calls)
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self._on_owners(_owner.withdraw_group, token)
            raise
        chunks = {owner: iter(reply.chunks) for owner, reply in zip(parts, added, strict=True)}
        grown = {
            owner: OptimizerPart(reply.optimizer, list(part.groups), dict(part.chunks))
            for (owner, part), reply in zip(parts.items(), added, strict=True)
        }
        numbers = itertools.count(sum(group_sizes(self._parts)))
        for group in groups:
            owners = [rref.owner().id for rref in group["params"]]
            _number(grown, [(owner, next(chunks[owner])) for owner in owners], numbers.__next__)
        if not self._parts:
            self.defaults = added[0].defaults
        self._parts = list(grown.values())
        self.param_groups += [
            {**filled, "params": group["params"]}
            for filled, group in zip(added[0].settings[len(earlier) :], groups, strict=True)
        ]

    def _on_owners(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        calls = [(part.optimizer.owner().id, (part.optimizer, *args)) for part in self._parts]
        return call_each(function, calls)

    def step(  # type: ignore[override]
        self, context_id: int, *, grad_scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Step on every owner and wait for all. `.grad` is left as it was.

        Args:
            context_id: The context that holds the gradients.
            grad_scaler: A GradScaler passes itself. Then no owner steps if any has an overflow.

        Raises:
            MpirpcError: The context is not live here, or another copy has had a group added.
            DeadlineError: An owner took longer than `Options.rpc_timeout`.
            Exception: What an owner's optimizer raised. The others may have stepped.
        """
        if grad_scaler is not None:
            unscale = functools.partial(unscale_gradients, self, context_id)
            if _torch_private.has_overflowed(grad_scaler, self, unscale):
                return
        owners = [part.optimizer.owner().id for part in self._parts]
        step = pauses.new_step(self._recipe.name, owners)
        try:
            with inside(context_id):
                changes = self._on_owners(_owner.step, settings_of(self), step)
        except BaseException:
            for owner, part in zip(owners, self._parts, strict=True):
                with contextlib.suppress(MpirpcError):  # the step's own error is the one to report
                    call = mpirpc.rpc_async(owner, _owner.give_up, (part.optimizer, step))
                    call.add_done_callback(error_of)
            raise
        # Some optimizers keep a count or an estimate in their groups.
        for changed in filter(None, changes):
            for group, values in zip(self.param_groups, changed, strict=True):
                group.update(values)

    def clip_grad_norm_(
        self, context_id: int, max_norm: float, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Scale the gradients so that their norm over all owners is at most `max_norm`.

        Args:
            context_id: The context that holds the gradients.
            max_norm: The largest norm to leave.
            norm_type: The order of the norm, which may be `inf`.

        Returns:
            The norm as it was, as a scalar on the CPU.

        Raises:
            MpirpcError: The context is not live here.
        """
        return clip_grad_norm_(context_id, [self], max_norm, norm_type)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing, since each context starts without gradients.

        Args:
            set_to_none: Ignored.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the owners' state, as the same optimizer in one process would give it.

        It is the state of one step, even while trainers are stepping.

        Raises:
            MpirpcError: The last step failed on some owners, and others took it.
        """
        with pauses.at_one_step([], [part.optimizer for part in self._parts]):
            replies = self._on_owners(_owner.state_of)
        state: dict[int, Any] = {}
        tables: dict[int, dict[Chunk, Any]] = defaultdict(dict)
        for part, entries in zip(self._parts, replies, strict=True):
            numbers = part.numbers
            for at, entry in entries.items():
                if at in part.chunks:
                    tables[numbers[at]][part.chunks[at]] = entry
                else:
                    state[numbers[at]] = entry
        state.update({number: _joined(entries) for number, entries in tables.items()})
        groups = numbered(settings_of(self), group_sizes(self._parts))
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Send each owner its part of a state, and take over the groups' settings.

        Args:
            state_dict: From this class, or from the same optimizer in one process.

        Raises:
            ValueError: Its groups differ from this optimizer's in number or size.
            MpirpcError: Another copy of this optimizer has had a group added.
        """
        saved = state_dict["param_groups"]
        sizes, own_sizes = [len(group["params"]) for group in saved], group_sizes(self._parts)
        if sizes != own_sizes:
            raise ValueError(
                f"the state has groups of {sizes} parameters, and this optimizer of {own_sizes}"
            )
        entries = [state_dict["state"].get(key) for group in saved for key in group["params"]]
        settings = [without_parameters(group) for group in saved]
        calls = []
        for part in self._parts:
            own = {
                at: _rows_of(entry, part.chunks[at]) if at in part.chunks else entry
                for at, number in enumerate(part.numbers)
                if (entry := entries[number]) is not None
            }
            calls.append((part.optimizer.owner().id, (part.optimizer, own, settings)))
        with pauses.at_one_step([], [part.optimizer for part in self._parts], is_load=True):
            call_each(_owner.load, calls)
        for group, loaded in zip(self.param_groups, settings, strict=True):
            group.update(loaded)

    def __remote_parts__(self) -> list[OptimizerPart]:
        """Return what the owners must save for a checkpoint. See `_state/remote.py`."""
        return list(self._parts)

    def __reduce__(self) -> Any:
        for part in self._parts:
            if part.optimizer.is_owner():
                pauses.note_sent(part.optimizer.local_value())
        names = ("_recipe", "_parts", "defaults", "param_groups", "state")
        return _rebuild, (type(self), {name: getattr(self, name) for name in names})


def clip_grad_norm_(
    context_id: int,
    optimizers: Iterable[DistributedOptimizer],
    max_norm: float,
    norm_type: float = 2.0,
) -> torch.Tensor:
    """Scale the gradients of several optimizers, so that their joint norm is at most `max_norm`.

    Args:
        context_id: The context that holds the gradients.
        optimizers: DistributedOptimizers. A parameter that is in several counts once.
        max_norm: The largest norm to leave.
        norm_type: The order of the norm, which may be `inf`.

    Returns:
        The norm as it was, as a scalar on the CPU.

    Raises:
        TypeError: One of `optimizers` is of another class.
        MpirpcError: The context is not live here.
    """
    owned = defaultdict(list)
    for optimizer in [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else optimizers:
        if not isinstance(optimizer, DistributedOptimizer):
            raise TypeError(
                f"clip_grad_norm_ takes DistributedOptimizers, not {type(optimizer).__name__}"
            )
        for part in optimizer._parts:
            owned[part.optimizer.owner().id].append(part.optimizer)

    def on_owners(function: Callable[..., Any], number: float) -> list[Any]:
        return call_each(function, [(owner, (rrefs, number)) for owner, rrefs in owned.items()])

    with inside(context_id):
        norms = [norm for part in on_owners(_owner.norms, float(norm_type)) for norm in part]
        if not norms:
            return torch.tensor(0.0)
        total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        factor = float(max_norm / (total + 1e-6))
        if not factor >= 1:
            on_owners(_owner.scale, factor)
    return total


def unscale_gradients(optimizer: DistributedOptimizer, context_id: int, factor: float) -> bool:
    """Multiply the context's gradients by `factor`. Return whether any has an infinity or a NaN."""
    with inside(context_id):
        return any(optimizer._on_owners(_owner.unscale, factor))


def _rebuild(cls: type[DistributedOptimizer], state: dict[str, Any]) -> DistributedOptimizer:
    optimizer = cls.__new__(cls)
    vars(optimizer).update(state)
    return optimizer


def _checked(group: ParamGroup) -> ParamGroup:
    rrefs = [group["params"]] if isinstance(group["params"], RRef) else list(group["params"])
    for rref in rrefs:
        if not isinstance(rref, RRef):
            raise TypeError(
                f"DistributedOptimizer takes RRefs to parameters, not {type(rref).__name__}: "
                "make one flat list of remote_parameters(), and RRef(parameter) for a local one"
            )
    return {**group, "params": rrefs}


def _number(
    parts: dict[int, OptimizerPart],
    members: Sequence[tuple[int, Chunk | None]],
    new_number: Callable[[], int],
) -> None:
    """Number a group's parameters as one process would, where all chunks of a table are one."""
    present = defaultdict(list)
    for _, chunk in members:
        if chunk is not None:
            present[chunk.table].append(chunk.number)
    counts = {owner: len(part.numbers) for owner, part in parts.items()}
    for part in parts.values():
        part.groups.append([])
    tables: dict[str, int] = defaultdict(new_number)
    for owner, chunk in members:
        part = parts[owner]
        if chunk is not None and sorted(present[chunk.table]) == [*range(len(chunk.places))]:
            part.chunks[counts[owner] + len(part.groups[-1])] = chunk
            part.groups[-1].append(tables[chunk.table])
        else:
            part.groups[-1].append(new_number())


def _joined(entries: dict[Chunk, dict[str, Any]]) -> dict[str, Any]:
    """Return a table's state, from that of its chunks."""
    first, *_ = chunks = sorted(entries)
    if len(chunks) < len(first.places):
        raise mpirpc.MpirpcError(
            "only some owners of a RemoteEmbedding have taken its first step, so its optimizer "
            "has no state for the whole table."
        )
    return {
        name: torch.cat([entries[c][name] for c in chunks]) if first.is_by_row(value) else value
        for name, value in entries[first].items()
    }


def _rows_of(entry: dict[str, Any], chunk: Chunk) -> dict[str, Any]:
    """Return a chunk's state, from that of its table."""

    def cut(value: torch.Tensor) -> torch.Tensor:
        if value.shape[:1] != (chunk.table_rows,):
            return value.clone()  # or two chunks on one owner would count their steps in one
        if value.is_sparse:
            return value.narrow_copy(0, chunk.rows.start, chunk.rows.stop - chunk.rows.start)
        return value[chunk.rows]

    return {name: cut(v) if isinstance(v, torch.Tensor) else v for name, v in entry.items()}
