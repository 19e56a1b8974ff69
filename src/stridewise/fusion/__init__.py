"""Decides what shares a kernel.

`nest` defines what these passes work on, and `order` says how a nest should walk memory.

1. `cuts` picks the nodes that are computed once and kept. Everything else is recomputed where it is used.
2. `expand` turns each kept node into a loop nest over one scalar expression, by composing index maps.
3. `groups` merges nests that can share their outer loops, so that what they exchange stays on chip.
   `products` says what may join a matrix product.
4. `plan` orders the groups and the library calls, and keeps writes to arguments behind their readers.
"""
