"""Counts a static graph at another input size, by comparing each node with itself at the file's own size.

Constants that plainly follow the size are replaced. Where a constant may or may not, the size fails, unless no MAC
depends on that node.
"""

from __future__ import annotations

from flopcli.backends.onnx import catalog
from flopcli.backends.onnx.regroup import Regrouper
from flopcli.backends.onnx.value import Mismatch, Operands, UnknownShape, Value, optional
from flopcli.backends.onnx.walker import Walker
from flopcli.errors import FlopsError
from flopcli.sources.onnx.program import Node

RE_EXPORT = "Re-export the model at this size, or with dynamic axes (Ultralytics: dynamic=True)."
ELEMENTWISE = catalog.BROADCASTING | catalog.COMPARISONS | set(catalog.names("Where ms.QLinearAdd ms.QLinearMul"))
JOINS = ELEMENTWISE | {"Concat"}


class Rescaler:
    def __init__(self, reference: list[Value]) -> None:
        self.reference = reference
        self.regrouper = Regrouper()
        self.adapters = {"Resize": self._resize, "Slice": self._slice, "Gather": self._gather}
        self.moved_lengths: set[int] = set()  # the old lengths of the axes that have changed so far

    def __call__(self, walker: Walker, node: Node, operands: Operands) -> list[Value]:
        try:
            return walker.run_plain(node, self._adapt(walker, node, list(operands)))
        except Mismatch as error:
            if node in walker.prepared.feeds_macs:
                raise FlopsError(
                    f"the graph is static, and {node.label} cannot be rescaled: {error}. {RE_EXPORT}"
                ) from error
            walker.give_up(node)
            return []

    def _adapt(self, walker: Walker, node: Node, operands: Operands) -> Operands:
        old: Operands = [self.reference[slot] for slot in node.inputs]
        if any(was is None and now is not None for was, now in zip(old, operands)):
            raise Mismatch("it does not run at the file's own size")
        try:
            moved = (
                {axis for axis, pair in enumerate(zip(old[0].dims, operands[0].dims)) if pair[0] != pair[1]}
                if old
                else set()
            )
            self.moved_lengths.update(old[0].dims[axis] for axis in moved)
            if node.op in ELEMENTWISE:
                return self._broadcast(node in walker.prepared.feeds_macs, old, operands)
            if node.op == "Reshape":  # even if no length moved: 12x20 and 8x30 flatten to the same
                self._reshape(node, old, operands)
            elif node.op in ("Expand", "Tile", "ConstantOfShape") and node in walker.prepared.feeds_macs:
                self._check_growth(node, old, operands)
            elif moved and node.op in self.adapters:
                self.adapters[node.op](walker, node, old, operands, moved)
            elif moved - {0} and "Pool" in node.op and "kernel_shape" in node.attributes and self._is_global(node):
                raise Mismatch("its window may be a fixed size or the whole image")
        except UnknownShape:
            if node.op == "Reshape":  # its baked-in target may no longer hold
                raise Mismatch("its input's shape is unknown") from None
        return operands

    def _is_global(self, pool: Node) -> bool:
        return set(self.reference[pool.outputs[0]].dims[2:]) == {1}

    def _reshape(self, node: Node, old: Operands, operands: Operands) -> None:
        shape = self.regrouper.reshape(old[0].dims, operands[0].dims, self.reference[node.outputs[0]].dims)
        if shape is not None:
            operands[1:] = [Value.of(shape)]
        elif _is_baked(old[-1], operands[-1]):
            raise Mismatch(f"nothing says which axes of {old[-1].ints()} follow the input")

    def _resize(self, walker: Walker, node: Node, old: Operands, operands: Operands, moved: set[int]) -> None:
        if not optional(operands, 3) or not operands[3].ints():
            return  # it is given by scales
        sizes, old_sizes = operands[3].ints(), old[3].ints()
        sibling = self._sibling(walker, node)
        for index, axis in enumerate(node.attributes.get("axes", range(len(sizes)))):
            if axis % len(old[0].dims) not in moved or sizes[index] != old_sizes[index]:
                continue
            if axis == 0:
                sizes[index] = operands[0].dims[0]
            elif sibling and self.reference[sibling].dims[axis] == old_sizes[index]:
                sizes[index] = walker.values[sibling].dims[axis]
            else:
                raise Mismatch(f"its output size {old_sizes} may be fixed or follow the input")
        operands[3] = Value.of(sizes)

    def _sibling(self, walker: Walker, node: Node) -> int | None:
        """An earlier tensor that the node's output is joined with, and so must match."""
        for reader in walker.program.readers.get(node.outputs[0], ()):
            for slot in reader.inputs if reader.op in JOINS else ():
                value = walker.values[slot]
                if value and not value.static and len(value.dims) == len(self.reference[node.outputs[0]].dims):
                    return slot
        return None

    def _slice(self, walker: Walker, node: Node, old: Operands, operands: Operands, moved: set[int]) -> None:
        if len(operands) > 1 and not (_is_baked(old[1], operands[1]) and _is_baked(old[2], operands[2])):
            return
        starts, ends, axes, steps = (
            value.ints() if (value := optional(operands, index)) else node.attributes.get(name)
            for index, name in enumerate(["starts", "ends", "axes", "steps"], 1)
        )
        assert starts and ends
        for index, axis in enumerate(axes or range(len(starts))):
            length = old[0].dims[axis]
            if axis % len(old[0].dims) in moved:
                # Every n-th pixel, or all but a first token.
                to_the_end = ends[index] > length or (ends[index] == length and len(operands) > 1)
                if not (to_the_end and 0 <= starts[index] < max(steps[index] if steps else 1, 2)):
                    raise Mismatch(f"its bounds {starts[index]}:{ends[index]} may be fixed or follow the input")
                ends = [*ends[:index], max(ends[index], operands[0].dims[axis]), *ends[index + 1 :]]
        if len(operands) > 1:
            operands[2] = Value.of(ends, operands[2].dtype)

    def _gather(self, walker: Walker, node: Node, old: Operands, operands: Operands, moved: set[int]) -> None:
        indices = operands[1]
        on_moved_axis = node.attributes.get("axis", 0) % len(old[0].dims) in moved
        if on_moved_axis and indices.static and indices.dims and indices.dims == old[1].dims:
            raise Mismatch("its indices may be fixed or follow the input")

    def _check_growth(self, node: Node, old: Operands, operands: Operands) -> None:
        if operands[-1].static and _is_baked(old[-1], operands[-1]):
            kept = old[0].dims if node.op == "Expand" else ()
            if grown := (set(old[-1].ints()) - {1, *kept}) & self.moved_lengths:
                raise Mismatch(f"its length {min(grown)} may be fixed or follow the input")

    def _broadcast(self, feeds_macs: bool, old: Operands, operands: Operands) -> Operands:
        """After the last MAC, a constant as long as a changed axis is a grid, such as anchors, and follows it."""
        pairs = [(was.dims, now.dims) for was, now in zip(old, operands) if was]
        moved = {(axis, a): b for was, now in pairs for axis, (a, b) in enumerate(zip(was[::-1], now[::-1])) if a != b}
        for index, (was, now) in enumerate(zip(old, operands)):
            if now and now.static and was.dims == now.dims:
                followed = tuple(moved.get(key, key[1]) if key[1] > 1 else 1 for key in enumerate(now.dims[::-1]))[::-1]
                if followed != now.dims and feeds_macs:
                    raise Mismatch(f"a constant of shape {list(now.dims)} was made for the file's own size")
                operands[index] = now if followed == now.dims else now.with_shape(followed)
        return operands


def _is_baked(old: Value, new: Value) -> bool:
    return old is new or old.ints() == new.ints()
