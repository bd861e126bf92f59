"""What we predict at exit is the status that Python then exits with, on this version of Python."""

import subprocess
import sys

import pytest

OPENING = """
import atexit, pickle, sys, threading
from sys import exit as imported_early
from mpirpc._process import exit_status

def main(result=None):
    exit_status.observe()
    atexit.register(lambda: print(exit_status.current()))
    assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
    return result
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("main()", 0),
        ("sys.exit(main())", 0),
        ("sys.exit(main(3))", 3),
        ("sys.exit(main(-1))", 255),
        ("sys.exit(main('a message'))", 1),
        ("imported_early(main(4))", 4),
        ("raise SystemExit(main(5))", 5),
        ("main(); exit(6)", 6),
        ("main(); import argparse; argparse.ArgumentParser().error('bad')", 2),
        ("main(); 1 / 0", 1),
        ("main()\ntry: sys.exit(7)\nexcept SystemExit as error: assert error.code == 7", 0),
        ("main()\ntry: sys.exit(7)\nexcept SystemExit as error: error.code = 8; raise", 8),
        ("main(); threading.Thread(target=sys.exit, args=[9]).start()", 0),
        ("main(); import code; code.InteractiveInterpreter().runsource('1 / 0')", 0),
    ],
)
def test_the_status_is_known_to_exit_handlers(program, status):
    result = subprocess.run([sys.executable, "-c", OPENING + program], capture_output=True)
    assert (result.returncode, int(result.stdout)) == (status, status)
