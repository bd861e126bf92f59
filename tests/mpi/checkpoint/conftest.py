import pytest


@pytest.fixture
def path(world, tmp_path):
    """One path for all ranks."""
    return world.bcast(tmp_path / "checkpoint")
