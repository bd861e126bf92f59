"""The values that a handler sees when it goes round a collective.

Rank 0 records a collective that rank 1 never joins, and that holds no stream. On the simulated GPU,
a detour then runs none of the work that was queued after it, so a handler that should have left its
detour reads a wrong value. Each test also checks whether the handler has left it.
"""

import asyncio
import gc
import queue
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

import mpirpc
from mpirpc._memory.gpu import collectives, notes, streams
from mpirpc.rpc._calls import nccl_detour, nccl_order
from tests.support import gpus
from tests.support.gpus import GPU, SIZES, SMALL, holds, late, leads, needs, numbers, on
from tests.support.peers import eventually

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.rpc_options(device_maps=gpus.MAPS),
    pytest.mark.usefixtures("rpc"),
]

state = {}


@pytest.fixture
def collective(monkeypatch):
    work = SimpleNamespace(has_ended=False, is_completed=lambda: work.has_ended)
    monkeypatch.setattr(collectives, "counts", {})
    monkeypatch.setattr(notes, "_BURST_SECONDS", 1e6)  # so no search is skipped on a slow machine
    notes.watch_optimizers()
    collectives.fellows.update(missing := {0, 1} - collectives.fellows)
    yield lambda *outputs: collectives.launch(("test", (0, 1)), GPU, outputs, lambda: work)
    collectives.fellows.difference_update(missing)
    state.clear()


def on_rank_0(function, *args):
    """Call a function on rank 0 from rank 1."""
    return mpirpc.rpc_sync(1, mpirpc.rpc_sync, (0, function, args))


def is_ahead():
    is_aside = torch.accelerator.current_stream(GPU) != streams.default_streams()[GPU.index]
    return is_aside and getattr(streams.this_thread.detour, "hold", None) is not None


def run_handler(*args):
    return state["handler"](*args), is_ahead()


def handled(handler, *args):
    """Return what a closure of rank 0 gives as a handler, and whether it has kept its detour."""
    state["handler"] = handler
    return on_rank_0(run_handler, *args)


def wait_for_handlers():
    """A handler's answer leaves before its detour has ended."""
    eventually(lambda: not nccl_order.NcclOrder.current._visits)


def reachable(value):
    """Put a value where the search finds it."""
    state[len(state)] = value
    return value


@needs("nccl_detour._follow_marks:hold_stream")
@leads
def test_a_detour_comes_after_the_work_before_the_collective(collective):
    tensor = reachable(late(SMALL))
    collective()
    result, has_stayed = handled(lambda: tensor * 1)
    assert holds(result, SMALL) and has_stayed


def write_after_a_delay(rref):
    gpus.delay()
    rref.local_value().add_(1)


def read_both(early, behind):
    first, has_stayed = early.local_value().clone(), is_ahead()
    return first, behind.local_value().clone(), (has_stayed, is_ahead())


@leads
def test_a_write_to_an_rref_comes_before_the_default_streams_later_work(collective):
    rref = mpirpc.RRef(tensor := late(SMALL))
    collective()
    on_rank_0(write_after_a_delay, rref)
    assert holds(tensor, SMALL, 1)


@leads
def test_a_detour_ends_at_an_rref_that_was_written_later(collective):
    early, behind = mpirpc.RRef(late(SMALL)), mpirpc.RRef(late(SMALL))
    collective()
    write_after_a_delay(behind)
    first, second, stays = on_rank_0(read_both, early, behind)
    assert holds(first, SMALL) and holds(second, SMALL, 1) and stays == (True, False)


class Slotted:
    __slots__ = ("inner",)


def in_closure(tensor):
    return lambda: tensor


def in_default(tensor):
    return lambda it=tensor: it


def in_class(tensor):
    cls = type("Holder", (), {"table": tensor, "__module__": __name__})
    return lambda: cls.table


def in_attributes(tensor):
    outer = Slotted()
    outer.inner = Slotted()
    outer.inner.inner = {"rows": [SimpleNamespace(tensor=tensor)]}
    return lambda: outer.inner.inner["rows"][0].tensor


@pytest.mark.parametrize("keep", [in_closure, in_default, in_class, in_attributes])
@pytest.mark.parametrize("when", ["before", "written", "made"])
@leads
def test_a_tensor_is_right_however_it_is_reached(collective, keep, when):
    if when != "made":
        get = reachable(keep(late(SMALL, 1 if when == "before" else 0)))
    collective()
    if when == "made":
        get = keep(late(SMALL, 1))
    elif when == "written":
        get().add_(1)
    for use in (lambda: get() * 1, get):
        result, has_stayed = handled(use)
        assert holds(result, SMALL, 1)
        assert has_stayed == (when == "before" or use is get)  # a result is checked afterwards


@leads
def test_one_that_the_search_has_missed_counts_as_written(collective):
    tensor = late(SMALL)  # only this frame has it
    collective()
    tensor.data.add_(1)
    result, has_stayed = handled(lambda: tensor * 1)
    assert holds(result, SMALL, 1) and not has_stayed


@pytest.mark.parametrize(
    "alias",
    [lambda it: it[:], lambda it: it.data, torch.Tensor.detach],
    ids=["view", "data", "detach"],
)
@pytest.mark.parametrize("is_written", [False, True])
@leads
def test_an_alias_has_the_note_of_its_storage(collective, alias, is_written):
    tensor = reachable(late(SMALL))
    collective()
    if is_written:
        tensor[:].add_(1)
    result, has_stayed = handled(lambda: alias(tensor) * 1)
    assert holds(result, SMALL, is_written) and has_stayed != is_written


def swap(tensor):
    torch.utils.swap_tensors(tensor, late(SMALL, 1))


def set_data(tensor):
    tensor.data = late(SMALL, 1)


def move_storage(tensor):
    tensor.untyped_storage().resize_(2 * tensor.nbytes)
    tensor.data.add_(1)


def step_through_data(tensor):
    class Ascent(torch.optim.Optimizer):
        def step(self):
            tensor.data.add_(1)

    Ascent([tensor], {}).step()


@pytest.mark.parametrize("change", [swap, set_data, move_storage, step_through_data])
@leads
def test_changes_that_a_tensors_own_count_misses(collective, change):
    tensor = reachable(late(SMALL))
    collective()
    assert handled(lambda: tensor * 1)[1]
    change(tensor)
    result, has_stayed = handled(lambda: tensor * 1)
    assert holds(result, SMALL, 1) and not has_stayed


@gpus.simulated_only  # elsewhere nothing holds the write back
@pytest.mark.parametrize("is_declared", [False, True])
@leads
def test_a_call_comes_before_a_write_that_nothing_counts(collective, is_declared):
    tensor = reachable(late(SMALL))
    collective()
    tensor.data.add_(1)
    if is_declared:
        torch.autograd.graph.increment_version(tensor)
    result, has_stayed = handled(lambda: tensor * 1)
    assert holds(result, SMALL, is_declared) and has_stayed != is_declared
    assert holds(tensor, SMALL, 1)


@leads
def test_a_write_through_an_alias_with_its_own_count(collective):
    alias = reachable(late(SMALL)).data
    collective()
    alias.add_(7).sub_(6)
    alias.mul_(1)
    result, has_stayed = handled(lambda: alias * 1)
    assert holds(result, SMALL, 1) and not has_stayed


@leads
def test_an_output_of_the_collective_or_of_a_later_one(collective):
    tensors = reachable([late(SMALL), late(SMALL)])
    for tensor in tensors:
        collective(tensor)
        tensor.data.add_(1)
    for tensor in tensors:
        result, has_stayed = handled(tensor.clone)
        assert holds(result, SMALL, 1) and not has_stayed


@leads
def test_an_inference_tensor_is_complete_only_for_the_call_that_has_made_it(collective):
    with torch.inference_mode():
        tensor = reachable(late(SMALL))
    plain = reachable(late(SMALL))
    collective()
    infer = torch.inference_mode()(lambda it: (it.reshape(10, 10).t().contiguous() * 1).t().ravel())
    result, has_stayed = handled(lambda: infer(plain).clone())
    assert holds(result, SMALL) and has_stayed
    with torch.inference_mode():
        tensor.add_(1)
    result, has_stayed = handled(lambda: infer(tensor))
    assert holds(result, SMALL, 1) and not has_stayed


@leads
def test_a_batch_norms_statistics(collective):
    norm, twin = reachable(torch.nn.BatchNorm1d(4).to(GPU)), torch.nn.BatchNorm1d(4)
    batch = numbers(12).reshape(3, 4)
    collective()
    for _ in range(2):
        twin(batch)
        assert handled(lambda it: norm(it).detach(), batch.to(GPU))[1]
    norm(batch.to(GPU)), twin(batch)
    result, has_stayed = handled(lambda: norm.running_mean * 1)
    assert torch.allclose(result.cpu(), twin.running_mean) and not has_stayed


RAW_READS = {
    "data_ptr": lambda it: it.data_ptr() > 0,
    "repr": lambda it: "3." in repr(it),
    "format": lambda it: f"{it[2]:.0f}" == "3",
    "tolist": lambda it: it.tolist() == [1, 2, 3],
    "tensor": lambda it: torch.tensor([it[0], it[2]]).tolist() == [1, 3],
}
if not gpus.IS_SIMULATED:
    RAW_READS["dlpack"] = lambda it: it.__dlpack__(stream=-1) is not None
    RAW_READS["array"] = lambda it: it.__cuda_array_interface__["shape"] == (3,)


@pytest.mark.parametrize("name", RAW_READS)
@leads
def test_reads_that_are_no_operators(collective, name):
    early, written = reachable([late(3, 1), late(3)])
    collective()
    written.add_(1)
    assert handled(lambda: RAW_READS[name](early)) == (True, True)
    assert handled(lambda: RAW_READS[name](written)) == (True, False)


@leads
def test_a_handlers_own_writes_do_not_count_against_it_or_the_next(collective):
    tensor = reachable(late(SMALL))
    collective()
    collective()

    def write():
        tensor.add_(1).data.add_(1).add_(1).add_(1)
        torch._foreach_add_([tensor], 1)
        state["made"] = torch.add(tensor, torch.tensor([1.0], device=GPU), out=tensor.new_empty(0))
        return tensor.copy_(state["made"])

    for count in (6, 12):
        result, has_stayed = handled(write)
        assert holds(result, SMALL, count) and has_stayed
    assert handled(lambda: holds(state["made"], SMALL, 12)) == (True, True)
    state["made"].add_(1)
    assert handled(lambda: holds(state["made"], SMALL, 13)) == (True, False)


MAKERS = {
    "operator": lambda it: it * 0,
    "factory": lambda it: torch.zeros(4, device=GPU),
    "like": torch.zeros_like,
    "reshape": lambda it: (it * 0).view(2, 2).t().reshape(4),
}


@pytest.mark.parametrize("name", MAKERS)
@leads
def test_the_programs_write_to_a_tensor_that_a_handler_has_made(collective, name):
    tensor, made = reachable(late(4)), []
    collective()
    assert handled(lambda: made.append(MAKERS[name](tensor))) == (None, True)
    assert handled(lambda: made[0].data.sum().item()) == (0, True)
    made[0].add_(1)
    assert handled(lambda: made[0].data.sum().item()) == (4, False)


@gpus.simulated_only  # elsewhere nothing holds the clone back
@needs("nccl_detour.count_writes:hold_host")
@leads
def test_a_write_has_ended_before_its_caller_hears_of_it(collective):
    tensor = reachable(late(SMALL))
    collective()
    read_behind = tensor.clone()
    assert handled(lambda: tensor.add_(1) is tensor) == (True, True)
    assert holds(read_behind, SMALL, 1)


@leads
def test_no_call_writes_ahead_of_an_earlier_one_that_had_to_wait(collective):
    tensor = reachable(late(SMALL))
    collective()
    one = torch.ones(1, device=GPU)
    assert handled(lambda: state.update(sum=tensor + one)) == (None, False)
    assert handled(lambda: holds(tensor, SMALL)) == (True, True)
    assert handled(lambda: tensor.add_(5) is tensor) == (True, False)
    assert holds(state["sum"], SMALL, 1) and holds(tensor, SMALL, 5)


@needs("nccl_detour._publish:hold_stream")
@leads
def test_a_tensor_that_is_handed_to_the_program_halfway(collective):
    check_handing_over(collective)


@needs("nccl_detour.count_writes:hold_host")
@leads
def test_also_once_the_default_stream_has_followed_enough_operators(collective, monkeypatch):
    monkeypatch.setattr(nccl_detour, "_FOLLOWED_OPERATORS", 0)
    check_handing_over(collective)


def check_handing_over(collective):
    handed, taken = queue.Queue(), threading.Event()

    def hand_over():
        handed.put(state.setdefault("kept", late(SMALL, 1)))
        assert taken.wait(30)

    collective()
    state["handler"] = hand_over
    future = mpirpc.rpc_async(1, mpirpc.rpc_sync, (0, run_handler))
    try:
        assert holds(handed.get(timeout=30), SMALL, 1)
    finally:
        taken.set()
        outcome = future.wait()
    assert outcome == (None, True)


@pytest.mark.parametrize("followed", [0, 256])
@leads
def test_and_that_it_drops_before_the_handler_ends(collective, followed, monkeypatch):
    monkeypatch.setattr(nccl_detour, "_FOLLOWED_OPERATORS", followed)

    def hand_over():
        made = late(SMALL, 1)
        program = threading.Thread(target=lambda: state.update(copy=made.clone()))
        program.start()
        program.join()
        made = None
        return holds(late(SMALL), SMALL)

    collective()
    assert handled(hand_over) == (True, True)
    wait_for_handlers()
    assert handled(lambda: holds(late(SMALL), SMALL)) == (True, True)
    assert holds(state["copy"], SMALL, 1)


@needs("nccl_detour._hand_memory_over:claim")
@leads
def test_memory_that_a_handler_leaves_behind_is_not_reused_early(collective):
    collective()
    assert handled(lambda: state.update(left=late(SMALL, 1))) == (None, True)
    wait_for_handlers()
    copy = state.pop("left").clone()
    assert handled(lambda: holds(late(SMALL), SMALL)) == (True, True)
    assert holds(copy, SMALL, 1)


@needs("nccl_detour._hand_memory_over:claim")
@leads
def test_nor_is_memory_that_it_reads_and_frees_after_a_cut(collective):
    collective()
    one = torch.ones(1, device=GPU)
    assert handled(lambda: state.update(sum=late(SMALL) + one)) == (None, False)
    assert handled(lambda: holds(late(SMALL), SMALL)) == (True, True)
    assert holds(state["sum"], SMALL, 1)


@leads
def test_parked_memory_has_a_limit_and_is_freed_when_the_collective_ends(collective, monkeypatch):
    monkeypatch.setattr(nccl_order, "MOST_PARKED_BYTES", 2 * SMALL)
    work = collective()
    assert handled(lambda: state.update(made=weakref.ref(late(SMALL).untyped_storage())))[1]
    wait_for_handlers()
    assert state["made"]() is not None
    result, has_stayed = handled(late, SMALL)
    assert holds(result, SMALL) and not has_stayed
    work.has_ended = True
    eventually(lambda: state["made"]() is None)


def keep_a_copy():
    state["copy"] = state["table"].clone()


@leads
def test_no_call_writes_ahead_of_one_that_its_caller_has_had_relayed(collective):
    state["table"] = tensor = late(SMALL)
    collective()
    on_rank_0(mpirpc.rpc_sync, 0, keep_a_copy)
    assert handled(lambda: tensor.add_(5) is tensor) == (True, False)
    assert holds(state["copy"], SMALL) and holds(tensor, SMALL, 5)


def scaled(given):
    return state["weight"] * given


def forward_then_join_then_backward():
    """On rank 1."""
    loss = mpirpc.rpc_sync(0, scaled, (late(SMALL),)).sum()
    collectives.counts["test", (0, 1)] = 1
    collectives.changes += 1
    loss.backward()


@needs("nccl_detour._publish:claim")
@leads
def test_a_gradient_made_on_a_detours_stream_after_the_caller_has_joined(collective):
    state["weight"] = weight = torch.ones(SMALL, device=GPU, requires_grad=True)
    collective()
    mpirpc.rpc_sync(1, forward_then_join_then_backward)
    gradient, weight.grad = weight.grad.clone(), None
    with on(streams.detour_stream(GPU, 0)):
        assert holds(late(SMALL), SMALL)
    assert holds(gradient, SMALL)


@leads
def test_a_handlers_own_stream_is_checked_too(collective):
    tensor = reachable(late(SMALL))
    collective()

    def aside():
        with on():
            return (tensor * 1).cpu()

    result, has_stayed = handled(aside)
    assert torch.equal(result, numbers(SMALL)) and has_stayed
    tensor.add_(1)
    result, has_stayed = handled(aside)
    assert torch.equal(result, numbers(SMALL, 1)) and not has_stayed


@pytest.mark.parametrize("is_written", [False, True])
@leads
def test_a_backward_pass_in_a_handler(collective, is_written):
    weight = reachable(late(SMALL).requires_grad_())
    weight.grad = torch.zeros(SMALL, device=GPU)
    collective()
    if is_written:
        weight.grad.add_(1)

    def train():
        (weight.square().sum() / 2).backward()
        return weight.grad * 1

    result, _ = handled(train)
    assert holds(result, SMALL, is_written)
    assert handled(lambda: holds(weight.grad, SMALL, is_written)) == (True, not is_written)
    assert handled(lambda: holds(weight, SMALL)) == (True, True)


@pytest.mark.parametrize("route", ["host", "ipc", "mpi"], indirect=True)
@SIZES
@leads
def test_arguments_and_the_results_of_nested_calls_are_complete(collective, size, route):
    def add(given):
        return given + mpirpc.rpc_sync(1, late, (size,)) - mpirpc.rpc_async(1, late, (size,)).wait()

    collective()
    result, has_stayed = handled(add, late(size, 2))
    assert holds(result, size, 2) and has_stayed


def add_and_tell():
    first = state["early"] * 1
    yield first, is_ahead()
    yield first + state["early"] * 0, is_ahead()
    yield state["written"] * 1, is_ahead()
    yield first * 1, None


async def add_and_tell_later():
    for item in add_and_tell():
        await asyncio.sleep(0)
        yield item


async def all_at_once():
    return [item async for item in add_and_tell_later()]


def items_of(function):
    if function is all_at_once:
        return mpirpc.rpc_sync(0, function)
    return [*mpirpc.rpc_stream(0, function, ahead=1)]


@pytest.mark.parametrize("function", [add_and_tell, add_and_tell_later, all_at_once])
@leads
def test_each_turn_of_a_generator_or_a_coroutine(collective, function):
    state.update(early=late(SMALL, 1), written=late(SMALL))
    collective()
    state["written"].add_(1)
    tensors, stays = zip(*mpirpc.rpc_sync(1, items_of, (function,)), strict=True)
    assert all(holds(each, SMALL, 1) for each in tensors) and stays == (True, True, False, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fullgraph", [False, True])
@leads
def test_a_compiled_function_runs_eagerly_on_a_detour_and_nowhere_else(collective, fullgraph):
    def backend(graph, _):
        return lambda *args: state.update(compiled=True) or graph(*args)

    tensor = reachable(late(SMALL))
    compiled = torch.compile(lambda it: it + 1, backend=backend, fullgraph=fullgraph)
    collective()
    for first in (1, 2):
        result, has_stayed = handled(lambda: compiled(tensor))
        assert holds(result, SMALL, first) and has_stayed == (first == 1)
        assert "compiled" not in state  # a compiled kernel would be no operator
        assert holds(compiled(tensor), SMALL, first) and state.pop("compiled")
        tensor.add_(1)


def modes():
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), is_ahead()


@leads
def test_a_handler_that_fails_in_a_write_leaves_nothing_behind(collective):
    tensor = reachable(late(SMALL))
    collective()

    def fail():
        torch.set_default_device("cpu")
        tensor.add_(torch.ones(3, device=GPU))

    with pytest.raises(RuntimeError, match="size"):
        handled(fail)
    assert all(mpirpc.rpc_sync(0, modes) == (0, 0, False) for _ in range(20))
    assert on_rank_0(modes) == (1, 1, True)
    tensor.add_(1)
    result, has_stayed = handled(tensor.clone)
    assert holds(result, SMALL, 1) and not has_stayed


@leads
def test_notes_keep_no_memory_and_let_a_module_swap_its_tensors(collective, monkeypatch):
    layer = reachable(torch.nn.Linear(2, 2).to(GPU))
    rref = mpirpc.RRef(layer)
    collective()
    assert handled(lambda: rref.local_value().weight.detach() * 1)[1]
    storage = weakref.ref(layer.weight.untyped_storage())
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    assert layer.double().weight.dtype == torch.float64
    eventually(lambda: gc.collect() is not None and storage() is None)


@leads
def test_a_collective_costs_no_python_call_for_each_tensor(collective, monkeypatch):
    monkeypatch.setattr(notes, "_BURST_SECONDS", -1e6)  # so each value is searched only once

    def calls_with(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(layers))).to(GPU)
        rref, events = mpirpc.RRef(model), []
        collective()
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            collective()
        finally:
            sys.setprofile(None)
        assert len(rref._owned.census.found.tensors) == 2 * layers
        return events.count("call")

    assert calls_with(1) + 100 > calls_with(200)
