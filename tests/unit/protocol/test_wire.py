from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol import wire

ids = st.integers(0, 2**64 - 1)


@given(ids, st.integers(0, wire.MAX_DEPTH), st.binary(), ids, st.lists(st.tuples(ids, ids)))
def test_a_message_reads_back_as_it_was_packed(call_id, depth, body, context, rrefs):
    envelope = wire.Envelope(context=context, rrefs=rrefs, blocks=[3, -500])
    data = wire.pack(wire.FETCH, wire.RETURN_CREDIT, depth, call_id, tuple(envelope)) + body
    message = wire.Message(5, data)
    assert (message.source, message.kind, message.flags) == (5, wire.FETCH, wire.RETURN_CREDIT)
    assert (message.depth, message.call_id, message.envelope) == (depth, call_id, envelope)
    assert (bytes(message.body), message.size()) == (body, len(body) + 500)


def test_a_message_needs_no_envelope():
    message = wire.Message(0, wire.HEADER.pack(wire.RESULT, 0, 0, 0, 9) + b"body")
    assert (message.call_id, message.envelope, message.body) == (9, wire.Envelope(), b"body")
