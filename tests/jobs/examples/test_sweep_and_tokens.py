import re

import pytest

from tests.support.launch import ROOT, mpiexec, succeeded

EXAMPLES = ROOT / "examples"


def test_the_sweep_outlives_a_segfault_and_a_hang_and_finds_a_good_fit():
    job = mpiexec(3, EXAMPLES / "sweep.py", "--crash", "--hang", "--timeout=5")
    out = succeeded(job)
    assert re.search(r"gave up on \(0.001, 8\): .* died of SIGSEGV", out)
    assert re.search(r"gave up on \(0.001, 32\): .* timeout of 5 s", out)
    assert float(re.search(r"10 of 12 trials; .* loss (\S+)", out)[1]) < 0.05
    assert "12/12" in job.stderr


@pytest.mark.any_mpi
def test_each_prompt_is_streamed_to_the_end_of_the_sentence():
    lines = succeeded(mpiexec(3, EXAMPLES / "token_stream.py")).splitlines()
    assert len(lines) == 3 and all(line.endswith("stops when nobody reads it.") for line in lines)
