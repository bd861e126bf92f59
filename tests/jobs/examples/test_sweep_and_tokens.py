import re

import pytest

from tests.support import ulfm
from tests.support.launch import ROOT, mpiexec, succeeded

EXAMPLES = ROOT / "examples"


@pytest.mark.any_mpi
def test_the_sweep_finds_a_good_fit():
    job = mpiexec(2, EXAMPLES / "sweep.py")
    assert float(re.search(r"12 of 12 trials; .* loss (\S+)", succeeded(job))[1]) < 0.05
    assert "12/12" in job.stderr


def test_the_sweep_outlives_a_trial_that_kills_two_workers():
    out = succeeded(ulfm.mpiexec(4, EXAMPLES / "sweep.py", "--crash"))
    assert re.search(r"gave up on \(0.001, 8\): .* tried on worker\d \(rank \d\), worker\d", out)
    assert "11 of 12 trials" in out


@pytest.mark.any_mpi
def test_each_prompt_is_streamed_to_the_end_of_the_sentence():
    lines = succeeded(mpiexec(3, EXAMPLES / "token_stream.py")).splitlines()
    assert len(lines) == 3 and all(line.endswith("stops when nobody reads it.") for line in lines)
