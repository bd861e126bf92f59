"""If one of these fails, torch has changed a private name that RPC relies on."""

import pytest
import torch

from mpirpc._memory import kinds
from mpirpc._memory._torch_private import base_of, storage_users, tensor_users
from mpirpc.rpc import _torch_private
from mpirpc.rpc._grad import nodes
from mpirpc.rpc._torch_private import empty_on_cpu


def test_a_storage_counts_its_tensors():
    storage = torch.UntypedStorage(8)
    alone = storage_users(storage)
    tensor = torch.empty(0).set_(storage)
    view = tensor[1:]
    assert storage_users(storage) == alone + 2
    del tensor, view
    assert storage_users(storage) == alone


def test_the_quick_allocation_gives_an_ordinary_tensor_whatever_the_default_device():
    with torch.device("meta"):
        tensor = empty_on_cpu((2, 3), (3, 1), torch.int16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (3, 1), torch.int16)
    assert tensor.is_cpu and tensor.untyped_storage().nbytes() == 12
    assert tensor.resize_(100).fill_(1).sum() == 100 and not tensor.is_inference()
    assert empty_on_cpu((), (), torch.bool).shape == ()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        empty_on_cpu((1 << 60,), (1,), torch.uint8)


def test_every_kind_of_future_has_one_base():
    future = torch.futures.Future()
    for each in (future, future.then(id), torch.futures.collect_all([future])):
        assert isinstance(each, _torch_private.AnyFuture)


def test_a_future_can_raise_a_fresh_error_for_each_wait():
    def throw(key):
        raise KeyError(key)

    future, errors = torch.futures.Future(), []
    _torch_private.fail_with(future, throw, "key")
    for read in (future.wait, future.value):
        with pytest.raises(KeyError, match="key") as caught:
            read()
        errors.append(caught.value)
    assert errors[0] is not errors[1]


def test_the_parts_of_an_uncoalesced_tensor_can_be_read():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch_private.coo_parts(sparse)] == [[[1, 1]], [2, 3]]


def test_zeros_that_have_no_memory_are_told_apart():
    x = torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert _torch_private.is_symbolic_zero(gradient) == (gradient.data_ptr() == 0)
    assert not _torch_private.is_symbolic_zero(torch.zeros(2))


def test_shared_memory_can_be_opened_by_name():
    tensor = torch.zeros(2)
    name = _torch_private.shared_name(tensor.untyped_storage())
    torch.empty(0).set_(_torch_private.open_shared(name)).fill_(7)
    assert tensor.tolist() == [7, 7]


def test_profiling_is_noticed():
    assert not _torch_private.is_profiling()
    with torch.autograd.profiler.profile():
        assert _torch_private.is_profiling()


def test_a_custom_functions_node_is_its_context():
    result = 2 * nodes.linked(torch.ones(2), 3, 4, None)
    node = result.grad_fn.next_functions[0][0]
    assert isinstance(node, torch.autograd.function.FunctionCtx)
    assert nodes.origin_of(node) == (3, 4)
    assert nodes.origin_of(result.grad_fn) is None


def test_a_custom_function_works_without_its_wrapper():
    x = torch.ones(2, requires_grad=True)
    end = _torch_private.direct_apply(nodes.Send)(x, 7)
    assert end.grad_fn.send_id == 7
    assert end.grad_fn.next_functions[0][0].variable is x


def test_a_dispatch_mode_is_shown_operators_with_their_arguments():
    shown = []

    class Mode(_torch_private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            shown.append(_torch_private.argument_defaults(op))
            return op(*args, **kwargs)

    x = torch.ones(1)
    with Mode():
        assert torch.equal(x, x)
    torch.neg(x)
    assert shown == [{"self": None, "other": None}]


def test_a_threads_modes_can_be_read_and_set():
    assert not (_torch_private.is_any_autocast_enabled() or _torch_private.function_modes())
    with torch.autocast("cpu"), torch.device("meta"):
        assert _torch_private.is_any_autocast_enabled()
        modes = _torch_private.function_modes()
        _torch_private.set_function_modes(())
        assert torch.empty(0).is_cpu
        _torch_private.set_function_modes(modes)
        assert torch.empty(0).is_meta
    with _torch_private.InferenceGuard(True):
        assert torch.is_inference_mode_enabled()
        torch.set_autocast_enabled("cpu", True)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_wait_all_collects_through_a_name_that_can_be_replaced(monkeypatch):
    monkeypatch.setattr(torch._C, "_collect_all", torch._C._collect_all)
    future, seen = torch.futures.Future(), []
    future.set_result(1)
    _torch_private.before_wait_all(seen.append)
    torch.futures.collect_all([future])
    assert torch.futures.wait_all([future]) == [1] and seen == [[future]]


def test_a_thread_knows_whether_it_is_in_a_backward_pass():
    x, seen = torch.ones((), requires_grad=True), [_torch_private.backward_task()]
    x.register_hook(lambda _: seen.append(_torch_private.backward_task()))
    x.backward()
    assert seen[0] == -1 and seen[1] >= 0


def test_dispatch_keys_tell_plain_tensors_and_those_that_count_writes():
    plain = torch.ones(2, dtype=torch.cfloat)
    with torch.inference_mode():
        inference = torch.ones(2)
    assert kinds.are_plain([plain, inference, plain.real, torch.nn.Parameter(plain)])
    for other in (plain.conj(), plain.conj().imag, plain.to_sparse(), plain.to("meta")):
        assert not kinds.are_plain([other])
    assert [*map(id, kinds.counting_writes([inference, plain]))] == [id(plain)]
    assert kinds.count_of_writes(plain) + 1 == kinds.count_of_writes(plain.neg_())


def test_the_keys_in_a_tensors_memory_are_those_that_torch_reports():
    plain = torch.ones(2, 2, dtype=torch.cfloat)
    with torch.inference_mode():
        inference = torch.ones(2)
    views = [plain.conj(), plain.conj().imag, plain.T]
    others = [plain.to_sparse(), plain.to("meta"), torch.nn.Parameter(plain)]
    for tensor in (plain, inference, torch.ones(1, requires_grad=True), *views, *others):
        assert kinds.dispatch_keys(tensor) == torch._C._dispatch_keys(tensor).raw_repr()


def test_a_tensor_counts_its_views():
    base = torch.ones(2)
    view = base[1:]
    assert base_of(view) is base and base_of(base) is None
    assert (tensor_users(base), tensor_users(view)) == (2, 1)


def test_a_modules_state_is_in_its_tables():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    tables = [vars(it)[name] for it in module.modules() for name in _torch_private.MODULE_TABLES]
    assert sum(map(len, tables)) == len(module.state_dict()) + 1


def test_no_subclass_sees_what_runs_without_subclasses():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    tensor = torch.ones(2).as_subclass(Refusing)
    with _torch_private.without_subclasses():
        assert tensor.untyped_storage().nbytes() == 8


def test_a_node_can_tell_what_its_backward_pass_wants():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            return sum(tensors)

        @staticmethod
        def backward(ctx, gradient):
            wanted = [_torch_private.wants_leaf(node) for node, _ in ctx.next_functions]
            seen.append((_torch_private.is_full_pass(), _torch_private.keeps_graph(), wanted))
            return gradient, gradient

    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    x.register_hook(lambda _: seen.append(_torch_private.accumulates(x)))
    loss = Probe.apply(x, y)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert seen == [(False, True, [True, False]), False, (True, False, [True, True]), True]


def test_which_operators_only_view_and_which_arguments_they_write():
    aten, first, second = torch.ops.aten, torch.ones(1), torch.ones(1)
    assert _torch_private.is_pure_view(aten.slice.Tensor)
    assert not any(map(_torch_private.is_pure_view, (aten.reshape.default, aten.add_.Tensor)))
    assert _torch_private.written_arguments(aten.add_.Tensor, (first, second), {})[0] is first
    assert _torch_private.written_arguments(aten.neg.out, (first,), {"out": second})[0] is second
    assert _torch_private.written_arguments(aten.add.Tensor, (first, second), {}) == []


def test_an_unsafe_view_has_its_own_count_of_writes():
    base = torch.zeros(2)
    _torch_private.UNSAFE_VIEW(base, [2]).add_(1)
    assert base.tolist() == [1, 1] and kinds.count_of_writes(base) == 0


class _Passing(_torch_private.FunctionMode):
    @_torch_private.never_compiled
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_a_function_mode_of_ours_outlasts_a_change_of_modes():
    with _Passing():
        assert _torch_private.function_modes() == ()
        _torch_private.set_function_modes(())
        assert _torch_private.count_function_modes() == 1
    assert _torch_private.count_function_modes() == 0


def test_compiled_code_runs_eagerly_inside_such_a_mode():
    graphs = []
    compiled = torch.compile(
        lambda it: it + 1, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    _torch_private.run_compiled_code_eagerly()
    with _Passing():
        assert compiled(torch.ones(1)) == 2 and not graphs
    assert compiled(torch.ones(1)) == 2 and len(graphs) == 1
