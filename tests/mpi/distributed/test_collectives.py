import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from mpirpc._memory import views
from mpirpc._mpi.transfer import collectives, rounds
from tests.support.data import direct_and_relayed, on_devices, same, strided, values

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.near_mpi,
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


@on_devices
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "async_op"),
    [
        ((3, 5), torch.float32, torch.clone, False),
        ((3, 5), torch.bfloat16, strided, True),
        ((2, 3), torch.complex64, strided, False),
        ((19,), torch.bool, torch.clone, True),
        ((), torch.int64, torch.clone, False),
        ((0, 2), torch.float32, torch.clone, False),
    ],
)
@direct_and_relayed
def test_every_collective(rank, size, shape, dtype, layout, async_op, large, device, monkeypatch):
    if large:
        monkeypatch.setattr(rounds, "HOST_AWARE_BYTES", 16)
        monkeypatch.setattr(collectives, "SMALL_BYTES", 4)
        monkeypatch.setattr(views, "PIECE_BYTES", 16)
        monkeypatch.setattr(collectives, "TREE_BYTES", 20)
        monkeypatch.setattr(collectives, "_TREE_RANKS", 2)
        monkeypatch.setattr(collectives, "PIECE_BYTES", 16)
    table = values(1, (size, size, *shape), dtype)  # by sender, then by receiver
    root = size - 1

    def put(tensor):
        return layout(tensor.to(device))

    def blank(*outer):
        return put(values(2, (*outer, *shape), dtype))

    def call(collective, *arguments, **named):
        work = collective(*arguments, **named, async_op=async_op)
        assert work.wait() if async_op else work is None

    one = put(table[rank, 0])
    call(dist.broadcast, one, root)
    same(one, table[root, 0])

    one = put(table[rank, 0])
    call(dist.all_reduce, one)
    same(one, table[:, 0].sum(0).to(dtype))

    many = [blank() for _ in range(size)]
    call(dist.all_gather, many, put(table[rank, 0]))
    same(torch.stack(many), table[:, 0])

    joined = blank(size)
    call(dist.all_gather_into_tensor, joined, put(table[rank, 1]))
    same(joined, table[:, 1])

    many = [blank() for _ in range(size)] if rank == root else None
    call(dist.gather, put(table[rank, 0]), many, root)
    if rank == root:
        same(torch.stack(many), table[:, 0])

    call(dist.scatter, one, [put(each) for each in table[root]] if rank == root else None, root)
    same(one, table[root, rank])

    call(dist.reduce_scatter, one, [put(each) for each in table[rank]])
    same(one, table[:, rank].sum(0).to(dtype))

    many = [blank() for _ in range(size)]
    call(dist.all_to_all, many, [put(each) for each in table[rank]])
    same(torch.stack(many), table[:, rank])

    call(dist.all_to_all_single, joined, put(table[rank]))
    same(joined, table[:, rank])

    call(dist.barrier)


@direct_and_relayed
def test_uneven_all_gather(rank, size):
    outputs = [torch.empty(each, 2) for each in range(size)]
    dist.all_gather(outputs, values(rank, (rank, 2)))
    for each, output in enumerate(outputs):
        same(output, values(each, (each, 2)))


@direct_and_relayed
def test_uneven_gather_and_scatter(rank, size):
    blocks = [values(each, ((0, 50_000, 3)[each % 3],)) for each in range(size)]
    for root in range(size):
        outputs = [torch.empty_like(each) for each in blocks] if rank == root else None
        dist.gather(blocks[rank], outputs, root)
        dist.scatter(mine := torch.empty_like(blocks[rank]), outputs, root)
        same(mine, blocks[rank])
        if rank == root:
            same(torch.cat(outputs), torch.cat(blocks))


@direct_and_relayed
def test_uneven_all_to_all(rank, size):
    def block(sender, receiver):
        return values(sender * size + receiver, ((2 * sender + receiver) % 3, 4))

    sent = [block(rank, each) for each in range(size)]
    expected = [block(each, rank) for each in range(size)]
    output = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(output, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    same(output, torch.cat(expected))
    outputs = [torch.empty_like(each) for each in expected]
    dist.all_to_all(outputs, sent)
    same(torch.cat(outputs), torch.cat(expected))


@pytest.mark.parametrize("length", [3, 20_000])
@direct_and_relayed
def test_an_input_may_lie_inside_the_output(rank, size, length):
    table = values(0, (size, size, length))
    for places in (range(size), [0] * size):
        joined = table[rank].clone()
        dist.all_gather_into_tensor(joined, joined[places[rank]])
        same(joined, table[range(size), places])
    joined = table[rank].clone()
    dist.all_to_all_single(joined, joined)
    same(joined, table[:, rank])
    joined = table[rank].clone()
    dist.all_to_all(list(joined), list(joined))
    same(joined, table[:, rank])


def test_coalesced_forms(rank, size):
    shapes = [(2,), (3, 4), (0,)]
    inputs = [[values(each, shape) for shape in shapes] for each in range(size)]
    tensors = [each.clone() for each in inputs[rank]]
    dist.all_reduce_coalesced(tensors, async_op=True).wait()
    by_rank = [[torch.empty(shape) for shape in shapes] for _ in range(size)]
    dist.all_gather_coalesced(by_rank, inputs[rank])
    torch.testing.assert_close(tensors, [sum(column) for column in zip(*inputs, strict=True)])
    torch.testing.assert_close(by_rank, inputs)

    for device in (None, torch.device("cpu")):
        joined = [torch.empty(size, *shape) for shape in shapes]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for output, tensor in zip(joined, inputs[rank], strict=True):
                dist.all_gather_into_tensor(output, tensor)
        manager.wait()
        with dist._coalescing_manager(device=device):
            for output, tensor in zip(tensors, joined, strict=True):
                dist.reduce_scatter_tensor(output, tensor)
        torch.testing.assert_close(tensors, [size * each for each in inputs[rank]])


@direct_and_relayed
def test_object_forms(rank, size):
    objects = [{"rank": each, "text": "x" * 50_000 * each} for each in range(size)]
    received = [None] * size
    dist.all_gather_object(received, objects[rank])
    assert received == objects
    received = [None] * size if rank == 1 else None
    dist.gather_object(objects[rank], received, dst=1)
    assert received == (objects if rank == 1 else None)
    received = [objects[rank], None]
    dist.broadcast_object_list(received, src=1)
    assert received == [objects[1], None]
    received = [None]
    dist.scatter_object_list(received, objects if rank == 0 else None)
    assert received == [objects[rank]]
    if rank == 0:
        dist.send_object_list(objects, 1)
    elif rank == 1:
        received = [None] * size
        assert dist.recv_object_list(received, 0) == 0
        assert received == objects


def test_functional_collectives_and_their_results_as_inputs(rank, size):
    table, world = values(0, (size, size)), dist.group.WORLD
    pending = functional.all_reduce(table[rank], "sum", world)
    dist.all_reduce(pending)  # a wrapper, with no memory of its own
    same(pending + 0, size * table.sum(0))
    same(functional.all_gather_tensor(table[rank], 0, world) + 0, table.flatten())
    same(functional.reduce_scatter_tensor(table[rank], "max", 0, world) + 0, table.amax(0)[[rank]])
    same(functional.all_to_all_single(table[rank], None, None, world) + 0, table[:, rank])


def test_the_short_forms_of_a_groups_methods(rank, size):
    group, tensor = dist.group.WORLD, torch.tensor([float(rank)])
    group.allreduce(tensor, dist.ReduceOp.MAX).wait()
    assert tensor == size - 1
    group.reduce(tensor, root=1, op=dist.ReduceOp.SUM).wait()
    group.broadcast(tensor, 1).wait()
    outputs = [torch.empty(1) for _ in range(size)]
    group.allgather(outputs, tensor).wait()
    assert outputs == [size * (size - 1)] * size


def test_tensors_in_unusual_states(rank, size):
    parameter = torch.nn.Parameter(torch.ones(4, 2).T)
    loss = (parameter**2).sum()
    dist.all_reduce(parameter, async_op=True).wait()
    loss.backward()  # autograd sees no change in place, as with gloo
    same(parameter.detach(), torch.full((2, 4), float(size)))

    with torch.inference_mode():
        tensor = torch.ones(4, 2).T
        dist.all_reduce(tensor, async_op=True).wait()
    same(tensor, torch.full((2, 4), float(size)))

    conjugate = torch.tensor([1 + 2j]).conj()
    dist.reduce(conjugate, 0)
    assert conjugate.item() == (size if rank == 0 else 1) * (1 - 2j)

    tensor = torch.ones(4)
    dist.all_reduce(tensor)
    assert tensor.untyped_storage().resizable()  # FSDP2 needs that


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: dist.all_reduce(t, dist.ReduceOp.BAND), "ReduceOp.BAND with torch.float32"),
        (lambda t: dist.broadcast(t, 99), "invalid root rank 99"),
        (lambda t: dist.all_gather([t], t), "one per rank, not 1"),
        (lambda t: dist.all_gather_into_tensor(t, t), "times the size"),
        (lambda t: dist.reduce_scatter_tensor(t, t.double()), "both torch.float64 and"),
        (lambda t: dist.all_to_all_single(t, t), "cannot split 13 rows"),
        (lambda t: dist.broadcast(t.to_sparse(), 0), "takes dense tensors"),
        (lambda t: dist.all_reduce(t.to_sparse(), dist.ReduceOp.MAX), "SUM or AVG"),
        (lambda t: dist.all_reduce(t.to("meta")), "no meta"),
        (lambda t: (t.untyped_storage().resize_(0), dist.all_reduce(t)), "has been freed"),
        (lambda t: dist.all_reduce((t[5:], t.untyped_storage().resize_(0))[0]), "has been freed"),
        (lambda t: dist.isend(t, 99), "no rank 99"),
        (lambda t: dist.isend(t, 0, tag=-1), "tags go from 0"),
    ],
)
def test_bad_arguments_are_refused_and_the_group_lives_on(size, call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(13))
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor == size


def test_a_result_that_cannot_be_stored_leaves_the_group_usable(size):
    with pytest.raises(RuntimeError, match="cannot store its result.*clone"):
        dist.all_reduce(torch.ones(1).expand(3))
    dist.barrier()


@pytest.mark.parametrize("async_op", [False, True])
def test_operations_show_in_the_profiler(rank, async_op):
    with torch.profiler.profile(record_shapes=True) as profiler:
        work = dist.all_reduce(torch.ones(2, 3), async_op=async_op)
        if async_op:
            work.wait()
        torch.ones(1)
    events = profiler.events()
    (event,) = (each for each in events if each.name == "mpi:all_reduce")
    assert event.input_shapes == [[2, 3]]
    after = [each for each in events if each.name == "aten::ones"][-1]
    assert event.time_range.start < event.time_range.end <= after.time_range.start
