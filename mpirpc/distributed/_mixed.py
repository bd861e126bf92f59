"""A group such as "cpu:mpi,cuda:nccl", which hands some devices' tensors to another backend.

torch normally picks a backend by device inside its own C++ group. Our backend is a whole group and
replaces that one, so it must do the picking. It keeps torch's group, which has the other backends,
and passes it every call whose first tensor is on one of their devices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpirpc._memory.gpu import collectives, notes, streams
from mpirpc._mpi.transfer import staged
from mpirpc.distributed._group import Group
from mpirpc.distributed._torch_private import (
    NOT_IN_SPLIT,
    SharesDevices,
    hide_from_compiler,
    naming_groups,
)


class MixedGroup(SharesDevices, Group):
    """`others` is torch's own group of the same ranks. It serves the devices in `other_types`.

    `bound_device_id` stays None, even if `others` has one. With a device there, `DeviceMesh` would
    call torch's own `split_group`, which makes groups without MPI.
    """

    def __init__(
        self, others: dist.ProcessGroup, other_types: set[str], *args: Any, **kwargs: Any
    ) -> None:
        Group.__init__(self, *args, **kwargs)
        self.others, self.other_types = others, other_types
        self.splits = 0  # how often `split_group` has been called on it
        self._job_ranks = tuple(self._team.job_ranks)
        self._is_counted = streams.KIND in other_types and len(self._job_ranks) > 1
        if self._is_counted:
            collectives.fellows.update(self._job_ranks)
            notes.watch_optimizers()

    def launch(self, device: torch.device, outputs: Any, start: Callable[[], Any]) -> Any:
        """Return `start()`, which queues a collective of another backend on this device."""
        if not (self._is_counted and device.type == streams.KIND):
            return start()
        if device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if not streams.is_capturing(device):
            staged.open_streams(device)  # which could not be done while the collective waits
        key = self.group_name, self._job_ranks
        return collectives.launch(key, device, [*_tensors_in(outputs)], start)

    def barrier(self, opts: Any = None, **named: object) -> Any:  # type: ignore[override]
        if isinstance(opts, dist.BarrierOptions) and opts.device.type in self.other_types:
            device = torch.device(opts.device.type, next(iter(opts.device_ids), opts.device.index))
            return self.launch(device, (), functools.partial(self.others.barrier, opts))
        return Group.barrier(self, opts, **named)

    def set_timeout(self, timeout: timedelta) -> None:
        self.others.set_timeout(timeout)
        Group.set_timeout(self, timeout)

    def shutdown(self) -> None:
        if not self._closed:
            self.others.shutdown()  # first, since it may use our store
        Group.shutdown(self)

    def abort(self) -> None:
        self.others.abort()
        Group.abort(self)


def _by_device(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap one of `Group`'s methods, so that a call for another backend's device goes there."""

    @functools.wraps(ours)
    def method(group: MixedGroup, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        first = next(_tensors_in(given), None)
        if first is None or first.device.type not in group.other_types:
            return ours(group, *args, **kwargs)
        start = functools.partial(getattr(group.others, name), *args, **kwargs)
        if name.startswith(("send", "recv")):
            _before_transfer([*_tensors_in(given)], is_receive=name.startswith("recv"))
            return start()
        # The first argument is what a collective writes, unless arguments are given by name.
        return group.launch(first.device, args[:1] or given, start)

    return method


def _before_transfer(tensors: Sequence[torch.Tensor], is_receive: bool) -> None:
    """Keep another backend's send or receive in order with the collectives that are queued."""
    streams.end_detour("it began a send or a receive")
    if is_receive:
        notes.forget(tensors)


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


# Every operation is wrapped, under each of the names by which torch's versions call it.
for _name in dir(dist.ProcessGroup):
    _ours = getattr(Group, _name, None)
    _is_operation = hasattr(_ours, "__wrapped__") or _name.endswith("_base")
    if callable(_ours) and _is_operation and "barrier" not in _name:
        setattr(MixedGroup, _name, _by_device(_name, _ours))
hide_from_compiler(MixedGroup)


def hand_batch_over(operations: Sequence[dist.P2POp]) -> None:
    """Point the operations of a `batch_isend_irecv` that are for another backend at its group.

    torch coalesces a batch only on a group of exactly its own class, and without that NCCL may
    hang.
    """
    for operation in operations:
        group = operation.group
        if isinstance(group, MixedGroup) and operation.tensor.device.type in group.other_types:
            operation.group = group.others
            _before_transfer([operation.tensor], is_receive=operation.op is not dist.isend)


def extend_split_group() -> None:
    """Replace `dist.split_group` by one that splits a mixed group with `new_group`.

    torch's function has NCCL split itself, which would leave the new group without MPI.
    """
    original = dist.split_group

    @functools.wraps(original)
    def split_group(parent_pg: Any = None, *args: Any, **kwargs: Any) -> Any:
        parent = dist.group.WORLD if parent_pg is None else parent_pg
        if isinstance(parent, MixedGroup):
            return _split(parent, *args, **kwargs)
        return original(parent_pg, *args, **kwargs)

    dist.split_group = dist.distributed_c10d.split_group = split_group


def _split(
    parent: MixedGroup,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> dist.ProcessGroup | None:
    listed = [rank for ranks in split_ranks or () for rank in ranks]
    is_sound = len(set(listed)) == len(listed) and set(listed) <= set(range(parent.size()))
    if not (split_ranks and all(split_ranks) and is_sound):
        raise ValueError(
            f"split_group needs lists of distinct ranks from 0 to {parent.size() - 1}, none of "
            f"them empty, not {split_ranks}"
        )
    parent.splits += 1
    for number, ranks in enumerate(split_ranks):
        if parent.rank() in ranks:
            members = [dist.get_global_rank(parent, rank) for rank in ranks]
            # gloo and NCCL meet under the group's name. torch's names count the groups that a rank
            # has made, so they would differ between ranks once a split has left one out.
            with naming_groups(f"{parent.group_name}:split{parent.splits}:{number}"):
                # Only the parent's members are here, so the others cannot take part.
                return dist.new_group(
                    members,
                    timeout=timeout,
                    backend=backend or dist.get_backend(parent),
                    pg_options=pg_options,
                    use_local_synchronization=True,
                    group_desc=group_desc,
                )
    return NOT_IN_SPLIT
