"""Low precision, written into the ONNX graph."""
