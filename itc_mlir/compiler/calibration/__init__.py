"""Runs a float module on data as machine code, and gathers the statistics that quantization needs.

`float_program` exposes each layer's input, `observers` update its statistics with the loops in
`tally`, and `collecting` repeats that for each sample. `entry` and `passes` are the entry points.
"""
