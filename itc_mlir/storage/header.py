"""The attributes that a stored module carries, and a module in memory does not."""

FORMAT_VERSION = 1

VERSION = "itc.version"
WEIGHTS_FILE = "itc.weights"
WEIGHTS_DIGEST = "itc.weights_digest"
