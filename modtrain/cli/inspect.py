"""Describe a saved model or a checkpoint, or read scripts; and list anything that modtrain lacks.

Exits with 0 if nothing is lacking, with 1 if something is, and with 2 if it could not tell.
"""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.params import load_params, saved_epochs
from ..errors import FormatError, UnsupportedError
from ..ops import OPERATORS
from ..symbol import Symbol, load, load_json
from ..symbol.layers import guess_roles, infer, layers_of, summarise
from ..symbol.outline import Outline, OutlineNode, Shape, Value
from ..symbol.summary import Role, Summary
from . import inspect_run, inspect_scripts
from .values import named_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "prefix",
        metavar="PREFIX",
        help="as in PREFIX-symbol.json, a model's file, a run's folder, or scripts",
    )
    add("--epoch", type=int, help="the parameters to read (default: the latest)")
    add(
        "--shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="[NAME=]SIZES",
        help="an input's shape, such as data=1,3,224,224, from which the layers' shapes follow",
    )


def run(arguments: argparse.Namespace) -> int:
    if inspect_run.is_at(arguments.prefix):
        return inspect_run.report(arguments.prefix)
    if scripts := inspect_scripts.found_at(arguments.prefix):
        return inspect_scripts.report(scripts)
    path, prefix, epoch = _files(arguments.prefix)
    epochs = saved_epochs(prefix)
    epoch = next((n for n in (arguments.epoch, epoch, *epochs[-1:]) if n is not None), None)
    given = dict(arguments.shape)
    try:
        symbol, lacking = load(path), None
    except UnsupportedError as error:
        symbol, lacking = None, str(error).partition(" lacks: ")[2] or str(error)
    args, aux = ({}, {}) if epoch is None else load_params(prefix, epoch)
    saved = {name: array.shape for name, array in (args | aux).items() if name not in given}

    if symbol is None:
        summary = _partial_summary(path, given, saved, dict.fromkeys(aux, "auxiliary"))
    else:
        summary = _summary(symbol, given, saved)
    weights = {weight.name for layer in summary.layers for weight in layer.weights}
    inputs = [layer for layer in summary.layers if layer.type == "input"]
    facts = {
        "inputs": ", ".join(f"{each.name} {each.shapes[0] or ''}".strip() for each in inputs),
        "outputs": symbol is not None and ", ".join(symbol.list_outputs()),
        "saved epochs": _spans(epochs) or "none",
        f"absent from epoch {epoch}": saved and _some(weights - saved.keys()),
        f"unused in epoch {epoch}": _some(saved.keys() - weights),
        "unsupported": (lacking or "nothing").replace("\n", "\n    "),
    }
    print(summary, end="\n\n")
    print(path, *(f"  {name}: {text}" for name, text in facts.items() if text), sep="\n")
    if not given and any(each.shapes[0] is None for each in inputs):
        print(f"For the layers' shapes, add --shape {inputs[0].name}=SIZES.")
    return 1 if lacking else 0


def _files(given: str) -> tuple[str, str, int | None]:
    """The symbol's file, the prefix, and the epoch if `given` names one."""
    if not Path(f"{given}-symbol.json").exists():
        if given.endswith(".json"):
            return given, given.removesuffix(".json").removesuffix("-symbol"), None
        if match := re.fullmatch(r"(.*)-(\d+)\.params", given):
            return f"{match[1]}-symbol.json", match[1], int(match[2])
        folder = Path(given) if Path(given).is_dir() else Path(given).parent
        others = sorted(str(p).removesuffix("-symbol.json") for p in folder.glob("*-symbol.json"))
        hint = f"; the models there are {_some(others)}" if others else ""
        raise ValueError(f"there is no '{given}-symbol.json'{hint}")
    return f"{given}-symbol.json", given, None


def _summary(symbol: Symbol, given: Mapping[str, Shape], saved: Mapping[str, Shape]) -> Summary:
    outline = Outline(symbol)
    held = {name: shape for name, shape in saved.items() if name in outline.variables}
    return summarise(symbol, held | dict(given), [*held, *guess_roles(outline.nodes, given)])


def _partial_summary(
    path: str, given: Mapping[str, Shape], saved: Mapping[str, Shape], states: dict[str, Role]
) -> Summary:
    """For a graph that does not load. Shapes are inferred as far as its first unknown operators."""
    try:
        graph = json.loads(Path(path).read_bytes())
        nodes = [_as_node(record) for record in graph["nodes"]]
        shapes = _shapes_so_far(graph, nodes, {**saved, **given})
        roles: dict[str, Role] = dict.fromkeys(saved, "trained")
        return Summary(layers_of(nodes, shapes, roles | guess_roles(nodes, given) | states))
    except (KeyError, IndexError, TypeError) as error:
        raise FormatError(f"'{path}' is not a valid MXNet symbol: {error!r}") from None


def _as_node(record: dict[str, Any]) -> OutlineNode:
    attrs = record.get("param", {}) | record.get("attr", {}) | record.get("attrs", {})
    inputs = tuple((source[0], source[1]) for source in record["inputs"])
    return OutlineNode(record["op"], record["name"], attrs, inputs)


def _shapes_so_far(
    graph: dict[str, Any], nodes: list[OutlineNode], known: Mapping[str, Shape]
) -> dict[Value, Shape | None]:
    places: dict[int, int] = {}
    records: list[dict[str, Any]] = []
    for position, node in enumerate(nodes):
        if _is_supported(node) and all(source in places for source, _ in node.inputs):
            places[position] = len(records)
            inputs = [[places[source], output] for source, output in node.inputs]
            records.append(graph["nodes"][position] | {"inputs": inputs})
    heads = [[place, 0] for place in places.values()]
    outline = Outline(load_json(json.dumps(graph | {"nodes": records, "heads": heads})))
    shapes = infer(outline, {name: known[name] for name in known if name in outline.variables})
    return {(p, 0): shapes.get(value) for p, value in zip(places, outline.outputs, strict=True)}


def _is_supported(node: OutlineNode) -> bool:
    try:
        return node.op == "null" or bool(OPERATORS[node.op].parse(node.attrs))
    except (KeyError, ValueError):
        return False


def _spans(numbers: list[int]) -> str:
    """As in "1-5, 10"."""
    every = set(numbers)
    starts, ends = ([n for n in numbers if n + step not in every] for step in (-1, 1))
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _some(names: Any, most: int = 8) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
