"""Inference of shapes and types: the operators' rules, applied over a graph."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from ..errors import ShapeError
from ..ops import Elementwise, Operator, Shape
from ..ops.attributes import from_text
from ..ops.base import Shapes
from ..ops.dtypes import TYPE_CODES
from ..ops.shapes import agree, is_known, merge, replaced
from ..ops.sources import open_shape
from .graph import Entry, Node

Known = dict[Entry, Shape | None]

# Far beyond any real size, and divisible by the small numbers that shape rules divide by.
_PROBE = 720720 * 2**20
_TYPES = {str(code): dtype for dtype, code in TYPE_CODES.items()}


def infer_shapes(nodes: list[Node], given: Mapping[str, Shape]) -> Known:
    """The shape of every entry of `nodes`, which are in `walk` order; None where none follows."""
    known: Known = {entry: None for node in nodes for entry in node.outputs}
    for node in nodes:
        if node.op is None:
            known[Entry(node)] = given.get(node.name) or _declared_shape(node)

    # A sweep from the outputs back is needed only where a later node tells an earlier one's shape.
    pending = [node for node in nodes if node.op]
    while pending:
        learned = [_apply_rule(node, node.op, known) for node in pending if node.op]
        if not any(learned):
            break
        pending = [node for node in reversed(pending) if not _is_settled(node, known)]
    return known


def _declared_shape(variable: Node) -> Shape | None:
    try:
        sizes = from_text(variable.attrs.get("__shape__", "()"), Shape)
    except ValueError as error:
        raise ShapeError(f"the shape of {variable} {error}") from None
    return open_shape(sizes)


def _is_settled(node: Node, known: Known) -> bool:
    return all(is_known(known[entry]) for entry in (*node.inputs, *node.outputs))


def _apply_rule(node: Node, op: Operator, known: Known) -> bool:
    """Record what the node's rule says, and tell whether any of it is new."""
    entries = (*node.inputs, *node.outputs)
    before = [known[entry] for entry in entries]
    shapes = before[: len(node.inputs)]
    if isinstance(op, Elementwise):
        for shape in before[1:]:
            shapes[0] = merge(shapes[0], shape) if agree(shapes[0], shape) else shapes[0]
    try:
        if shapes and shapes[0] is None and (output := before[len(shapes)]):
            shapes[0] = op.data_shape(output)
        inputs, outputs = op.infer(shapes)
        if traced := _trace_back(op, inputs, before[len(inputs) :]):
            inputs, outputs = op.infer(traced)
        for entry, shape in zip(entries, inputs + outputs, strict=True):
            if not agree(known[entry], shape):
                raise ShapeError(
                    f"'{entry.name}' is expected to have shape {shape} here, "
                    f"but {known[entry]} elsewhere in the graph"
                )
            known[entry] = merge(known[entry], shape)
    except ShapeError as error:
        sources = ", ".join(f"{key}='{entry.name}'" for key, entry in node.named_inputs().items())
        raise ShapeError(f"in {node} ({sources}): {error}") from error.__cause__
    return before != [known[entry] for entry in entries]


def _trace_back(op: Operator, inputs: Shapes, outputs: Shapes) -> Shapes | None:
    """`inputs` with an open size that the known `outputs` tell, if they tell one.

    That is how a begin state learns its batch size. The forward rule serves for this too: a huge
    size is tried, and an output's that grows in step with it says what it must be.
    """
    if not any(outputs):
        return None
    places = [
        (n, axis)
        for n, shape in enumerate(inputs)
        for axis, size in enumerate(shape or ())
        if not size
    ]
    for group in [places] if op.open_sizes_are_equal else [[place] for place in places]:
        with suppress(ShapeError):
            for tried, known in zip(
                op.infer(_filled(inputs, group, _PROBE))[1], outputs, strict=True
            ):
                for grown, size in zip(tried or (), known or (), strict=False):
                    if size and (found := _solved(grown, size)):
                        filled = _filled(inputs, group, found)
                        if all(map(agree, op.infer(filled)[1], outputs)):
                            return filled
    return None


def _solved(grown: int, size: int) -> int:
    """The input's size that gives `size`, if `grown` is a multiple of the probe and a constant."""
    slope = round(grown / _PROBE)
    constant = grown - slope * _PROBE
    return max((size - constant) // slope, 0) if slope and abs(constant) < 2**32 else 0


def _filled(shapes: Shapes, places: list[tuple[int, int]], size: int) -> Shapes:
    filled = list(shapes)
    for position, axis in places:
        filled[position] = replaced(filled[position] or (), axis, size)
    return filled


def infer_types(
    nodes: list[Node], given: Mapping[str, torch.dtype]
) -> dict[Entry, torch.dtype | None]:
    """The type of every entry of `nodes`, which are in `walk` order; None where none follows."""
    known: dict[Entry, torch.dtype | None] = {e: None for node in nodes for e in node.outputs}
    for node in nodes:
        if node.op is None:
            declared = _TYPES.get(node.attrs.get("__dtype__", ""))
            known[Entry(node)] = given.get(node.name, declared)
    # Back from the outputs and forwards again, for types that only a later node tells.
    for node in (*nodes, *reversed(nodes), *nodes):
        if node.op and not all(map(known.get, (*node.inputs, *node.outputs))):
            _apply_type_rule(node, node.op, known)
    return known


def _apply_type_rule(node: Node, op: Operator, known: dict[Entry, torch.dtype | None]) -> None:
    inputs = node.named_inputs()
    shared = [entry for name, entry in inputs.items() if name not in op.own_type]
    shared += [
        out for out, own in zip(node.outputs, op.output_types(None), strict=True) if not own
    ][:1]
    common = next(filter(None, map(known.get, shared)), None) or op.usual_type
    for name, entry in inputs.items():
        if common and not known[entry]:
            known[entry] = op.input_type(name, common)
    for entry, dtype in zip(node.outputs, op.output_types(common), strict=True):
        known[entry] = known[entry] or dtype
