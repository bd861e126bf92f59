"""Live weights, between tensors that side streams have yet to write."""

import pytest

from mpirpc.weights import Publisher, Subscriber
from tests.support.gpus import LARGE, holds, late, needs, on
from tests.support.peers import me, peer

pytestmark = pytest.mark.mpi


@needs("staging._copy:hold_host")
def test_a_version_is_the_state_as_the_stream_has_it_at_the_call(rpc, removed_wait):
    first = 11 + 7 * bool(removed_wait)  # or reused pinned memory would be right already
    publisher, subscriber = Publisher(comm=[me()]), Subscriber(peer(), comm=[me()])
    with on():
        sent, held = {"w": late(LARGE, first)}, {"w": late(LARGE)}
        publisher.publish(0, sent)
        sent["w"].zero_()
        subscriber.pull(held, at_least=0)
        assert holds(held["w"], LARGE, first)
