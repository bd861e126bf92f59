"""A pull that returns a version has put that version to work, or else it raises."""

import logging

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mpirpc
from mpirpc import checkpoint
from mpirpc.weights import Publisher, Region, Subscriber
from tests.support.levels import in_background
from tests.support.peers import barrier, me, size

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]
INPUT = torch.arange(8.0).view(2, 4).cos()


def stack(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 4))  # so that some shards are empty


def own_pair(state, **options):
    """A publisher of version 1 on this rank, and a subscriber to it."""
    (publisher := Publisher(comm=[me()])).publish(1, state)
    return publisher, Subscriber(me(), comm=[me()], **options)


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_inside_autocast_the_next_forward_uses_the_new_weights(on_a_thread):
    (_, subscriber), model = own_pair(stack(1)), stack(0)
    with torch.no_grad(), torch.autocast("cpu"):
        expected = stack(1)(INPUT)
        model(INPUT)
        in_background(subscriber.pull, model).result() if on_a_thread else subscriber.pull(model)
        assert torch.equal(model(INPUT), expected)


def sleep_and_wake(model):
    for parameter in model.parameters():
        storage = parameter.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0), storage.resize_(size), parameter.data.zero_()


CHANGES = {
    "to_empty": lambda model: model.to("meta").to_empty(device="cpu"),
    "new data": lambda model: setattr(model[1].bias, "data", torch.zeros(4)),
    "a new layer": lambda model: model.__setitem__(1, nn.Linear(1, 4)),
    "a write": lambda model: nn.init.zeros_(model[0].bias),
    "a write through data": lambda model: model[0].bias.data.add_(1),
    "another load": lambda model: model.load_state_dict(stack(2).state_dict()),
    "sleep": sleep_and_wake,
}


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_state_that_has_changed_is_filled_again_and_no_other_is(change, as_dict):
    (publisher, subscriber), model = own_pair(stack(1)), stack(0)
    state = model.state_dict if as_dict else lambda: model
    assert subscriber.pull(state()) == 1
    model(INPUT)
    assert subscriber.fetch(state()) is None
    change(model)
    assert subscriber.pull(state()) == 1
    torch.testing.assert_close(model.state_dict(), stack(1).state_dict())
    change(model)
    publisher.close()
    assert subscriber.pull(state()) is None


def test_one_subscriber_serves_several_states_in_turn():
    _, subscriber = own_pair({"w": torch.arange(4.0), "step": 1})
    memory = torch.zeros(2)
    for first in (0, 2, 0):
        state = {"w": Region(memory, (first,), (4,)), "step": None}
        assert subscriber.pull(state) == state["step"] == 1
        assert memory.tolist() == [first, first + 1]


def test_a_replica_in_training_mode_does_not_fetch_at_every_poll():
    _, subscriber = own_pair(nn.BatchNorm1d(4))
    subscriber.pull(model := nn.BatchNorm1d(4))
    model(INPUT)
    assert subscriber.fetch(model) is None


def test_buffers_that_to_empty_has_left_without_values_are_named():
    _, subscriber = own_pair(stack(1))
    (model := stack(0)).register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(mpirpc.CheckpointError, match="buffers 'table' have no values"):
        subscriber.pull(model.to("meta").to_empty(device="cpu"))
    model.table.fill_(1)
    assert subscriber.pull(model) == 1


def test_a_relay_hands_on_only_the_pieces_that_were_asked_for():
    Publisher(comm=[me()]).publish(1, {"w": torch.arange(4.0) / 3})
    *earlier, fifth, sixth = [Subscriber(me(), comm=[me()]) for _ in range(6)]
    for subscriber in earlier:
        subscriber.pull({"w": Region(torch.zeros(2), (0,), (4,))})
    others = [Region(torch.zeros(2), (2,), (4,)), Region(torch.zeros(2).bfloat16(), (0,), (4,))]
    for other, late in zip(others, (fifth, sixth), strict=True):
        earlier[0].pull({"w": other})
        late.pull({"w": (region := Region(torch.zeros(2), (0,), (4,)))})
        assert torch.equal(region.tensor, torch.arange(2.0) / 3)


def test_strict_false_says_once_which_keys_it_leaves_out(caplog):
    publisher, subscriber = own_pair({"a": torch.ones(1), "new": 1}, strict=False)
    state = {"a": torch.zeros(1), "old": torch.zeros(1)}
    with caplog.at_level(logging.WARNING, "mpirpc"):
        update = subscriber.fetch(state)
        publisher.publish(2, {"a": torch.ones(1), "new": 1})
        assert subscriber.pull(state) == 2
    assert (update.missing_keys, update.unexpected_keys) == (["old"], ["new"])
    (message,) = caplog.messages
    assert "old values of: 'old'" in message and "not in the state: 'new'" in message
    with pytest.raises(checkpoint.StateMismatchError, match="No tensor matches what was published"):
        subscriber.pull({"b": torch.zeros(1), "new": 0})


def test_a_wrapped_trainer_feeds_a_plain_replica():
    _, subscriber = own_pair(torch.compile(nn.DataParallel(stack(1))))
    subscriber.pull(model := stack(0))
    torch.testing.assert_close(model.state_dict(), stack(1).state_dict())


@pytest.mark.parametrize("as_dict", [False, True])
def test_buffers_come_from_the_first_trainer_and_other_copies_must_be_equal(world, as_dict):
    def replica(rank):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
        return model, model(INPUT * (1 + rank) + rank)

    publisher, subscriber = Publisher(comm=world), Subscriber(0, comm=[me()])
    for version, model in enumerate([replica(0)[0], replica(me())[0]]):
        publisher.publish(version, model.state_dict() if as_dict else model)
    nn.init.constant_(model[1].bias[3:], me() == size() - 1)
    with pytest.raises(ValueError, match=f"different values under '1.bias': rank {size() - 1} "):
        publisher.publish(2, model.state_dict() if as_dict else model)
    subscriber.pull(pulled := replica(9)[0])
    torch.testing.assert_close(pulled.state_dict(), replica(0)[0].state_dict())
    barrier()


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [(3.4e38, torch.float32, torch.bfloat16), (512, torch.float8_e5m2, torch.float8_e4m3fn)],
)
def test_every_cast_that_overflows_is_refused(value, source, target):
    publisher = Publisher(comm=[me()], dtype=target)
    publisher.publish(1, {"w": torch.ones(2).to(source)})
    with pytest.raises(ValueError, match="'w' has values that overflow"):
        publisher.publish(2, {"w": torch.full((2,), float(value)).to(source)})


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("way", ["pull", "load"])
def test_an_fsdp2_model_that_a_forward_has_left_unsharded(process_group, world, path, way, as_dict):
    checkpoint.save(stack(1), path)
    Publisher(comm=world).publish(1, stack(1))
    subscriber = Subscriber(0, comm=world)
    fill = subscriber.pull if way == "pull" else lambda state: checkpoint.load(state, path)
    model, mesh = stack(0), init_device_mesh("cpu", (size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh, reshard_after_forward=False)
    state = model.state_dict() if as_dict else model
    with torch.no_grad():
        model(INPUT)
        with pytest.raises(mpirpc.CheckpointError, match="'0.weight' is a copy that FSDP2"):
            fill(dict(model.named_parameters()))
        fill(state)
        torch.testing.assert_close(model(INPUT), stack(1)(INPUT))
    assert way == "load" or subscriber.fetch(state) is None
    barrier()


class Engine:
    def __init__(self):
        self.model = stack(0)

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def in_buffers():
    model = stack(0)
    for layer in model:
        for name, parameter in list(layer.named_parameters()):
            delattr(layer, name)
            layer.register_buffer(name, parameter.detach().t().contiguous().t())
    return model


HOLDERS = {
    "an object": Engine,
    "buffers": in_buffers,
    "a remote module": lambda: mpirpc.nn.RemoteModule(f"rank:{size() - 1}", stack, (0,)),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_a_change_is_seen_wherever_the_weights_are_kept(make):
    _, subscriber = own_pair(stack(1))
    barrier()  # a remote build draws from its owner's generator, which `stack` seeds
    state = make()
    barrier()
    assert subscriber.pull(state) == 1 and subscriber.fetch(state) is None
    state.load_state_dict(stack(2).state_dict())
    assert subscriber.pull(state) == 1 and subscriber.fetch(state) is None
    torch.testing.assert_close(dict(state.state_dict()), dict(stack(1).state_dict()))
    barrier()


def test_a_module_that_was_built_in_inference_mode():
    with torch.inference_mode():
        model = stack(0)
    assert own_pair(stack(1))[1].pull(model) == 1
    torch.testing.assert_close(model.state_dict(), stack(1).state_dict())
