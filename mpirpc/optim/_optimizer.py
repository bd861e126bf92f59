"""DistributedOptimizer: one torch optimizer on each worker that owns some of the parameters."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

import mpirpc
from mpirpc._parameters import pauses
from mpirpc._public import exported_by
from mpirpc._stand_ins import copies
from mpirpc._state.remote import Chunk, OptimizerPart, group_sizes
from mpirpc.autograd.internal import Context, owners_may_have_unstepped
from mpirpc.errors import MpirpcError
from mpirpc.optim import _members, _owner, _settings, _torch_private
from mpirpc.optim._owner import IN_CONTEXT, IN_GRAD, Addition, Recipe, numbered
from mpirpc.optim._owners import Owners, call_in
from mpirpc.optim._settings import ParamGroup, Settings, Values, without_parameters
from mpirpc.rpc.internal import Runtime, call_each, error_of, recording


@exported_by("mpirpc.optim")
class DistributedOptimizer(torch.optim.Optimizer):
    """One torch optimizer on each worker that owns some of the parameters.

    torch's learning-rate schedulers work on this as on any optimizer. It can be sent over RPC, and
    all its copies then share its state and its `param_groups`. If you fill a tensor in
    `param_groups` in place, other copies see that once this copy steps or reads `param_groups`.

    During a step in a context, `.grad` holds the context's gradient, so other threads must not read
    or write it then. Their backward passes wait by themselves.

    `concurrent=True` turns each parameter into a subclass of `Parameter` for good. A TorchScript
    module or a custom `autograd.Function` that saves a parameter bypasses the option, and torch
    then refuses the backward pass. To write such a parameter yourself, write the parameter itself
    under `no_grad`: a write through `.data` or a view reaches only one context's version.

    Args:
        optimizer_class: What builds each owner's optimizer, such as `torch.optim.SGD`.
        params_rref: Parameters, stand-ins or RRefs to either, or groups of them as torch's
            optimizers take them. A parameter that comes twice counts once. An RRef to a stand-in is
            skipped if any DistributedOptimizer has that parameter in one of the other forms.
        *args: For `optimizer_class`, after the parameters.
        concurrent: Let several trainers use and step these parameters at once. Each autograd
            context keeps the weights that it first saw, until its own step.
        **kwargs: For `optimizer_class`.

    Raises:
        TypeError: A parameter is no tensor, or is no `Parameter` with `concurrent`.
        ValueError: There is no parameter, or the optimizer needs the whole of a table that is cut.
        Exception: What `optimizer_class` raised on an owner.
    """

    _step_supports_amp_scaling = True  # so torch's GradScaler leaves the gradients to `step`
    # If the last step was in a context and found no `.grad`: this rank's count of calls outside
    # contexts at that time. While the count stands, `zero_grad` has nothing to ask of the owners.
    _had_no_grad_at: int | None = None

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[Any],
        *args: Any,
        concurrent: bool = False,
        **kwargs: Any,
    ) -> None:
        # Not the base's constructor, which takes only local tensors.
        given: list[Any] = [params_rref] if torch.is_tensor(params_rref) else list(params_rref)
        if not (given and all(isinstance(group, dict) for group in given)):
            given = [{"params": given}]
        groups = [{**group, "params": _members.references(group["params"])} for group in given]
        if not any(group["params"] for group in groups):
            raise ValueError("DistributedOptimizer got an empty parameter list")
        if isinstance(optimizer_class, torch.optim.Optimizer):
            raise TypeError(
                "DistributedOptimizer takes a class, such as torch.optim.SGD, not an optimizer: "
                "each owner builds its own"
            )
        self._recipe = Recipe(optimizer_class, args, kwargs, concurrent, _owner.new_token())
        self._members: _members.Groups = []
        self._owners = Owners(self._recipe.name, [])
        self._settings = Settings()
        self.state = defaultdict(dict)  # stays empty: the owners have it
        self._add(groups)

    @property
    def param_groups(self) -> list[ParamGroup]:
        """The groups' settings, and RRefs to their parameters. All copies share the settings."""
        self._settings.refresh()
        return self._settings.groups

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        if len(groups) != len(self._settings.groups):
            raise ValueError("use add_param_group to change the number of groups")
        for own, group in zip(self._settings.groups, groups, strict=True):
            own.update(without_parameters(group))

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group of parameters. If one owner refuses it, none keeps it.

        Args:
            param_group: Its settings, and under `"params"` its parameters, with any owners.

        Raises:
            TypeError: It is no dict, or a parameter is no tensor.
            MpirpcError: Another copy of this optimizer has had a group added.
            Exception: What an owner's optimizer raised.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        self._add([{**param_group, "params": _members.references(param_group["params"])}])

    def _add(self, groups: list[ParamGroup]) -> None:
        found = iter(_members.identified([rref for group in groups for rref in group["params"]]))
        new = [[next(found) for _ in group["params"]] for group in groups]
        members, count = _members.without_repeats(self._members + new), len(self._members)
        keys, rank = {it.key for group in members for it in group}, mpirpc.get_worker_info().id
        copies.refuse_broken_ties(keys, {number for owner, number in keys if owner == rank})
        moved = {it.key for group in self._members for it in group}
        moved -= {it.key for group in members[:count] for it in group}
        implied = {it.key for group in members for it in group if it.is_implied}
        optimizers: dict[int, Any] = {it.optimizer.owner().id: it.optimizer for it in self._parts}
        for member in (member for group in members for member in group):
            optimizers.setdefault(member.owner, None)
        earlier, token, calls = self._current_settings(), _owner.new_token(), []
        for owner, optimizer in optimizers.items():
            own = [
                {**group, "params": [it.rref for it in kept if it.owner == owner]}
                for group, kept in zip(groups, members[count:], strict=True)
            ]
            addition = Addition(
                earlier=earlier,
                groups=own,
                moved={number for rank, number in moved if rank == owner},
                implied={number for rank, number in implied if rank == owner},
                token=token,
            )
            calls.append((owner, (optimizer, self._recipe, addition)))
        try:
            added: list[_owner.Added] = call_each(_owner.add_groups, calls)
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self._owners.call(_owner.withdraw_group, token)
            raise
        if not count:
            self.defaults = added[0].defaults
        optimizers = {rank: it.optimizer for rank, it in zip(optimizers, added, strict=True)}
        self._members = members
        self._owners = Owners(self._recipe.name, _members.numbered_parts(optimizers, members))
        self._settings.extend(added[0].settings[count:])
        for group, kept in zip(self._settings.groups, members, strict=True):
            dict.__setitem__(group, "params", [member.rref for member in kept])
        if self._settings.owners is not None:
            self._settings.owners = self._owners

    @property
    def _parts(self) -> list[OptimizerPart]:
        return self._owners.parts

    def _current_settings(self) -> list[ParamGroup]:
        return [without_parameters(group) for group in self.param_groups]

    def _context(self, context_id: int | None, method: str) -> Context | None:
        """Return the context that holds the gradients, or None if they are in `.grad`."""
        if isinstance(context_id, int):
            return Runtime().contexts.find(context_id)
        if context_id is not None:
            raise TypeError(
                f"DistributedOptimizer.{method} takes a context's id or none, not "
                f"{type(context_id).__name__}. For a closure, use a plain optimizer on "
                "model.parameters()."
            )
        self._had_no_grad_at = None
        if owners_may_have_unstepped(self) and any(self._owners.call(_owner.would_miss_gradients)):
            raise MpirpcError(
                f"{method} with no context id uses `.grad`, but the gradients of these parameters "
                "went to an autograd context. Call it inside the `with` block, with the context's "
                "id."
            )
        return None

    def step(  # type: ignore[override]
        self, context_id: int | None = None, *, grad_scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Step on every owner and wait for all.

        Args:
            context_id: The context that holds the gradients; `.grad` is then left as it was. By
                default the step is on each parameter's `.grad`.
            grad_scaler: A GradScaler passes itself. Then no owner steps if any has an overflow.

        Raises:
            MpirpcError: The context is not live here; the gradients are not where `context_id`
                says; the owners' optimizers have come to different values of a setting; or another
                copy has had a group added.
            DeadlineError: An owner took longer than `Options.rpc_timeout`.
            Exception: What an owner's optimizer raised. The others may have stepped.
        """
        context, owners = self._context(context_id, "step"), self._owners
        if grad_scaler is not None:
            unscale = functools.partial(unscale_gradients, self, context_id)
            if _torch_private.has_overflowed(grad_scaler, self, unscale, context_id):
                return
        writes, has_context = self._settings.gather(), context is not None
        step = pauses.new_step(owners.name, owners.ranks)
        terms = (owners.groups, writes or None, has_context, *step.trainer, step.number)
        try:
            replies = owners.call(_owner.step, *terms, *step.owners, context=context)
        except BaseException:
            self._settings.may_differ = True
            for owner in owners.ranks:
                with contextlib.suppress(MpirpcError):  # the step's own error is the one to report
                    call = mpirpc.rpc_async(owner, _owner.give_up, (owners.name, step))
                    call.add_done_callback(error_of)
            raise
        if writes:
            self._settings.note_sent(writes)
        if tuple in map(type, replies):  # some optimizers keep a count or an estimate in a group
            self._reconcile([it[1] if type(it) is tuple else {} for it in replies], context)
            replies = [it[0] if type(it) is tuple else it for it in replies]
        if context is not None:
            context.has_run_backward = True
            if IN_CONTEXT in replies and max(replies) < IN_GRAD:
                self._had_no_grad_at = owners.runtime.calls_outside_contexts
            else:
                self._had_no_grad_at = None
                _check_found(replies, "step")

    def _reconcile(self, changes: list[Values], context: Context | None) -> None:
        """Take over the settings that a step has changed, given each owner's changes."""
        if _settings.are_alike(changes):
            self._settings.adopt(changes[0])
            return
        # Other trainers' steps may have reached the owners in different orders, so look again.
        owners, kind = self._owners, self._recipe.optimizer_class
        stepped = owners.call(_owner.groups_with_gradients, context is not None, context=context)
        with pauses.at_one_step([], [part.optimizer for part in self._parts]):
            settings = owners.call(_owner.read_settings, None)
            reports = map(_settings.Report, changes, stepped, settings)
            by_owner = dict(zip(owners.ranks, reports, strict=True))
            values = _settings.agreed(getattr(kind, "__name__", "the optimizer"), by_owner)
            self._settings.adopt(values)
            self._settings.write(values)

    def clip_grad_norm_(
        self, context_id: int | None = None, max_norm: float | None = None, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Scale the gradients so that their norm over all owners is at most `max_norm`.

        Args:
            context_id: The context that holds the gradients. By default they are in `.grad`.
            max_norm: The largest norm to leave. It is required.
            norm_type: The order of the norm, which may be `inf`.

        Returns:
            The norm as it was, as a scalar on the CPU.

        Raises:
            TypeError: `max_norm` is missing.
            MpirpcError: The context is not live here, or the gradients are not where `context_id`
                says.
        """
        return clip_grad_norm_(context_id, [self], max_norm, norm_type)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear each parameter's `.grad` and, inside a context, its gradient in that context.

        A loop that takes one step in each context needs no `zero_grad`, and pays no call for one.

        Args:
            set_to_none: Remove the gradients. Otherwise they are filled with zeros.
        """
        owners, context = self._owners, recording.context
        of_context = context is not None and context.has_run_backward and not context.ended
        if self._had_no_grad_at != owners.runtime.calls_outside_contexts:
            owners.call(_owner.zero_grad, set_to_none, True, of_context)
            return
        if owners.runtime.rank in owners.ranks:
            _owner.zero_grad(owners.name, set_to_none, of_grad=True, of_context=of_context)
        if context is not None and of_context:  # which will most likely end with no further call
            others = [rank for rank in owners.ranks if rank != owners.runtime.rank]
            calls = [(rank, (owners.name, set_to_none, False, True)) for rank in others]
            context.deferred[self] = functools.partial(call_in, context, _owner.zero_grad, calls)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the owners' state, as the same optimizer in one process would give it.

        It is the state of one step, even while trainers are stepping.

        Raises:
            MpirpcError: The last step failed on some owners, and others took it.
        """
        with pauses.at_one_step([], [part.optimizer for part in self._parts]):
            replies = self._owners.call(_owner.state_of)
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
        groups = numbered(self._current_settings(), group_sizes(self._parts))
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
            calls.append((part.optimizer.owner().id, (self._recipe.name, own, settings)))
        with pauses.at_one_step([], [part.optimizer for part in self._parts], is_load=True):
            call_each(_owner.load, calls)
            for group, loaded in zip(self._settings.groups, settings, strict=True):
                group.update(loaded)

    def __remote_parts__(self) -> list[OptimizerPart]:
        """Return what the owners must save for a checkpoint. See `_state/remote.py`."""
        return list(self._parts)

    def __reduce__(self) -> Any:
        for part in self._parts:
            if part.optimizer.is_owner():
                pauses.note_sent(part.optimizer.local_value())
        # A shared one would make a call here, in the middle of another's pickling.
        unsent = self._settings.unsent if self._settings.owners else self._settings.gather()
        self._settings.owners = self._owners
        own = {name: getattr(self, name) for name in ("_recipe", "_members", "defaults", "state")}
        return _rebuild, (type(self), own, self._parts, self._settings.groups, unsent)


def clip_grad_norm_(
    context_id: int | None = None,
    optimizers: Iterable[DistributedOptimizer] | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
) -> torch.Tensor:
    """Scale the gradients of several optimizers, so that their joint norm is at most `max_norm`.

    Args:
        context_id: The context that holds the gradients. If they are in `.grad`, leave it out, as
            in `clip_grad_norm_([sparse, dense], max_norm=1.0)`.
        optimizers: DistributedOptimizers. A parameter that is in several counts once.
        max_norm: The largest norm to leave. It is required.
        norm_type: The order of the norm, which may be `inf`.

    Returns:
        The norm as it was, as a scalar on the CPU.

    Raises:
        TypeError: One of `optimizers` is of another class, or `max_norm` is missing.
        MpirpcError: The context is not live here, or the gradients are not where `context_id` says.
    """
    if optimizers is None and not isinstance(context_id, int):
        context_id, optimizers = None, context_id
    if optimizers is None or max_norm is None:
        raise TypeError(
            "clip_grad_norm_ needs max_norm, and mpirpc.optim.clip_grad_norm_ also needs a list "
            "of optimizers. With no context id, give max_norm by name: max_norm=1.0"
        )
    owned, context = defaultdict(list), None
    for optimizer in [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else optimizers:
        if not isinstance(optimizer, DistributedOptimizer):
            raise TypeError(
                f"clip_grad_norm_ takes DistributedOptimizers, not {type(optimizer).__name__}"
            )
        context = optimizer._context(context_id, "clip_grad_norm_")
        for owner in optimizer._owners.ranks:
            owned[owner].append(optimizer._owners.name)

    def on_owners(function: Callable[..., Any], number: float) -> list[Any]:
        calls = [(owner, (context is not None, number, *names)) for owner, names in owned.items()]
        return call_in(context, function, calls)

    replies = on_owners(_owner.norms, float(norm_type))
    if context is not None:
        _check_found([found for found, _ in replies], "clip_grad_norm_")
    if not (norms := [norm for _, part in replies for norm in part]):
        return torch.tensor(0.0)
    total = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    factor = float(max_norm / (total + 1e-6))
    if not factor >= 1:
        on_owners(_owner.scale, factor)
    return total


def unscale_gradients(
    optimizer: DistributedOptimizer, context_id: int | None, factor: float
) -> bool:
    """Multiply the gradients by `factor`. Return whether any has an infinity or a NaN."""
    context = optimizer._context(context_id, "unscale_")
    replies = optimizer._owners.call(_owner.unscale, context is not None, factor, context=context)
    if context is not None:
        _check_found([found for found, _ in replies], "unscale_")
    return any(has_overflowed for _, has_overflowed in replies)


def _check_found(replies: list[int], method: str) -> None:
    """Raise if a context has no gradient on any owner, while there is a `.grad` on some."""
    if any(replies) and not any(found & IN_CONTEXT for found in replies):
        raise MpirpcError(
            f"{method} was to use an autograd context, which has no gradient for any of these "
            "parameters, though some have a `.grad`. After loss.backward(), call it with no "
            "context id, outside the `with` block. To fill the context, use "
            "mpirpc.autograd.backward. If the `.grad` is an old one, call zero_grad() first."
        )


def _rebuild(
    cls: type[DistributedOptimizer],
    attributes: dict[str, Any],
    parts: list[OptimizerPart],
    groups: list[ParamGroup],
    unsent: _settings.Writes,
) -> DistributedOptimizer:
    optimizer = cls.__new__(cls)
    vars(optimizer).update(attributes)
    optimizer._settings = Settings(groups, unsent)
    optimizer._settings.owners = optimizer._owners = Owners(optimizer._recipe.name, parts)
    return optimizer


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
