"""From `itc` to linalg, and from both to kernel loops."""
