"""What skips the pickler arrives as Python's own pickle would deliver it."""

import ctypes
import gc
import pickle
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mpirpc
from mpirpc._memory.pool import StoragePool
from mpirpc.rpc._grad.constants import Contextless
from mpirpc.rpc._serialization import codec
from mpirpc.rpc._serialization.packed import Packed
from tests.support import agents
from tests.support.peers import echo

POOL = StoragePool(0)
SHARED = ([1], torch.arange(3), torch.ones(2, requires_grad=True))


def tensor_of(length, is_transposed, requires_grad):
    tensor = torch.arange(2.0 * length).view(2, length)
    return (tensor.t() if is_transposed else tensor).detach().requires_grad_(requires_grad)


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.builds(tensor_of, st.sampled_from([0, 1, 3, 100]), st.booleans(), st.booleans()),
    st.sampled_from([*SHARED, echo, bytearray(b"a"), 1j, "x" * 2000]),
)
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple)
)
calls = st.tuples(
    st.sampled_from([echo, abs, int, "method"]), st.lists(values, max_size=3).map(tuple), st.none()
)


def outline(value, seen):
    """Types and contents, with a number in place of each list or tensor that has come before."""
    if isinstance(value, list | torch.Tensor):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.numel() and value.stride(), value.requires_grad
    if isinstance(value, list | tuple):
        return type(value), [outline(each, seen) for each in value]
    return type(value), value


@settings(max_examples=400)
@given(values | calls)
def test_types_contents_and_identities_are_those_of_a_pickle(value):
    encoded = codec.Codec({}, 64, POOL).encode(value, None, None)
    message = Packed.copy_of(encoded, POOL.take).message(0)
    expected = outline(pickle.loads(pickle.dumps(value)), {})
    assert outline(codec.decode(message), {}) == outline(codec.decode(message), {}) == expected


@pytest.mark.parametrize("linking", [None, *Contextless])
def test_a_call_with_rrefs_and_gradients_needs_no_pickler(linking):
    with agents.running() as (_, (agent, _)):
        rref, computed = mpirpc.RRef(7), torch.ones(3, requires_grad=True) * 2
        args = [computed, b"id"], (None, "name"), rref
        if linking is Contextless.CONSTANT:
            args = args[:2]
        data, parts = agent.endpoint.encode((echo, args, None), "a call", linking)
        assert data[0] != codec.PICKLE
        message = Packed.copy_of((data, parts), POOL.take).message(0)
        function, ((tensor, name), *rest), _ = codec.decode(message)
    assert (function, tensor.tolist(), name, *rest) == (echo, [2, 2, 2], b"id", *args[1:])
    is_arrival = linking in (Contextless.ARGUMENTS, Contextless.RESULT)
    assert [(id(it), is_leaf) for it, is_leaf in message.arrivals] == [
        (id(tensor), False)
    ] * is_arrival
    assert tensor.requires_grad == (linking in (None, Contextless.STRANDED))


def test_a_value_that_turns_out_to_need_a_pickle_is_linked_only_once():
    with agents.running() as (_, (agent, _)), mpirpc.autograd.context() as context_id:
        leaf = torch.ones(3, requires_grad=True)
        assert mpirpc.rpc_sync(1, len, ([leaf, {}],)) == 2
        assert len(agent.endpoint.contexts.find(context_id).send_ids) == 1


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_thread_that_waits_for_the_gil_cannot_write_a_tensor_before_its_copy(requires_grad):
    def write(storage, gate):
        gate.acquire()
        storage[0] = 1

    encode, interval = codec.Codec({}, 64, POOL).encode, sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that the GIL changes hands only where it is released
    gc.disable()  # freeing another test's tensors would release it
    try:
        for _ in range(100):
            tensor, gate = torch.zeros(4, requires_grad=requires_grad), threading.Semaphore(0)
            writer = threading.Thread(target=write, args=(tensor.untyped_storage(), gate))
            writer.start()
            gate.release()
            ctypes.PyDLL(None).usleep(500)  # keeps the GIL, for which the writer now waits
            encoded = encode(tensor, Contextless.CONSTANT, None)
            writer.join()
            assert tensor.any()
            assert not codec.decode(Packed.copy_of(encoded, POOL.take).message(0)).any()
    finally:
        gc.enable()
        sys.setswitchinterval(interval)


def test_tensors_of_one_shape_keep_their_own_dtypes_and_strides():
    square = torch.arange(4.0).view(2, 2)
    wide = torch.arange(8.0).view(2, 4)
    gapless = [square, square.t(), square.long(), square[0].expand(2, 2), wide[1].view(2, 2)]
    with agents.running():
        for tensor in [*gapless, square[1, 1], square.as_strided((1, 2), (7, 1))] * 2:
            back = mpirpc.rpc_sync(1, echo, (tensor,))
            torch.testing.assert_close(back, tensor, check_stride=True)
        assert torch.equal(mpirpc.rpc_sync(1, echo, (wide[:, ::2],)), wide[:, ::2])


@pytest.mark.parametrize("start", [0, 100])
def test_a_view_of_freed_memory_is_refused(start):
    view = torch.ones(200)[start:]
    view.untyped_storage().resize_(0)
    with agents.running(), pytest.raises(mpirpc.SerializationError, match="freed"):
        mpirpc.rpc_sync(1, echo, (view,))
