"""Quantization as edge toolchains describe it: a float graph, and encodings of its named tensors.

`graph` turns a module into that pair and back, in the `form` and with the `names` that the ONNX
export has. `reading` and `writing` are AIMET's files, `ranges` is the file of range overrides, and
`applying` and `overriding` put what those say into a module.
"""
