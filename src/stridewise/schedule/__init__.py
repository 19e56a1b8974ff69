"""Turns a fused group into a schedule: a loop tree that names no size, and the numbers to run it with.

`canonical` merges and unrolls axes, `stages` assigns nests to loops, `outline` orders those and `tiles`
divides them into tasks. Then `build` assembles the `tree`, with `operands` lifting sizes and strides into
parameters, `staging` filling scratch, and `task` laying out what each task has to itself. On a GPU,
`gpu_outline`, `teams` and `bulk` add the threads, the shared memory and the TMA pipeline. `templates`
is the way in, and hands matrix products, as `factors` reads them, to a template of their own.
"""
