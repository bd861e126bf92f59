import pytest

from mpirpc._process import launcher
from mpirpc._process.launcher import Library
from mpirpc.errors import LaunchError

MPICH = Library("MPICH", (5, 0, 2), "MPICH configure: --with-device=ch4:ofi")
MPICH_WITH_PMIX = Library("MPICH", (4, 2, 0), "MPICH configure: --with-pmix=/usr")
OPEN_MPI_5 = Library("Open MPI", (5, 0, 11), "")
OPEN_MPI_4 = Library("Open MPI", (4, 1, 4), "")
CRAY = Library("MPICH", (3, 4, 0), "MPI VERSION    : CRAY MPICH version 8.1.25.17")
MVAPICH = Library("MVAPICH", (2, 3, 7), "MVAPICH2 Version      :\t2.3.7")
INTEL = Library("Intel MPI", (2021, 19, 0), "Intel(R) MPI Library")

FLUX = {"FLUX_JOB_ID": "f", "FLUX_JOB_SIZE": "4", "PMI_RANK": "0", "PMI_SIZE": "4"}
PALS = {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4"}
SRUN_PMI2 = {**SRUN, "PMI_RANK": "1", "PMI_SIZE": "4"}
SRUN_PMIX = {**SRUN, "PMIX_RANK": "1"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}
PRTERUN = {"PMIX_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("library", "environment", "line"),
    [
        (MPICH, SRUN_PMIX, "srun --mpi=pmi2 -K -n 4 "),
        (MPICH, PRTERUN, "/own/mpiexec -n 4 "),
        (OPEN_MPI_4, SRUN, "srun --mpi=pmix -K -n 4 "),
    ],
)
def test_a_pair_that_would_crash_is_refused_beforehand(library, environment, line):
    assert line in launcher.before_init(library, environment, "/own/mpiexec")


@pytest.mark.parametrize(
    ("library", "environment"),
    [
        (MPICH, {}),
        (MPICH, HYDRA),
        (MPICH, SRUN_PMI2),
        (MPICH_WITH_PMIX, SRUN_PMIX),
        (OPEN_MPI_4, SRUN_PMI2),
        (OPEN_MPI_4, SRUN_PMIX),
        (OPEN_MPI_5, PRTERUN),
    ],
)
def test_a_pair_that_may_work_is_let_through(library, environment):
    assert launcher.before_init(library, environment, "/own/mpiexec") is None


@pytest.mark.parametrize(
    ("components", "version", "is_refused"),
    [("isolated ext3x", "4.1.4", True), ("pmix3x s2", "4.1.4", False), ("ext3x", "4.0.1", False)],
)
def test_open_mpi_4_is_asked_whether_it_speaks_pmi2(tmp_path, components, version, is_refused):
    lines = [f"MCA pmix: {name} (MCA v2.1.0, Component v{version})" for name in components.split()]
    tool = tmp_path / "ompi_info"
    tool.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
    tool.chmod(0o755)
    problem = launcher.before_init(OPEN_MPI_4, SRUN_PMI2, str(tmp_path / "mpiexec"))
    assert ("srun --mpi=pmix" in (problem or "")) == is_refused


@pytest.mark.parametrize(
    ("library", "environment", "line"),
    [
        (MPICH, SRUN, "srun --mpi=pmi2 -K -n 4 "),
        (OPEN_MPI_5, SRUN_PMI2, "srun --mpi=pmix -K -n 4 "),
        (OPEN_MPI_5, HYDRA, "/own/mpiexec -n 4 "),
        (MPICH, TORCHRUN, "/own/mpiexec -n 4 "),
        (CRAY, SRUN, "srun --mpi=cray_shasta -K -n 4 "),
        (MVAPICH, SRUN_PMIX, "srun --mpi=pmi2 -K -n 4 "),
        (INTEL, SRUN_PMI2, "I_MPI_PMI_LIBRARY"),
        (OPEN_MPI_5, FLUX, "flux run -o pmi=pmix -n 4 "),
        (MPICH, {**SRUN, "SLURM_STEP_NUM_TASKS": "1", **FLUX}, "Flux started 4 tasks"),
        (MPICH, PALS, "PALS's mpiexec started 4 or more tasks"),
        (CRAY, {"PMIX_RANK": "3"}, "\n    mpiexec -n RANKS "),
        *((MPICH, {name: "1"}, "2 or more tasks") for name in launcher.RANK_VARIABLES),
    ],
)
def test_jobs_of_one_rank_are_refused_unless_wanted(library, environment, line):
    assert line in launcher.after_init(library, environment, "/own/mpiexec", size=1)
    assert launcher.after_init(library, environment, "mpiexec", size=4) is None
    wanted = {**environment, "MPIRPC_SINGLE_RANK": "1"}
    assert launcher.after_init(library, wanted, "mpiexec", size=1) is None


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_NTASKS": "4"},  # plain python in a batch script
        {
            **SRUN,
            **HYDRA,
            "PMI_SIZE": "1",
            "PMI_RANK": "0",
            "SLURM_PROCID": "2",
        },  # mpiexec -n 1, whose daemons srun started
        {**SRUN, "OMPI_COMM_WORLD_SIZE": "1"},
        {"SLURM_STEP_NUM_TASKS": ""},
        {"PMIX_RANK": "0"},
        {"SLURM_PROCID": "0"},
    ],
)
def test_a_real_job_of_one_rank_is_no_error(environment):
    assert launcher.after_init(MPICH, environment, "mpiexec", size=1) is None


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_bad_number_of_seconds_is_named(monkeypatch, text):
    monkeypatch.setenv("MPIRPC_LOST_AFTER", text)
    with pytest.raises(LaunchError, match=f"MPIRPC_LOST_AFTER .* '{text}'"):
        launcher.lost_after()
