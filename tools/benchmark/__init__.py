"""Race ITC against OpenVINO, ONNX Runtime and eager PyTorch in one process."""

import os
import sys

# Both peers send telemetry by default. OpenVINO and NNCF use stubs when this import fails.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # pyright: ignore[reportArgumentType]
