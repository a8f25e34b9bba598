"""How the commands show warnings."""

import warnings


def shorten_warnings() -> None:
    """Python's own format points at a line of ITC, which tells a command's user nothing."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
