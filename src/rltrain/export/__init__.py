"""Exports a policy as one ONNX file."""
