"""A stand-in for CUDA's runtime, its driver and NCCL, on which torch's CUDA build needs no GPU.

torch's allocators, streams, events, device guards, plain copies and `ProcessGroupNCCL` then run
unchanged, on two devices of type `cuda`. `runtime.cpp` is loaded ahead of NVIDIA's libraries,
`kernels.py` runs the operators on the CPU, and `__main__.py` starts a command with both in place.
"""
