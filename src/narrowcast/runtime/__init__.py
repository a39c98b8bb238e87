"""Open, run, profile and time ONNX Runtime sessions on this machine."""
