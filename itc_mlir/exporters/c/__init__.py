"""A model for C programs: an object file or a shared library, and a header."""

from itc_mlir.exporters.c.library import SUFFIXES, write_library

__all__ = ["SUFFIXES", "write_library"]
