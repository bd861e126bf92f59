import pytest
import torch.distributed as dist

from mpirpc.cli.bench import collectives

pytestmark = pytest.mark.mpi


def test_the_benchmark_times_us_and_gloo_and_leaves_no_group():
    rows = collectives.run(quick=True)
    assert {"barrier", "all_reduce, 4 B", "all_reduce, 1 MiB"} <= {row.work for row in rows}
    assert all(row.seconds["mpirpc"] > 0 and row.seconds["gloo"] > 0 for row in rows)
    assert not dist.is_initialized()
