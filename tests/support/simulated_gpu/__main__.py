"""Run a program on the simulated GPU, from the root of the checkout.

mpiexec -n 2 python -m tests.support.simulated_gpu (SCRIPT | -m MODULE) [ARGUMENTS]
"""

import os
import runpy
import sys

from tests.support import simulated_gpu


def main():
    del sys.argv[0]
    if is_module := sys.argv[:1] == ["-m"]:
        del sys.argv[0]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__)
    library = simulated_gpu.install()
    from mpirpc._memory.gpu import ipc

    ipc.driver = lambda: library
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


main()
