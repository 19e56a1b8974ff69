"""Runs GPU kernels. Nothing here is imported, or compiled, before a GPU is first used.

linker            a program's segments as calls of the launcher, with memory from the caller's library
launcher          the native stub that packs arguments, encodes tensor maps and calls a driver
driver            what those two need of a driver, and the cache of kernels
cuda              the driver of real NVIDIA GPUs
hip               the driver of real AMD GPUs
cupy              CuPy's arrays (PyTorch's are in `runtime.tensors`)
emulated          the emulator as a driver
emulated_linker   the linker that tells the emulator what memory there is
"""
