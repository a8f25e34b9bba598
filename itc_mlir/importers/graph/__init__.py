"""NumPy-like operators that build `itc` graphs, and the compositions that the front ends share."""
