"""What is sent is what arrives."""

import collections
import random
import warnings

import numpy as np
import pytest
import torch
import torch._dynamo  # jagged tensors import it, which two threads cannot safely do at once

import mpirpc
from tests.support.peers import echo, me, peer, size

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]

both_routes = pytest.mark.parametrize(
    "route",
    [
        pytest.param("inline"),
        pytest.param("in pieces", marks=pytest.mark.rpc_options(inline_bytes=0, piece_bytes=50)),
    ],
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def there_and_back(value):
    return mpirpc.rpc_sync(peer(), echo, (value,))


def assert_same(got, sent):
    assert type(got) is type(sent)
    assert (got.requires_grad, got.layout) == (sent.requires_grad, sent.layout)
    torch.testing.assert_close(got, sent, rtol=0, atol=0)


@both_routes
def test_every_dtype_arrives_intact(rpc, route):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex128} < dtypes
    raw = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some dtypes are experimental
        for dtype in sorted(dtypes, key=str):
            if not str(dtype).startswith("torch.q"):
                got = there_and_back(raw.view(dtype))
                assert got.dtype == dtype
                assert torch.equal(got.view(torch.uint8), raw), dtype


class Tagged(torch.Tensor):
    pass


@both_routes
def test_every_strided_layout_arrives_intact(rpc, route):
    image, waves = torch.randn(2, 3, 4, 5), torch.randn(3, 2, dtype=torch.complex64)
    last = image.contiguous(memory_format=torch.channels_last)
    for sent in (
        *(torch.tensor(3.5), torch.empty(0), torch.empty(2, 0, 3), image[:0], image[1, 2]),
        *(image.permute(3, 1, 0, 2), image[..., ::2], image[:, 1, :, 2], image.unfold(3, 2, 1)),
        *(last, last[1:], torch.ones(1).expand(4, 3), torch.randn(40, 40).diagonal()),
        *(waves.conj(), waves.conj().imag, waves.mH, waves.imag),
        *(image.clone().requires_grad_(), image.as_subclass(Tagged)),
        *(torch.nn.Parameter(image), torch.nn.Parameter(last, requires_grad=False)),
    ):
        assert_same(there_and_back(sent), sent)
    assert there_and_back(last).is_contiguous(memory_format=torch.channels_last)
    assert there_and_back(torch.empty(2, 3, device="meta")).shape == (2, 3)


@both_routes
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_quantized_and_nested_tensors_arrive_intact(rpc, route):
    dense = torch.randn(4, 6).relu()
    repeated = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,))
    for sent in (
        *(dense.to_sparse(), dense.to_sparse(1), repeated, torch.zeros(3).to_sparse()),
        *(dense.to_sparse_csr(), dense.to_sparse_csc()),
        *(dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))),
        dense.to_sparse().requires_grad_(),
        torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8)[1:, ::2],
        torch.quantize_per_channel(dense, torch.rand(4) + 0.1, torch.arange(4), 0, torch.qint8),
    ):
        assert_same(there_and_back(sent), sent)
    assert not there_and_back(repeated).is_coalesced()
    assert there_and_back(repeated.coalesce()).is_coalesced()
    rows = [dense[:1], dense[1:]]
    for layout in (torch.strided, torch.jagged):
        got = there_and_back(torch.nested.nested_tensor(rows, layout=layout))
        torch.testing.assert_close(list(got.unbind()), rows)


def test_a_tensor_without_memory_does_not_crash_its_sender(rpc):
    x = torch.ones(3, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert there_and_back(zeros).tolist() == [0, 0, 0]
    freed = torch.ones(3)
    views = [freed, freed[1:], freed[::2]]
    freed.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(rpc.SerializationError, match="storage freed"):
            there_and_back(view)


def test_attributes_and_modules_arrive(rpc):
    for sent in (
        torch.ones(2),
        torch.ones(2, requires_grad=True),
        torch.ones(2).as_subclass(Tagged),
    ):
        sent.label = "mine"
        assert there_and_back(sent).label == "mine"
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    got = there_and_back(model)
    assert got[1].weight is got[0].weight
    torch.testing.assert_close(got.state_dict(), model.state_dict())


@both_routes
def test_numpy_arrays_arrive_intact(rpc, route):
    table = np.arange(60.0).reshape(6, 10)
    records = np.array([(1, 2.5)], dtype=[("a", "i2"), ("b", ">f8")])
    others = (np.empty((0, 2)), np.array(3), np.array([None, "x"]), np.array(["2020"], "M8[D]"))
    for sent in (table, table.T, table[::2, 1:], records, *others):
        tensor, got, blob = there_and_back((torch.ones(30), sent, bytearray(b"abc")))
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable
        assert (tensor.tolist(), blob) == ([1] * 30, b"abc")


def test_a_small_view_leaves_its_storage_behind(rpc):
    big = torch.arange(1e6).reshape(1000, 1000)
    for views in ([big[5]], [big[:, 5]], [big[0], big[-1]], [big[:, 0], big[:, 1]]):
        before = rpc.stats()["bytes_sent"]
        got = there_and_back(views)
        assert rpc.stats()["bytes_sent"] - before < 100_000
        torch.testing.assert_close(got, views)
        assert all(view.untyped_storage().nbytes() == 4000 for view in got)


@both_routes
def test_tied_tensors_stay_tied(rpc, route):
    def views(base):
        rest = [base[1], base.t(), base[:, 2], base.detach(), base.view(torch.uint8)[0, 1:]]
        return [base, base, torch.nn.Parameter(base, requires_grad=False), *rest]

    base = torch.arange(12.0).reshape(3, 4)
    got = there_and_back(views(base))
    assert got[0] is got[1]
    got[0].add_(0.3)
    torch.testing.assert_close(got, views(base + 0.3), rtol=0, atol=0)
    left, right = there_and_back((base[:2], base[1:]))
    left.zero_()
    assert right.tolist() == [[0] * 4, [8, 9, 10, 11]]


def test_a_received_tensor_is_an_ordinary_one(rpc):
    for length in (4, 100_000):
        got = there_and_back(-torch.ones(length))
        assert got._base is None
        assert got.resize_(2 * length)[:length].sum() == -length
        weight = torch.ones(length, requires_grad=True)
        there_and_back(torch.ones(length)).mul_(weight).relu_().sum().backward()
        assert weight.grad.sum() == length
        assert there_and_back(torch.ones(length)).share_memory_().is_shared()
    sent = torch.ones(100_000)
    there_and_back(sent)
    assert sent.resize_(200_000).numel() == 200_000


def test_reused_memory_is_not_that_of_a_live_view(rpc):
    kept = [
        there_and_back(torch.full((50_000,), 1.0))[10:20],
        there_and_back(torch.full((50_000,), 2.0)).numpy()[10:20],
        there_and_back(np.full(50_000, 3.0, np.float32))[10:20],
    ]
    for _ in range(8):
        there_and_back(torch.zeros(50_000))
    assert [float(view.sum()) for view in kept] == [10, 20, 30]


def sums(*values):
    return [float(sum(value) if isinstance(value, list) else value.sum()) for value in values]


def test_rpc_async_and_remote_send_arguments_as_they_were(rpc):
    for call, finish in ((rpc.rpc_async, "wait"), (rpc.remote, "to_here")):
        small, large, array, plain = torch.ones(3), torch.ones(1 << 20), np.ones(1 << 19), [1]
        handle = call(peer(), sums, (small, large, array, plain))
        small[:] = large[:] = array[:] = plain[0] = 0
        assert getattr(handle, finish)() == [3, 1 << 20, 1 << 19, 1]


def test_the_copy_can_be_skipped(rpc):
    if me() == 0:
        large = torch.ones(1 << 20)
        assert rpc.rpc_async(1, sums, (large,), copy=False).wait() == [1 << 20]
        assert rpc.remote(1, sums, (large,), copy=False).to_here() == [1 << 20]
        assert rpc.rpc_async(1, sums, (torch.ones(1 << 20),), copy=False).wait() == [1 << 20]
        assert rpc.stats()["pooled_bytes"] == 0


def check_sizes(sizes):
    for count in sizes:
        sent = torch.randint(256, (count,), dtype=torch.uint8)
        assert torch.equal(there_and_back(sent), sent), count
        assert np.array_equal(there_and_back(sent.numpy()), sent.numpy()), count
        assert there_and_back(sent.numpy().tobytes()) == sent.numpy().tobytes(), count


def test_sizes_either_side_of_the_default_thresholds(rpc):
    inline = rpc.Options().inline_bytes
    check_sizes(
        at + step
        for at in (1, 4096, inline, 2 * inline, 4 * inline, 16 * inline)
        for step in (-1, 0, 1)
    )


@pytest.mark.rpc_options(inline_bytes=64, piece_bytes=256)
def test_every_size_across_small_thresholds(rpc):
    if me() == 0:
        check_sizes(at + step for at in (64, 256, 512) for step in (-1, 0, 1))
        beside = torch.arange(100)
        for count in range(1850, 2100):  # a whole message stops fitting its receive in here
            assert there_and_back(bytes(count)) == bytes(count)
            blob, tensor = there_and_back((bytes(count), beside))
            assert blob == bytes(count) and torch.equal(tensor, beside)
        many = [torch.full((20,), at) for at in range(300)]  # more than one message can announce
        torch.testing.assert_close(there_and_back(many), many)


def marks(tensor):
    return tensor.numel(), tensor.nonzero().flatten().tolist()


@pytest.mark.slow
def test_a_message_over_2_gib(rpc):
    # Only two ranks take part, so a larger job saves the time and sends less.
    count = (1 << 31 if size() == 2 else 1 << 20) + 8
    if me() == 0:
        sent = torch.from_numpy(np.zeros(count // 8, np.int64))  # pages that cost nothing yet
        places = sorted({0, count // 16 - 1, count // 16, count // 8 - 2, count // 8 - 1})
        sent[places] = -1
        assert rpc.rpc_sync(1, marks, (sent,)) == (count // 8, places)


def devices(value):
    return [str(tensor.device) for tensor in value]


def with_map(device_map):
    return pytest.mark.rpc_options(device_maps={"worker1": device_map})


@with_map({"cpu": "meta"})
def test_arguments_arrive_where_the_device_map_says(rpc):
    x = torch.ones(2, 2)
    sent = [x, x.t(), x.clone().requires_grad_(), torch.nn.Parameter(x), torch.ones(100_000)]
    assert rpc.rpc_sync(1, devices, (sent,)) == ["meta"] * 5
    assert rpc.remote(1, devices, (sent,)).to_here() == ["meta"] * 5
    assert rpc.rpc_all(devices, (sent,), workers=[0, 1]) == [["cpu"] * 5, ["meta"] * 5]
    assert rpc.rpc_sync(1, torch.ones, (2,)).tolist() == [1, 1]


@with_map({"meta": "cpu"})
def test_results_come_back_through_the_device_map_reversed(rpc):
    assert rpc.rpc_sync(1, torch.ones, (2,)).is_meta
    assert rpc.rpc_async(1, torch.ones, (2,)).wait().is_meta
    assert rpc.rpc_sync(0, torch.ones, (2,)).is_cpu
    if me() != 1:
        assert rpc.remote(1, torch.ones, (2,)).to_here().is_meta


@needs_cuda
def test_a_gpu_tensor_without_a_map_arrives_on_the_cpu(rpc):
    sent = torch.randn(3, 50_000, device="cuda")
    torch.testing.assert_close(there_and_back([sent, sent.t()]), [sent.cpu(), sent.t().cpu()])


@needs_cuda
@with_map({0: 0})
def test_a_gpu_tensor_and_its_gradient_follow_the_map(rpc):
    x = torch.randn(5, device="cuda:0", requires_grad=True)
    assert rpc.rpc_sync(1, devices, ([x, x.cpu()],)) == ["cuda:0", "cpu"]
    with rpc.autograd.context() as context:
        rpc.autograd.backward(context, [rpc.rpc_sync(1, torch.square, (x,)).sum()])
        torch.testing.assert_close(rpc.autograd.get_gradients(context)[x], 2 * x.detach())


class Handle:
    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        raise TypeError("only the pickler knows how")


class HandlePickler(mpirpc.Pickler):
    dispatch_table = {  # noqa: RUF012
        Handle: lambda handle: (Handle, (handle.number + 1,)),
        torch.Tensor: lambda t: (str, ("a scalar",)) if t.dim() == 0 else NotImplemented,
    }


@pytest.mark.rpc_options(pickler=HandlePickler())
def test_a_pickler_is_in_force_from_the_first_call(rpc):
    assert there_and_back(Handle(0)).number == 2
    assert rpc.rpc_sync(peer(), lambda handle: handle.number, (Handle(0),)) == 1
    assert there_and_back(torch.tensor(1)) == "a scalar"
    assert there_and_back(torch.ones(2)).tolist() == [1, 1]


def test_a_dtensor_is_refused_with_what_to_send(rpc):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from mpirpc import distributed  # noqa: F401

    torch.distributed.init_process_group("mpi")
    try:
        mesh = init_device_mesh("cpu", (len(rpc.workers()),))
        part = distribute_tensor(torch.arange(8.0), mesh, [Shard(0)])
        for value in (part, {"weight": torch.nn.Parameter(part)}):
            with pytest.raises(rpc.SerializationError, match=r"DTensor.*to_local.*full_tensor"):
                rpc.rpc_sync(peer(), len, (value,))
        assert rpc.rpc_sync(peer(), len, (part.full_tensor(),)) == 8
    finally:
        torch.distributed.destroy_process_group()


def arguments(*args):
    return args


def are_tied(first, second):
    first.add_(1)
    return first is second, second.tolist()


def test_plain_arguments_and_results_keep_their_types(rpc):
    plain = (None, True, 0, -(10**30), 1.5, -0.0, float("inf"), "", "é\udc80\0", "x" * 200_000)
    assert repr(rpc.rpc_sync(peer(), arguments, plain)) == repr(plain)
    for value in (*plain, (), [], ("float32", (1,), b"abcd"), ["os", "getpid"], (echo, (1,), None)):
        assert repr(there_and_back(value)) == repr(value)
    tensors = tuple(torch.full((30_000 * (at % 3) + 1, 1, 2), at).short() for at in range(7))
    for count in range(1, 7):
        torch.testing.assert_close(
            rpc.rpc_sync(peer(), arguments, (7, *tensors[1 : count + 1])),
            (7, *tensors[1 : count + 1]),
        )


@both_routes
def test_arguments_that_share_memory_arrive_tied(rpc, route):
    base, array = torch.zeros(3), np.zeros(3)
    assert rpc.rpc_sync(peer(), are_tied, (base, base)) == (True, [1, 1, 1])
    assert rpc.rpc_sync(peer(), are_tied, (base[:2], base[1:])) == (False, [1, 0])
    assert rpc.rpc_sync(peer(), are_tied, (base[:1], base[1:])) == (False, [0, 0])
    twins = torch.from_numpy(array), torch.from_numpy(array[1:])
    assert rpc.rpc_sync(peer(), are_tied, twins) == (False, [1, 1])
    empty = torch.empty(0)
    assert rpc.rpc_sync(peer(), are_tied, (empty, empty)) == (True, [])


def random_state(seed):
    """Every few seeds have the same dtypes and shapes, with other values."""
    form, values = random.Random(seed % 7), torch.Generator().manual_seed(seed)
    state = collections.OrderedDict()
    for at in range(form.randrange(8, 40)):
        shape = [form.choice((0, 1, 2, 5)) for _ in range(form.randrange(4))]
        shape = [50_000] if form.random() < 0.04 else shape
        dtype = form.choice((torch.float32, torch.bool, torch.bfloat16, torch.complex128))
        state[f"layer{at}"] = torch.randint(99, shape, generator=values).to(dtype)
    return state


@both_routes
def test_state_dicts_arrive_whole_when_their_layouts_repeat(rpc, route):
    for seed in range(21 if route == "inline" else 3):
        sent = random_state(seed)
        sent.version = seed
        got = there_and_back(sent)
        assert (type(got), got.version, [*got]) == (type(sent), seed, [*sent])
        for name, tensor in got.items():
            assert_same(tensor, sent[name])
            assert tensor.stride() == torch.empty(tensor.shape).stride() and tensor._base is None
            assert tensor.untyped_storage().nbytes() == tensor.nbytes


@both_routes
def test_a_long_container_may_hold_anything_beside_its_tensors(rpc, route):
    plain = [torch.full((3,), float(at)) for at in range(10)]
    labelled, square = torch.ones(2), torch.arange(4.0).reshape(2, 2)
    labelled.label = "mine"
    others = [torch.ones(2, requires_grad=True), torch.ones(2).to_sparse(), labelled]
    for rest in ([], others, [square, square.t()], [plain[3][1:]], [np.arange(9000.0), "text"]):
        sent = [*plain, plain[0], *rest]
        handle, got, again, last = there_and_back((rpc.RRef(5), sent, {"key": plain[1]}, square))
        assert got[10] is got[0] and again["key"] is got[1] and handle.to_here() == 5
        assert_same(last, square)
        for each, original in zip(got, sent, strict=True):
            if isinstance(original, torch.Tensor):
                assert_same(each, original)
                assert vars(each) == vars(original)
            else:
                np.testing.assert_array_equal(each, original)
    got = there_and_back([*plain, plain[3][1:]])
    got[3].zero_()
    assert got[-1].tolist() == [0, 0]
    plain.append(plain)
    got = there_and_back(plain)
    assert got[-1] is got
    plain[4].untyped_storage().resize_(0)
    with pytest.raises(rpc.SerializationError, match="storage freed"):
        there_and_back(plain)


@both_routes
def test_a_familiar_layout_hides_no_change_to_one_tensor(rpc, route):
    def tensors():
        return [torch.randn(2, 2, dtype=torch.complex64) for _ in range(9)]

    labelled, freed = tensors()[0], torch.ones(3, 2, dtype=torch.complex64)
    labelled.label, view = "mine", freed[1:]
    freed.untyped_storage().resize_(0)
    changes = [torch.Tensor.conj, torch.Tensor.t, torch.Tensor.requires_grad_, torch.Tensor.flatten]
    changes += [torch.Tensor.to_sparse, lambda it: it.view(torch.int64), lambda _: labelled]
    for change in changes:
        for _ in range(3):
            torch.testing.assert_close(there_and_back(sent := tensors()), sent)
        sent[5] = change(sent[5])
        got = there_and_back(sent)
        assert_same(got[5], sent[5])
        assert vars(got[5]) == vars(sent[5])
    got = there_and_back([*sent[:5], sent[0].detach(), *sent[6:]])
    assert got[0].data_ptr() == got[5].data_ptr()
    with pytest.raises(rpc.SerializationError, match="storage freed"):
        there_and_back([*tensors()[1:], view])


def make_scale(factor):
    def scale(value):
        return factor * value

    class Scaled(int):
        def __new__(cls, value):
            return factor * value

    return scale, Scaled


def test_a_closure_goes_by_value_although_a_global_has_its_name(rpc, monkeypatch):
    for made in make_scale(me() + 2):
        monkeypatch.setitem(globals(), made.__name__, made)
        assert rpc.rpc_sync(peer(), made, (5,)) == 5 * (me() + 2)


def replaceable():
    return "first"


def rename(name):
    globals()["replaceable"] = globals()[name]


def second():
    return "second"


first = replaceable


def test_a_function_is_looked_up_anew_at_each_call(rpc):
    if me() == 0:
        try:
            assert rpc.rpc_sync(1, first) == "first"
            rpc.rpc_sync(1, rename, ("second",))
            assert rpc.rpc_sync(1, first) == "second"
            rename("second")
            assert rpc.rpc_sync(1, first) == "first"  # its name leads elsewhere, so its code goes
        finally:
            rpc.rpc_all(rename, ("first",))
