import sys

import pytest

from mpirpc._process import gil


@pytest.fixture(autouse=True)
def restored():
    before = sys.getswitchinterval()
    yield
    sys.setswitchinterval(before + 1e-9)


def interval():
    return round(sys.getswitchinterval(), 4)


def test_the_programs_own_interval_comes_back_in_any_order():
    sys.setswitchinterval(0.002)
    steps = [
        (gil.hold, 1, 0.05),
        (gil.hurry, True, 0.002),
        (gil.hold, 2, 0.002),
        (gil.let_go, 1, 0.002),
        (gil.let_go, 2, 0.0001),
        (gil.hurry, False, 0.002),
    ]
    for change, argument, expected in steps:
        change(argument)
        assert interval() == expected


def test_an_interval_that_the_program_sets_meanwhile_stays():
    gil.hurry(True)
    sys.setswitchinterval(0.003)
    gil.hurry(False)
    assert interval() == 0.003
