"""These fail when torch changes a private name that mpirpc/distributed/_torch_private.py uses."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from mpirpc.distributed import _torch_private


def test_torch_makes_an_mpi_group_as_we_expect():
    helper = inspect.unwrap(c10d._new_process_group_helper)
    wanted = {"group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"}
    assert wanted | {"timeout"} <= set(inspect.signature(helper).parameters)
    maker = getattr(c10d, "_create_mpi_process_group", helper)  # its own function from 2.14 on
    assert {"ProcessGroupMPI", "create"} <= set(maker.__code__.co_names)
    assert "_MPI_AVAILABLE" in c10d.is_mpi_available.__code__.co_names
    init = inspect.unwrap(c10d.init_process_group).__code__
    assert "_new_process_group_helper" in init.co_names
    assert {"init_method", "rank", "world_size"} <= set(init.co_varnames)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(_torch_private.PythonGroup, dist.ProcessGroup), (_torch_private.PythonWork, dist.Work)],
)
def test_the_private_methods_that_we_override_exist(ours, theirs):
    private = {name for name in vars(ours) if name[0] == "_" and name[1] != "_"}
    assert private - set(dir(theirs)) <= {"_name", "_description"}


def test_a_profiler_range_records_shapes():
    assert not _torch_private.is_profiling()
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        assert _torch_private.is_profiling()
        _torch_private.start_profiler_range("range", [torch.ones(2, 3)])()
    shapes = [event.input_shapes for event in profiler.function_events if event.name == "range"]
    assert shapes == [[[2, 3]]]


def test_the_compiler_leaves_our_methods_alone():
    class Work(_torch_private.PythonWork):
        def wait(self):
            return inner()

    def inner():
        return torch.compiler.is_dynamo_compiling()

    work = Work()
    assert torch.compile(lambda x: (x + 1, work.wait()), backend="eager")(torch.ones(1))[1] is False


def test_the_factor_of_a_premultiplied_sum():
    assert _torch_private.scale_of(dist._make_nccl_premul_sum(0.25)) == 0.25


def test_torch_makes_a_mixed_group_and_starts_a_batch_as_we_expect():
    assert "pg" in inspect.unwrap(c10d._new_process_group_helper).__code__.co_varnames
    init = inspect.unwrap(c10d.init_process_group).__code__
    assert "rendezvous" in init.co_names and "backend" in init.co_varnames
    assert "_check_p2p_op_list" in inspect.unwrap(c10d.batch_isend_irecv).__code__.co_names
    assert isinstance(c10d._world.pg_map, dict) and isinstance(c10d._world.group_count, int)


def test_init_process_group_ends_with_the_question_that_we_wrap():
    names = inspect.unwrap(c10d.init_process_group).__code__.co_names
    assert names.index("_is_barrier_after_init") > names.index("_update_default_pg")


def test_a_new_group_takes_its_name_from_the_function_that_we_replace():
    assert "_process_group_name" in c10d._new_group_with_tag.__code__.co_names
    count = c10d._world.group_count
    with _torch_private.naming_groups("ours"):
        assert c10d._process_group_name([0], use_hashed_name=True) == "ours"
    assert c10d._world.group_count == count
