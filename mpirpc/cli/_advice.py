"""What `mpirpc doctor` tells people to change, given the facts of every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from mpirpc._text import name_ranks
from mpirpc.cli._facts import Facts

T = TypeVar("T")


class Finding(NamedTuple):
    """A problem and its cure. A fatal one is shown as an error, and the others as warnings."""

    is_fatal: bool
    problem: str
    cure: str


def group(ranks: Iterable[Facts], key: Callable[[Facts], T]) -> dict[T, list[int]]:
    """Return the ranks by their value of `key`."""
    groups: dict[T, list[int]] = {}
    for facts in ranks:
        groups.setdefault(key(facts), []).append(facts.rank)
    return groups


def spread(ranks: Iterable[Facts], key: Callable[[Facts], object]) -> str:
    """Return the value of `key` as text. If the ranks differ in it, say which rank has which."""
    groups = group(ranks, key)
    if len(groups) == 1:
        return str(next(iter(groups)))
    return "; ".join(f"{value} on {name_ranks(members)}" for value, members in groups.items())


def advise(ranks: Sequence[Facts]) -> list[Finding]:
    return [*_software(ranks), *_hidden_mpi(ranks), *_cores(ranks)]


def about_folder(problems: Mapping[int, str], is_for_checkpoints: bool) -> list[Finding]:
    groups: dict[str, list[int]] = {}
    for rank, problem in problems.items():
        groups.setdefault(problem, []).append(rank)
    cure = "Keep checkpoints on a file system that every host mounts, and can write."
    if not is_for_checkpoints:
        cure += " To check such a folder, add --checkpoint DIR."
    return [
        Finding(is_for_checkpoints, f"{name_ranks(members)} {problem}", cure)
        for problem, members in groups.items()
    ]


def _software(ranks: Sequence[Facts]) -> Iterator[Finding]:
    for error, members in group(ranks, lambda facts: facts.torch_error).items():
        if error is not None:
            problem = f"torch cannot be imported on {name_ranks(members)}: {error}"
            yield Finding(True, problem, "Install torch for the interpreter that the ranks run.")
    cure = "Start every rank with one interpreter, by its full path on a shared file system."
    # Each comes with how many parts of its version must agree for ranks to understand each other.
    for name, parts in (("mpirpc", 3), ("torch", 2), ("Python", 2), ("MPI", 2)):
        known = [facts for facts in ranks if getattr(facts, name.lower())]
        versions = {getattr(facts, name.lower()) for facts in known}
        if len(versions) > 1:
            is_fatal = len({tuple(version.split(".")[:parts]) for version in versions}) > 1
            details = spread(known, attrgetter(name.lower()))
            yield Finding(is_fatal, f"the ranks run different versions of {name}: {details}", cure)


def _hidden_mpi(ranks: Sequence[Facts]) -> Iterator[Finding]:
    """Warn if an MPI from pip is loaded in place of one that the cluster provides."""
    facts = next((facts for facts in ranks if facts.wheel and facts.other_mpi), None)
    if facts is not None:
        yield Finding(
            False,
            f"the {facts.wheel} wheel hides the MPI of {facts.other_mpi}, which may be the only "
            "one that knows this cluster's network",
            f"To use that one, run `pip uninstall {facts.wheel}`, or set MPI4PY_LIBMPI to its "
            "libmpi.so.",
        )


def _how_to_unpin(mpi: str) -> str:
    ways = {
        "Intel": "Set I_MPI_PIN=0",
        "MVAPICH": "Set MV2_ENABLE_AFFINITY=0 (MVP_ENABLE_AFFINITY from version 3)",
        "Cray": "Add `--cpu-bind none` to mpiexec",
    }
    usual = "Add `--bind-to none` to mpiexec"
    return next((way for vendor, way in ways.items() if vendor in mpi), usual)


def _cores(ranks: Sequence[Facts]) -> Iterator[Finding]:
    """Warn of ranks that are pinned to one core, and of hosts with more threads than cores."""
    pinned, crowded = [], []
    for host, members in group(ranks, lambda facts: facts.host).items():
        local = [ranks[rank] for rank in members]
        cores = len(frozenset().union(*(facts.cores for facts in local)))
        pinned += [f.rank for f in local if len(f.cores) == 1 and f.host_cores > 1]
        threads = sum(facts.torch_threads for facts in local)
        if threads > max(cores, len(local)):
            crowded.append((host, len(local), threads, cores))
    if pinned:
        yield Finding(
            False,
            f"{name_ranks(pinned)} may use only one core, which the thread that serves calls must "
            "share with the program",
            f"{_how_to_unpin(ranks[0].mpi)}, or add `--cpus-per-task=2` or more to srun.",
        )
    if crowded:
        host, count, threads, cores = crowded[0]
        others = f" (and alike on {len(crowded) - 1} more hosts)" if crowded[1:] else ""
        yield Finding(
            False,
            f"torch runs {threads} threads on the {cores} cores of {host}{others}",
            f"Set OMP_NUM_THREADS={max(1, cores // count)}.",
        )
