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
