import pytest

from mpirpc.distributed._registration import members


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", [0, 1, 2, 3]),
        ("rank=2&world_size=4", [0, 1, 2, 3]),
        ("world_size=3", [0, 1, 2]),
        ("rank=1&world_size=3", [1, 2, 3]),
        ("ranks=2,0", [2, 0]),
        ("ranks=2,0&rank=0&world_size=2", [2, 0]),
    ],
)
def test_members_as_rank_2_of_4_sees_them(query, expected):
    assert members(f"mpi://?{query}", 2, 4) == expected


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("rank=1&world_size=4", "the place 2 of 4"),
        ("rank=2&world_size=2", "leave this rank out"),
        ("world_size=5", "not distinct ranks of the job"),
        ("ranks=2,2", "not distinct ranks of the job"),
        ("ranks=0,1", "leave this rank out"),
        ("ranks=1-2", "write ranks as in"),
        ("ranks=", "write ranks as in"),
        ("port=1", "not port"),
    ],
)
def test_members_that_cannot_be(query, message):
    with pytest.raises(ValueError, match=f"rank 2 of 4: .*{message}"):
        members(f"mpi://?{query}", 2, 4)
