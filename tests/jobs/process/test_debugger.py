from mpirpc._process import launcher
from tests.support.launch import mpiexec, succeeded
from tests.support.terminal import EVERY_RANK_STOPS, answer_prompts, on_terminal

# As on another host, which tests/cluster has for real.
FAR_AWAY = "from mpirpc._process import processes; processes.first_rank = lambda: None\n"


def test_ranks_take_turns_at_the_launchers_terminal():
    program = f"import os\nif '2' in (os.getenv('PMI_RANK'), os.getenv('PMIX_RANK')): {FAR_AWAY}"
    with on_terminal([*launcher.command(3), "-c", program + EVERY_RANK_STOPS]) as terminal:
        assert answer_prompts(terminal, 3) == {0: 0, 1: 11, 2: 22}


def test_with_no_terminal_each_rank_warns_and_goes_on():
    result = mpiexec(2, "-c", EVERY_RANK_STOPS)
    assert "Pdb" not in succeeded(result)
    for rank in (0, 1):
        assert f"rank {rank}: passing over breakpoint() at <string>:5, since" in result.stderr
