"""Counts an ONNX graph from its shapes."""

from __future__ import annotations

from math import prod

import numpy as np

from flopcli.backends.onnx.prepared import Prepared
from flopcli.backends.onnx.rescale import RE_EXPORT, Rescaler
from flopcli.backends.onnx.value import Value
from flopcli.backends.onnx.walker import Walker
from flopcli.core.ops import Graph, Shape, Tensor
from flopcli.core.request import Plan, shape_text
from flopcli.errors import FlopsError
from flopcli.sources.onnx.model import OnnxModel


def prepare(model: OnnxModel) -> Prepared:
    model.prepared = model.prepared or Prepared(model)
    return model.prepared


def count(model: OnnxModel, plan: Plan) -> Graph:
    prepared = prepare(model)
    walker = walk(model, plan)
    inputs = [Tensor(spec.shape, spec.dtype, port.slot) for spec, port in zip(plan.inputs, model.ports)]
    outputs = [walker.values[slot].buffer for slot in model.program.main.outputs]
    return Graph(walker.ops, prepared.weights, inputs, outputs, prepared.layer_types, walker.notes, walker.sized)


def walk(model: OnnxModel, plan: Plan) -> Walker:
    prepared = prepare(model)
    asked = tuple(spec.shape for spec in plan.inputs)
    own = tuple(
        tuple(axis if isinstance(axis, int) else length for axis, length in zip(port.axes or shape, shape))
        for port, shape in zip(model.ports, asked)
    )
    # Shapes that a file declares inside its graph go stale as soon as an input's does.
    is_static = all(port.axes is not None and port.axes[1:] == shape[1:] for port, shape in zip(model.ports, asked))
    if own == asked:
        return _run(Walker(prepared, trusts_declared=is_static and plan.batch == _own_batch(model)), model, plan, asked)
    if own not in prepared.references:
        prepared.references[own] = _run(Walker(prepared), model, plan, own).values
    walker = Walker(prepared, adapter=Rescaler(prepared.references[own]))
    walker.note(f"the static graph was rescaled from {shape_text(next(o for o, a in zip(own, asked) if o != a))}")
    return _run(walker, model, plan, asked)


def _own_batch(model: OnnxModel) -> int:
    axes = model.ports[0].axes if model.ports else None
    return axes[0] if axes and len(axes) > 1 and isinstance(axes[0], int) else 1


def _run(walker: Walker, model: OnnxModel, plan: Plan, shapes: tuple[Shape, ...]) -> Walker:
    for port, spec, shape in zip(model.ports, plan.inputs, shapes):
        walker.values[port.slot] = Value(shape, spec.dtype, port.slot)
    try:
        with np.errstate(all="ignore"):
            walker.run(model.program.main, [])
    except FlopsError as error:
        if RE_EXPORT in str(error):
            raise
        option = "--imgsz" if plan.imgsz else "--input or --dim"
        raise FlopsError(f"{error} Try another {option}, or export the model again.") from error
    return walker


def nonzero_weights(model: OnnxModel, plan: Plan) -> dict[str, int] | None:
    counts = {}
    for name, _, tensor, _ in prepare(model).weights:
        content = model.read(model.program.constants[tensor.buffer])
        if content is None or content.size != tensor.numel:  # missing, or packed in blocks
            return None
        counts[name] = int(np.count_nonzero(content != _zero_point(model, tensor.buffer, content.shape)))
    return counts


def _zero_point(model: OnnxModel, slot: int, shape: Shape) -> np.ndarray | int:
    """The stored value that stands for zero in a quantized weight."""
    program = model.program
    for node in program.readers.get(slot, ()):
        position = node.inputs.index(slot)
        is_quantized = any(mark in node.op for mark in ("QLinear", "Integer", "Dequantize", "DynamicQuantize", "QGemm"))
        place = 5 if node.op.endswith("ToFloat") else position + 2
        if not is_quantized or place >= len(node.inputs) or node.inputs[place] not in program.constants:
            continue
        zero = model.read(program.constants[node.inputs[place]])
        if zero is not None and zero.dtype.kind != "f" and zero.ndim < 2:
            axis = node.attributes.get("axis", 1) if "Dequantize" in node.op else 0 if "Conv" in node.op else -1
            axis = 0 if node.attributes.get("transB") else axis
            trailing = len(shape) - 1 - axis % len(shape) if prod(zero.shape) > 1 else 0
            return zero.reshape(-1, *[1] * trailing)
    return 0
