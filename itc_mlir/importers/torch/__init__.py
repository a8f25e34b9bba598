"""PyTorch to the `itc` dialect, through `torch.export`.

This file imports nothing, since a warm start uses some of the package and does without xDSL.
"""
