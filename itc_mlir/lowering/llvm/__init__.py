"""From the loop stage to machine code, through LLVM."""
