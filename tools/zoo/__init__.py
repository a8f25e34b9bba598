"""Well-known models that ITC must compile unmodified."""
