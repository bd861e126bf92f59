"""Run the torch wheel's own backend tests against the "mpi" backend.

    mpiexec -n 3 python tests/upstream/c10d_tests.py [SUBSTRING]

The tests are those in c10d_tests.txt: all that apply on CPU. A skip counts as a miss.
"""

import faulthandler
import importlib
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

from mpirpc._mpi import library
from mpirpc._mpi.teams.create import open_team

SECONDS_PER_TEST = 60


def main() -> int:
    substring = sys.argv.pop() if len(sys.argv) > 1 else ""
    names = [n for n in Path(__file__).with_suffix(".txt").read_text().split() if substring in n]
    team = open_team("the upstream tests")
    os.environ.update(BACKEND="mpi", WORLD_SIZE=str(team.size))  # the suite reads these on import
    importlib.import_module("mpirpc.distributed")
    import torch.distributed as dist
    from torch.testing._internal import common_utils
    from torch.testing._internal.distributed import distributed_test as suite

    class Case(common_utils.TestCase, suite.DistributedTest._DistTestBase):
        rank, world_size = team.rank, team.size
        init_method = property(lambda self: os.environ["INIT_METHOD"])

    passes = 0
    for name in names:
        folder = Path(team.broadcast(tempfile.mkdtemp() if team.rank == 0 else None, name))
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir(exist_ok=True)
        os.environ.update(TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/init_dir/store")
        suite.Barrier.barrier_id = 0
        common_utils.set_rng_seed(1234)
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True)
        dist.init_process_group("mpi")
        case, passed = Case(name), True
        case.file_name = str(folder / "file")
        try:
            getattr(case, name)()
        except (Exception, SystemExit):
            passed = False
            print(f"rank {team.rank}: {name}\n{traceback.format_exc()}", flush=True)
        passes += all(team.allgather(passed, name))
        if dist.is_initialized():
            dist.destroy_process_group()
        if team.rank == 0:
            shutil.rmtree(folder)
    faulthandler.cancel_dump_traceback_later()
    if team.rank == 0:
        print(f"torch's backend tests: {passes}/{len(names)}", flush=True)
    team.close()
    library.exit_together()
    return int(not names or passes < len(names))


if __name__ == "__main__":
    sys.exit(main())
