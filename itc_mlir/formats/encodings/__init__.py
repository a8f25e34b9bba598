"""Files of quantization ranges.

`reading` and `writing` are AIMET's files, `ranges` is the file of range overrides, and `applying`
and `overriding` put what those say into a module.
"""
