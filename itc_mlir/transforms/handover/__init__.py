"""Quantization as edge toolchains describe it: a float graph, and encodings of its named tensors.

`graph` converts a module to that pair and back. `form` and `names` give it the same ops and tensor
names as the ONNX export.
"""
