"""Quantization as edge toolchains describe it: a float graph, and encodings of its named tensors.

`graph` turns a module into that pair and back, in the `form` and with the `names` that the ONNX
export has.
"""
