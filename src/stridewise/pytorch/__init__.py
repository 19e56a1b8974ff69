"""Running PyTorch programs.

backend, aliasing     `torch.compile`'s backend, and its guard against overlapping inputs
eager                 the graphs that it leaves to PyTorch
jit, tracing          `jit` on tensors
expansions            what both change before PyTorch's tracer sees it
compiled              the callable that both make of each ATen graph
gradients             how the backward pass of that is entered
subject, observed     its names in the user's terms, and how it is watched
hosting               tensors as the arrays of a program that was traced earlier
"""
