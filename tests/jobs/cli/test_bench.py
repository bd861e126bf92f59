import json
import sys

import pytest

from tests.support.launch import run, succeeded

pytestmark = pytest.mark.any_mpi


def test_bench_starts_its_own_ranks_and_compares_with_bare_mpi(tmp_path):
    command = [sys.executable, "-m", "mpirpc", "bench", "rpc", "--quick", "--json", "figures.json"]
    output = succeeded(run(command, cwd=tmp_path))
    rows = json.loads((tmp_path / "figures.json").read_text())["rpc"]
    assert rows[0]["work"] == "empty rpc_sync"
    assert rows[0]["seconds"].keys() == {"mpirpc", "bare MPI"}
    assert all(row["work"] in output and row["seconds"]["mpirpc"] > 0 for row in rows)


@pytest.mark.parametrize("text", ["print('a week of work')", '{"lr": 0.1}', "[1]"])
def test_figures_replace_no_other_file(tmp_path, text):
    (tmp_path / "mine").write_text(text)
    job = run([sys.executable, "-m", "mpirpc", "bench", "--json", "mine"], cwd=tmp_path)
    assert job.returncode == 2 and "mine exists" in job.stderr
    assert (tmp_path / "mine").read_text() == text
