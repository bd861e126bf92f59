import numpy as np
import pytest
import torch

from mpirpc._memory.pool import StoragePool

SIZE = 1 << 17


def tensor_on(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@pytest.mark.parametrize(
    "hold",
    [
        lambda storage: storage,
        lambda storage: tensor_on(storage),
        lambda storage: tensor_on(storage)[4:12].view(torch.float32),
        lambda storage: tensor_on(storage).untyped_storage(),
        lambda storage: tensor_on(storage).numpy()[3:],
        lambda storage: np.from_dlpack(tensor_on(storage)),
        lambda storage: torch.ones(SIZE, requires_grad=True) * tensor_on(storage),
    ],
    ids=["storage", "tensor", "view", "its storage", "numpy", "dlpack", "saved for backward"],
)
def test_memory_is_not_reused_while_anything_refers_to_it(hold):
    pool = StoragePool(10 * SIZE)
    storage = pool.take(SIZE)
    address, holder = storage.data_ptr(), hold(storage)
    del storage
    assert pool.take(SIZE).data_ptr() != address
    del holder


def test_memory_that_was_let_go_is_reused():
    pool = StoragePool(10 * SIZE)
    tensor_on(pool.take(SIZE)).fill_(7)
    view = pool.take_array(SIZE)[10:]
    assert (view == 7).all()
    assert pool.size == SIZE
    pool.take_array(SIZE).fill(1)
    assert (view == 7).all()
    assert pool.size == 2 * SIZE


@pytest.mark.parametrize(
    "spoil", [lambda t: t.resize_(2 * SIZE), torch.Tensor.share_memory_, torch.Tensor.numpy]
)
def test_a_storage_that_its_user_changed_is_not_handed_out_again(spoil):
    pool = StoragePool(10 * SIZE)
    spoil(tensor_on(pool.take(SIZE)))
    storage = pool.take(SIZE)
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (SIZE, True, False)
    assert pool.size == SIZE


def test_the_pool_stays_within_its_capacity():
    pool, kept = StoragePool(4 * SIZE), []
    for size in [0, 10, 5 * SIZE, *range(SIZE, SIZE + 9), *[SIZE] * 40]:
        kept.append(pool.take(size))
        assert kept[-1].nbytes() == size
        assert pool.size <= 4 * SIZE
    assert len({storage.data_ptr() for storage in kept}) == len(kept)
    pool.clear()
    assert (pool.take(SIZE).nbytes(), pool.size) == (SIZE, 0)
