"""The attributes that a stored module carries, and a module in memory does not."""

FORMAT_VERSION = 1

VERSION = "itc.version"
WEIGHTS_FILE = "itc.weights"
WEIGHTS_DIGEST = "itc.weights_digest"
ELIDED = "__elided__"
"""MLIR's name for a resource whose values were left out."""
