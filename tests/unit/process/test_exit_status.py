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
        ("main()\ntry: exec('sys.exit(10)')\nexcept SystemExit: pass", 0),
        ("main()\ntry: sys.exit(11)\nfinally: sys.exit(0)", 0),
        ("thread = threading.Thread(target=main); thread.start(); thread.join(); sys.exit(12)", 12),
    ],
)
def test_the_status_is_known_to_exit_handlers(program, status):
    result = subprocess.run([sys.executable, "-c", OPENING + program], capture_output=True)
    assert (result.returncode, int(result.stdout)) == (status, status)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("arguments", [["program.py"], ["-m", "program"], ["-"]])
def test_it_is_known_however_the_program_was_started(tmp_path, arguments):
    source = OPENING + "sys.exit(main(3))"
    (tmp_path / "program.py").write_text(source)
    result = python(*arguments, cwd=tmp_path, input=source)
    assert (result.returncode, result.stdout, result.stderr) == (3, "3\n", "")


needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="no sys.monitoring")


@needs_monitoring
def test_an_exit_handler_that_exits_changes_nothing():
    result = python("-c", OPENING + "main(); atexit.register(lambda: sys.exit(3))")
    assert (result.returncode, result.stdout) == (0, "0\n")


@needs_monitoring
def test_no_builtin_is_rewritten():
    program = "main(); print(type(vars(SystemExit)['code']).__name__, sys.exit.__self__ is sys)"
    assert python("-c", OPENING + program).stdout == "member_descriptor True\n0\n"


@needs_monitoring
@pytest.mark.parametrize(("taken", "known"), [([3, 4], 7), ([3, 4, 5], 0)])
def test_other_tools_keep_their_ids(taken, known):
    program = f"for tool in {taken}: sys.monitoring.use_tool_id(tool, 'other')\nsys.exit(main(7))"
    result = python("-c", OPENING + program)
    assert (result.returncode, int(result.stdout)) == (7, known)
    assert ("Free one of the ids" in result.stderr) == (not known)
