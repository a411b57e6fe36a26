"""Counts an ONNX graph from its shapes."""

from __future__ import annotations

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
    axis = axes[model.ports[0].batch_axis] if axes and len(axes) > 1 else None
    return axis if isinstance(axis, int) else 1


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
