"""In a process of its own, since a deadlock with the GIL would also stop the test's timeout."""

import sys

import pytest

from tests.support.launch import run, succeeded, write_script


@pytest.mark.any_mpi
def test_one_thread_finds_a_parameters_node_while_another_uses_it(tmp_path):
    source = """
        import threading
        import torch
        from torch.autograd.graph import get_gradient_edge
        from mpirpc._parameters.versions import keep_versions

        weight = torch.nn.Parameter(torch.ones(1))
        keep_versions([weight])
        node = get_gradient_edge(weight).node  # which only Python holds, as after a backward pass

        def find():
            for _ in range(5000):
                assert get_gradient_edge(weight).node is node

        thread = threading.Thread(target=find)
        thread.start()
        while thread.is_alive():
            assert (2 * weight).item() == 2
    """
    job = run([sys.executable, write_script(tmp_path, source)], timeout=60)
    succeeded(job)
    assert "AssertionError" not in job.stderr
