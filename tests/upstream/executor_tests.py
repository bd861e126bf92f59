"""Run CPython's own tests of executors against `mpirpc.Executor`, with and without isolation.

    mpiexec -n 2 python tests/upstream/executor_tests.py [SUBSTRING]

The tests come from Debian's package libpython3.11-testsuite. Each runs unless `LEFT_OUT` says why
it cannot. A skip counts as a miss.
"""

import importlib
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpirpc
from mpirpc import RemoteError, SerializationError, WorkerLostError

FOLDER = Path("/usr/lib/python3.11/test")
MODULE = "test_concurrent_futures"
SIDE_BY_SIDE = 4  # the tests mostly sleep

CLASSES = ("InitializerMixin", "ExecutorShutdownTest", "WaitTests", "AsCompletedTests")
CLASSES += ("ExecutorTest", "ProcessPoolExecutorTest")
ISOLATED_CLASSES = ("ExecutorDeadlockTest",)
ONE_SLOT = ("ExecutorDeadlockTest", "ExecutorTest", "ProcessPoolExecutorTest")  # which saves time

LEFT_OUT = {
    "they start an interpreter that imports the executor from concurrent.futures": (
        "test_interpreter_shutdown test_submit_after_interpreter_shutdown test_hang_gh83386"
    ),
    "they use private attributes of ProcessPoolExecutor": (
        "test_idle_process_reuse_one test_idle_process_reuse_multiple test_saturation "
        "test_shutdown_deadlock_pickle test_traceback"
    ),
    "it also wants the whole pool broken by one child's death": "test_killed_child",
    "there is no max_tasks_per_child": (
        "test_max_tasks_per_child test_max_tasks_per_child_defaults_to_spawn_context "
        "test_max_tasks_early_shutdown"
    ),
    "a manager's proxy works only in the processes of its own multiprocessing": (
        "test_ressources_gced_in_workers"
    ),
    "it is for Windows": "test_max_workers_too_large",
}

# Where mpirpc raises another class than the one that the test names.
ERRORS = {
    "test_crash_at_task_unpickle": WorkerLostError,
    "test_crash_during_func_exec_on_worker": WorkerLostError,
    "test_crash_during_result_pickle_on_worker": WorkerLostError,
    "test_shutdown_deadlock": WorkerLostError,
    "test_error_at_task_pickle": SerializationError,  # and from `submit`, not from the future
    "test_error_at_task_unpickle": SerializationError,
    "test_error_during_result_pickle_on_worker": SerializationError,
    "test_error_during_result_unpickle_in_result_handler": SerializationError,
    "test_exit_at_task_unpickle": RemoteError,
    "test_exit_during_func_exec_on_worker": RemoteError,
    "test_exit_during_result_pickle_on_worker": RemoteError,
    "test_exit_during_result_unpickle_in_result_handler": SerializationError,
}


def cases(suite, isolate):
    def make_executor(max_workers, mp_context=None, **options):
        slots = {"tasks_per_worker": 5, "max_workers": max_workers}
        return mpirpc.Executor(isolate=isolate, **slots, **options)

    class Ours(suite.ExecutorMixin, unittest.TestCase):
        executor_type = staticmethod(make_executor)

        def setUp(self):
            super().setUp()
            self.executor.submit(suite.mul, 1, 1).result()  # some tests have no time for a start

        def get_context(self):
            return None

        def assertRaises(self, kind, *call, **keywords):
            return super().assertRaises(ERRORS.get(self._testMethodName, kind), *call, **keywords)

        def test_error_at_task_pickle(self):
            self.assertRaises(None, super().test_error_at_task_pickle)

    seen = {name for names in LEFT_OUT.values() for name in names.split()}
    for name in (*CLASSES, *(ISOLATED_CLASSES if isolate else ())):
        theirs = getattr(suite, name)
        bases = (theirs, Ours) if name == "InitializerMixin" else (Ours, theirs)
        slots = {"worker_count": 1 if name in ONE_SLOT else 2}
        case = type(f"{name}[{'children' if isolate else 'threads'}]", bases, slots)
        tests = [test for test in dir(theirs) if test.startswith("test_") and test not in seen]
        seen.update(tests)
        yield from map(case, tests)


def passes(case):
    case.run(result := unittest.TestResult())
    for _, text in (*result.errors, *result.failures, *result.skipped):
        print(f"FAILED {case.id()}\n{text}", flush=True)
    return result.wasSuccessful() and not result.skipped


def main():
    if not (FOLDER / f"{MODULE}.py").exists():
        sys.exit("these tests need: apt-get install libpython3.11-testsuite")
    sys.path.append(str(FOLDER))
    suite, substring = importlib.import_module(MODULE), "".join(sys.argv[1:])
    suite.support.verbose = 0
    with mpirpc.init_rpc() as me:
        if me.id:
            return 0
        chosen = [it for isolate in (False, True) for it in cases(suite, isolate)]
        with ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
            outcomes = [*threads.map(passes, [it for it in chosen if substring in it.id()])]
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
