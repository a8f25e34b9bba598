"""From a module to machine code. It never imports torch."""
