"""A lookup's distinct ids. NumPy and torch give the answers."""

import numpy as np
import pytest
import torch

from mpirpc.nn._distinct import distinct, expand


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 5000])
@pytest.mark.parametrize("limit", [1, 7, 2**31 - 1, 2**54 - 1, 2**55 - 1, 2**63 - 1])
def test_ids_are_grouped_as_numpy_groups_them(count, limit):
    random = np.random.default_rng(0)
    ids = np.append(random.integers(limit, size=50), [0, limit - 1] * 5)
    batch = random.choice(ids, count).astype(np.int32 if limit < 2**31 else np.int64)
    found = distinct(batch, limit)
    ids, inverse, counts = np.unique(batch, return_inverse=True, return_counts=True)
    expected = ids, inverse, batch.argsort(kind="stable"), counts.cumsum() - counts
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype == np.int64 and np.array_equal(actual, wanted)


@pytest.mark.parametrize("width", [0, 1, 5, 64])
def test_expanded_rows_have_the_first_and_second_gradients_of_indexing(width):
    found = distinct(np.random.default_rng(0).zipf(1.5, 300) % 40, 40)
    rows = torch.randn(len(found.ids), width, requires_grad=True)

    def gradients(output):
        (first,) = torch.autograd.grad(output.sin().mean(), rows, create_graph=True)
        return output, first, torch.autograd.grad(first.square().sum(), rows)

    torch.testing.assert_close(gradients(expand(rows, found)), gradients(rows[found.inverse]))
