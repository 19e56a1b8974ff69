"""Turns a fused group into a schedule: a loop tree that names no size, and the numbers to run it with.

templates      the way in, which picks the template for a group
tree           the schedule itself
launch         a schedule with its numbers
canonical      merges and unrolls axes, or takes the `flattening` of short rows
stages         assigns nests to inner loops
outline        orders the loops, and says where vectors run
cpu_outline    the outline on a CPU, with its `short_rows` and the `tiles` of its tasks
gpu_outline    the outline on a GPU, with its `teams` of threads and its pipeline of `bulk` copies
build          assembles the tree, with the help of the next five
operands       its terms and parameters
translator     rewrites a nest's terms as those, and with `permutes` says how lanes walk memory
task           what each task has to itself
staging        what fills a task's scratch
prefetch       what a CPU fetches ahead
factors        reads a group as matrix products
product        their template on a CPU, with `blocking` for its sizes and `chain` for several in a row
matmul         their template on tensor cores
"""
