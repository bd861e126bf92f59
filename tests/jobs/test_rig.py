"""What other jobs have left on this machine does not fail these tests."""

from mpirpc._process import launcher
from tests.support.launch import run, succeeded

LEAVE_A_FOLDER = """
    mkdir "$TMPDIR/ompi.$$"
    host=$(uname -n)
    for name in "" ".$$"; do echo stale >"$TMPDIR/ompi.$$/pmix.${host%%.*}.tool$name"; done
    exec "$@"
"""


def test_a_job_starts_beside_the_folder_of_a_killed_launcher_with_the_same_id(tmp_path):
    command = ["sh", "-ec", LEAVE_A_FOLDER, "sh", *launcher.command(1), "-c", "print('ran')"]
    assert succeeded(run(command, env={"TMPDIR": str(tmp_path)})) == "ran\n"
