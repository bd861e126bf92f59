"""A wheel built from the checkout is whole, and works away from it."""

import shutil
import sys
import zipfile

import pytest

from tests.support.launch import ROOT, mpiexec, run, succeeded, write_script

pytestmark = pytest.mark.any_mpi

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--quiet", "--no-deps", "--no-index"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")  # a copy, since a build leaves files behind
    for name in ("mpirpc", "tests", "examples"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    succeeded(run([*PIP, "wheel", *OFFLINE, "--no-build-isolation", "-w", source, source]))
    (built,) = source.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    succeeded(run([*PIP, "install", *OFFLINE, "--no-compile", "--target", folder, wheel]))
    return folder


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("mpirpc/**/*.py")}
    assert names == modules | {"mpirpc/py.typed", "mpirpc/__init__.pyi"}
    assert wheel.name.endswith("-py3-none-any.whl")


def test_the_installed_package_runs_outside_the_checkout(site, tmp_path):
    script = write_script(
        tmp_path,
        """
        import mpirpc

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                print(mpirpc.rpc_sync(1, lambda: mpirpc.__file__))
        """,
    )
    options = {"env": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    assert succeeded(mpiexec(2, script, **options)).strip() == str(site / "mpirpc" / "__init__.py")
    assert "doctor" in succeeded(run([site / "bin" / "mpirpc", "--help"], **options))


def test_with_no_mpi_library_the_error_says_how_to_get_one(site, tmp_path):
    env = {"PYTHONPATH": str(site), "MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    job = run([sys.executable, "-c", "import mpirpc; mpirpc.init_rpc()"], env=env, cwd=tmp_path)
    if job.returncode == 0:
        pytest.skip("this mpi4py was built against one MPI library, and loads no other")
    last_line = job.stderr.strip().splitlines()[-1]
    assert "no MPI library" in last_line
    assert "module load" in last_line and "pip install mpich" in last_line
