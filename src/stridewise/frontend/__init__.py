"""Front ends: they turn a call of a user function into a graph.

capture                 runs a copy of a Python function on stand-ins, and guards what it reads
numpy, torch            each library's semantics, in the graph's primitives
composites, layers      what both libraries have, written once: formulas and folds, and networks' layers
products, attention     which matrix products are generated, and how
"""
