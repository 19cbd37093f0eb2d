"""Simulates CUDA devices, so that the code for GPUs can be tested on a machine that has none.

It has torch's device checks and autocast rules, a limit on memory, pinned memory and streams, and it reports each copy
and each wait for the device. It has no CUDA kernels, cuDNN, NCCL, TF32 or fragmentation, and says nothing of speed.

`device.install()` changes the whole process for good. `cards.environment(...)` does that for new processes.
"""
