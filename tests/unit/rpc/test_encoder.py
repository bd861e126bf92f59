from mpirpc.rpc._serialization.encoder import Encoder


def test_what_a_reducer_has_made_is_freed_only_once_the_memo_is_empty():
    """Otherwise a garbage collection at that moment would follow the memo to freed objects."""
    encoder, sizes = Encoder({}, 64), []

    class Temporary:
        def __reduce__(self):
            return tuple, ()

        def __del__(self):
            sizes.append(len(encoder._pickler.memo.copy()))

    class Value:
        def __reduce__(self):
            return list, ([Temporary(), Temporary()],)

    encoder.encode(Value(), None, None, None)
    assert sizes == [0, 0]
