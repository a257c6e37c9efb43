"""A symbol as a table or as a drawing, and a confusion matrix as a picture: `mx.viz`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ._confusion_picture import plot_confusion_matrix
from ._optional import import_extra, is_mxnet
from .errors import ShapeError, UnsupportedError
from .symbol import Symbol
from .symbol.layers import guess_roles, infer, kind_of, summarise
from .symbol.outline import Outline, OutlineNode, Shape, Value

__all__ = ["plot_confusion_matrix", "plot_network", "print_summary"]

_NODE_ATTRS = {"shape": "box", "style": "filled,rounded", "fontname": "Helvetica", "fontsize": "11"}
_EDGE_ATTRS = {"fontname": "Helvetica", "fontsize": "9"}
_COLOURS = {
    "^null$": "#cfe8cf",
    "Conv|Deconv|FullyConnected|Embedding|RNN": "#f9c9a5",
    "Norm|LRN": "#d9d0ec",
    "Activation|ReLU|relu|tanh|sigmoid": "#fdf0b5",
    "Pooling": "#bcd9f0",
    "Output|Loss|(?i:softmax)": "#f4bfc8",
    "": "#e6e6e6",
}


def print_summary(
    symbol: Any,
    shape: Mapping[str, Shape] | None = None,
    line_length: int = 120,
    positions: Sequence[float] = (0.44, 0.64, 0.74, 1.0),
) -> None:
    """Print the table of `Module.summary`, for inputs of these shapes.

    `positions` are where its four columns end: shares of `line_length`, or numbers of characters.
    """
    _check_symbol(symbol)
    if len(positions) != 4 or any(left >= right for left, right in pairwise([0, *positions])):
        raise ValueError(f"positions must be four rising numbers, but is {positions}")
    scale = line_length if positions[-1] <= 1 else 1
    summary = summarise(symbol, shape or {})
    if shape and summary.params is None:
        unknown = next(w for layer in summary.layers for w in layer.weights if w.shape is None)
        raise ShapeError(f"the shape of '{unknown.name}' does not follow from {dict(shape)}")
    print(summary._table([int(position * scale) for position in positions]))


def plot_network(
    symbol: Any,
    title: str = "plot",
    save_format: str = "pdf",
    shape: Mapping[str, Shape] | None = None,
    dtype: Mapping[str, Any] | None = None,
    node_attrs: Mapping[str, str] | None = None,
    hide_weights: bool = True,
) -> Any:
    """The graph as a `graphviz.Digraph`, to `render` or `view`, or to show in a notebook.

    Given the inputs' `shape` or `dtype`, each edge is labelled with what it carries, without the
    first axis. `node_attrs` are Graphviz's.
    """
    _check_symbol(symbol)
    graph = import_extra("graphviz", "plot").Digraph(title, format=save_format)
    graph.graph_attr["rankdir"] = "BT"
    outline = Outline(symbol)
    weights = guess_roles(outline.nodes, shape or ())
    shapes = infer(outline, shape) if shape else {}
    types = _types(symbol, outline, dtype) if dtype else {}

    names, uses = [node.name for node in outline.nodes], Counter[str]()
    for position, node in enumerate(outline.nodes):
        # To Graphviz, a colon starts a port, and nodes of one name are one node.
        name = node.name.replace(":", "_")
        names[position] = f"{name} {uses[name]}" if uses[name] else name
        uses[name] += 1
        if not (hide_weights and node.op == "null" and node.name in weights):
            graph.node(names[position], **{**_look(node), **(node_attrs or {})})
        for value in node.inputs:
            source = outline.nodes[value[0]]
            is_weight = source.op == "null" and source.name in weights
            if not (hide_weights and is_weight):
                sizes = "x".join(map(str, shapes.get(value, ())[0 if is_weight else 1 :]))
                label = sizes + (f"({types[value]})" if value in types else "")
                graph.edge(names[value[0]], names[position], label and f" {label}", **_EDGE_ATTRS)
    return graph


def _check_symbol(symbol: Any) -> None:
    if not isinstance(symbol, Symbol) and not is_mxnet(symbol, "symbol.Symbol"):
        raise TypeError(f"expected a Symbol, but got a {type(symbol).__name__}")


def _types(symbol: Any, outline: Outline, inputs: Mapping[str, Any]) -> dict[Value, str]:
    if not hasattr(symbol, "infer_type"):
        raise UnsupportedError("plot_network's dtype needs a symbol that has infer_type")
    _, types, _ = symbol.get_internals().infer_type(**inputs)
    if types is None:
        raise ValueError(f"the types of the graph do not follow from {dict(inputs)}")
    return {value: np.dtype(kind).name for value, kind in zip(outline.values, types, strict=True)}


def _look(node: OutlineNode) -> dict[str, str]:
    colour = next(colour for pattern, colour in _COLOURS.items() if re.search(pattern, node.op))
    if node.op == "null":
        return {**_NODE_ATTRS, "label": node.name, "fillcolor": colour, "shape": "oval"}

    def sizes(key: str) -> str:
        return "x".join(re.findall(r"\d+", node.attrs.get(key, "")))

    window = "global" if node.is_set("global_pool") else sizes("kernel")
    if window != "global" and sizes("stride"):
        window += f"/{sizes('stride')}"
    details = ", ".join(filter(None, [window, sizes("num_filter"), sizes("num_hidden")]))
    label = "\\n".join(filter(None, [node.name, kind_of(node), details]))
    return {**_NODE_ATTRS, "label": label, "fillcolor": colour}
