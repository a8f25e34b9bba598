"""The errors that ITC raises for whatever a user can get wrong."""


class ItcError(Exception):
    """The base of every error that ITC reports. Its message names the cause and the place."""


class UnsupportedError(ItcError):
    """The model, op or target is valid, but ITC cannot compile it."""


class InputError(ItcError):
    """An argument, option or input tensor is not what was expected."""


class FormatError(ItcError):
    """A file cannot be read or written, or the IR does not verify."""


class ExecutionError(ItcError):
    """A run-time check failed, such as an index out of range."""


class MismatchError(ItcError):
    """The compiled model disagrees with eager PyTorch."""
