"""Runs compiled programs. Its native parts are written in kernel IR, like the kernels that they run.

placement   where a program runs
linker      a program's steps as one Python function, with a `probe` if it is being watched
segments    consecutive kernels as one native call, and its table
kernels     from a schedule to loaded code, through the cache on `disk`
arrays      how a program makes and views NumPy's arrays, and in `tensors` PyTorch's
native      compiles and loads the next three, which are written with the help of `words`
entry       the builtins through which Python enters native code
threads     the thread pool, with `cores` for where its threads run and `cgroups` for how many may
pool        the buffer pool
gpu         launching on a GPU, or in the emulator
"""
