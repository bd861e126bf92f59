"""`mpirpc run` refuses a bad command line before it starts anything."""

import pytest

from mpirpc.cli import run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-n", "2", "-m"], "name a script"),
        (["-n", "2", "no_such_script.py"], "there is no file 'no_such_script.py'"),
        (["-n", "0", __file__], "from 1 up"),
    ],
)
def test_a_bad_command_line_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        run.main(arguments)
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_a_rank_does_not_start_a_launcher_of_its_own(monkeypatch, capsys):
    monkeypatch.setenv("PMI_RANK", "0")
    with pytest.raises(SystemExit):
        run.main(["-n", "2", __file__])
    assert "give -n to only one of the two" in capsys.readouterr().err


def test_a_launcher_that_cannot_start_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("MPIEXEC", str(tmp_path / "mpiexec"))
    assert run.main(["-n", "2", __file__]) == 1
    assert f"cannot start {tmp_path / 'mpiexec'}" in capsys.readouterr().err
