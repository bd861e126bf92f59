import pytest

from mpirpc._mpi import library


@pytest.fixture
def world():
    return library.start().COMM_WORLD


@pytest.fixture
def large_sends_wait():
    if library.describe().is_intel:
        pytest.skip("Intel MPI finishes a large send before its receive is posted")


@pytest.fixture(scope="module")
def process_group():
    import torch.distributed as dist

    import mpirpc.distributed  # noqa: F401  (registers the backend)

    dist.init_process_group("mpi")
    yield
    dist.destroy_process_group()


@pytest.fixture
def path(world, tmp_path):
    """One path for all ranks."""
    return world.bcast(tmp_path / "checkpoint")
