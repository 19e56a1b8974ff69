"""The template for matrix products on tensor cores.

`tilings` chooses how a block and its warps divide a product, `build` chooses how each operand is copied and
assembles the schedule, and `tree` is that schedule. The epilogue is made of ordinary terms and stores.
"""
