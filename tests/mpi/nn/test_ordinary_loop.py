"""torch's ordinary training loop over remote layers, against the same model in one process."""

import copy
import gc
import io
import threading

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn, optim

import mpirpc
import mpirpc.autograd as dist_autograd
import mpirpc.distributed
from mpirpc import checkpoint
from mpirpc.nn import RemoteEmbedding, RemoteModule, RemoteTensor
from tests.support import peers
from tests.support.levels import in_threads
from tests.support.models import (
    INPUT,
    assert_same_state,
    driver,
    linear,
    loss_of,
    normed,
    pair,
    rrefs,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and kind not in (optim.Optimizer, optim.SparseAdam)
]


def train(model, optimizer, steps=3):
    def closure():
        model.zero_grad()
        for _ in range(2):
            (loss := loss_of(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def assert_same_gradients(spread, local):
    gradients = [{name: it.grad for name, it in m.named_parameters()} for m in (spread, local)]
    torch.testing.assert_close(*gradients)


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@driver
def test_every_optimizer_gives_one_processs_weights(kind):
    models = pair()
    options = {"max_iter": 3} if kind is optim.LBFGS else {}
    losses = [train(model, kind(matrices(model), **options)) for model in models]
    torch.testing.assert_close(*losses)
    assert_same_state(*models)


@pytest.mark.parametrize(
    "make",
    [
        lambda it: optim.AdamW(it, fused=True),
        lambda it: optim.AdamW(it, foreach=True, amsgrad=True),
        lambda it: optim.SGD(it, momentum=0.9, foreach=True, lr=torch.tensor(0.1)),
        lambda it: optim.SGD(it, momentum=0.9, fused=True),
        lambda it: optim.ASGD(it, foreach=True),
    ],
)
@driver
def test_foreach_and_fused_steps(make):
    models = pair(normed)
    torch.testing.assert_close(*(train(model, make(model.parameters())) for model in models))
    assert_same_state(*models)


def by_hand(model):
    penalty = sum(each.square().sum() for each in model.parameters())
    (loss_of(model) + 0.1 * penalty).backward()
    for parameter in model.parameters():
        backup, parameter.data = parameter.data, torch.zeros(parameter.shape, dtype=torch.double)
        parameter.data = backup
        parameter.grad *= 2
        parameter.data -= 0.1 * parameter.grad.clamp(-1, 1)
        with torch.no_grad():
            parameter[0] = parameter[1] + parameter.mean()
        parameter.grad = None


def with_hooks(model):
    def step(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.1)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        parameter.register_post_accumulate_grad_hook(step)
    (loss_of(model) + model[0](INPUT).mean()).backward()


def by_autograd_grad(model):
    loss = loss_of(model)
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert all(each.grad is None for each in model.parameters())
    loss.backward(inputs=list(model[0].parameters()))
    assert [each.grad is None for each in model.parameters()] == [False] * 2 + [True] * 6
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), first, strict=True):
            parameter -= gradient


def partly_frozen(model):
    model.requires_grad_(False)
    model[2].requires_grad_(True)
    model[0].bias.requires_grad = True
    train(model, optim.AdamW(model.parameters(), lr=0.1))
    assert [each.grad is None for each in model[0].parameters()] == [True, False]


def with_unused_layers(model):
    optimizer = optim.SGD(model.parameters(), lr=0.1, weight_decay=0.5)
    for layers in (model, model[:2], model[2:]):
        optimizer.zero_grad()
        loss_of(layers).backward()
        optimizer.step()


def with_a_scaler(model):
    optimizer = optim.SGD(model.float().parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.float16):
            loss = model(INPUT.float()).float().tanh().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**10


def initialized(model):
    def initialize(layer):
        if type(layer) is nn.Linear:
            nn.init.xavier_uniform_(layer.weight)
            layer.bias.data.fill_(layer.in_features)

    torch.manual_seed(1)
    model.apply(initialize)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()) / 2, model.parameters()
    )


def averaged_and_passed_on(model):
    average = [torch.zeros(each.shape, dtype=each.dtype) for each in model.parameters()]
    with torch.no_grad():
        torch._foreach_lerp_(average, list(model.parameters()), 0.5)
        model[0].weight.lerp_(model[2].weight, 0.5).add_(average[0])
    nn.functional.linear(model[1](INPUT), model[2].weight, model[0].bias).tanh().sum().backward()
    optim.SGD(model.parameters(), lr=1).step()


@pytest.mark.parametrize(
    "run",
    [
        by_hand,
        with_hooks,
        by_autograd_grad,
        partly_frozen,
        with_unused_layers,
        with_a_scaler,
        initialized,
        averaged_and_passed_on,
    ],
)
@driver
def test_other_loops(run):
    local, spread = pair()
    run(local), run(spread)
    assert_same_state(spread, local)
    assert_same_gradients(spread, local)


class Outer(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(4).double(), nn.Dropout(0.5)
        self.inner = RemoteModule(place, normed, (1,)) if place else normed(1)

    def forward(self, x):
        return self.drop(self.inner(self.norm(x)))


@driver
def test_layers_inside_remote_modules_show_their_classes_and_take_attributes():
    local, spread = (
        nn.Sequential(Outer(None)),
        nn.Sequential(RemoteModule("rank:1", Outer, ("rank:0",))),
    )
    for model in (local, spread):
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        model[0].norm.eval()
        found = torch.autograd.grad(loss_of(model), list(model.parameters()))
        train(model, optim.Adam(model.parameters()))
        model.found = found
    assert [*dict(spread.named_buffers())] == [*dict(local.named_buffers())]
    torch.testing.assert_close(spread.found, local.found)
    torch.testing.assert_close(spread[0].norm(INPUT), local[0].norm(INPUT))
    assert_same_state(spread, local)
    assert_same_gradients(spread, local)
    spread[0].norm.register_forward_pre_hook(print)
    with pytest.raises(mpirpc.MpirpcError, match="'norm' of a RemoteModule has been given another"):
        spread(INPUT)


@pytest.mark.parametrize(
    ("sparse", "kind"), [(False, optim.AdamW), (True, optim.SparseAdam), (True, optim.Adagrad)]
)
@pytest.mark.parametrize("owners", [[1], [1, 0]], ids=len)
@driver
def test_tables_train_and_are_saved_as_in_one_process(owners, sparse, kind, path):
    def build(is_remote):
        options = {"_weight": torch.arange(12.0).view(6, 2).cos(), "sparse": sparse}
        table = (
            RemoteEmbedding(owners, 6, 2, **options) if is_remote else nn.Embedding(6, 2, **options)
        )
        return {"table": table, "optim": kind(table.parameters(), lr=0.1)}

    def run(state):
        for ids in ([0, 1, 1], [5], [0, 4]):
            state["optim"].zero_grad()
            state["table"](torch.tensor(ids)).square().sum().backward()
            for parameter in state["table"].parameters():
                parameter.grad.mul_(0.5)
            state["optim"].step()

    local, spread, loaded = build(False), build(True), build(False)
    run(local), run(spread)
    checkpoint.save(spread, path, collective=False)
    checkpoint.load(loaded, path, collective=False)
    run(local), run(loaded)
    assert_same_state(loaded["table"], local["table"])


def by_torch_save(source, target, _):
    torch.save({key: it.state_dict() for key, it in source.items()}, file := io.BytesIO())
    for key, state in torch.load(io.BytesIO(file.getvalue())).items():
        target[key].load_state_dict(state)


def by_checkpoint(**options):
    def move(source, target, path):
        checkpoint.save(source, path, **options)
        checkpoint.load(target, path, **options)

    return move


@pytest.mark.parametrize(
    "move", [by_torch_save, by_checkpoint(collective=False), by_checkpoint(comm=[0])]
)
@driver
def test_a_plain_optimizers_state_moves_between_one_process_and_owners(move, path):
    def states():
        return [{"model": it, "optim": optim.AdamW(it.parameters(), lr=0.1)} for it in pair(normed)]

    (expected, spread), (local, again) = states(), states()
    train(*expected.values(), steps=6)
    for source, target in [(spread, local), (local, again)]:
        train(*source.values(), steps=2)
        move(source, target, path)
    train(*again.values(), steps=2)
    assert_same_state(again["model"], expected["model"])
    entry = again["optim"].state[next(again["model"].parameters())]
    assert (type(entry["exp_avg"]), type(entry["step"])) == (RemoteTensor, torch.Tensor)


@driver
def test_a_transformers_model_trains_and_generates_with_remote_blocks():
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=2, n_head=2, initializer_range=0.5, eos_token_id=None
    )
    local, ids = transformers.GPT2LMHeadModel(config).double().eval(), torch.arange(8).view(2, 4)
    spread = copy.deepcopy(local)
    for at, block in enumerate(spread.transformer.h):
        spread.transformer.h[at] = RemoteModule.from_module(f"rank:{at}/cpu", block)
    tokens = []
    for model in (local, spread):
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        tokens.append(model.generate(ids, max_new_tokens=4, num_beams=2, pad_token_id=31).tolist())
    assert tokens[0] == tokens[1]
    assert_same_state(spread, local)


class Changing(nn.Module):
    def forward(self, x, log=None, seen=None):
        if log is not None:
            log["outputs"].append(x.sum())
        if seen is not None:
            seen.add(1)
        return x.relu_() * 2, log


@driver
def test_a_change_to_an_argument_reaches_the_caller_or_is_named():
    module, x = RemoteModule("rank:1", Changing), torch.tensor([-1.0, 2.0], requires_grad=True)
    hidden, log = x * 1, {"outputs": []}
    output, same = module(hidden, log)
    (output.sum() + hidden.sum() + log["outputs"][0]).backward()
    assert same is log and hidden.tolist() == [0, 2] and x.grad.tolist() == [1, 4]
    with pytest.raises(mpirpc.MpirpcError, match="changed its argument 'seen', and with a set"):
        module(x * 1, seen=set())
    with pytest.raises(mpirpc.MpirpcError, match="changed its argument 0, and with forward_async"):
        module.forward_async(x * 1).wait()


@driver
def test_modules_start_with_the_weights_of_one_process():
    torch.manual_seed(3)
    local = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    torch.manual_seed(3)
    places = ("rank:1", "rank:0", "rank:1")
    assert_same_state(nn.Sequential(*(RemoteModule(it, nn.Linear, (2, 2)) for it in places)), local)


@driver
def test_what_cannot_be_done_raises():
    embedding, head = nn.Embedding(3, 2), nn.Linear(2, 3)
    head.weight = embedding.weight
    model = nn.Sequential(embedding, RemoteModule.from_module("rank:1", head))
    with pytest.raises(ValueError, match="was tied to one that RemoteModule.from_module has sent"):
        optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="cannot replace 'weight' of a RemoteModule"):
        model[1].weight = embedding.weight
    with pytest.raises(RuntimeError, match="aten.add_.Tensor failed on the owner"), torch.no_grad():
        model[1].weight.add_(torch.ones(7))
    with pytest.raises(mpirpc.MpirpcError, match="aten.t_.default cannot run"), torch.no_grad():
        model[1].weight.t_()
    with pytest.raises(ValueError, match="Adafactor updates each row"):
        optim.Adafactor(RemoteEmbedding([0, 1], 4, 2).parameters())
    assert repr(head.bias.data)[:-1] in repr(model[1].bias)
    assert model[1].bias.detach().numpy().tolist() == head.bias.tolist()


class Count(optim.Optimizer):
    def __init__(self, params, reads=False, fails=False):
        super().__init__(params, {"reads": reads, "fails": fails})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter += 1
            if self.defaults["reads"]:
                parameter.sum().item()
            if self.defaults["fails"]:
                raise ZeroDivisionError


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

    def forward(self):
        first = self.first + 0
        threading.Event().wait(0.001)
        return first - self.second


@pytest.mark.parametrize("reads", [False, True])
@driver
def test_no_forward_or_reader_sees_half_a_step(reads, path):
    model = nn.ModuleList([RemoteModule("rank:1", Difference), RemoteModule("rank:0", Difference)])
    with in_threads(Count(model.parameters(), reads).step), torch.no_grad():
        for _ in range(15):
            assert not model[0]().any()
            checkpoint.save(model, path, collective=False)
            for state in (model.state_dict(), checkpoint.read(path)):
                assert len(torch.cat([*state.values()]).unique()) == 1


@driver
def test_a_step_that_raises_has_done_what_it_did_before_and_holds_nothing():
    model = RemoteModule("rank:1", Difference)
    with pytest.raises(ZeroDivisionError):
        Count(model.parameters(), reads=True, fails=True).step()
    assert model().tolist() == [1, 1]


def backward_on(model):
    loss_of(model).backward()


def step_with(optimizer):
    optimizer.step()


@driver
def test_other_ranks_share_the_gradients_and_may_take_the_step():
    local, spread = pair()
    local, spread = nn.Sequential(local[0], local[2]), nn.Sequential(spread[0], spread[2])
    optimizers = [optim.SGD(model.parameters(), lr=0.1) for model in (local, spread)]
    for is_step_remote in (False, True):
        [optimizer.zero_grad() for optimizer in optimizers]
        backward_on(local), optimizers[0].step()
        mpirpc.rpc_sync(1, backward_on, (spread,))
        mpirpc.rpc_sync(1, step_with, (optimizers[1],)) if is_step_remote else optimizers[1].step()
        assert_same_state(spread, local)


@driver
def test_nothing_stays_on_an_owner():
    before = peers.stat(1, "owned_rrefs")
    model = pair()[1]
    train(model, optim.AdamW(model.parameters()))
    del model
    peers.eventually(lambda: gc.collect() >= 0 and peers.stat(1, "owned_rrefs") == before)


@driver
def test_a_penalty_on_stand_ins_in_a_context():
    def loss(model):
        return loss_of(model) + sum(each.square().sum() for each in model.parameters())

    local, spread = pair()
    loss(local).backward()
    optim.SGD(local.parameters(), lr=0.1).step()
    parameters = [*rrefs(*spread), *map(mpirpc.RRef, spread.parameters())]
    optimizer = mpirpc.optim.DistributedOptimizer(optim.SGD, parameters, lr=0.1)
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [loss(spread)])
        optimizer.step(context)
    assert_same_state(spread, local)
    assert all(each.grad is None for each in spread.parameters())


def test_ddp_over_a_parent_leaves_remote_parameters_alone():
    torch.distributed.init_process_group("mpi", init_method="mpi://")
    torch.manual_seed(0)
    local = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    own = RemoteModule.from_module(f"rank:{peers.peer()}", local[1])
    model = nn.parallel.DistributedDataParallel(nn.Sequential(copy.deepcopy(local[0]), own))
    for each in (local, model):
        train(each, optim.SGD(each.parameters(), lr=0.1))
    assert_same_state(model.module, local)
    torch.distributed.destroy_process_group()


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra, self.scales = base, linear(7), {"extra": 0.5}

    def forward(self, x):
        return self.base(x) + self.extra(x) * self.scales["extra"]


@pytest.mark.parametrize("is_optimizer_first", [False, True])
@driver
def test_a_layer_that_is_put_inside_a_remote_module_moves_to_its_owner(is_optimizer_first):
    models, outputs = pair(normed), []
    for model in models:
        layer = Adapted(base := model[0].get_submodule("0"))
        optimizer = optim.Adam(layer.extra.parameters()) if is_optimizer_first else None
        setattr(model[0], "0", layer)
        train(model, optimizer or optim.Adam(model.parameters()))
        layer.scales["extra"] = 2.0
        outputs.append([model(INPUT), layer(INPUT), base(INPUT), layer.extra.weight + 0])
        assert layer.base is base is model[0].get_submodule("0.base")
    torch.testing.assert_close(*outputs)
    assert type(layer.extra.weight) is RemoteTensor
    assert_same_state(*models)
    for model in models:
        setattr(model[0], "0", model[0].get_submodule("0.base"))
    assert_same_state(*models)


@driver
def test_a_layer_that_cannot_move_changes_nothing():
    local, spread = pair(normed)
    old, layer = spread[0].get_submodule("0"), linear(1)
    graph = layer(INPUT.clone().requires_grad_())
    for new, cause in [(layer, "while a graph"), (spread[3].get_submodule("0"), "another worker")]:
        with pytest.raises(mpirpc.MpirpcError, match=cause):
            setattr(spread[0], "0", new)
        assert spread[0].get_submodule("0") is old
    graph.sum().backward()
    torch.testing.assert_close(spread(INPUT), local(INPUT))


def with_relu(seed):
    return nn.Sequential(linear(seed), nn.ReLU(inplace=True))


@driver
def test_hooks_inside_a_remote_module_see_activations_that_have_gradients():
    models, seen = pair(with_relu), []
    for model in models:
        seen.append(own := [])
        layer = model[0].get_submodule("0")
        handle = layer.register_forward_hook(lambda _, x, y, own=own: own.append(x[0] + y))
        (loss_of(model) + own[0].square().sum()).backward()
        layer(INPUT)
        handle.remove()
        model(INPUT)
    torch.testing.assert_close(*seen)
    assert_same_gradients(*models)
    for hook in (lambda *a: a[2] + 1, lambda *a: a[2].add_(1), lambda *a: a[2].retain_grad()):
        with (
            layer.register_forward_hook(hook),
            pytest.raises(mpirpc.MpirpcError, match="only read"),
        ):
            model(INPUT)


@driver
def test_safetensors_saves_a_stand_ins_value_or_raises(tmp_path):
    local, spread = pair()
    with pytest.raises(mpirpc.MpirpcError, match="has no memory on this rank"):
        safetensors.torch.save_file(dict(spread.named_parameters()), tmp_path / "file")
    safetensors.torch.save_file(spread.state_dict(), tmp_path / "file")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), local.state_dict())


@driver
def test_a_step_asks_about_no_other_models_gradients():
    def bytes_of_a_step():
        before = peers.stat(0, "bytes_sent")
        optimizer.step()
        return peers.stat(0, "bytes_sent") - before

    optimizer = optim.SGD(RemoteModule("rank:1", linear, (0,)).parameters())
    alone = min(bytes_of_a_step() for _ in range(5))
    others = [*RemoteModule("rank:1", nn.ParameterList, ([torch.ones(1)] * 200,)).parameters()]
    assert len(others) == 200 and min(bytes_of_a_step() for _ in range(5)) < 2 * alone
