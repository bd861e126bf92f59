"""The trainers' side: plan who holds what, copy it into a free slot, and let the version appear."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

import mpirpc
from mpirpc._memory.gpu import streams
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._public import exported_by
from mpirpc._state import gc_pause, planning
from mpirpc._state.participants import Participants, agreed
from mpirpc._state.plan import Item, Plan, Planner
from mpirpc._state.planning import PlanMemory
from mpirpc._state.snapshot import Share
from mpirpc._state.staging import copy_to_host
from mpirpc._state.values import SPARSE_MARK, Path, quoted
from mpirpc._text import FEW, name_ranks
from mpirpc.errors import CheckpointError, WorkerLostError
from mpirpc.weights import _store
from mpirpc.weights._side import Side
from mpirpc.weights._slot import CellForm, SlotAddress, check_cast
from mpirpc.weights._store import Outline, VersionInfo, VersionStore

_SECONDS_TO_ANSWER = 5.0  # for the first worker, after its own wait has timed out


class _Summary(NamedTuple):
    version: int
    outline: bytes


class _PublishingShare(Share):
    """One rank's part in one `publish`."""

    nobody_has = "no publishing rank has"

    def __init__(self, publisher: Publisher, version: int, state: Any) -> None:
        super().__init__(publisher._side.local_state(state))
        self._publisher, self._version = publisher, version

    def summary(self) -> _Summary:
        if isinstance(self._version, bool) or not hasattr(self._version, "__index__"):
            raise TypeError(f"a version is a whole number, not {self._version!r}")
        for path, item in self.snapshot.items.items():
            if item.kind == "per_rank":
                raise CheckpointError(f"cannot publish {quoted(path)}: it is a PerRank")
            if path[-1:] == (SPARSE_MARK,):
                raise CheckpointError(f"cannot publish {quoted(path[:-1])}: it is sparse")
        return _Summary(operator.index(self._version), self.outline())

    def describe(self, representatives: Collection[int]) -> dict[Path, Item] | None:
        """Describe the floating tensors as of the publisher's dtype."""
        items, dtype = super().describe(representatives), self._publisher._dtype
        if items is None or dtype is None:
            return items
        return {
            path: item._replace(dtype=dtype_name(dtype))
            if item.kind == "tensor" and DTYPES[item.dtype].is_floating_point
            else item
            for path, item in items.items()
        }

    def copy(self, plan: Plan | None, free: Sequence[int]) -> tuple[int, SlotAddress | None]:
        """Copy this rank's cells into the first free slot.

        Return how many elements they have, and the slot's address. Without a plan, it follows the
        one that it remembers.
        """
        publisher = self._publisher
        publisher._memory.plan = plan = plan or publisher._memory.plan
        assert plan is not None
        forms, tensors = [], []
        with gc_pause.paused():
            for _, stored, cell, _, tensor in self.cells_to_supply(plan):
                check_cast(stored.name, tensor, stored.dtype)
                gpu = tensor.device if tensor.device.type == streams.KIND else None
                forms.append(CellForm((stored.name, cell.offsets), cell.sizes, stored.dtype, gpu))
                tensors.append(tensor)
        slot = publisher._store.writable_slot(free, forms)
        copy_to_host((slot.cells[form.key], it) for form, it in zip(forms, tensors, strict=True))
        return self.supplied().total(), slot.address


@exported_by("mpirpc.weights")
class Publisher:
    """Offers versions of a state to subscribers. Every rank of `comm` makes one, after `init_rpc`.

    Args:
        name: What subscribers ask for.
        comm: The publishing ranks: an mpi4py communicator, a process group or a list of ranks.
        dtype: Floating tensors are cast to it.
        keep: The most copies of its share that a rank holds on the host.
        timeout: Seconds for each wait, for the other ranks or for room; None for no limit.

    Raises:
        ValueError, TypeError: An argument is invalid, the ranks disagree, or `name` is taken here.
        DeadlineError, WorkerLostError: A rank did not take part in time, or has gone.
        MpirpcError: RPC is not running.
    """

    def __init__(
        self,
        name: str = "weights",
        *,
        comm: Any,
        dtype: torch.dtype | None = None,
        keep: int = 3,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}")
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a whole number, at least 1; not {keep!r}")
        self._dtype = dtype
        self._memory = PlanMemory()
        self._published: tuple[Plan, str, Outline] | None = None  # with its token; on the leader
        self._side = side = Side(f"the publisher {name!r}", comm, timeout)
        self._store = VersionStore(name, keep, side.workers[0])
        self._is_closed = False
        try:
            other = _store.stores.get(name)
            claims = side.allgather(
                (other is not None and not other.is_closed, (name, dtype, keep))
            )
            by_rank = dict(zip(side.ranks, claims, strict=True))
            if taken := [rank for rank, (is_taken, _) in by_rank.items() if is_taken]:
                raise ValueError(
                    f"{name_ranks(taken, FEW)}: there is a publisher named {name!r} here already; "
                    "close it first"
                )
            agreed("name, dtype and keep", {rank: claim for rank, (_, claim) in by_rank.items()})
        except BaseException:
            side.close()
            raise
        _store.add(self._store)

    def publish(self, version: int, state: Any) -> None:
        """Make a copy of a state the newest version. Every rank of `comm` calls this.

        After an error the last version stays on offer, unless `keep` is 1.

        Args:
            version: A whole number, the same on all ranks, and higher than all before.
            state: What `checkpoint.save` takes, but for `PerRank` and sparse tensors. It may change
                as soon as this returns.

        Raises:
            ValueError, TypeError: `version` is not such a number, a cast would overflow, or the
                ranks' copies of something other than a module's buffer differ.
            CheckpointError: The state holds something that cannot be published, or no rank has
                some shard.
            DeadlineError: Readers held every copy for too long, or a rank did not take part in
                time.
            WorkerLostError: A publishing rank has gone.
            MpirpcError: The publisher is closed, or an earlier call was cut short.
        """
        self._side.run(Publisher.publish, _PublishingShare(self, version, state), self._direct)

    def _direct(self, participants: Participants[_PublishingShare]) -> None:
        summaries = planning.capture(participants)
        version = agreed("the version", {rank: it.version for rank, it in summaries.items()})
        if (highest := self._store.versions.highest) is not None and version <= highest:
            raise ValueError(f"versions must rise, and {version} came after {highest}")
        outlines = {rank: it.outline for rank, it in summaries.items()}
        planner = planning.make_planner(
            participants, outlines, self._memory, keeps_all_buffers=False
        )
        if planner.differing:
            raise _differing(planner)
        job_size = participants.own.local_state.job_size
        plan, known, self._published = planner.plan(job_size), self._published, None
        if known is None or known[0] is not plan:
            tensors = {stored.name: stored for stored in plan.tensors.values()}
            workers = dict(zip(self._side.ranks, self._side.workers, strict=True))
            token, outline = uuid.uuid4().hex, Outline(planner.tree(), tensors, workers, job_size)
            news: Plan | None = plan
        else:
            (_, token, outline), news = known, None
        free = self._store.reserve(self._side.timeout)
        copied = participants.each("copy", news, free)
        planning.check_complete(participants, plan, (count for count, _ in copied.values()))
        self._published = plan, token, outline
        values = {path: it.value for path, it in planner.items().items() if it.kind == "value"}
        addresses = {outline.workers[rank]: address for rank, (_, address) in copied.items()}
        origin = self._store.origin
        self._store.commit(VersionInfo(origin, version, free[0], token, outline, values, addresses))

    def close(self) -> None:
        """Withdraw all versions, once the fetches under way have ended, and free the copies.

        Raises:
            DeadlineError: Those fetches outlasted the timeout. It is closed all the same.
        """
        store = self._store
        try:
            if store.runtime.is_running and not self._is_closed:
                arguments = (store.name, VersionStore.close, self._side.timeout)
                limit = self._side.rpc_timeout and self._side.rpc_timeout + _SECONDS_TO_ANSWER
                mpirpc.rpc_sync(store.first_worker, _store.on_store, arguments, timeout=limit)
        except WorkerLostError:
            pass  # the pins were on that worker, so there is none left to wait for
        finally:
            self._is_closed, store.is_closed, store.slots = True, True, {}
            self._side.close()


def _differing(planner: Planner) -> ValueError:
    paths = [path for path in planner.shared if path in planner.differing]
    more = f" and {len(paths) - FEW} more" if len(paths) > FEW else ""
    return ValueError(
        f"the ranks hold different values under {', '.join(map(quoted, paths[:FEW]))}{more}: "
        f"{name_ranks(planner.differing[paths[0]], FEW)} and rank {planner.first_holder(paths[0])} "
        "disagree, and a replica can get only one. Give each pipeline stage's layers keys of their "
        "own, and publish a value that is one rank's on that rank alone."
    )
