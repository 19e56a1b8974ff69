"""Finds, or makes, the compiled variant of a function that fits a call.

jitted, pickling     what `jit` returns: a trace for each kind of arguments
arguments, blanks    a program's arguments, and its traces, which are made with no data
cases, hosts         one such trace, planned for the sizes and the library of each call
entry                the generated function that guards and runs a trace
libraries            which array library a value belongs to
"""
