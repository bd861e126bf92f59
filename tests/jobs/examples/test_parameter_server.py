import pytest

from tests.support.launch import ROOT, mpiexec, succeeded

pytestmark = pytest.mark.any_mpi


def test_two_trainers_match_one_process():
    output = succeeded(mpiexec(3, ROOT / "examples" / "parameter_server.py"))
    assert "2 trainer(s) match one process, with a table on 2 server(s)" in output
