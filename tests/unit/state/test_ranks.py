"""Saving on some ranks and loading on others, with every rank played in this process."""

import json
import os
import pickle
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from mpirpc import sharding
from mpirpc._state import plan
from mpirpc._state.planning import PlanMemory
from mpirpc.checkpoint import CheckpointError, PerRank, StateMismatchError, read
from mpirpc.sharding import ChunkShardingSpec, EnumerableShardingSpec, ShardMetadata
from tests.support.cuts import assert_holds, counting, cpus, cut, random_shape, random_spec
from tests.support.ranks import (
    Together,
    assert_same,
    data_files,
    load,
    load_together,
    on_ranks,
    save,
    save_together,
)


def by_rows(whole, ranks):
    return cut(whole, ChunkShardingSpec(0, cpus(ranks)))


@pytest.mark.parametrize("seed", range(40))
def test_any_sharding_loads_as_any_other(path, small_blocks, monkeypatch, seed):
    monkeypatch.setattr(plan, "SMALLEST_SPLIT", 64)
    random = Random(seed)
    dtypes = [torch.float32, torch.int16, torch.complex128]
    wholes = [counting(*random_shape(random), dtype=random.choice(dtypes)) for _ in range(8)]

    def states(tensors):
        size = random.randint(1, 5)
        specs = [random.random() < 0.75 and random_spec(random, t.shape, size) for t in tensors]
        pairs = list(zip(tensors, specs, strict=True))
        return on_ranks(size, lambda _: [cut(t, spec) if spec else t.clone() for t, spec in pairs])

    assert save_together(states(wholes), path) == []
    assert_same(read(path), wholes)
    loaded = states([torch.zeros_like(whole) for whole in wholes])
    load_together(loaded, path)
    for state in loaded:
        for tensor, whole in zip(state, wholes, strict=True):
            (assert_same if isinstance(tensor, torch.Tensor) else assert_holds)(tensor, whole)


@pytest.mark.parametrize(
    "shapes", [[(1024, 1024)], [(100, 100)] * 40, [(1, 700, 1000), (5,), (900, 500)]]
)
def test_replicated_tensors_are_written_once_and_by_all(path, shapes):
    state = [torch.rand(shape) for shape in shapes]
    save_together([state] * 4, path)
    written = [sum(t.nbytes for t in load_file(file).values()) for file in data_files(path)]
    assert sum(written) == sum(tensor.nbytes for tensor in state)
    assert len(written) == 4 and max(written) < 1.1 * min(written)
    assert_same(read(path), state)


def test_a_rank_reads_only_the_blocks_that_it_needs(path, monkeypatch):
    whole = torch.rand(4096, 1024)
    save_together(on_ranks(2, lambda _: [by_rows(whole, range(2))]), path)
    data_files(path)[1].unlink()
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    state = on_ranks(5, lambda _: [by_rows(torch.zeros_like(whole), range(5))])[1]
    load(state, path)
    assert_holds(state[0], whole)
    assert sum(counts) < whole.nbytes / 5 + 2 * 2**20


def test_ranks_may_hold_different_keys(path):
    def stages(value):
        return lambda rank: {"step": value, "model": {f"layer{rank}": counting(2) * rank * value}}

    assert save_together(on_ranks(3, stages(4)), path) == []
    assert read(path)["model"].keys() == {"layer0", "layer1", "layer2"}
    states = on_ranks(3, stages(0))
    load_together(states, path)
    assert_same(states, on_ranks(3, stages(4)))
    with pytest.raises(StateMismatchError, match="'model.layer2' is unexpected"):
        load_together(states[:2], path)
    with pytest.raises(StateMismatchError, match=r"ranks \[3\]: 'model.layer3' is missing"):
        load_together(on_ranks(4, stages(0)), path)


def test_of_values_that_differ_only_the_odd_copies_are_written_again(path):
    def build(rank):
        large = torch.zeros(1024, 1024)
        large[-1, -1] = rank == 2
        return {"seed": rank, "same": {"x": 1}, "large": large, "batch": torch.ones(rank + 1)}

    save_together(states := on_ranks(3, build), path)
    by_rank = {key: [state[key] for state in states] for key in ("seed", "large", "batch")}
    assert_same(read(path), {**by_rank, "same": {"x": 1}})
    assert sum(file.stat().st_size for file in data_files(path)) // states[0]["large"].nbytes == 2


def test_a_key_may_have_another_number_of_dimensions_on_another_rank(path):
    save_together([{"x": counting(3, 3)}, {"x": counting(3)}], path)
    assert_same(read(path), {"x": [counting(3, 3), counting(3)]})


def test_groups_that_each_hold_a_whole_sharded_tensor_are_replicas(path):
    def build(rank):
        return [by_rows(counting(4, 4) + n, [0, 1] if rank < 2 else [2, 3]) for n in range(2)]

    save_together(on_ranks(4, build), path)
    assert [len(load_file(file)) for file in data_files(path)] == [1] * 4
    assert_same(read(path), [counting(4, 4), counting(4, 4) + 1])


def test_weights_that_only_some_ranks_tie_are_stored_apart(path):
    shared = counting(2)
    save_together([{"b": shared + 1}, {"a": shared, "b": shared}], path)
    assert_same(read(path), {"a": shared, "b": [shared + 1, shared]})


def test_tied_shards_are_stored_once_even_where_a_rank_has_none(path):
    save_together(on_ranks(3, lambda _: [by_rows(counting(2, 2), [0, 1])] * 2), path)
    assert [list(load_file(file)) for file in data_files(path)] == [["0"], ["0"]]


def test_states_that_cannot_be_joined_are_refused(path):
    with pytest.raises(CheckpointError, match="'x' is a dict on rank 0, but a tensor on rank 1"):
        save_together([{"x": {}}, {"x": counting(1)}], path)
    with pytest.raises(CheckpointError, match=r"'x' is a sharded tensor, \[2\].* \[3\].* rank 1"):
        save_together(on_ranks(2, lambda rank: {"x": by_rows(counting(2 + rank), [0, 1])}), path)
    with pytest.raises(CheckpointError, match="no rank wrote some shards of 'x'"):
        save_together(on_ranks(2, lambda r: {} if r else {"x": by_rows(counting(4), [0, 1])}), path)
    with pytest.raises(CheckpointError, match="'0' with collective=False: it is sharded"):
        save(on_ranks(2, lambda _: [by_rows(counting(4), [0, 1])])[0], path)
    assert list(path.iterdir()) == []


def own(rank):
    return {"seen": [rank] * rank, "noise": counting(3) * rank}


def test_per_rank_values_return_to_their_own_rank(path):
    assert save_together(on_ranks(3, lambda rank: {"mine": PerRank(own(rank))}), path) == []
    states = on_ranks(3, lambda _: {"mine": PerRank(own(0))})
    load_together(states, path)
    assert_same([state["mine"].value for state in states], [own(0), own(1), own(2)])
    assert_same(read(path), {"mine": [own(0), own(1), own(2)]})
    with pytest.raises(StateMismatchError, match="'mine' is not marked PerRank"):
        load_together(on_ranks(3, lambda _: {"mine": own(0)}), path)
    with pytest.raises(StateMismatchError, match="'mine.noise' is unexpected"):
        load_together(on_ranks(3, lambda _: {"mine": PerRank({"seen": []})}), path)


@pytest.mark.parametrize(
    ("on_resize", "expected"),
    [
        ("keep", [own(9)] * 3),
        ("wrap", [own(1), own(2), own(1)]),
        (lambda saved: sum(value["noise"] for value in saved), [counting(3) * 3] * 3),
    ],
)
def test_per_rank_values_on_another_number_of_ranks_need_a_rule(path, on_resize, expected):
    save_together(on_ranks(2, lambda rank: [PerRank(own(rank + 1))]), path)
    with pytest.raises(
        StateMismatchError, match="saved by 2 ranks but is being loaded by 3; set its on_resize"
    ):
        load_together(on_ranks(3, lambda _: [PerRank(own(9))]), path)
    states = on_ranks(3, lambda _: [PerRank(own(9), on_resize)])
    load_together(states, path)
    assert_same([state[0].value for state in states], expected)


def test_the_manifest_lists_neither_shards_nor_per_rank_values(path):
    def tree_and_layouts(ranks):
        places = [ShardMetadata([2 * r, 0], [2, 3], f"rank:{r}/cpu") for r in range(ranks)]
        specs = [ChunkShardingSpec(0, cpus(range(ranks))), EnumerableShardingSpec(places)] * 3

        def build(rank):
            return [PerRank(bytes(500)), *(sharding.ones(spec, 2 * ranks, 3) for spec in specs)]

        save_together(on_ranks(ranks, build), path)
        assert_same(read(path)[1:], [torch.ones(2 * ranks, 3)] * 6)
        manifest = json.loads((path / "manifest.json").read_text())
        return manifest["tree"], manifest["layouts"]

    (tree, _), (larger_tree, layouts) = tree_and_layouts(2), tree_and_layouts(70)
    assert larger_tree == tree
    assert layouts == [[[[0, 0], [2, 3], 0, [[0, 70, 1]]]]]


def test_a_remembered_plan_serves_while_only_values_change(path, monkeypatch):
    memories, plans, assign = [PlanMemory() for _ in range(3)], [], plan.Planner._assign
    monkeypatch.setattr(plan.Planner, "_assign", lambda *args: plans.append(1) or assign(*args))

    def check(step, rows=6, odd=0):
        def build(rank):
            own = {f"stage{rank % 2}": [step, rank % 2], "b": counting(4) + step + odd * rank}
            return {**own, "w": by_rows(counting(rows, 2) * step, range(3)), "r": PerRank(step)}

        save_together(on_ranks(3, build), path, memories)
        b = [counting(4) + step + rank for rank in range(3)] if odd else counting(4) + step
        expected = {"stage0": [step, 0], "stage1": [step, 1], "b": b}
        assert_same(read(path), {**expected, "w": counting(rows, 2) * step, "r": [step] * 3})
        return len(plans)

    assert [check(1), check(2), check(3, odd=1), check(4, odd=1), check(5)] == [1, 1, 2, 2, 3]
    assert [check(6, rows=7), check(7, rows=7)] == [4, 4]
    memories[2] = PlanMemory()
    assert check(8, rows=7) == 4


def test_what_a_replica_tells_the_leader_does_not_grow_with_its_tensors(path, monkeypatch):
    sizes, everyone = [], Together._everyone

    def recording(*arguments):
        replies = everyone(*arguments)
        sizes.append(len(pickle.dumps(replies[-1])))
        return replies

    monkeypatch.setattr(Together, "_everyone", recording)
    states = [[torch.full((1,), rank * (n % 10 == 0)) for n in range(500)] for rank in range(2)]
    save_together(states, path)
    assert sum(isinstance(value, list) for value in read(path)) == 50
    assert sum(sizes) < 600
