"""A function compiled ahead of its calls, for one layout of its arguments, in which axes may be dynamic.

base        what every Program can do
compiled    those that `compile` makes, which have their function
loaded      those that `load` makes, which have only its traces
layouts     arrays that lie as specs say
"""

from stridewise.program.base import Program
from stridewise.program.compiled import compile_program

__all__ = ["Program", "compile_program"]
