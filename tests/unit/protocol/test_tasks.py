from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from mpirpc._protocol.tasks import Slot, TaskQueue

TASKS = 30
ACTIONS = ["add"] * 8 + ["end"] * 8 + ["fail"] * 4 + ["open"] * 4 + ["cancel", "lose"]


@given(st.randoms(use_true_random=True), st.integers(1, 5), st.integers(1, 3), st.integers(0, 3))
def test_every_task_ends_once_whatever_is_lost_and_in_any_order(rng, workers, slots, retries):
    queue, closed = TaskQueue(range(workers)), set(range(workers))
    tried, running, ended, first_starts = {}, {}, {}, []

    def end(task, how):
        assert task not in ended
        ended[task] = how

    def fail(task):
        del running[task]
        if len(tried[task]) <= retries:
            queue.add(task, tuple(tried[task]))
        else:
            end(task, "failed")

    while queue.alive and len(ended) < TASKS:
        action, worker = rng.choice(ACTIONS), rng.randrange(workers)
        if action == "add" and len(tried) < TASKS:
            queue.add(task := len(tried))
            tried[task] = []
        elif action == "open" and worker in closed:
            closed.remove(worker)
            for number in range(slots):
                queue.free(Slot(worker, number))
        elif action == "cancel" and tried:
            task = rng.choice([*tried])
            may_go = task not in running and task not in ended
            assert queue.withdraw(task, tuple(tried[task])) == may_go
            if may_go:
                end(task, "cancelled")
        elif action == "lose" and rng.random() < 0.3:
            queue.lose(worker)
            for task in [it for it in running if running[it].worker == worker]:
                fail(task)
            queue.free(Slot(worker, 0))  # an answer that was on its way
        elif action in ("end", "fail") and running:
            task = rng.choice([*running])
            queue.free(running[task])
            fail(task) if action == "fail" else end(task, running.pop(task))

        while started := queue.start_next():
            task, slot = started
            assert slot not in running.values()
            worker = slot.worker
            assert worker in queue.alive - closed and task not in ended and task not in running
            if queue.alive - {*tried[task]}:
                assert worker not in tried[task]
            elif len(queue.alive) > 1:
                assert worker != tried[task][-1]
            first_starts += [task] * (not tried[task])
            tried[task].append(worker)
            running[task] = slot
        load = Counter(slot.worker for slot in running.values())
        assert max(load.values(), default=0) <= slots
        assert not queue.fresh() or all(load[it] == slots for it in queue.alive - closed)
        assert len(queue) + len(running) + len(ended) == len(tried)

    assert sorted([*ended, *queue.take_all()]) == [*tried] and not running
    assert first_starts == sorted(first_starts)
    assert all(len(each) <= retries + 1 for each in tried.values())


def test_a_retry_does_not_wait_for_a_silent_worker():
    queue = TaskQueue([0, 1])
    queue.free(Slot(0, 0))
    queue.add("task", tried=(0,))
    assert queue.start_next() is None
    queue.silent.add(1)
    assert queue.start_next() == ("task", Slot(0, 0))
