"""The data that every stage shares.

dtypes      the element types
index       the index algebra
sizes       symbolic sizes, which stand wherever an int can
layout      where a tensor's elements lie in memory
linear      linear maps over GF(2), for fragments and swizzles
ops         the table of pointwise primitives
graph       the graph of tensor primitives
interpret   its reference meaning, in NumPy
resize      a graph at other sizes
encoding    a graph as plain data
kernel      the kernel IR, and its builder
"""
