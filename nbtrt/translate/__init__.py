"""Ops become ONNX."""
