"""Turn a checkpoint into weights that another program loads.

OUTPUT's ending says which: a plain state_dict (.safetensors), or for a symbol, ONNX (.onnx) or
MXNet's pair of files (a PREFIX).
"""

import argparse
import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from .._files import atomic_write
from .._optional import import_extra
from ..checkpoint import save_checkpoint
from ..checkpoint.saved_model import SavedModel, read_model
from ..errors import UnsupportedError
from ..export import to_torch
from ..io.images import class_names
from ..ndarray import NDArray
from ..symbol import Symbol
from .values import add_checkpoint, check_outputs, named_shape

_OTHER_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".params", ".json", ".h5", ".npz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    add = parser.add_argument
    add("output", metavar="OUTPUT", help="NAME.safetensors, NAME.onnx, or a PREFIX")
    add(
        "--shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="[NAME=]SIZES",
        help="for ONNX, an input's shape, such as data=1,3,224,224 (default: the run's)",
    )
    add("--force", action="store_true", help="replace files that exist")


def run(arguments: argparse.Namespace) -> int:
    output, ending = arguments.output, Path(arguments.output).suffix.lower()
    if ending in _OTHER_ENDINGS:
        raise ValueError(f"'{output}' must end in .safetensors or .onnx, or be a PREFIX for MXNet")
    model = read_model(arguments.checkpoint, averaged=not arguments.raw)
    files = [output]
    if ending not in (".safetensors", ".onnx"):
        files = [f"{output}-symbol.json", f"{output}-0000.params"]
        files += [class_names.path_for(output)] * bool(model.classes)
    check_outputs(files, [str(model.path)], may_replace=arguments.force)

    if ending == ".safetensors":
        model.write_state_dict(output)
    elif ending == ".onnx":
        _write_onnx(model, output, model.description.get("shapes", {}) | dict(arguments.shape))
    else:
        _write_mxnets(model, output)
    print(f"read the {'averaged ' * model.is_averaged}weights of {model.path}")
    print(*(f"wrote {file}" for file in files), sep="\n")
    return 0


def _write_mxnets(model: SavedModel, prefix: str) -> None:
    symbol, values = _symbol_of(model, "MXNet's files"), model.arg | model.aux
    states = set(symbol.list_auxiliary_states())
    arg, aux = ({n: NDArray(t) for n, t in values.items() if (n in states) == a} for a in (0, 1))
    save_checkpoint(prefix, 0, symbol, arg, aux)
    if model.classes:
        with atomic_write(class_names.path_for(prefix)) as file:
            file.write(class_names.content(model.classes))


def _write_onnx(model: SavedModel, path: str, shapes: dict[str, Any]) -> None:
    symbol = _symbol_of(model, "ONNX")
    import_extra("onnxscript", "onnx")
    network: Any = to_torch(symbol, model.arg | model.aux)
    if missing := [name for name in network.data_names if name not in shapes]:
        raise ValueError(f"'{model.path}' gives no shapes: add --shape {missing[0]}=SIZES")
    # PyTorch takes a size of 1 for a constant.
    inputs = tuple(torch.zeros(max(shapes[n][0], 2), *shapes[n][1:]) for n in network.data_names)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")  # PyTorch's, of its own code.
            program: Any = torch.onnx.export(
                network,
                inputs,
                input_names=network.data_names,
                output_names=symbol.list_outputs(),
                dynamic_shapes=(tuple({0: torch.export.Dim.AUTO} for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UnsupportedError(f"PyTorch cannot write this graph as ONNX: {cause}") from error
    model.description.pop("symbol")
    program.model.metadata_props.update(model.metadata())
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())


def _symbol_of(model: SavedModel, purpose: str) -> Symbol:
    if (symbol := model.symbol) is None:
        raise UnsupportedError(
            f"'{model.path}' holds no symbol, so there is no graph for {purpose}. Export it as "
            ".safetensors, and load that into the model."
        )
    return symbol
