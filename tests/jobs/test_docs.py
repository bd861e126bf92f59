"""Every Python block of the README and the docs is a program that runs on two ranks.

Importing torch costs more than any block, so one job runs them all, each in a namespace and an
empty folder of its own. A block that fails there has failed, and ends that job. The blocks after it
have not run yet, and get a new job.
"""

import re

import pytest

from tests.support.launch import ROOT, mpiexec, succeeded, write_script

pytestmark = pytest.mark.any_mpi

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
FENCE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

RUN_ALL = """
    import faulthandler, os, pathlib, runpy, sys, traceback
    from mpi4py import MPI

    for script in map(pathlib.Path, sys.argv[1:]):
        faulthandler.dump_traceback_later(60, exit=True)
        os.chdir(script.parent / "empty")
        sys.argv = [str(script)]
        try:
            runpy.run_path(str(script), run_name="__main__")
        except BaseException:
            # Into a file, since a launcher drops the last output of a job that aborts.
            (script.parent / f"error-{MPI.COMM_WORLD.rank}").write_text(traceback.format_exc())
            MPI.COMM_WORLD.Abort(1)
            os._exit(1)  # in MPICH, Abort can return
        MPI.COMM_WORLD.Barrier()
        (script.parent / "passed").touch()
"""


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield f"{page.name}:{line}", match[2]


BLOCKS = dict(block for page in PAGES for block in blocks_of(page))


def run_together(blocks, folder):
    """Run each block once. Returns what went wrong in each that failed, by its name."""
    runner, scripts, failures = write_script(folder, RUN_ALL), {}, {}
    for number, (name, source) in enumerate(blocks.items()):
        (folder / str(number) / "empty").mkdir(parents=True)
        scripts[name] = write_script(folder / str(number), source, "block.py")
    names = list(blocks)
    while names:
        job = mpiexec(2, runner, *(scripts[name] for name in names), timeout=300)
        unfinished = [name for name in names if not (scripts[name].parent / "passed").exists()]
        if not unfinished:
            succeeded(job)
            break
        failed, *names = unfinished
        errors = [path.read_text() for path in scripts[failed].parent.glob("error-*")]
        failures[failed] = "\n".join([*errors, job.stderr])
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_together(BLOCKS, tmp_path_factory.mktemp("blocks"))


@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_runs(name, failures):
    assert name not in failures, failures[name]


def test_a_block_that_fails_only_after_another_is_a_failure(tmp_path):
    blocks = {
        "first": "import sys; sys.left_behind = True",
        "second": "import sys; assert not hasattr(sys, 'left_behind'), 'the cause'",
        "third": "open('ran', 'w').close()",
    }
    failures = run_together(blocks, tmp_path)
    assert list(failures) == ["second"] and "AssertionError: the cause" in failures["second"]
    assert (tmp_path / "2" / "empty" / "ran").exists()


def test_no_block_is_overlooked():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert len(re.findall(r"^\W*``` *py", text, re.MULTILINE)) == len(BLOCKS) > 0


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
