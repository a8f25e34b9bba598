"""A module for other tools: upstream MLIR, ONNX, AIMET's encodings, and libraries for C."""
