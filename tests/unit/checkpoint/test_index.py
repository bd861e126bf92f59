"""Finding a shard in a flat state dict, as torch does."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from mpirpc import sharding
from mpirpc.checkpoint import (
    MetadataIndex,
    find_state_dict_object,
)
from mpirpc.testing import fake_world
from tests.support.cuts import counting, cpus


def test_equality_and_hash_ignore_the_hint():
    assert MetadataIndex("a", [1, 2], index=0) == MetadataIndex("a", torch.Size([1, 2]), index=9)
    assert (
        len({MetadataIndex("a", [1], 0), MetadataIndex("a", (1,), 5), MetadataIndex("a", [1])}) == 1
    )
    assert (
        len(
            {
                MetadataIndex("a"),
                MetadataIndex("b"),
                MetadataIndex("a", [0]),
                MetadataIndex("a", [1]),
            }
        )
        == 4
    )


@pytest.mark.parametrize("hint", [None, 0, 1, 99, -1, -99])
def test_a_shard_is_found_whatever_the_hint(hint):
    with fake_world(1, 2):
        state = {"st": sharding.rand(sharding.ChunkShardingSpec(0, cpus([1, 0, 1])), 24)}
    for offset, shard in zip([0, 16], state["st"].local_shards(), strict=True):
        assert find_state_dict_object(state, MetadataIndex("st", [offset], hint)) is shard.tensor
    with pytest.raises(ValueError, match="Could not find shard"):
        find_state_dict_object(state, MetadataIndex("st", [8], hint))
    with pytest.raises(ValueError, match="no offset was provided"):
        find_state_dict_object(state, MetadataIndex("st", index=hint))


@pytest.mark.parametrize(
    ("name", "offset", "phrase"),
    [
        ("tensor", None, None),
        ("tensor", [0, 0], None),
        ("value", None, None),
        ("tensor", [0, 1], "is not a ShardedTensor"),
        ("value", [0], "is not a ShardedTensor"),
        ("absent", None, "Could not find FQN"),
    ],
)
def test_other_values_are_found_as_torch_finds_them(name, offset, phrase):
    state = {"tensor": counting(2, 2), "value": [1, 2]}
    theirs = (dcp.utils.find_state_dict_object, dcp.metadata.MetadataIndex)
    for find, index in [(find_state_dict_object, MetadataIndex), theirs]:
        if phrase is None:
            assert find(state, index(name, offset)) is state[name]
        else:
            with pytest.raises(ValueError, match=phrase):
                find(state, index(name, offset))
