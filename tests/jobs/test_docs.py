"""Every Python block of the README and the docs is a program that runs on two ranks.

Importing torch costs more than any block, so one job runs them all, each in a namespace and an
empty folder of its own. A block that does not get through there is judged by a job of its own.
"""

import re

import pytest

from tests.support.launch import ROOT, mpiexec, succeeded, write_script

pytestmark = pytest.mark.any_mpi

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
FENCE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

RUN_ALL = """
    import faulthandler, os, pathlib, runpy, sys
    from mpi4py import MPI

    for script in map(pathlib.Path, sys.argv[1:]):
        faulthandler.dump_traceback_later(60, exit=True)
        os.chdir(script.parent / "empty")
        sys.argv = [str(script)]
        try:
            runpy.run_path(str(script), run_name="__main__")
        except BaseException:
            MPI.COMM_WORLD.Abort(1)
        MPI.COMM_WORLD.Barrier()
        (script.parent / "passed").touch()
"""


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield f"{page.name}:{line}", match[2]


BLOCKS = dict(block for page in PAGES for block in blocks_of(page))


def lay_out(folder, name):
    (folder / "empty").mkdir()
    return write_script(folder, BLOCKS[name], "block.py")


@pytest.fixture(scope="module")
def passed_together(tmp_path_factory):
    scripts = {name: lay_out(tmp_path_factory.mktemp("block"), name) for name in BLOCKS}
    runner = write_script(tmp_path_factory.mktemp("runner"), RUN_ALL)
    mpiexec(2, runner, *scripts.values(), timeout=300)
    return {name for name, script in scripts.items() if (script.parent / "passed").exists()}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_runs(name, passed_together, tmp_path):
    if name not in passed_together:
        succeeded(mpiexec(2, lay_out(tmp_path, name), cwd=tmp_path / "empty"))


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
