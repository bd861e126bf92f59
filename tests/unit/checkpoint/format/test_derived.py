"""Tensors that are made from stored ones, against the same operations on real tensors."""

from random import Random

import pytest
import torch
from safetensors.torch import save_file

from mpirpc.checkpoint._format.derived import derive
from mpirpc.checkpoint._format.reader import open_source
from mpirpc.sharding.internal import Box
from tests.support.cuts import counting
from tests.support.ranks import assert_same


def conversion_of(seed, needs_values):
    def convert(tensors):
        random = Random(seed)
        tensor = torch.stack(tensors[:2], dim=random.randrange(-3, 3))
        for _ in range(4):
            dim, other = (random.randrange(-tensor.ndim, tensor.ndim) for _ in range(2))
            parts = torch.chunk(tensor, 2, dim=dim)
            tensor = random.choice(
                [
                    torch.cat(parts[::-1], dim=dim),
                    parts[0].contiguous(),
                    torch.transpose(tensor, dim0=dim, dim1=other),
                    torch.split(tensor, [0, tensor.shape[dim]], dim=dim)[1],
                ]
            )
        return {"result": tensor.flip(0) if needs_values else tensor, "same": tensors[2]}

    return convert


@pytest.mark.parametrize("needs_values", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_any_box_of_a_result_is_that_of_the_real_conversion(tmp_path, seed, needs_values):
    tensors = {name: counting(3, 5) + 100 * at for at, name in enumerate("abc")}
    save_file(tensors, tmp_path / "x.safetensors")
    source, random = open_source(tmp_path / "x.safetensors"), Random(seed)
    convert = conversion_of(seed, needs_values)
    derived = derive(source, [source.tensors[name] for name in tensors], convert)
    for name, expected in convert(list(tensors.values())).items():
        assert_same(source.whole(derived[name]), expected)
        corner = tuple(map(random.randrange, expected.shape))
        box = Box(
            corner,
            tuple(random.randint(1, n - at) for n, at in zip(expected.shape, corner, strict=True)),
        )
        part = box.view(expected, Box.whole(expected.shape))
        assert_same(source.part(derived[name], box, torch.float64), part.double())
    source.close()
