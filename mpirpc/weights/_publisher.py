"""The trainers' side: plan who holds what, copy it into a free slot, and let the version appear."""

from __future__ import annotations

import math
import operator
import uuid
from collections import Counter
from typing import Any, NamedTuple

import torch

import mpirpc
from mpirpc._memory.views import DTYPES, dtype_name
from mpirpc._mpi.teams.team import DEFAULT_TIMEOUT
from mpirpc._public import exported_by
from mpirpc._state import gc_pause, sparse
from mpirpc._state.plan import Cohort, Item, Plan, Planner
from mpirpc._state.share import Share
from mpirpc._state.staging import Staging
from mpirpc._state.tensors import convert
from mpirpc._state.values import Path, quoted
from mpirpc._text import log
from mpirpc.errors import CheckpointError, MpirpcError, WorkerLostError
from mpirpc.sharding.internal import Box, Part
from mpirpc.weights import _shelf
from mpirpc.weights._rounds import Rounds, nothing
from mpirpc.weights._shelf import Edition, Outline, Shelf


class _Captured(NamedTuple):
    version: int
    digest: bytes
    values: dict[Path, Any]


class _Planned(NamedTuple):
    digests: list[bytes]  # of each rank's outline; on the first rank only
    token: str
    outline: Outline
    cells: list[tuple[Path, str, Box, Box]]  # this rank's: a place, its name, a part, a cell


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
        self._planned: _Planned | None = None
        self._rounds = rounds = Rounds(f"the publisher {name!r}", comm, timeout)
        self._shelf = Shelf(name, keep, rounds.workers[0])
        self._stagings = [Staging(None) for _ in range(keep)]

        def claim() -> tuple[object, ...]:
            if (other := _shelf.shelves.get(name)) is not None and not other.is_closed:
                raise ValueError(
                    f"there is a publisher named {name!r} here already; close it first"
                )
            return name, dtype, keep

        try:
            rounds.run(claim, lambda claims: rounds.agreed("name, dtype and keep", claims))
        except BaseException:
            rounds.close()
            raise
        _shelf.add(self._shelf)

    def publish(self, version: int, state: Any) -> None:
        """Make a copy of a state the newest version. Every rank of `comm` calls this.

        After an error the last version stays on offer, unless `keep` is 1.

        Args:
            version: A whole number, the same on all ranks, and higher than all before.
            state: What `checkpoint.save` takes, but for `PerRank` and sparse tensors. It may change
                as soon as this returns.

        Raises:
            ValueError, TypeError: `version` is not such a number, or a cast would overflow.
            CheckpointError: The state holds something that cannot be published.
            DeadlineError: Readers held every copy for too long, or a rank did not take part in
                time.
            WorkerLostError: A publishing rank has gone.
            MpirpcError: No rank has some shard, or the publisher is closed or was cut short.
        """
        rounds = self._rounds
        with rounds.alone(Publisher.publish), gc_pause.paused():
            share = Share(rounds.local_state(state))
            captured: list[_Captured] = []

            def check(parts: list[_Captured]) -> bool:
                captured.extend(parts)
                number = rounds.agreed("the version", [part.version for part in parts])
                if (highest := self._shelf.versions.highest) is not None and number <= highest:
                    raise ValueError(f"versions must rise, and {number} came after {highest}")
                known = self._planned.digests if self._planned else None
                return known != [part.digest for part in parts]

            if rounds.run(lambda: self._capture(version, share), check):
                self._plan(share, [part.digest for part in captured])
            slot = rounds.run(nothing, lambda _: self._shelf.reserve(rounds.timeout))
            rounds.run(lambda: self._copy(share, slot), lambda _: self._commit(captured, slot))

    def _capture(self, version: int, share: Share) -> _Captured:
        if isinstance(version, bool) or not hasattr(version, "__index__"):
            raise TypeError(f"a version is a whole number, not {version!r}")
        share.add_mounts()
        items, values = share.snapshot.items, {}
        for path, item in items.items():
            if item.kind == "value":
                values[path] = item.value
            if item.kind == "per_rank" or path[-1:] == (sparse.MARK,):
                what = "a PerRank" if item.kind == "per_rank" else "sparse"
                place = path if item.kind == "per_rank" else path[:-1]
                raise CheckpointError(f"cannot publish {quoted(place)}: it is {what}")
        return _Captured(operator.index(version), share.outline(), values)

    def _plan(self, share: Share, digests: list[bytes]) -> None:
        rounds, planners = self._rounds, []
        job_size, is_first, self._planned = share.local_state.job_size, not self._planned, None
        cohorts: dict[bytes, list[int]] = {}
        for rank, digest in zip(rounds.ranks, digests, strict=False):
            cohorts.setdefault(digest, []).append(rank)
        speakers = rounds.run(nothing, lambda _: {ranks[0] for ranks in cohorts.values()})

        def join(described: list[Any]) -> list[Path]:
            items = dict(zip(rounds.ranks, described, strict=True))
            alike = [Cohort(tuple(them), self._cast(items[them[0]])) for them in cohorts.values()]
            planners.append(Planner(alike))
            return planners[0].shared

        def decide(fingerprints: list[bytes]) -> tuple[Plan, str, Outline]:
            planners[0].compare(dict(zip(rounds.ranks, fingerprints, strict=True)))
            if is_first and (paths := list(planners[0].differing)):
                names = ", ".join(map(quoted, paths[:5])) + ", ..." * (len(paths) > 5)
                log.warning("the ranks' copies of %s differ; the first is published", names)
            plan, tree = planners[0].plan(job_size)
            tensors = {stored.name: stored for stored in plan.tensors.values()}
            workers = dict(zip(rounds.ranks, rounds.workers, strict=True))
            return plan, uuid.uuid4().hex, Outline(tree, tensors, workers, job_size)

        shared = rounds.run(lambda: share.describe(speakers), join)
        plan, token, outline = rounds.run(lambda: share.fingerprints(shared), decide)
        cells: list[tuple[Path, str, Box, Box]] = []

        def find_cells() -> Counter[str]:
            held: Counter[str] = Counter()
            for path, stored in plan.tensors.items():
                item = share.snapshot.items.get(path)
                if item is not None and item.shape == stored.shape:
                    for box, cell, _ in share.cells(path, stored.layout):
                        cells.append((path, stored.name, box, cell))
                        held[stored.name] += cell.volume
            return held

        rounds.run(find_cells, lambda counts: _check_whole(outline, sum(counts, Counter())))
        self._planned = _Planned(digests, token, outline, cells)

    def _cast(self, items: dict[Path, Item]) -> dict[Path, Item]:
        def cast(item: Item) -> Item:
            is_cast = self._dtype and item.kind == "tensor" and DTYPES[item.dtype].is_floating_point
            return item._replace(dtype=dtype_name(self._dtype)) if self._dtype and is_cast else item

        return {path: cast(item) for path, item in items.items()}

    def _copy(self, share: Share, slot: int) -> None:
        assert self._planned is not None
        cells, tensors = self._planned.cells, self._planned.outline.tensors
        parts: list[Part] = []
        dtypes = [DTYPES[tensors[name].dtype] for _, name, _, _ in cells]
        for (path, name, box, cell), dtype in zip(cells, dtypes, strict=True):
            tensor = dict(share.snapshot.parts_at(path))[box]
            parts.append((cell, cell.view(tensor, box)))
            if dtype != tensor.dtype and not _fits(parts[-1][1], dtype):
                raise _shelf.overflow(name, dtype)
        self._shelf.slots.pop(slot, None)
        self._stagings[slot].refill(parts, dtypes)
        keys = [(name, cell.offsets) for _, name, _, cell in cells]
        self._shelf.slots[slot] = {key: copy for key, (_, copy) in zip(keys, parts, strict=True)}

    def _commit(self, captured: list[_Captured], slot: int) -> None:
        assert self._planned is not None
        values = {path: it for part in reversed(captured) for path, it in part.values.items()}
        _, token, outline, _ = self._planned
        self._shelf.commit(
            Edition(self._shelf.origin, captured[0].version, slot, token, outline, values)
        )

    def close(self) -> None:
        """Withdraw all versions, once the fetches under way have ended, and free the copies.

        Raises:
            DeadlineError: Those fetches outlasted the timeout. It is closed all the same.
        """
        shelf = self._shelf
        try:
            if shelf.runtime.is_running and self._stagings:
                arguments = (shelf.name, Shelf.close, self._rounds.timeout)
                limit = self._rounds.timeout + 5 if math.isfinite(self._rounds.timeout) else 0
                mpirpc.rpc_sync(shelf.first_worker, _shelf.on_shelf, arguments, timeout=limit)
        except WorkerLostError:
            pass  # and every pin with it
        finally:
            shelf.is_closed, shelf.slots, self._stagings = True, {}, []
            self._rounds.close()


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """A type with about the same range, as bfloat16 has of float32, is not checked."""
    most = torch.finfo(dtype).max
    if 2 * most >= torch.finfo(tensor.dtype).max:
        return True
    low, high = tensor.aminmax()
    if -most <= low and high <= most:
        return True
    return convert(torch.empty_like(tensor, dtype=dtype), tensor)  # which lets infinities pass


def _check_whole(outline: Outline, held: Counter[str]) -> None:
    short = [name for name, it in outline.tensors.items() if held[name] < math.prod(it.shape)]
    if short:
        raise MpirpcError(
            f"no publishing rank has some shards of {', '.join(map(repr, short[:8]))}. Every rank "
            "that holds one must be in `comm`, with the tensor under the same key."
        )
