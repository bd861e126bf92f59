"""What a state may hold, and how it comes back."""

import collections
import copy
import enum
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from mpirpc._memory.views import DTYPES
from mpirpc.checkpoint import CheckpointError, PerRank, StateMismatchError, read
from mpirpc.checkpoint._format import manifest
from tests.support.cuts import counting
from tests.support.ranks import assert_same, data_files, load, save

TEXT = st.text(st.characters(), max_size=5)
KEYS = st.one_of(
    TEXT, st.integers(), st.binary(max_size=3), st.none(), st.tuples(st.integers(), TEXT)
)
VALUES = st.recursive(
    st.one_of(
        KEYS,
        st.booleans(),
        st.floats(),
        st.complex_numbers(),
        st.builds(counting, st.integers(0, 3)),
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
    ),
    max_leaves=12,
)


@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(state=st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_nest_of_values_and_tensors_comes_back(path, state):
    save(state, path)
    assert_same(read(path), state)
    assert list(read(path)) == list(state)
    template = dict.fromkeys(state)
    load(template, path)
    assert_same(template, state)


def test_unusual_values_come_back(path):
    state = {
        "numbers": [float("inf"), -0.0, 10**5000, -(2**53) - 1, 1.0],
        "collections": [{1, "a"}, frozenset([2]), bytearray(b"\0"), collections.Counter({3: 2})],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "numpy": [np.float32(1.5), np.int64(3), np.bool_(True), np.array(["é", "ab"])],
        "dates": np.array(["2020-01-01"], "datetime64[D]"),
        "surrogates": "\ud83d" + "\ude00",
        "random": [random.Random(1).getstate(), np.random.RandomState(1).get_state()],
        "generator": np.random.default_rng(1).bit_generator.state,
    }
    save(state, path)
    assert_same(read(path), state)
    assert type(read(path)["collections"][3]) is collections.Counter


def test_keys_are_only_data(path):
    keys = [
        "../../x",
        "/abs",
        "a\0\n",
        "__metadata__",
        "",
        "a.b",
        "0",
        0,
        "\udc80",
        "\\udc80",
        "a.b#2",
    ]
    state = {key: counting(2) + number for number, key in enumerate(keys)}
    state["a"] = {"b": counting(3)}
    save(state, path)
    assert_same(read(path), state)
    assert [file.name for file in data_files(path)] == ["00000.safetensors"]
    assert [child.name for child in path.parent.iterdir()] == [path.name]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_bit_for_bit(path, small_blocks):
    state = {}
    for name, dtype in DTYPES.items():
        if (
            not name.startswith("bits")
            and name.removeprefix("u").removeprefix("int") not in "1234567"
        ):
            raw = torch.randint(2 if name == "bool" else 256, (5, 16), dtype=torch.uint8)
            state[name] = raw.view(dtype)
    assert len(state) >= 20
    save(state, path)
    assert_same(read(path), state)


def test_views_save_and_load_by_value(path, small_blocks):
    def views(base):
        image = base.reshape(2, 3, 4, 5).clone(memory_format=torch.channels_last)
        return [base.clone().T, base.clone()[1::3, 2:], image, base[0, 0].clone(), base[:0]]

    base = counting(10, 12)
    complex_ = torch.complex(base, base)
    state = {
        "views": views(base),
        "lazy": [complex_.conj(), complex_.conj().imag, base[0].expand(3, 12)],
    }
    save(state, path)
    assert_same(read(path), state)
    template = {"views": views(torch.zeros(10, 12)), "lazy": None}
    template["views"][4] = torch.zeros(0, 12)
    strides = [tensor.stride() for tensor in template["views"]]
    load(template, path)
    assert_same(template, state)
    assert [tensor.stride() for tensor in template["views"]] == strides


def test_arrays_load_in_place_whatever_their_strides_or_byte_order(path):
    base = np.arange(12.0).reshape(3, 4)
    frozen = base.copy()
    frozen.flags.writeable = False
    state = [base, base[::-1], base.astype(">f8"), np.asfortranarray(base), frozen, np.array(5)]
    save(state, path)
    zeros = np.zeros((3, 4))
    template = [
        zeros.copy(),
        zeros.copy()[::-1],
        zeros.astype(">f8"),
        zeros.T.copy().T,
        zeros,
        np.array(0),
    ]
    zeros.flags.writeable = False
    before = list(template)
    load(template, path)
    for found, expected, old in zip(template, state, before, strict=True):
        np.testing.assert_array_equal(found, expected)
        assert (found is old) == old.flags.writeable
    assert not zeros.any()


def test_plain_values_are_replaced_inside_the_users_containers(path):
    Point = collections.namedtuple("Point", "step weights")
    save({"history": [3.0, 2.0], "best": {"a": counting(2)}, "point": Point(7, counting(2))}, path)
    history, best, weights = [], {}, torch.zeros(2)
    state = {"history": history, "best": best, "point": Point(0, weights)}
    load(state, path)
    assert_same([history, best], [[3.0, 2.0], {"a": counting(2)}])
    assert state["point"].step == 7 and state["point"].weights is weights
    assert weights.tolist() == [1, 2]


def test_an_object_may_hand_out_its_own_containers(path):
    class Seen:
        def __init__(self, items):
            self.items = items

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items.clear()
            self.items.extend(state["items"])

    save(Seen([1, 2]), path)
    fresh = Seen([])
    load(fresh, path)
    assert fresh.items == [1, 2]


def training(make_optimizer, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    model[0].bias.requires_grad_(False)
    optimizer = make_optimizer(
        [{"params": model[0].parameters()}, {"params": model[1:].parameters()}]
    )
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 4])
    return {
        "model": model,
        "optim": optimizer,
        "lr": schedule,
        "rng": PerRank(torch.default_generator),
    }


def train(state, steps):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.randn(5, 4)).square().mean().backward()
        state["optim"].step()
        state["lr"].step()
    return copy.deepcopy(state["model"].state_dict())


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda groups: torch.optim.AdamW(groups, 0.1, amsgrad=True),
        lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9),
        lambda groups: torch.optim.Adagrad(groups, 0.1),
        lambda groups: torch.optim.Adafactor(groups),
        lambda groups: torch.optim.NAdam(groups, torch.tensor(0.1)),
    ],
)
def test_training_resumes_exactly_in_a_new_optimizer_or_a_used_one(path, make_optimizer):
    state = training(make_optimizer, seed=0)
    train(state, 3)
    save(state, path)
    expected = train(state, 3)
    for resumed in (training(make_optimizer, seed=1), state):
        load(resumed, path)
        assert_same(train(resumed, 3), expected)


def test_an_optimizer_for_other_parameters_is_refused(path):
    def stepped(*sizes):
        parameters = [nn.Parameter(torch.ones(size)) for size in sizes]
        optimizer = torch.optim.Adam(parameters)
        sum(parameter.sum() for parameter in parameters).backward()
        optimizer.step()
        return {"optim": optimizer}

    save(stepped(2, 3), path)
    with pytest.raises(StateMismatchError, match=r"'optim' has groups of \[1\] .* \[2\] were"):
        load(stepped(2), path)
    with pytest.raises(StateMismatchError, match=r"'optim.state.1' is for .* \[4\], but \[3\]"):
        load(stepped(2, 4), path)


def test_tied_weights_are_stored_once(path):
    def model():
        embedding, head = nn.Embedding(1000, 16), nn.Linear(16, 1000, bias=False)
        head.weight = embedding.weight
        return nn.Sequential(embedding, head)

    saved, tied, untied = (
        model(),
        model(),
        {"0.weight": torch.zeros(1000, 16), "1.weight": torch.zeros(1000, 16)},
    )
    save(saved, path)
    assert data_files(path)[0].stat().st_size < 1.1 * saved[0].weight.nbytes
    load(tied, path)
    load(untied, path)
    assert_same(tied.state_dict(), saved.state_dict())
    assert_same(untied, saved.state_dict())
    assert read(path).keys() == untied.keys()


def test_every_mismatch_is_listed_before_anything_changes(path):
    save(
        {
            "same": counting(2),
            "shape": counting(2),
            "extra": {"a": 1, "b": 2},
            "kind": 1,
            "step": 5,
            "cast": counting(1),
        },
        path,
    )
    state = {"same": torch.zeros(2), "shape": torch.zeros(3), "kind": torch.zeros(1), "step": 0}
    state |= {"absent": torch.zeros(1), "cast": torch.zeros(1, dtype=torch.int32)}
    before = copy.deepcopy(state)
    with pytest.raises(StateMismatchError) as caught:
        load(state, path)
    for phrase in (
        "'absent' is missing",
        "'extra' is unexpected",
        "'shape' has the shape [3], but [2] was saved",
        "'kind' is a tensor, but a plain value was saved",
        "'cast' is of int32, which cannot hold the saved float32",
    ):
        assert phrase in str(caught.value)
    assert_same(state, before)

    report = load(state, path, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["absent"], ["extra"])
    assert set(report.mismatched_keys) == {"shape", "kind", "cast"}
    assert_same(state, {**before, "same": counting(2), "step": 5})


def test_a_module_without_parameters_does_not_swallow_saved_ones(path):
    save({"model": nn.Linear(1, 1)}, path)
    with pytest.raises(StateMismatchError, match="'model' is unexpected"):
        load({"model": nn.ReLU()}, path)


def test_an_object_is_not_given_a_plain_value_as_its_state(path):
    save({"scaler": None}, path)
    with pytest.raises(StateMismatchError, match="'scaler' has a state dict, but a plain value"):
        load({"scaler": torch.amp.GradScaler("cpu")}, path)


def test_a_wrapper_that_forwards_attributes_counts_as_its_object(path):
    class Wrapper:
        def __init__(self):
            self.inner = nn.Linear(2, 2)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    saved, fresh = Wrapper(), Wrapper()
    save([saved], path)
    load([fresh], path)
    assert_same(fresh.state_dict(), saved.state_dict())


def test_loading_casts_as_load_state_dict_does(path):
    save({"w": counting(3) / 7}, path)
    state = {"w": torch.zeros(3, dtype=torch.bfloat16)}
    load(state, path)
    assert_same(state["w"], (counting(3) / 7).bfloat16())


def test_autograd_notices_a_load(path):
    weight = nn.Parameter(torch.ones(2))
    save([weight], path)
    loss = (weight * weight).sum()
    load([weight], path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [1, print], r"'run.bad.1', of type builtin_function"),
        (lambda: enum.IntEnum("Mode", "FAST").FAST, "'run.bad', of type Mode"),
        (lambda: np.array([None]), "'run.bad', of type NumPy array of object"),
        (lambda: {object(): 1}, "the key <object .* of 'run.bad'"),
        (lambda: {torch.ones(2): 1}, "the key tensor.* of 'run.bad'"),
        (lambda: {float("nan"): 1}, "the key nan of 'run.bad'"),
        (lambda: torch.ones(2, 2).to_sparse_csr(), "'run.bad': .* compressed sparse"),
        (lambda: torch.ones(2, device="meta"), "'run.bad': .* meta device"),
        (lambda: nn.LazyLinear(2), "'run.bad.weight': .* lazy module"),
        (lambda: PerRank([PerRank(1)]), "'run.bad.0': a PerRank inside another"),
        (cycle, "'run.bad.*more than 64 levels deep, or contains itself"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_value_that_cannot_be_stored_is_refused_by_name(path, make, message):
    with pytest.raises(CheckpointError, match=message):
        save({"run": {"bad": make()}}, path)
    assert not path.exists()


@pytest.mark.parametrize("part", [slice(0, 2), slice(2, 4), slice(0, 4, 2)])
def test_a_tensor_whose_storage_was_freed_is_neither_saved_nor_loaded(path, part):
    save({"w": counting(2)}, path)
    freed = torch.ones(4)[part]
    freed.untyped_storage().resize_(0)
    for call in (save, load):
        with pytest.raises(CheckpointError, match="'w': its storage has been freed"):
            call({"w": freed}, path)
    assert_same(read(path), {"w": counting(2)})


@pytest.mark.parametrize("wrap", [lambda inner: {"k": inner}, lambda inner: [inner]])
@pytest.mark.parametrize("core", [1, [], {}, counting(1)])
def test_whatever_depth_saves_also_loads(path, wrap, core):
    state = core
    for _ in range(64):
        state = wrap(state)
    for candidate in (state, wrap(state)):
        try:
            save(candidate, path)
        except CheckpointError as error:
            assert candidate is not state and "64 levels" in str(error)
        else:
            assert candidate is state
    assert_same(read(path), state)


def test_a_manifest_too_large_to_load_is_not_saved(path, monkeypatch):
    save({"step": 1}, path)
    monkeypatch.setattr(manifest, "MAX_BYTES", 1000)
    with pytest.raises(CheckpointError, match="over the limit of 1,000.*'blob'"):
        save({"step": 2, "blob": bytes(1000)}, path)
    assert read(path) == {"step": 1}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_on_a_gpu_save_and_load(path, small_blocks):
    save({"w": counting(10, 12).cuda().T}, path)
    state = {"w": torch.zeros(12, 10, device="cuda")}
    load(state, path)
    assert torch.equal(state["w"].cpu(), counting(10, 12).T)
