"""Run the RPC tests that ship inside the installed torch wheel under mpiexec.

With no arguments it runs the tests that rpc_tests.tsv says mpirpc passes, and fails unless all do.

Many tests share one job; a hang or a crash ends it and the rest get a new one. Driver and ranks
talk through files, so the harness shares no channel with the implementation under test.
mpirpc runs the tests in the ranks themselves. Stock torch cannot (its RRefs stay tied to
a process's first agent), so with --impl torch every rank forks a child for each test.
"""

import argparse
import contextlib
import copy
import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mpirpc._process import launcher

TABLE = Path(__file__).resolve().with_suffix(".tsv")
PACKAGE = "torch.testing._internal.distributed"
STARTUP_SECONDS = 120.0
RANK_ENV = {  # defaults; the caller's environment wins
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TP_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",
}


class Test(NamedTuple):
    module: str
    cls: str
    name: str
    world_size: int


class Verdict(NamedTuple):
    status: str  # pass, fail, skip or not-run
    detail: str = ""
    reusable: bool = False  # whether the ranks can take another test
    seconds: float = 0.0


def read_rows(path: Path) -> list[list[str]]:
    lines = (line.strip() for line in path.read_text().splitlines())
    return [x.split("\t") for x in lines if x and not x.startswith(("#", "module\t"))]


def select(listing: Path | None, kind: str | None, substring: str) -> list[Test]:
    known = {f"{r[1]}.{r[2]}": r for r in read_rows(TABLE)}
    if kind is not None:
        rows = [r for r in known.values() if r[4] == kind]
    elif listing is None:
        rows = [r for r in known.values() if r[6] == "pass"]
    else:
        rows = [known.get(r[0], r) for r in read_rows(listing)]
    if unknown := [r[0] for r in rows if len(r) < 4]:
        sys.exit(f"not in {TABLE.name}: {', '.join(unknown)}")
    tests = [Test(r[0], r[1], r[2], int(r[3])) for r in rows if substring in f"{r[1]}.{r[2]}"]
    return list(dict.fromkeys(tests))


def snapshot(module: ModuleType) -> Callable[[], None]:
    """Return a function that resets a test module's globals and its classes' flags."""
    saved = {k: v for k, v in vars(module).items() if not k.startswith("__")}
    mutable = {k: copy.copy(v) for k, v in saved.items() if type(v) in (list, set, dict)}
    classes = [v for v in saved.values() if isinstance(v, type) and v.__module__ == module.__name__]
    flags = [(c, k, v) for c in classes for k, v in vars(c).items() if isinstance(v, bool)]

    def restore() -> None:
        vars(module).update(saved, **{k: copy.copy(v) for k, v in mutable.items()})
        vars(module).update({k: Future() for k, v in saved.items() if isinstance(v, Future)})
        for owner, key, value in flags:
            setattr(owner, key, value)

    return restore


def run_test(test: Test, rank: int, store: Path, timeout: float) -> Verdict:
    import torch.distributed as dist
    from torch.testing._internal import common_distributed, common_utils

    common_utils.set_rng_seed()
    faulthandler.dump_traceback_later(timeout)  # shows where a hang is; the driver ends it
    try:
        case = globals()[test.cls](test.name)
        case.rank, case.file_name = rank, str(store)
        method = getattr(case, test.name)
        if getattr(method, "__unittest_skip__", False):
            return Verdict("skip", method.__unittest_skip_why__, True)
        method()
        if dist.is_initialized():
            dist.destroy_process_group()
    except unittest.SkipTest as skip:
        return Verdict("skip", str(skip), True)
    except SystemExit as stop:
        skips = {s.exit_code: s.message for s in common_distributed.TEST_SKIPS.values()}
        if stop.code in skips:
            return Verdict("skip", skips[stop.code], True)
        return Verdict("fail", f"exit status {stop.code}") if stop.code else Verdict("pass")
    except Exception:
        failure = f"rank {rank}: {traceback.format_exc()}"
        # Leaving at once frees the ranks that wait for this one.
        with contextlib.suppress(RuntimeError):
            dist.rpc.shutdown(graceful=False)
        if dist.is_initialized():
            dist.destroy_process_group()
        return Verdict("fail", failure, reusable=True)
    finally:
        faulthandler.cancel_dump_traceback_later()
    with contextlib.suppress(RuntimeError):
        dist.rpc.get_worker_info()
        return Verdict("pass", "left RPC running")
    return Verdict("pass", reusable=True)


def rank_main(job: Path) -> None:
    spec = json.loads((job / "spec").read_text())
    tests = [Test(*t) for t in spec["tests"]]
    rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
    faulthandler.enable()
    if spec["impl"] == "mpirpc":
        importlib.import_module("mpirpc.compat").install()
    fixture = importlib.import_module(f"{PACKAGE}.rpc.tensorpipe_rpc_agent_test_fixture")
    base = importlib.import_module("torch.testing._internal.common_distributed")
    mixins = (fixture.TensorPipeRpcAgentTestFixture, base.MultiProcessTestCase)
    broken: dict[str, str] = {}
    restorers = []
    for path, cls in dict.fromkeys((t.module, t.cls) for t in tests):
        try:
            module = importlib.import_module(f"{PACKAGE}.{path}")
            # A global, because some tests send their own bound methods over RPC.
            globals()[cls] = type(cls, (getattr(module, cls), *mixins), {"__module__": __name__})
            restorers.append(snapshot(module))
        except Exception:
            broken[cls] = traceback.format_exc()
    gc.freeze()  # keeps the collection after each test cheap

    def report(step: int, verdict: Verdict) -> None:
        (job / f"tmp.{rank}").write_text(json.dumps(verdict))
        (job / f"tmp.{rank}").rename(job / f"{step}.{rank}")
        while not (job / f"{step + 1}.go").exists():
            time.sleep(0.005)

    report(-1, Verdict("pass", reusable=True))
    for step, test in enumerate(tests):
        call = (test, rank, job / f"{step}.store", spec["timeout"])
        if test.cls in broken:
            verdict = Verdict("fail", broken[test.cls], True)
        elif spec["impl"] == "torch":
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                outcome = child.submit(run_test, *call)
            verdict = Verdict("fail", "crash") if outcome.exception() else outcome.result()
            verdict = verdict._replace(reusable=verdict.status != "fail")
        elif (verdict := run_test(*call)).reusable:
            for restore in restorers:
                restore()
            gc.collect()
        report(step, verdict)


def run_job(tests: list[Test], impl: str, timeout: float) -> Iterator[tuple[Test, Verdict]]:
    """Run tests of one world size in one mpiexec job, until one of them spoils it."""
    size = tests[0].world_size

    def collect(step: int, limit: float) -> Verdict:
        """Start a step (-1 is start-up) and wait until the ranks' verdicts decide it."""
        start, files = time.monotonic(), [job / f"{step}.{rank}" for rank in range(size)]
        (job / f"{step}.go").touch()
        while True:
            time.sleep(0.005)
            took, code = time.monotonic() - start, proc.poll()
            got = [Verdict(*json.loads(f.read_text())) for f in files if f.exists()]
            if len(got) < size and (code is not None or took > limit):
                got.append(Verdict("fail", "hang" if code is None else f"crash, status {code}"))
            if len(got) == size or any(v.status == "fail" and not v.reusable for v in got):
                break
        worst = min(got, key=lambda v: ("fail", "skip", "pass").index(v.status))
        output = log.read()[-50_000:].decode(errors="replace")
        failures = [v.detail for v in got if v.status == "fail"]
        detail = "\n".join([output, *failures]) if failures else worst.detail
        return Verdict(worst.status, detail.strip(), all(v.reusable for v in got), round(took, 2))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tmp:
        job, env = Path(tmp), {**RANK_ENV, **launcher.environment()}
        (job / "spec").write_text(json.dumps({"impl": impl, "timeout": timeout, "tests": tests}))
        command = [*launcher.command(size), "-u", __file__, "--rank-of", tmp]
        with (job / "log").open("wb") as out, (job / "log").open("rb") as log:
            proc = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=out, stderr=out)
            try:
                if (ready := collect(-1, STARTUP_SECONDS)).status != "pass":
                    raise ChildProcessError(f"the ranks did not start:\n{ready.detail}")
                for step, test in enumerate(tests):
                    yield test, (verdict := collect(step, timeout + 1))
                    if not verdict.reusable:
                        return
            finally:
                proc.terminate()  # mpiexec takes its ranks down with it
                with contextlib.suppress(subprocess.TimeoutExpired):
                    proc.wait(5)
                proc.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impl", choices=("torch", "mpirpc"), default="mpirpc")
    parser.add_argument("--kind", help="run every test of this kind in the table, such as public")
    parser.add_argument("--list", type=Path, help="one Class.test, or one row of the table, a line")
    parser.add_argument("-k", default="", metavar="SUBSTR", help="keep Class.test ids holding this")
    parser.add_argument("--budget", type=float, default=0.0, help="seconds for the whole run")
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds for one test")
    parser.add_argument("--json", type=Path, help="write each result, with tracebacks, here")
    args = parser.parse_args()
    results = dict.fromkeys(select(args.list, args.kind, args.k), Verdict("not-run"))
    for signum in (signal.SIGTERM, signal.SIGALRM):  # both end the run as Ctrl-C does
        signal.signal(signum, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, args.budget)
        while todo := [t for t, v in results.items() if v.status == "not-run"]:
            batch = [t for t in todo if t.world_size == todo[0].world_size]
            for test, v in run_job(batch, args.impl, args.timeout):
                results[test], note = v, v.detail.rpartition("\n")[2][:160]
                print(f"{v.status} {v.seconds:5.1f}s {test.cls}.{test.name} {note}", flush=True)
                if v.status == "fail" and not args.json:
                    print(v.detail, file=sys.stderr, flush=True)
    except (KeyboardInterrupt, ChildProcessError) as stop:
        print(str(stop) or "stopped early", file=sys.stderr)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if args.json:
        rows = [t._asdict() | v._asdict() for t, v in results.items()]
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    statuses = [v.status for v in results.values()]
    print(", ".join(f"{statuses.count(s)} {s}" for s in ("pass", "fail", "skip", "not-run")))
    print(f"{statuses.count('pass')}/{len(statuses)}")
    return 0 if set(statuses) == {"pass"} else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank-of"]:
        rank_main(Path(sys.argv[2]))
    else:
        sys.exit(main())
