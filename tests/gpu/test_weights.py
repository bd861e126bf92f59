"""Live weights, between tensors that side streams have yet to write."""

import pytest
import torch

from mpirpc.weights import Publisher, Subscriber, _source
from tests.support.gpus import LARGE, holds, late, needs, on
from tests.support.peers import me, peer

pytestmark = pytest.mark.mpi


@needs("staging.copy_to_host:hold_host")
def test_a_version_is_the_state_as_the_stream_has_it_at_the_call(rpc, removed_wait):
    first = 11 + 7 * bool(removed_wait)  # or reused pinned memory would be right already
    publisher, subscriber = Publisher(comm=[me()]), Subscriber(peer(), comm=[me()])
    with on():
        sent, held = {"w": late(LARGE, first)}, {"w": late(LARGE)}
        publisher.publish(0, sent)
        sent["w"].zero_()
        subscriber.pull(held, at_least=0)
        assert holds(held["w"], LARGE, first)


def test_a_slot_that_is_partly_shared_and_partly_pinned_fills_either_device(rpc, monkeypatch):
    monkeypatch.setattr(_source, "BATCH_BYTES", 2 << 20)
    publisher, subscriber = Publisher(comm=[me()]), Subscriber(peer(), comm=[me()])
    with on():
        publisher.publish(0, {"a": late(LARGE, 3).cpu(), "b": late(LARGE, 5)})
        held = {"a": late(LARGE), "b": torch.zeros_like(late(LARGE), device="cpu")}
        subscriber.pull(held, at_least=0)
        assert holds(held["a"], LARGE, 3) and torch.equal(held["b"], late(LARGE, 5).cpu())
