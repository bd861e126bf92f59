"""Picks the route of a GPU tensor: the way that its bytes take between two ranks.

    host   through pinned host memory, which works everywhere
    ipc    through GPU memory that two ranks of a host share, once a trial has shown that they can
    mpi    as device pointers, which a CUDA-aware MPI must then understand

MPIRPC_GPU_ROUTE chooses among them. The ipc route needs a link: a shared area that the sender makes
and the receiver opens, for one pair of devices and one direction. A pair without a link takes the
host route.

There is no lock. Links are made before a team's first message, and closed after its last.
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

# Areas are never freed, so those of closed links are kept here for later ones.
_spare_areas: defaultdict[torch.device, list[ipc.Area]] = defaultdict(list)


class Pair(NamedTuple):
    """One direction between two devices: from the sender's `source` to the receiver's `target`.

    The ranks are the team's.
    """

    sender: int
    source: str
    receiver: int
    target: str


class SharedArea:
    """A link. The sender's flows take turns on it, in the order in which they were opened."""

    def __init__(self, area: ipc.Area) -> None:
        self.area = area
        self.flows: deque[object] = deque()


@functools.cache
def _objection(platform: str | None) -> str | None:
    """Return why MPI cannot be given this platform's pointers, or None if we know of no reason."""
    if platform not in _QUERIES:
        return f"no MPI library takes {platform} pointers" if platform else None
    mpi, name = library.start(), library.describe()
    loaded = ctypes.CDLL(mpi.__file__)
    queries = [getattr(loaded, f"MPIX_Query_{each}_support", None) for each in _QUERIES[platform]]
    if (query := next(filter(None, queries), None)) is not None and not query():
        return f"{name} says that it takes no {platform} pointers"
    is_cray = "CRAY MPICH" in mpi.Get_library_version().upper()
    if is_cray and os.environ.get("MPICH_GPU_SUPPORT_ENABLED") != "1":
        return "Cray MPICH has its GPU support off (MPICH_GPU_SUPPORT_ENABLED is not 1)"
    vendor, version = mpi.get_vendor()
    if vendor == "Open MPI" and version < (5,) and platform == "CUDA":
        # The query above only tells how this version was built, not whether the support is on.
        with contextlib.suppress(ValueError):
            if not ctypes.c_bool.in_dll(loaded, "opal_cuda_support"):
                return f"{name} has its CUDA support off (OMPI_MCA_opal_cuda_support)"
    return None


def asked_for() -> str:
    """Return the route in MPIRPC_GPU_ROUTE. Raises LaunchError if it is unknown or cannot work."""
    route = launcher.gpu_route()
    # On a host with no GPU even a CUDA-aware MPI may say no, and it gets no pointers there.
    if route == MPI and (objection := _objection(_PLATFORM)) and torch.accelerator.device_count():
        raise LaunchError(
            f"MPIRPC_GPU_ROUTE is mpi, but {objection}. Unset it, or use an MPI that takes them."
        )
    return route


def gives_pointers() -> bool:
    """Return whether MPI's sends and receives get a GPU's own addresses.

    MPI's collectives never do.
    """
    return streams.is_started() and asked_for() == MPI


class Routes:
    """One rank's links within a team. There are none until `connect`."""

    def __init__(self, rank: int) -> None:
        self.rank = rank  # in the team
        self.links: dict[Pair, SharedArea] = {}
        self.refusals: dict[Pair, str] = {}  # why a trial failed

    def pick(self, pair: Pair) -> str:
        """Return the sender's route for this pair.

        Without a link, each end decides for itself between the other two routes.
        """
        return IPC if pair in self.links else MPI if gives_pointers() else HOST

    def connect(self, team: Team, pairs: Iterable[Pair], operation: str) -> None:
        """Make a link for each of the pairs on which this rank sends, if a trial transfer works.

        All members call this. Each sender offers its areas, each receiver opens them and checks a
        sample of bytes, and a sender takes back the areas that were refused.
        """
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
                team.job_ranks[team.rank],
                pair.source,
                pair.target,
                team.job_ranks[pair.receiver],
                refusal,
            )

    def _offer(self, pair: Pair) -> tuple[bytes, bytes]:
        """Make the sender's side of a link. Return its handle, and the sample written in it."""
        device, sample = torch.device(pair.source), os.urandom(_TRIAL_BYTES)
        area = _spare_areas[device].pop() if _spare_areas[device] else ipc.Area(device)
        with streams.on(streams.own_stream(device, "out")):
            area.slots[-1][-_TRIAL_BYTES:] = torch.frombuffer(bytearray(sample), dtype=torch.uint8)
        self.links[pair] = SharedArea(area)
        return area.handle, sample

    def _accept(self, pair: Pair, handle: bytes, sample: bytes) -> str | None:
        """Open the receiver's side of a link. Return why that failed, or None if it worked."""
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
        """Close the links. Unless the end is `clean` they are leaked, since they may be in use."""
        links, self.links = self.links, {}
        if not clean and links:
            quarantine.leak(links)
            return
        for pair, link in links.items():
            if pair.sender == self.rank:
                _spare_areas[link.area.device].append(link.area)
            else:
                link.area.close()
