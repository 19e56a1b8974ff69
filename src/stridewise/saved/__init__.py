"""Programs in files. `docs/saving.md` describes the format.

contents     a program's traces, to and from plain data
scripts      the guards, arithmetic and result of a trace
values       constants, arrays and NumPy's calls; `names` lists what a file may call
tensors      the same for PyTorch
archive      the file itself
"""
