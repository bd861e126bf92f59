import dataclasses

import pytest

from mpirpc.cli._advice import about_folder, advise
from mpirpc.cli._facts import Facts

HEALTHY = Facts(
    rank=0,
    host="node1",
    mpi="Open MPI 5.0.11",
    mpi_file="/opt/mpi/lib/libmpi.so.40",
    wheel=None,
    other_mpi=None,
    cores=frozenset(range(8)),
    host_cores=8,
    python="3.11.7",
    mpirpc="0.1.0",
    torch="2.13.0+cpu",
    torch_error=None,
    torch_threads=2,
    gpus="none",
)


def job(last=None, **every):
    ranks = [dataclasses.replace(HEALTHY, rank=rank, **every) for rank in range(4)]
    return [*ranks[:3], dataclasses.replace(ranks[3], **(last or {}))]


def test_a_healthy_job_gets_no_advice():
    assert advise(job()) == []


@pytest.mark.parametrize(
    ("change", "is_fatal", "text"),
    [
        ({"torch": "2.11.0"}, True, "torch: 2.13.0+cpu on ranks 0-2; 2.11.0 on rank 3"),
        ({"torch": "2.13.0+cu130"}, False, "2.13.0+cu130 on rank 3"),
        ({"mpirpc": "0.1.1"}, True, "mpirpc: 0.1.0 on ranks 0-2; 0.1.1 on rank 3"),
        ({"python": "3.12.1"}, True, "3.12.1 on rank 3"),
        ({"torch": None, "torch_error": "no torch"}, True, "imported on rank 3: no torch"),
        ({"cores": frozenset({5})}, False, "rank 3 may use only one core"),
        ({"wheel": "mpich", "other_mpi": "/opt/bin/mpiexec"}, False, "pip uninstall mpich"),
    ],
)
def test_one_odd_rank_is_named(change, is_fatal, text):
    (finding,) = advise(job(last=change))
    assert finding.is_fatal == is_fatal
    assert text in f"{finding.problem} {finding.cure}"


def test_too_many_torch_threads_get_the_number_to_use():
    (finding,) = advise(job(torch_threads=8))
    assert "32 threads on the 8 cores of node1" in finding.problem
    assert finding.cure == "Set OMP_NUM_THREADS=2."


def test_a_host_with_one_core_is_not_told_to_do_the_impossible():
    assert advise(job(cores=frozenset({0}), host_cores=1, torch_threads=1)) == []


def test_a_folder_is_fatal_only_if_it_is_meant_for_checkpoints():
    problems = {2: "cannot see it", 3: "cannot see it"}
    assert [f[:2] for f in about_folder(problems, True)] == [(True, "ranks 2, 3 cannot see it")]
    assert [f.is_fatal for f in about_folder(problems, False)] == [False]
