"""In a process of its own, since a deadlock with the GIL would also stop the test's timeout."""

import sys

import pytest

from tests.support.launch import run, succeeded, write_script


@pytest.mark.any_mpi
def test_two_threads_can_look_for_a_parameters_node_with_and_without_the_gil(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from torch.autograd.graph import get_gradient_edge
        from mpirpc._parameters.versions import keep_versions
        from mpirpc.autograd._guard import Guard
        from mpirpc.rpc._grad.nodes import Send

        def side_by_side(first, second):
            with ThreadPoolExecutor() as pool:
                looping = pool.submit(lambda: [first() and None for _ in range(5000)])
                while not looping.done():
                    second()
                looping.result()

        versioned, plain = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1))
        keep_versions([versioned])
        node = get_gradient_edge(versioned).node  # which only Python holds, as in a backward pass
        side_by_side(lambda: get_gradient_edge(versioned), lambda: 2 * versioned)
        guard = Guard([plain])  # as an optimizer has
        side_by_side(lambda: 2 * plain, lambda: Send.apply(plain, 0))
        print("no deadlock")
    """
    job = run([sys.executable, write_script(tmp_path, source)], timeout=60)
    assert succeeded(job) == "no deadlock\n"
