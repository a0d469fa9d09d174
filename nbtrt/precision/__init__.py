"""A float32 ONNX graph and real inputs in; the graph in a lower precision out.

A `Recipe` defines each precision, and the census reads back what a finished graph runs in.
"""
