"""Fuzzes ITC's readers with atheris. Any error but an `ItcError` is a fault."""
