"""Boxes and layouts, against painting a NumPy array cell by cell."""

import itertools
import math
from random import Random

import numpy as np
import pytest
import torch

from mpirpc.sharding._boxes import Box, boxes_between, find_gap, find_overlap, span, tile_exactly
from mpirpc.sharding._layout import cells_in, chunked, layout_of
from tests.support.cuts import random_boxes, random_shape


def index(box):
    return tuple(slice(at, at + size) for at, size in zip(*box, strict=True))


def any_box(random, shape):
    offsets = [random.randrange(size) for size in shape]
    sizes = [random.randint(1, size - at) for at, size in zip(offsets, shape, strict=True)]
    return Box(tuple(offsets), tuple(sizes))


def tiling(random, shape):
    return [Box(tuple(o), tuple(s)) for o, s in random_boxes(random, [0] * len(shape), shape, 5)]


def test_gaps_and_overlaps_are_found_exactly():
    random = Random(1)
    for _ in range(1500):
        shape = random_shape(random)
        boxes = tiling(random, shape)
        for _ in range(random.randint(0, 2)):
            if boxes and random.random() < 0.6:
                boxes.pop(random.randrange(len(boxes)))
            else:
                boxes.append(any_box(random, shape))
        paint = np.zeros(shape, int)
        for box in boxes:
            paint[index(box)] += 1
        assert tile_exactly(boxes, shape) == (paint == 1).all()
        pair = find_overlap(boxes)
        assert (pair is not None) == (paint > 1).any()
        if pair:
            assert boxes[pair[0]].overlap(boxes[pair[1]])
        elif not paint.all():
            gap = paint[index(find_gap(boxes, shape))]
            assert gap.size and not gap.any()


def test_a_range_of_elements_is_cut_into_boxes_in_order():
    random = Random(2)
    for _ in range(500):
        shape = tuple(random_shape(random))
        numbers = np.arange(math.prod(shape)).reshape(shape)
        start = random.randrange(numbers.size)
        end = random.randint(start + 1, numbers.size)
        boxes = list(boxes_between(shape, start, end))
        assert [n for box in boxes for n in numbers[index(box)].ravel()] == list(range(start, end))
        assert len(boxes) < 2 * len(shape)
        box = any_box(random, shape)
        assert span(box, shape) == (numbers[index(box)].min(), numbers[index(box)].max() + 1)


def test_a_layout_gives_back_the_cells_that_a_box_touches():
    random = Random(3)
    for _ in range(500):
        shape = random_shape(random)
        cells = [(box, random.randrange(4)) for box in tiling(random, shape)]
        layout, wanted = layout_of(cells, 4), any_box(random, shape)
        found = [(box, holder % 4) for box, holder in cells_in(layout, wanted)]
        assert sorted(found) == sorted(cell for cell in cells if cell[0].overlap(wanted))
        holders = [holder for _, holder in cells_in(layout, Box.whole(shape))]
        assert len(set(holders)) == len(cells)


def test_a_mesh_cuts_as_nested_torch_chunks_do():
    random = Random(4)
    for _ in range(400):
        shape = [random.randint(1, 13) for _ in range(random.randint(1, 2))]
        mesh = [random.randint(1, 4) for _ in range(random.randint(1, 3))]
        order = list(range(math.prod(mesh)))
        if random.random() < 0.3:
            random.shuffle(order)
        ranks, dims = np.array(order).reshape(mesh), [random.randrange(len(shape)) for _ in mesh]
        expected, painted = torch.full(shape, -1), torch.full(shape, -1)
        for coordinate in itertools.product(*map(range, mesh)):
            part = expected
            for count, dim, at in zip(mesh, dims, coordinate, strict=True):
                chunks = part.chunk(count, dim)
                part = chunks[at] if at < len(chunks) else part.narrow(dim, 0, 0)
            part.fill_(int(ranks[coordinate]))
        for box, rank in cells_in(chunked(Box.whole(shape), ranks, dims), Box.whole(shape)):
            painted[index(box)] = rank
        assert torch.equal(painted, expected)


@pytest.mark.parametrize(
    ("mesh", "dims", "shape"),
    [([4096], [0], (50257, 768)), ([64, 64], [1, 0], (4096, 8192)), ([64, 64], [0, 0], (8192, 3))],
)
def test_a_regular_cut_over_thousands_of_ranks_is_a_tiling_or_two(mesh, dims, shape):
    whole = Box.whole(shape)
    layout = chunked(whole, np.arange(4096).reshape(mesh), dims)
    assert len(layout) <= 2
    assert len(layout_of(cells_in(layout, whole), 4096)) <= 2
