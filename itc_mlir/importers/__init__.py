"""PyTorch models, ONNX files and linalg as `itc` modules. They build their ops with `graph`."""
