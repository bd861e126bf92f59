"""A reader maps the slots of the publishing ranks on its host, or else asks for their pieces."""

import errno
import os

import pytest
import torch

from mpirpc._memory import segments
from mpirpc._memory.segments import Segment
from mpirpc.weights import Publisher, Region, Subscriber, _slot, _source, _store, _subscriber
from tests.support.faults import forget
from tests.support.peers import barrier, me, peer

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]
SHAPE = (600, 500)  # over 1 MiB, so that the slot is shared


def valued(version):
    counting = torch.arange(300_000.0).view(SHAPE) % 100
    return {"odd": torch.full((3,), version, dtype=torch.int8), "w": counting + version}


def assert_holds(state, version):
    torch.testing.assert_close(state, valued(version), rtol=0, atol=0, check_dtype=False)


def own_pair(version=1, **options):
    (publisher := Publisher(comm=[me()], **options)).publish(version, valued(version))
    return publisher, Subscriber(me(), comm=[me()])


@pytest.fixture
def memfds():
    """Gives the names of the new memfds that this process has open or mapped."""

    def names():
        links = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
        with open("/proc/self/maps") as maps:
            return {it.partition("memfd:")[2][:23] for it in [*links, *maps] if "d:mpirpc" in it}

    before = names()
    return lambda: names() - before


@pytest.fixture
def reads(monkeypatch):
    """Has an entry for each piece that this rank has sent as a publisher."""
    sent = []
    monkeypatch.setattr(_store, "packed", lambda *it: sent.append(1) or _slot.packed(*it))
    return sent


def refusing(error):
    def refuse(*_):
        raise error

    return refuse


OBSTACLES = {
    "none": None,
    "no memfd": (segments, "create_memfd", refusing(OSError(errno.EMFILE, "too many files"))),
    "another container": (segments, "has_name", refusing(PermissionError())),
    "no hold": (Segment, "hold", lambda _: False),
    "no mapping": (Segment, "view", refusing(MemoryError())),
}


@pytest.mark.parametrize("obstacle", OBSTACLES.values(), ids=OBSTACLES)
def test_messages_carry_the_data_only_if_the_slot_cannot_be_mapped(monkeypatch, reads, obstacle):
    if obstacle:
        monkeypatch.setattr(*obstacle)
    publisher, subscriber = Publisher(comm=[me()]), Subscriber(peer(), comm=[me()])
    columns = torch.zeros(600, 200, dtype=torch.float16)
    state = {"odd": torch.zeros(3), "w": Region(columns, (0, 100), SHAPE)}
    for version in (1, 2, 3):
        publisher.publish(version, valued(version))
        if version == 2:
            subscriber.fetch(state, at_least=version).apply()
        assert subscriber.pull(state, at_least=version) == version
        assert torch.equal(columns, valued(version)["w"][:, 100:300].half())
        assert state["odd"].tolist() == [version] * 3
        barrier()
    assert len(reads) == (6 if obstacle else 0)


def test_neither_a_subscriber_nor_an_update_keeps_a_slot_alive(memfds):
    (publisher, subscriber), state = own_pair(keep=1), valued(0)
    first = memfds()
    assert subscriber.pull(state) == 1
    publisher.publish(2, valued(2))
    update = subscriber.fetch(state)
    publisher.publish(3, valued(3))
    assert memfds() == first and len(first) == 1
    publisher.publish(4, {"w": torch.zeros(400_000)})
    assert len(memfds()) == 1 and memfds() != first
    publisher.close()
    assert not memfds()
    update.apply()
    assert_holds(state, 2)


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_a_publisher_neither_waits_for_a_pull_that_copies_nor_writes_under_it(
    monkeypatch, memfds, keep
):
    (publisher, subscriber), state, fill = own_pair(keep=keep), valued(0), _subscriber._fill
    counts = []

    def overtaken(*arguments):
        for version in range(2, 6):
            publisher.publish(version, valued(version))
        counts.append(len(memfds()))
        fill(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(_subscriber, "_fill", overtaken)
        assert subscriber.pull(state) == 1
    assert_holds(state, 1)
    assert counts == [min(keep + 1, 3)] and len(memfds()) == keep
    assert subscriber.pull(state) == 5
    assert_holds(state, 5)


def test_a_reader_whose_pin_ends_before_its_hold_begins_changes_nothing(monkeypatch):
    (publisher, subscriber), state, hold = own_pair(keep=1), valued(0), Segment.hold

    def late(segment):
        _store.stores["weights"].versions.expire(float("inf"))
        publisher.publish(2, valued(2))
        return hold(segment)

    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="withdrawn"):
        patch.setattr(Segment, "hold", late)
        subscriber.pull(state)
    assert_holds(state, 0)
    assert subscriber.pull(state) == 2


def test_an_error_in_the_middle_changes_nothing_and_ends_the_hold(memfds):
    publisher, subscriber = own_pair(keep=1)
    publisher.publish(2, valued(2) | {"w": torch.full(SHAPE, 1e6)})
    first, state = memfds(), {key: it.half() for key, it in valued(0).items()}
    for call in (subscriber.pull, subscriber.fetch):
        with pytest.raises(ValueError, match="'w' has values that overflow float16") as caught:
            call(state)
        forget(caught.value), forget(caught.value.__cause__)
        assert_holds(state, 0)
    publisher.publish(3, valued(3))
    assert memfds() == first and subscriber.pull(state) == 3
    assert_holds(state, 3)


def test_a_relay_that_kept_no_copy_serves_a_replica_on_another_host(monkeypatch, reads):
    if me() == 0:
        Publisher(comm=[0]).publish(1, valued(1))
        near = [Subscriber(0, comm=[0]) for _ in range(4)]
        assert [subscriber.pull(valued(0)) for subscriber in near] == [1] * 4
        assert [subscriber._received.pieces for subscriber in near] == [[None]] * 4
    barrier()
    if me() == 1:
        monkeypatch.setattr(_source, "_PATIENCE_SECONDS", 30)
        monkeypatch.setattr(Segment, "open", lambda *_: None)
        state = valued(0)
        assert Subscriber(0, comm=[1]).pull(state) == 1
        assert_holds(state, 1)
    barrier()
    assert not reads
