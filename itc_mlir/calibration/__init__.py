"""Runs a float module on data as machine code, and gathers the statistics that quantization needs.

`float_program` hands out the input of each layer, `observers` add it to their statistics with the
loops in `tally`, and `collecting` does that for each sample. `entry` and `passes` are the ways in.
"""
