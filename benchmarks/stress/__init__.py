"""Stridewise under strain: long graphs, busy cores, and long lives."""
