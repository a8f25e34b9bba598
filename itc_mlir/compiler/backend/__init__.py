"""From a plan of kernels to a program that the runtime can load."""
