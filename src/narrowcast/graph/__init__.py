"""Load, validate, normalise and save ONNX models."""
