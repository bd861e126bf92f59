"""Values that differ between ranks under one key, with every rank played in this process."""

from random import Random

import numpy as np
import pytest
import torch
from torch import nn

from mpirpc.checkpoint import PerRank, StateMismatchError, read
from mpirpc.cli import main
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, counting, cpus, cut
from tests.support.ranks import assert_same, load, load_together, on_ranks, save_together


def random_value(random, depth=0):
    """Small, so that two ranks often have equal parts."""
    kind = random.choice(["number", "tensor", "dict"] if depth < 2 else ["number", "tensor"])
    number = random.randrange(2)
    if kind == "dict":
        return {key: random_value(random, depth + 1) for key in "abc" if random.random() < 0.7}
    return number if kind == "number" else counting(1 + random.randrange(2)) + number


def varied(value, random):
    """The same kind of container at each key, with other leaves and some keys left out."""
    if isinstance(value, dict):
        return {key: varied(it, random) for key, it in value.items() if random.random() < 0.8}
    return random_value(random, 2) if random.random() < 0.4 else value


@pytest.mark.parametrize("seed", range(30))
def test_on_the_same_ranks_each_gets_exactly_what_it_saved(path, seed):
    random = Random(seed)
    common = {key: random_value(random) for key in "xyz"}
    saved = [{"all": varied(common, random)} for _ in range(random.randint(2, 4))]
    assert save_together(saved, path) == []
    loaded = [{"all": None} for _ in saved]
    load_together(loaded, path)
    assert_same(loaded, saved)


def stage(seed, layers):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.BatchNorm1d(3), *(nn.Linear(3, 3) for _ in range(layers)))
    model[1].bias.requires_grad_(layers != 1)  # so that this stage has no state for that number
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * layers)
    return {"model": model, "optim": optimizer, "rng": torch.Generator().manual_seed(seed)}


def trained(state):
    state["optim"].zero_grad()
    state["model"](torch.randn(4, 3, generator=state["rng"])).square().sum().backward()
    state["optim"].step()
    return state


def test_pipeline_stages_under_the_same_keys_each_train_on_as_they_would_have(path):
    saved = [trained(stage(rank, layers=rank + 1)) for rank in range(3)]
    save_together(saved, path)
    loaded = [stage(9, layers=rank + 1) for rank in range(3)]
    load_together(loaded, path)
    for ours, theirs in zip(map(trained, loaded), map(trained, saved), strict=True):
        for key in ("model", "optim"):
            assert_same(dict(ours[key].state_dict()), dict(theirs[key].state_dict()))


def test_groups_of_ranks_each_get_their_own_sharded_tensor_in_any_cut(path):
    def build(rank, dim, scale):
        group = rank // 2
        spec = ChunkShardingSpec(dim, cpus([2 * group, 2 * group + 1]))
        weight = cut(scale * (counting(4, 4) + group % 2), spec)
        return {"w": weight, "tied": weight}

    save_together(on_ranks(6, lambda rank: build(rank, 0, 1)), path)
    loaded = on_ranks(6, lambda rank: build(rank, 1, 0))
    load_together(loaded, path)
    for rank, state in enumerate(loaded):
        assert_holds(state["w"], counting(4, 4) + rank // 2 % 2)
    assert main(["ckpt", "verify", str(path)]) == 0


def test_arrays_sparse_tensors_and_ties_come_back_too(path):
    def build(rank):
        tied = counting(2) * rank
        sparse = (torch.eye(3) * (counting(3) > rank)).to_sparse()
        return {"a": tied, "b": tied, "array": np.arange(3) * rank, "sparse": sparse}

    save_together([build(rank) for rank in range(3)], path)
    loaded = [build(7) for _ in range(3)]
    load_together(loaded, path)
    for rank, state in enumerate(loaded):
        expected = build(rank)
        assert_same(state.pop("sparse").to_dense(), expected.pop("sparse").to_dense())
        assert_same(state, expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("ranks", [1, 3])
def test_on_another_number_of_ranks_the_load_names_the_key_and_changes_nothing(path, ranks, strict):
    save_together([{"w": torch.ones(2), "data": {"position": rank}} for rank in range(2)], path)
    for data in (None, {}, {"position": 5}):
        states = [{"w": torch.zeros(2), "data": data} for _ in range(ranks)]
        with pytest.raises(StateMismatchError, match="'data.position' was not the same on the 2"):
            load_together(states, path, strict)
        assert not states[0]["w"].any()
    assert read(path)["data"] == {"position": [0, 1]}


@pytest.mark.parametrize(
    ("on_resize", "expected"),
    [("wrap", [0, 1, 0]), ("keep", [5] * 3), (lambda saved: saved[-1], [1] * 3)],
)
def test_the_advice_to_use_a_per_rank_works(path, on_resize, expected):
    save_together([{"data": {"position": rank, "seed": 7}} for rank in range(2)], path)
    states = [{"data": PerRank({"position": 5, "seed": 7}, on_resize)} for _ in range(3)]
    load_together(states, path)
    assert [state["data"].value for state in states] == [
        {"position": position, "seed": 7} for position in expected
    ]


def test_a_rank_that_saved_no_copy_gets_nobodys(path):
    save_together([{"x": 1}, {"x": 2}, {"y": 3}], path)
    with pytest.raises(StateMismatchError, match=r"ranks \[2\]: 'x' .* this rank saved none"):
        load_together([{"x": 0}, {"x": 0}, {"x": 0, "y": 0}], path)


@pytest.mark.parametrize("as_dict", [False, True])
def test_batch_norm_under_ddp_loads_anywhere(path, as_dict):
    def replica(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model(torch.randn(4, 2) + rank)
        return model

    saved = [replica(rank) for rank in range(2)]
    save_together([model.state_dict() if as_dict else model for model in saved], path)
    loaded = [replica(5) for _ in range(2)]
    load_together(loaded, path)
    load(alone := replica(5), path)
    for ours, theirs in zip([*loaded, alone], [*saved, saved[0]], strict=True):
        assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(read(path), saved[0].state_dict())


def test_an_export_for_from_pretrained_refuses_to_pick_one_stage(path, tmp_path, capsys):
    save_together([{"weight": counting(2) * rank} for rank in range(2)], path)
    assert main(["ckpt", "export", str(path), str(tmp_path / "out")]) == 1
    assert "'weight' was not the same on all ranks" in capsys.readouterr().err
    assert main(["ckpt", "export", str(path), str(tmp_path / "all.pt")]) == 0
    assert_same(torch.load(tmp_path / "all.pt"), {"weight": [counting(2) * 0, counting(2)]})
