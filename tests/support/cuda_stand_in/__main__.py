"""Run a command so that every Python under it finds the stand-in in place of CUDA.

    python -m tests.support.cuda_stand_in mpiexec -n 2 python train.py

It needs a CUDA 13 build of torch from pip, and a C++ compiler.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent


def build(folder):
    """Put the library and the kernels in a folder, and return the variables that load them."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    # NVIDIA's wheel lacks some of the headers that its own include. Triton's wheel has them.
    headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    if not all(map(Path.is_dir, headers)):
        sys.exit(f"error: {sys.executable} has no CUDA 13 build of torch from pip")
    library = folder / "libcuda.so.1"
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", "-w"]
    command += [_HERE / "runtime.cpp", *(f"-I{each}" for each in headers)]
    subprocess.run([*command, "-ldl", f"-Wl,-soname,{library.name}", "-o", library], check=True)

    # `import torch` ends by loading the entry points of this group, in child processes too.
    shutil.copy(_HERE / "kernels.py", folder / "cuda_stand_in_kernels.py")
    (package := folder / "cuda_stand_in-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: cuda_stand_in\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[torch.backends]\ncuda_stand_in = cuda_stand_in_kernels:install\n"
    )
    variables = {"CUDA_STAND_IN": str(folder), "TORCH_DISABLE_NATIVE_JIT": "1"}
    for name, first in (("LD_PRELOAD", library), ("PYTHONPATH", folder)):
        variables[name] = os.pathsep.join(filter(None, (str(first), os.environ.get(name))))
    return variables


if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as scratch:
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | build(Path(scratch))))
