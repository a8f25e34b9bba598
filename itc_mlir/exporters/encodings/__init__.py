"""Reads and writes files of quantization parameters.

`reading` and `writing` handle AIMET's encodings, and `ranges` reads range overrides. `applying` and
`overriding` apply those files to a module.
"""
