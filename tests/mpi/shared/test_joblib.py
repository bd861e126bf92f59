import os
import threading

import numpy as np
import pytest
import torch

import mpirpc
from tests.support.peers import eventually, me, size, stat
from tests.support.ranks import assert_same

joblib = pytest.importorskip("joblib")
import mpirpc.joblib  # noqa: E402  (registers the backend)

pytestmark = [pytest.mark.mpi, pytest.mark.any_mpi, pytest.mark.usefixtures("rpc")]

MIB = 1 << 20


def run(function, items, **options):
    with joblib.parallel_config("mpirpc", **options):
        return joblib.Parallel(batch_size=1)(map(joblib.delayed(function), items))


def test_jobs_run_on_the_other_workers_unless_one_job_is_asked_for():
    assert me() not in run(lambda _: me(), range(20))
    assert run(lambda _: me(), range(3), n_jobs=1) == [me()] * 3
    assert set(run(lambda _: me(), range(9), workers=iter([0]), tasks_per_worker=2)) == {0}
    with joblib.parallel_config("mpirpc", tasks_per_worker=3):
        assert joblib.effective_n_jobs(-1) == 3 * (size() - 1)
        squares = joblib.Parallel(return_as="generator")(
            joblib.delayed(pow)(it, 2) for it in range(300)
        )
        assert [*squares] == [it**2 for it in range(300)]


def assorted():
    matrix = np.arange(MIB // 2, dtype=np.float32).reshape(-1, 8)
    return {
        "matrix": matrix,
        "transposed": matrix.T,
        "columns": matrix[:, :-1],
        "dates": np.arange(MIB // 8).astype("datetime64[s]"),
        "tensor": torch.arange(MIB).bfloat16().view(4, -1),
        "small": (np.ones(3), torch.ones(3), torch.ones(0)),
    }


def check_and_spoil(value):
    assert_same(value, assorted())
    value["matrix"][:] = 0
    value["tensor"].zero_()


@pytest.mark.parametrize("isolate", [False, True])
def test_large_arrays_are_put_once_and_no_job_sees_anothers_writes(isolate):
    if me() == 0:
        sent = stat(0, "bytes_sent")
        run(check_and_spoil, [assorted()] * 12, isolate=isolate)
        assert stat(0, "bytes_sent") - sent < MIB
        eventually(lambda: stat(0, "shared_bytes") == 0)


def test_a_buffer_that_is_filled_again_is_sent_again_and_old_contents_are_let_go():
    most = 0

    def refilled(buffer):
        nonlocal most
        for number in range(100):
            buffer[-1] = number
            most = max(most, mpirpc.stats()["shared_bytes"])
            yield buffer

    if me() == 0:
        with joblib.parallel_config("mpirpc", max_workers=1):
            last = joblib.delayed(lambda it: it[-1])
            # joblib reads as many items at once as it thinks that there are workers.
            jobs = (last(it) for buffer in refilled(np.zeros(MIB, np.uint8)) for it in [buffer] * 2)
            assert joblib.Parallel(batch_size=1)(jobs) == [it // 2 for it in range(200)]
        assert most < 40 * MIB


def test_an_error_of_a_job_or_of_its_pickling_is_raised_even_late_in_the_input():
    with pytest.raises(ZeroDivisionError):
        run(lambda it: 1 / it, [1] * 30 + [0] + [1] * 30)
    with pytest.raises(mpirpc.SerializationError, match="lock"):
        run(id, [1] * 30 + [threading.Lock()])
    with pytest.raises(mpirpc.WorkerLostError, match="status 3"):
        run(os._exit, [3], isolate=True)
    with pytest.raises(TypeError, match="no_such_option"):
        run(id, [1], no_such_option=1)


@pytest.mark.slow
def test_a_grid_search_equals_that_of_one_process():
    datasets = pytest.importorskip("sklearn.datasets")
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV

    if me() == 0:
        data = datasets.make_classification(4000, 100, n_informative=30, random_state=0)
        alone, spread = (GridSearchCV(RidgeClassifier(), {"alpha": [1, 1e3, 1e5]}) for _ in "12")
        alone.fit(*data)
        sent, received = stat(0, "bytes_sent"), stat(0, "bytes_received")
        with joblib.parallel_config("mpirpc"):
            spread.fit(*data)
        assert stat(0, "bytes_received") - received > 2000  # the jobs did run elsewhere
        assert stat(0, "bytes_sent") - sent < data[0].nbytes
        for key in ("mean_test_score", "rank_test_score", "split3_test_score"):
            assert_same(spread.cv_results_[key], alone.cv_results_[key])
        assert_same(spread.best_estimator_.coef_, alone.best_estimator_.coef_)


def test_a_memmap_can_be_read_and_a_write_to_it_raises(tmp_path):
    shared = np.memmap(tmp_path / "array", dtype="d", shape=(4,), mode="w+")
    shared[:] = 2
    assert run(np.sum, [shared, np.asarray(shared)[1:]]) == [8, 6]
    for array in (shared, np.asarray(shared)[1:]):
        with pytest.raises(ValueError, match="read-only"):
            run(lambda it: it.fill(1), [array])


def test_a_timeout_covers_one_job():
    with joblib.parallel_config("mpirpc", timeout=60):
        backend, _ = joblib.parallel.get_active_backend()
        backend.batch_completed(1, 1e-4)  # so quick that joblib would now make batches larger
        backend.parallel = joblib.Parallel()
        assert backend.compute_batch_size() == 1
