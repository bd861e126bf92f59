import re

import pytest

from tests.support import ulfm
from tests.support.launch import ROOT, mpiexec, succeeded

ACTOR_LEARNER = ROOT / "examples" / "actor_learner.py"


@pytest.mark.any_mpi
def test_the_learner_finds_the_best_policy():
    reward = re.search(r"reward (\S+) with 2 of 2 actors", succeeded(mpiexec(3, ACTOR_LEARNER)))
    assert float(reward[1]) > 0.9


def test_the_learner_finishes_after_an_actor_is_killed():
    out = succeeded(ulfm.mpiexec(3, ACTOR_LEARNER, "--kill-actor"))
    assert "going on without worker2" in out
    assert "with 1 of 2 actors" in out


def test_a_short_soak_gets_every_answer_and_leaks_nothing():
    out = succeeded(mpiexec(4, ROOT / "scripts" / "soak_rpc.py", "--seconds", 3))
    assert re.search(r"\d+ backward passes, \d+ errors, \d+ plans, \d+ timeouts", out)
    assert "soak passed on 4 ranks" in out
