"""Accuracy-aware mixed-precision tuning for ONNX models."""
