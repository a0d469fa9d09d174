"""A strict stand-in for TensorRT's run-time classes, which need a GPU.

Enums, the logger and the callback bases are the real bindings'; plans come from the real builder.
It refuses what TensorRT refuses, and reads and writes through the addresses that it is given.
"""

import ctypes
import json
import threading
import time

import tensorrt_rtx as trt
import torch

from nbtrt.runtime.preview import PreviewExecutor

DTYPES = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.int64: trt.DataType.INT64,
    torch.int32: trt.DataType.INT32,
    torch.uint8: trt.DataType.UINT8,
    torch.bool: trt.DataType.BOOL,
}


def read(address, shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor


class TensorRT:
    """Takes the place of the `tensorrt` module."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.blueprints = {}  # by plan
        self.calls = []
        self.failing = set()  # methods that report failure
        self.refuses_context = lambda blueprint: False
        self.spoil = lambda blueprint, results: results
        self.contexts = []

    def __getattr__(self, name):
        return getattr(trt, name)

    def Runtime(self, logger):
        return Runtime(self, logger)

    def allows(self, method, condition=True):
        self.calls.append(method)
        if condition and method not in self.failing:
            return True
        trt._nbtrt_logger.log(trt.ILogger.Severity.ERROR, f"{method} was refused")
        return False


class Runtime:
    def __init__(self, owner, logger):
        assert isinstance(logger, trt.ILogger)
        self._owner = owner

    def deserialize_cuda_engine(self, serialized_engine):
        owner = self._owner
        known = serialized_engine in owner.blueprints and owner.cuda.is_current
        return (
            ICudaEngine(owner, owner.blueprints[serialized_engine])
            if owner.allows("deserialize_cuda_engine", known)
            else None
        )


class ICudaEngine:
    def __init__(self, owner, blueprint):
        self._owner, self._blueprint = owner, blueprint
        self._ports = {port.name: port for port in (*blueprint.inputs, *blueprint.outputs)}
        self._preview = PreviewExecutor(blueprint)

    @property
    def num_io_tensors(self):
        return len(self._ports)

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        return (
            trt.TensorIOMode.INPUT
            if self._ports[name] in self._blueprint.inputs
            else trt.TensorIOMode.OUTPUT
        )

    def get_tensor_dtype(self, name):
        return DTYPES[self._ports[name].dtype]

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if self._ports[name].is_size else trt.TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return self._ports[name].is_size

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config=None):
        owner = self._owner
        possible = owner.cuda.is_current and not owner.refuses_context(self._blueprint)
        if not owner.allows("create_execution_context", possible):
            return None
        owner.contexts.append(IExecutionContext(self, runtime_config))
        return owner.contexts[-1]

    def create_engine_inspector(self):
        return EngineInspector(self._blueprint)


class EngineInspector:
    def __init__(self, blueprint):
        self._nodes = blueprint.graph.proto.graph.node

    def get_engine_information(self, format):
        assert format == trt.LayerInformationFormat.JSON
        layers = [
            {"Name": f"layer{i}", "Metadata": f"[ONNX Layer: {n.name}]"}
            for i, n in enumerate(self._nodes)
        ]
        return json.dumps({"Layers": layers})


class IRuntimeCache:
    _loaded = None

    def deserialize(self, blob):
        self._loaded = blob
        return True

    def serialize(self):
        return b"kernels"


class IRuntimeConfig:
    cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED
    dynamic_shapes_kernel_specialization_strategy = (
        trt.DynamicShapesKernelSpecializationStrategy.LAZY
    )

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(type(self), name)
        super().__setattr__(name, value)

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IExecutionContext:
    profiler = None

    def __init__(self, engine, config):
        self._engine, self._config, self._owner = engine, config, engine._owner
        self._blueprint = engine._blueprint
        self._profile, self._shapes, self._addresses, self._allocators = 0, {}, {}, {}
        self._busy = threading.Lock()

    def _in_profile(self, name, sizes):
        profiles = self._blueprint.profiles
        if not profiles or name not in profiles[self._profile]:
            return True
        low, _, high = profiles[self._profile][name]
        return all(a <= size <= b for a, size, b in zip(low, sizes, high, strict=True))

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not self._owner.allows(
            "set_optimization_profile_async", profile_index < len(self._blueprint.profiles)
        ):
            raise RuntimeError("Error in set optimization profile async.")
        self._owner.cuda.log.append(("switch", stream_handle))
        self._profile, self._shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        port = self._engine._ports[name]
        valid = len(shape) == len(port.shape) and all(
            f in (-1, n) for f, n in zip(port.shape, shape, strict=True)
        )
        if not self._owner.allows(
            "set_input_shape", valid and (port.is_size or self._in_profile(name, shape))
        ):
            return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        if not self._owner.allows(
            "set_tensor_address", name in self._engine._ports and memory % 256 == 0
        ):
            return False
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return self._owner.allows(
            "set_output_allocator", isinstance(output_allocator, trt.IOutputAllocator)
        )

    def infer_shapes(self):
        if not self._owner.allows("infer_shapes"):
            raise RuntimeError("Error in infer shapes")
        return [
            port.name
            for port in self._blueprint.inputs
            if (port.name not in self._addresses if port.is_size else port.name not in self._shapes)
        ]

    def _compute(self, with_data):
        inputs = [
            read(self._addresses[p.name], self._shapes.get(p.name, p.shape), p.dtype)
            if with_data or p.is_size
            else torch.zeros(self._shapes[p.name], dtype=p.dtype)
            for p in self._blueprint.inputs
        ]
        results = self._engine._preview.run(inputs, self._profile)
        return dict(
            zip(
                (port.name for port in self._blueprint.outputs),
                self._owner.spoil(self._blueprint, results),
                strict=True,
            )
        )

    def get_tensor_shape(self, name):
        if any(node.op_type == "NonZero" for node in self._blueprint.graph.proto.graph.node):
            return trt.Dims(self._engine._ports[name].shape)
        return trt.Dims(tuple(self._compute(with_data=False)[name].shape))

    def execute_async_v3(self, stream_handle):
        cuda = self._owner.cuda
        bound = all(
            self._addresses.get(name) or name in self._allocators for name in self._engine._ports
        )
        ready = bound and not self.infer_shapes() and cuda.is_current and not self._busy.locked()
        if not self._owner.allows("execute_async_v3", ready):
            return False
        if cuda.capturing is not None:
            cuda.capturing.work = self._frozen()._execute
            return True
        cuda.log.append(("execute", stream_handle))
        with self._busy:
            time.sleep(0)  # the real call releases the GIL
            self._execute()
        for index, _ in enumerate(self._blueprint.graph.proto.graph.node if self.profiler else ()):
            self.profiler.report_layer_time(f"layer{index}", 1.0)
        return True

    def _frozen(self):
        frozen = IExecutionContext(self._engine, self._config)
        frozen._profile, frozen._shapes, frozen._addresses = (
            self._profile,
            dict(self._shapes),
            dict(self._addresses),
        )
        return frozen

    def _execute(self):
        for name, result in self._compute(with_data=True).items():
            address = self._addresses.get(name)
            if name in self._allocators:
                address = self._allocators[name].reallocate_output_async(
                    name, 0, result.nbytes + 64, 256, 0
                )
                self._allocators[name].notify_shape(name, trt.Dims(tuple(result.shape)))
            assert address and address % 256 == 0
            ctypes.memmove(address, result.contiguous().data_ptr(), result.nbytes)


CLASSES = [Runtime, ICudaEngine, EngineInspector, IRuntimeCache, IRuntimeConfig, IExecutionContext]
