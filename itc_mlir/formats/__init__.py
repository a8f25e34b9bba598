"""Other tools' files: upstream MLIR, ONNX, AIMET's encodings and QNN's profiles."""
