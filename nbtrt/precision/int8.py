"""INT8 as symmetric Q/DQ pairs, placed and calibrated by ONNX Runtime's quantiser."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nbtrt.errors import BuildError, first_line
from nbtrt.onnx_graph import OnnxGraph, attributes_of

QUANTISED = ("Conv", "Gemm", "MatMul")


def quantised(model: OnnxGraph, low: Set[str], feeds: Iterable[dict[str, np.ndarray]]) -> OnnxGraph:
    """The graph with INT8 on the inputs of the nodes named in `low`."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
            self._feeds = feeds

        def get_next(self) -> Any:
            return next(self._feeds, None)

    prepared = _with_plain_weights(model)
    with tempfile.TemporaryDirectory(prefix="nbtrt-") as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        prepared.write(source)
        try:
            quantization.quantize_static(
                source,
                result,
                Reader(iter(feeds)),
                op_types_to_quantize=list(QUANTISED),
                nodes_to_quantize=sorted(low),
                per_channel=True,
                use_external_data_format=not prepared.fits_one_file,
                calibration_providers=["CPUExecutionProvider"],
                extra_options={
                    # TensorRT takes only zero points of 0, and wants biases and results in float.
                    "ActivationSymmetric": True,
                    "WeightSymmetric": True,
                    "QuantizeBias": False,
                    "OpTypesToExcludeOutputQuantization": list(QUANTISED),
                    "AddQDQPairToWeight": True,
                    "DedicatedQDQPair": False,
                },
            )
        except (ValueError, RuntimeError, AssertionError) as error:
            raise BuildError(
                f"The model could not be quantised: {first_line(error)}. Check the calibration "
                'data for inf and NaN, or use precision="fp16".'
            ) from error
        loaded = onnx.load(result)
    del loaded.opset_import[:]
    loaded.opset_import.extend(model.proto.opset_import)
    return OnnxGraph.from_model(loaded)


def _with_plain_weights(model: OnnxGraph) -> OnnxGraph:
    """The quantiser takes for a weight only a constant that a node reads directly."""
    result = model.copy()
    constants = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    nodes = []
    for node in result.proto.graph.node:
        if node.op_type == "Transpose" and node.input[0] in constants:
            weight = model.constant(constants[node.input[0]])
            order = attributes_of(node).get("perm") or range(weight.dim())[::-1]
            result.add_constant(node.output[0], weight.permute(*order).contiguous())
        else:
            nodes.append(node)
    result.set_nodes(nodes)
    return result
