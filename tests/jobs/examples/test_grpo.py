import re

import pytest

from tests.support.launch import ROOT, mpiexec, succeeded

pytestmark = pytest.mark.any_mpi


def test_the_reward_rises_and_a_run_resumes_on_fewer_ranks(tmp_path):
    def rewards(ranks, steps):
        options = ["--steps", steps, "--checkpoint", tmp_path, "--log"]
        output = succeeded(mpiexec(ranks, ROOT / "examples" / "grpo.py", *options, timeout=240))
        return {int(step): float(it) for step, it in re.findall(r"step (\d+) reward (\S+)", output)}

    first, second = rewards(4, 50), rewards(2, 53)
    assert first[1] < 0.2 and first[50] > 0.35  # chance gives 0.1
    assert list(second) == [51, 52, 53] and min(second.values()) > 0.35
