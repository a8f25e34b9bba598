"""From `itc` to linalg, from both to kernel loops, and from those to LLVM IR."""
