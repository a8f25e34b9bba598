"""Reading, writing and interpreting a module."""
