"""The one place that picks how the bytes of a GPU tensor travel.

host   through pinned memory, which works everywhere
ipc    through GPU memory that two ranks of a host share, once a trial has shown that they can
mpi    as device pointers, which a CUDA-aware MPI must then understand
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch

from mpirpc._memory import quarantine
from mpirpc._memory.gpu import ipc, streams
from mpirpc._mpi import library
from mpirpc._process import launcher
from mpirpc._text import log
from mpirpc.errors import LaunchError

if TYPE_CHECKING:
    from mpirpc._mpi.teams.team import Team

HOST, IPC, MPI = launcher.GPU_ROUTES

_TRIAL_BYTES = 4096
_KIND = "rocm" if streams.KIND == "cuda" and torch.version.hip else streams.KIND
_PLATFORM = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU"}.get(str(_KIND), _KIND)
_QUERIES = {"CUDA": ["cuda"], "ROCm": ["hip", "rocm"], "XPU": ["ze"]}  # as MPI libraries name them

_spare_areas: defaultdict[torch.device, list[ipc.Area]] = defaultdict(list)


class Pair(NamedTuple):
    """One direction between two devices. The ranks are the team's."""

    sender: int
    source: str
    receiver: int
    target: str


class SharedArea:
    """The shared area of a pair. The flows that need it take turns, in the order of sending."""

    def __init__(self, area: ipc.Area) -> None:
        self.area = area
        self.flows: deque[object] = deque()


@functools.cache
def _objection(platform: str | None) -> str | None:
    """Why MPI cannot be given this platform's pointers, if that is known. None proves nothing."""
    if platform not in _QUERIES:
        return f"no MPI library takes {platform} pointers" if platform else None
    mpi, name = library.start(), library.describe()
    loaded = ctypes.CDLL(mpi.__file__)
    queries = [getattr(loaded, f"MPIX_Query_{each}_support", None) for each in _QUERIES[platform]]
    if (query := next(filter(None, queries), None)) is not None and not query():
        return f"{name} says that it takes no {platform} pointers"
    vendor, version = mpi.get_vendor()
    if vendor == "Open MPI" and version < (5,) and platform == "CUDA":
        # Its answer above tells only how it was built.
        with contextlib.suppress(ValueError):
            if not ctypes.c_bool.in_dll(loaded, "opal_cuda_support"):
                return f"{name} has its CUDA support off (OMPI_MCA_opal_cuda_support)"
    return None


def asked_for() -> str:
    """The setting, or a LaunchError if it is wrong or cannot work."""
    route = launcher.gpu_route()
    # On a host with no GPU even a CUDA-aware MPI may say no, and it gets no pointers there.
    if route == MPI and (objection := _objection(_PLATFORM)) and torch.accelerator.device_count():
        raise LaunchError(
            f"MPIRPC_GPU_ROUTE is mpi, but {objection}. Unset it, or use an MPI that takes them."
        )
    return route


def gives_pointers() -> bool:
    """Whether MPI's sends and receives get a GPU's own addresses. Its collectives never do."""
    return streams.is_started() and asked_for() == MPI


class Routes:
    """A team's links. Until `connect` there are none, and only the other two routes are used."""

    def __init__(self, rank: int) -> None:
        self.rank = rank  # in the team
        self.links: dict[Pair, SharedArea] = {}
        self.refusals: dict[Pair, str] = {}  # why a trial failed

    def pick(self, pair: Pair) -> str:
        """For the sender. Without a link, each end decides for itself between the other two."""
        return IPC if pair in self.links else MPI if gives_pointers() else HOST

    def connect(self, team: Team, pairs: Iterable[Pair], operation: str) -> None:
        """Try a real transfer for each pair that this rank sends on. All members call this."""
        hosts = team.allgather(socket.gethostname(), operation)
        offers = {}
        for pair in pairs if asked_for() == IPC else ():
            is_near = pair.receiver != team.rank and hosts[pair.receiver] == hosts[team.rank]
            if is_near and {pair.source.split(":")[0], pair.target.split(":")[0]} == {streams.KIND}:
                try:
                    offers[pair] = self._offer(pair)
                except (OSError, RuntimeError) as error:
                    self.refusals[pair] = str(error)
        refusals = {}
        for theirs in team.allgather(offers, operation):
            for pair, offer in theirs.items():
                if pair.receiver == team.rank and (refusal := self._accept(pair, *offer)):
                    refusals[pair] = refusal
        for theirs in team.allgather(refusals, operation):
            for pair in theirs.keys() & offers.keys():
                self.refusals[pair] = theirs[pair]
                area = self.links.pop(pair).area
                _spare_areas[area.device].append(area)
        for pair, refusal in self.refusals.items():
            log.warning(
                "rank %d: %s reaches %s of rank %d through the host, since CUDA IPC failed: %s",
                *(team.job_ranks[team.rank], pair.source, pair.target),
                *(team.job_ranks[pair.receiver], refusal),
            )

    def _offer(self, pair: Pair) -> tuple[bytes, bytes]:
        device, sample = torch.device(pair.source), os.urandom(_TRIAL_BYTES)
        area = _spare_areas[device].pop() if _spare_areas[device] else ipc.Area(device)
        with streams.on(streams.own_stream(device, "out")):
            area.slots[-1][-_TRIAL_BYTES:] = torch.frombuffer(bytearray(sample), dtype=torch.uint8)
        self.links[pair] = SharedArea(area)
        return area.handle, sample

    def _accept(self, pair: Pair, handle: bytes, sample: bytes) -> str | None:
        device = torch.device(pair.target)
        try:
            area = ipc.Area(device, handle)
            with streams.on(streams.own_stream(device, "in")):
                found = area.slots[-1][-_TRIAL_BYTES:].clone().cpu()
            if found.numpy().tobytes() != sample:
                area.close()
                return "the trial transfer gave other bytes than were sent"
        except (OSError, RuntimeError) as error:
            return str(error)
        self.links[pair] = SharedArea(area)
        return None

    def close(self, clean: bool) -> None:
        """Unless the end was `clean`, a copy or a peer may still use the areas."""
        links, self.links = self.links, {}
        if not clean and links:
            quarantine.leak(links)
            return
        for pair, link in links.items():
            if pair.sender == self.rank:
                _spare_areas[link.area.device].append(link.area)
            else:
                link.area.close()
