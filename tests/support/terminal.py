"""Runs a command on a real terminal, and types into it."""

import contextlib

import pexpect

from mpirpc._process import launcher


@contextlib.contextmanager
def on_terminal(command, env=None, cwd=None):
    """The command must end well once the block has."""
    program, *arguments = map(str, command)
    environment = {"OMP_NUM_THREADS": "1", **launcher.environment(), "TERM": "xterm", **(env or {})}
    options = {"env": environment, "cwd": cwd, "encoding": "utf-8", "timeout": 60}
    with pexpect.spawn(program, arguments, **options) as terminal:
        yield terminal
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0, terminal.before


def answer_prompts(terminal, count):
    """Look at `secret` at so many of pdb's prompts. Gives its value by rank."""
    seen = {}
    for _ in range(count):
        terminal.expect(r"\(Pdb rank (\d+)\) ")
        rank = int(terminal.match[1])
        terminal.sendline("p f'<{secret}>'")
        terminal.expect(rf"'<(\d+)>'\s+\(Pdb rank {rank}\) ")
        seen[rank] = int(terminal.match[1])
        terminal.sendline("continue")
    return seen


EVERY_RANK_STOPS = """if True:
    from mpirpc._mpi.teams.create import open_team

    def step(secret):
        breakpoint()
        team.barrier("x")

    team = open_team("test", timeout=90)
    step(team.rank * 11)
    team.close()
"""
