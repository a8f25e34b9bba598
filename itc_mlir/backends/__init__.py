"""Machine code, for the runtime and for C programs."""
