"""From kernel IR to machine code, through LLVM.

emitter        prints a module in SSA form, once `verify` has passed it
text           the spelling of types, constants and names
instructions   the portable form of each instruction, which the files below override
x86            what x86 does better
gpu            what all GPUs share
nvptx          NVIDIA's instructions, with `nvptx_matrix` for tensor cores and `ptx` for inline assembly
amdgpu         AMD's instructions, with `lld` to link its kernels
machine        runs LLVM's code generator, and loads the result
"""
