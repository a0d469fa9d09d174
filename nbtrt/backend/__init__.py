"""An `EngineSpec` in; an `Engine` out, or TensorRT's reason for refusing it.

Plans are built in a worker process. They run in TensorRT on a GPU, or their ONNX in the CPU
preview.
"""
