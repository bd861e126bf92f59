"""Workers' names and ids, and the look-up from one to the other."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mpirpc._public import exported_by
from mpirpc.errors import MpirpcError

_NAME = re.compile(r"[A-Za-z0-9_:-]+")
_PLAIN = frozenset((str, int))
_LISTED = 16  # names in the error for an unknown worker


@exported_by("mpirpc")
@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker, as `get_worker_info` and `workers` give it.

    Args:
        name: Its name.
        id: Its rank among the workers.

    Raises:
        MpirpcError: The name is not 1 to 127 of `A-Z a-z 0-9 _ : -`.
    """

    name: str
    id: int

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name) and len(self.name) < 128):
            raise MpirpcError(
                f"Worker name must match {_NAME.pattern}, must be non-empty and shorter than 128 "
                f"characters; {self.name!r} is not such a name"
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


Worker = str | int | WorkerInfo


class Directory:
    """The workers of one `init_rpc`. `all` lists them by id, and `me` is the one on this rank."""

    def __init__(self, names: Sequence[str], rank: int) -> None:
        self.all = [WorkerInfo(name, at) for at, name in enumerate(names)]
        self.me = self.all[rank]
        self._ranks: dict[object, int] = {key: it.id for it in self.all for key in (it.name, it.id)}

    def rank_of(self, worker: Worker) -> int:
        if type(worker) in _PLAIN and (rank := self._ranks.get(worker)) is not None:
            return rank
        if isinstance(worker, str):
            rank = self._ranks.get(worker)
        elif isinstance(worker, WorkerInfo):
            rank = self._ranks.get(worker.name)
        elif hasattr(worker, "__index__"):
            rank = operator.index(worker) if 0 <= worker < len(self.all) else None
        else:
            raise ValueError(f"a worker is a name, a rank or a WorkerInfo, not {worker!r}")
        if rank is None:
            names = ", ".join(info.name for info in self.all[:_LISTED])
            more = ", ..." if len(self.all) > _LISTED else ""
            known = f"the {len(self.all)} workers are {names}{more}"
            if len(self.all) == 1:
                known = f"the only worker is {names}. For more, start the job with mpiexec -n."
            raise MpirpcError(f"rank {self.me.id}: could not find destination {worker!r}; {known}")
        return rank

    def label(self, rank: int) -> str:
        """Return how messages name a worker, as in `trainer (rank 2)`."""
        return f"{self.all[rank].name} (rank {rank})"
