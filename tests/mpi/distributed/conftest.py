from datetime import timedelta

import pytest
import torch.distributed as dist

import mpirpc.distributed  # noqa: F401
from mpirpc._mpi.transfer import rounds


@pytest.fixture
def no_group():
    """For tests that make the default group themselves."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def radix():
    """A test that is parametrized with a small one has ranks relay, as in a large group."""
    return None


@pytest.fixture
def rank(no_group, radix, monkeypatch):
    if radix is not None:
        monkeypatch.setattr(rounds, "RADIX", radix)
        monkeypatch.setattr(rounds, "TREE_RADIX", radix)
    dist.init_process_group("mpi", timeout=timedelta(seconds=60))
    return dist.get_rank()


@pytest.fixture
def size(rank):
    return dist.get_world_size()


@pytest.fixture
def gloo(rank):
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
