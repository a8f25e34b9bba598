"""Quantization, in steps that each have a file.

1. A `calibration` holds `statistics` of the `layers`' inputs. `compiler` gathers them.
2. `planning` turns those and a `recipe` into numbers, by `equalization`, `ranges` and `weights`.
3. `annotation` writes the plan into the module as quantize and dequantize ops.
4. `integers` rewrites layers between such ops as integer ones, and `folding` shortens epilogues.

Nothing is imported here, since the default pipeline needs only the last step.
"""
