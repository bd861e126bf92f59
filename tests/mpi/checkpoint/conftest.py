import pytest

from tests.mpi.sharding.conftest import process_group, world

__all__ = ["path", "process_group", "world"]


@pytest.fixture
def path(world, tmp_path):
    """One path for all ranks."""
    return world.bcast(tmp_path / "checkpoint")
