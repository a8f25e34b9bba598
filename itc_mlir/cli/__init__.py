"""The commands `itc` and `itc-opt`."""
