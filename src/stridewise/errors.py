"""The exceptions and the warning that Stridewise raises."""


class StridewiseError(Exception):
    """The base of every error of Stridewise's own."""


class LayoutError(StridewiseError, ValueError):
    """A memory layout is illegal for the use that was asked of it."""


class DeviceError(StridewiseError, RuntimeError):
    """A GPU or its driver is missing, unsupported or failing, or arrays are not where they must be."""


class FallbackWarning(UserWarning):
    """A function could not be compiled, and runs as it was written."""


class Untraceable(BaseException):
    """Abandons a trace; the message says why. Not an Exception, so user handlers let it pass."""


class NeedsSize(Untraceable):
    """Traced code asked for the number behind a dynamic axis."""

    def __init__(self) -> None:
        super().__init__("it needs the size of a dynamic axis as a Python number")


class Deviation(Exception):
    """A compiled call met data it was not traced for, such as a result whose shape depends on values."""


KNOWN: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(Exception, ArithmeticError, AssertionError, FloatingPointError, IndexError, KeyError, LookupError),
        *(NotImplementedError, OverflowError, RuntimeError, TypeError, ValueError, ZeroDivisionError),
        *(LayoutError, StridewiseError),
    )
}
"""The errors that a program can raise by itself, with only a message, and that a saved one can name."""


def nearest_known(kind: type[BaseException]) -> type[Exception]:
    return next((base for base in kind.__mro__ if base in KNOWN.values()), Exception)
