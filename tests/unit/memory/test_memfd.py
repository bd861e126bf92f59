import os

import pytest

from mpirpc._memory import memfd
from mpirpc._memory.segments import Segment


def test_a_memfd_has_a_fixed_size_and_is_not_inherited():
    with open(memfd.create_memfd("mine", 100), "r+b") as file:
        assert file.read() == bytes(100) and not os.get_inheritable(file.fileno())
        assert "memfd:mine" in os.readlink(f"/proc/self/fd/{file.fileno()}")
        for size in (99, 101):
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_a_system_with_no_memfd_gets_private_segments(monkeypatch):
    monkeypatch.setattr(memfd, "_memfd_create", None)
    data = os.urandom(1 << 20)
    segment = Segment.of(memoryview(data))
    assert segment.location is None and segment.view() == data
