"""Runs a copy of a Python function on stand-ins, whatever its array library, and guards what it reads.

session, results        one trace, from its arguments to what it returns
outside                 how values enter a trace, and what is guarded
functions, bytecode     copies of the user's functions
objects, proxies        the user's objects and classes
stand_ins, purity       Python's own functions and types
inline, library         the array library's side
script                  the guards and arithmetic that run before the kernels on every call
trees                   nested tuples, lists and dicts
"""
