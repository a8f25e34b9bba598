"""The sizes past which a file is refused. All are far above those of real models."""

MOST_AXES = 32
"""NumPy broadcasts no more."""
MOST_ELEMENTS = 1 << 34
"""In one tensor."""
MOST_NESTING = 64
"""Of regions, attributes, types and lists in MLIR text."""
MOST_TEXT_BYTES = 16 << 30
"""MLIR text may carry its weights in hexadecimal."""
MOST_RECIPE_BYTES = 64 << 20
MOST_EXPANSION = 128 << 20
"""The bytes that a text's aliases and repeated `dense` values may add to it."""
MOST_INLINED_OPS = 500_000
"""The ops that inlining may add to a module."""
MOST_ROOM = 1 << 26
"""For a size that the data decides, and that nothing in the model bounds."""
MOST_GROWN_BYTES = 8 << 30
"""What one kernel may read and write, once the room for such a size has grown."""
