"""MXNet's checkpoints: `PREFIX-symbol.json` beside `PREFIX-NNNN.params`."""

import glob
import json
import logging
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import ndarray, symbol
from .._files import StrPath, atomic_write
from ..errors import FormatError, MissingFileError, ModtrainWarning, ParameterError
from ..ndarray import NDArray
from ..symbol import Symbol
from . import archive, shards

Params = dict[str, NDArray]

DESCRIPTION = "modtrain"
"""The key of the metadata under which an exported file describes its model, as JSON."""


class _NotGiven(int):
    def __repr__(self) -> str:
        return "False"


NOT_GIVEN: Any = _NotGiven()
"""Equal to False, and yet not the False that a caller passes."""


def save_checkpoint(
    prefix: StrPath,
    epoch: int,
    symbol: Any,
    arg_params: Mapping[str, Any],
    aux_params: Mapping[str, Any],
    remove_amp_cast: bool = True,
) -> None:
    """Write a checkpoint that MXNet reads. Each file is either replaced whole or left untouched."""
    path = _params_path(prefix, epoch)
    if symbol is None:
        write_params(path, arg_params, aux_params)
    else:
        # The graph is put in place last, so parameters that cannot be saved change no file.
        with atomic_write(f"{prefix}-symbol.json") as file:
            file.write(symbol.tojson().encode())
            write_params(path, arg_params, aux_params)
    logging.info('Saved checkpoint to "%s"', path)


def load_checkpoint(prefix: StrPath, epoch: int) -> tuple[Symbol, Params, Params]:
    """The symbol, parameters and auxiliary states of a checkpoint."""
    arg_params, aux_params = load_params(prefix, epoch)
    return symbol.load(f"{prefix}-symbol.json"), arg_params, aux_params


def load_params(prefix: StrPath, epoch: int) -> tuple[Params, Params]:
    """The parameters and auxiliary states of a checkpoint."""
    path = _params_path(prefix, epoch)
    if not Path(path).exists():
        saved = saved_epochs(prefix)
        others = f"the saved epochs are {saved}" if saved else "there is none with that prefix"
        raise MissingFileError(f"there is no checkpoint '{path}' for epoch {epoch}; {others}")
    return read_params(path)


def write_params(
    path: StrPath, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any] | None
) -> None:
    """Write one `.params` file."""
    kinds = {"arg": arg_params, "aux": aux_params or {}}
    ndarray.save(
        path, {f"{k}:{name}": a for k, arrays in kinds.items() for name, a in arrays.items()}
    )


def read_params(path: StrPath, *, averaged: bool = False) -> tuple[Params, Params]:
    """Read one `.params` file, a run's checkpoint, or a `state_dict` as safetensors.

    If `averaged` is `NOT_GIVEN`, it warns if a checkpoint's average is what made it the best.
    """
    if archive.is_archive(path):
        if not averaged and (tensors := archive.read_plain(path)) is not None:
            return {name: NDArray(torch.atleast_1d(t)) for name, t in tensors.items()}, {}
        return _params_of_run(path, averaged)
    if averaged:
        raise ParameterError(f"'{path}' is a .params file, which holds no average of the weights")
    arrays = ndarray.load(path)
    if arrays and not isinstance(arrays, dict):
        raise FormatError(f"'{path}' holds a list of arrays, not the named ones of a checkpoint")
    kinds: dict[str, Params] = {"arg": {}, "aux": {}}
    for key, array in dict(arrays).items():  # type: ignore[arg-type]
        kind, _, name = key.partition(":")
        if kind not in kinds or not name:
            raise FormatError(
                f"'{path}' is not a Module checkpoint: '{key}' should start with 'arg:' or 'aux:'"
            )
        kinds[kind][name] = array
    return kinds["arg"], kinds["aux"]


def read_classes(path: StrPath) -> list[str] | None:
    """The class names in a run's checkpoint, or in a file of `modtrain export`'s."""
    metadata = archive.read_metadata(path) if archive.is_archive(path) else {}
    text = metadata.get("state") if "crc32" in metadata else metadata.get(DESCRIPTION)
    return json.loads(text or "{}").get("model", {}).get("classes")


def read_run(path: StrPath, averaged: bool) -> dict[str, Any]:
    """A run's checkpoint. Of sharded tensors, only the weights are read, and any average."""

    def allocate(name: str, *like: Any) -> torch.Tensor:
        is_wanted = name.startswith("arg/") or (averaged and "/average/" in name)
        return (shards.on_host if is_wanted else shards.nowhere)(name, *like)

    return archive.read(path, archive.RUN, allocate)


def _params_of_run(path: StrPath, averaged: bool) -> tuple[Params, Params]:
    run = read_run(path, averaged)
    if averaged is NOT_GIVEN and _was_best_by_its_average(run):
        warnings.warn(
            f"'{path}' was its run's best by the average of the weights, but these are the raw "
            "ones. Pass averaged=True for those that were validated, or averaged=False.",
            ModtrainWarning,
            stacklevel=4,
        )
    if averaged and not take_average(run):
        raise ParameterError(f"'{path}' holds no average of the weights: its run had no ema")
    args, aux = ({name: NDArray(t) for name, t in run[kind].items()} for kind in ("arg", "aux"))
    return args, aux


def take_average(run: dict[str, Any]) -> bool:
    """Put the average of the weights in their place. Tells whether the run had one."""
    averages = [optimizer.get("average") for optimizer in run["optimizers"]]
    for average in filter(None, averages):
        run["arg"].update(average["params"])
        run["aux"].update(average.get("aux", {}))
    return all(averages)


def _was_best_by_its_average(run: dict[str, Any]) -> bool:
    last = run["history"][-1] if run["history"] else {}
    bests = [state for name, state in run["callbacks"].items() if name.startswith("Checkpoint ")]
    is_best = any(
        best.get("key", "").startswith("val-") and last.get(best["key"]) == best["value"]
        for best in bests
    )
    has_average = any("average" in optimizer for optimizer in run["optimizers"])
    return has_average and is_best and last.get("step") == run["step"]


def states_path(prefix: StrPath, epoch: int) -> str:
    """Where the optimizer's state lies beside a checkpoint."""
    return f"{prefix}-{epoch:04d}.states"


def _params_path(prefix: StrPath, epoch: int) -> str:
    return f"{prefix}-{epoch:04d}.params"


def saved_epochs(prefix: StrPath) -> list[int]:
    paths = glob.glob(f"{glob.escape(str(prefix))}-*.params")
    found = (re.fullmatch(r"-(\d+)\.params", path[len(str(prefix)) :]) for path in paths)
    return sorted(int(match[1]) for match in found if match)
