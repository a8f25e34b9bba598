"""Passes from `itc` to `itc`: simplification, fusion, layouts and quantization."""
