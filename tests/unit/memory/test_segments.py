import os
import resource
import subprocess
import sys

import numpy as np
import pytest

from mpirpc._memory import room, segments
from mpirpc._memory.segments import Segment

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(0, 256, 5 * MIB + 3, np.uint8)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def mappings_of(name):
    with open("/proc/self/maps") as maps:
        return sum(name in line for line in maps)


def test_a_write_to_a_view_reaches_no_other_and_views_outlive_the_segment():
    before, segment = descriptors(), Segment.of(DATA.data)
    opened, name = Segment.open(segment.location, segment.size), segment.location.name
    views = [np.asarray(each.view()) for each in (segment, segment, opened)]
    assert descriptors() == before + 2
    views[0][:] = 0
    assert np.array_equal(opened.read(MIB, 9 * MIB), DATA[MIB:])
    del segment, opened
    assert descriptors() == before and mappings_of(name) == 3
    assert not views[0].any() and all(np.array_equal(view, DATA) for view in views[1:])
    del views
    assert mappings_of(name) == 0


def test_only_the_right_file_on_the_right_host_is_opened():
    segment = Segment.of(DATA.data)
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    for change in (
        {"host": "another"},
        {"name": "mpirpc-0"},
        {"name": segment.location.name[:-1]},
        {"descriptor": 1},
        {"pid": ended.pid},
    ):
        assert Segment.open(segment.location._replace(**change), segment.size) is None


def test_past_their_share_of_descriptors_segments_are_private_but_for_large_ones(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    monkeypatch.setattr(segments, "_descriptors", set())
    made = [Segment.of(DATA[:MIB].data) for _ in range(6)]
    assert [each.location is not None for each in made] == [True] * 4 + [False] * 2
    np.asarray(made[-1].view())[:] = 0
    assert all(np.array_equal(each.view(), DATA[:MIB]) for each in made)
    assert Segment(64 * MIB).location is not None


def test_past_their_share_of_mappings_views_are_copies(monkeypatch):
    monkeypatch.setattr(segments, "_MOST_MAPPINGS", 3)
    segment = Segment.of(DATA.data)
    views = [segment.view() for _ in range(5)]
    assert mappings_of(segment.location.name) == 3
    assert all(np.array_equal(view, DATA) for view in views)


def test_a_limit_on_the_size_of_files_gives_private_memory():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        segment = Segment.of(DATA.data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert segment.location is None and np.array_equal(segment.view(), DATA)


def test_more_than_the_host_has_is_refused():
    before = descriptors()
    with pytest.raises(MemoryError, match="are available"):
        Segment(1 << 45)
    assert descriptors() == before


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job/step", "memory/job", *room._VERSION_1),
    ],
)
def test_the_limit_of_an_outer_control_group_counts_without_its_cached_files(
    line, folder, limit, usage, prefix, tmp_path, monkeypatch
):
    files = {
        "self/cgroup": f"1:cpu:/\n{line}\n",
        f"{folder}/step/{limit}": "max\n",
        f"{folder}/{limit}": f"{1000 * MIB}\n",
        f"{folder}/{usage}": f"{900 * MIB}\n",
        f"{folder}/memory.stat": f"anon 1\n{prefix}inactive_file {300 * MIB}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(room, "PROC", tmp_path)
    monkeypatch.setattr(room, "CGROUPS", tmp_path)
    monkeypatch.setattr(room, "_limited_groups", room._limited_groups.__wrapped__)
    room.check_room(300 * MIB)
    with pytest.raises(MemoryError):
        room.check_room(400 * MIB)
