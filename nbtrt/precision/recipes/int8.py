"""INT8 as symmetric Q/DQ pairs, placed and calibrated by ONNX Runtime's quantiser."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nbtrt.core.errors import BuildError, first_line
from nbtrt.core.tolerance import Tolerance
from nbtrt.ir.onnx_edit import Edit, attribute
from nbtrt.ir.onnx_graph import OnnxGraph
from nbtrt.precision import half
from nbtrt.precision.recipe import Feeds, PrecisionPass, Recipe

QUANTISED = ("Conv", "Gemm", "MatMul")


class Quantisation(PrecisionPass):
    """Quantises the inputs of products, and leaves all else in float32."""

    def apply(self, graph: OnnxGraph, feeds: Feeds, is_pinned: Callable[[str], bool]) -> OnnxGraph:
        products = (n.name or "" for n in half.candidates(Edit(graph)) if n.op_type in QUANTISED)
        low = {name for name in products if not is_pinned(name)}
        return _quantised(graph.without_inner_shapes(), low, feeds()) if low else graph


RECIPE = Recipe(Tolerance(1e-1, 1.0, rms=0.2), Quantisation, needs_calibration=True)


def _quantised(
    model: OnnxGraph, low: Set[str], feeds: Iterable[dict[str, np.ndarray]]
) -> OnnxGraph:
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
    edit = Edit(model)
    for node in edit.nodes("Transpose"):
        weight, result = edit.tensor(node.inputs[0]), node.outputs[0]
        if weight is not None and not result.is_graph_output():
            order = attribute(node, "perm") or range(weight.dim())[::-1]
            edit.replace(result, edit.constant(result.name, weight.permute(*order).contiguous()))
    return edit.finish().without_inner_shapes()
