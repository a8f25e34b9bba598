"""Finds a PyTorch model's programs on disk, without tracing it and without importing xDSL.

1. The guard's fingerprint hashes all that can be reached from the model: its weights, its
   attributes and its code as it is in memory. With the options, that names an `entry`.
2. Python can read more than that, such as a file or the environment. So the model runs once in
   PyTorch, and the `tape` of its operations must be the one that the entry was written with. The
   user's own code also runs at the largest sizes that the stored program takes.
3. The stored program's result must agree with that run's.

Whatever cannot be read, or does not match, is a miss.
"""
