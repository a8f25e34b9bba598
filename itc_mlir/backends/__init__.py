"""What a module can become: native code, or a file for other tools."""
