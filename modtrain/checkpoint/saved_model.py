"""A trained model as any of its files holds it, for use without the script that trained it."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._files import StrPath, atomic_write
from ..errors import MissingFileError, UnsupportedError
from ..io.images import class_names
from ..ndarray.interop import as_tensor
from ..symbol import Symbol, load_json
from . import archive
from .folder import RunFolder
from .params import DESCRIPTION, read_params, read_run, saved_epochs, take_average

VERSION = 1
"""That of the description in an exported file."""

_EXPORTED = ("classes", "preparation", "symbol", "data_names", "shapes")


@dataclass
class SavedModel:
    """`description` is a checkpoint's "model", of which an older file has less or nothing."""

    path: Path
    arg: dict[str, Tensor]
    aux: dict[str, Tensor] = field(default_factory=dict)
    description: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] | None = None
    is_averaged: bool = False

    @property
    def classes(self) -> list[str] | None:
        return self.description.get("classes")

    @property
    def symbol(self) -> Symbol | None:
        text = self.description.get("symbol")
        return None if text is None else load_json(text)

    def state_dict(self) -> dict[str, Tensor]:
        """Under a PyTorch model's own names, tied weights under each; or under a symbol's."""
        values = self.arg | self.aux
        values |= {name: values[name].reshape(()) for name in self.description.get("scalars", ())}
        names = self.description.get("state_dict") or {name: name for name in values}
        held = {name: values[first] for name, first in names.items() if first in values}
        return held | self.description.get("constants", {})

    def metadata(self) -> dict[str, str]:
        model = {key: self.description[key] for key in _EXPORTED if self.description.get(key)}
        return {DESCRIPTION: json.dumps({"version": VERSION, "model": model})}

    def write_state_dict(self, path: StrPath) -> None:
        from safetensors.torch import save

        # Copies, as safetensors refuses tensors that share memory.
        plain = torch.contiguous_format
        tensors = {
            name: each.clone(memory_format=plain) for name, each in self.state_dict().items()
        }
        with atomic_write(path) as file:
            file.write(save(tensors, {"format": "pt", **self.metadata()}))


def read_model(given: StrPath, *, averaged: bool = True) -> SavedModel:
    """From a run's folder or checkpoint, a `state_dict` as safetensors, or MXNet's pair of files.

    With `averaged`, a run that kept an average of its weights gives that, as it validated that.
    """
    if not archive.is_archive(path := _file(Path(given))):
        return _of_mxnet(path)
    if (tensors := archive.read_plain(path)) is not None:
        own = json.loads(archive.read_metadata(path).get(DESCRIPTION, "{}"))
        if own.get("version", VERSION) > VERSION:
            raise UnsupportedError(
                f"'{path}' has format version {own['version']}, but this modtrain reads up to "
                f"{VERSION}. Upgrade modtrain to open it."
            )
        return SavedModel(path, tensors, description=own.get("model", {}))
    run = read_run(path, averaged)
    is_averaged = averaged and take_average(run)
    data, _ = run["workers"][0]["feed"]["shapes"] or ((), ())
    shapes = {name: list(shape) for name, shape, *_ in data}
    description = run.get("model", {}) | {"shapes": shapes}
    return SavedModel(path, run["arg"], run["aux"], description, run, is_averaged)


def _file(path: Path) -> Path:
    """A folder stands for its best checkpoint or else its latest, and a prefix for its latest."""
    if path.is_file() and path.suffix != ".json":
        return path
    prefix = os.fspath(path).removesuffix("-symbol.json")
    if epochs := saved_epochs(prefix):
        return Path(f"{prefix}-{epochs[-1]:04d}.params")
    folder = RunFolder(path, None)
    if found := [each for each in (*folder.numbered()[-1:], folder.best) if each.is_file()]:
        return found[-1]
    raise MissingFileError(
        f"there is no checkpoint at '{path}'. Give a Checkpoint's folder, a .safetensors or a "
        ".params file, or the PREFIX of PREFIX-symbol.json."
    )


def _of_mxnet(path: Path) -> SavedModel:
    arg, aux = ({n: as_tensor(each) for n, each in kind.items()} for kind in read_params(path))
    prefix, description = re.sub(r"(-\d+)?\.params$", "", os.fspath(path)), dict[str, Any]()
    if (graph := Path(f"{prefix}-symbol.json")).exists():
        description["symbol"] = graph.read_bytes().decode("utf-8-sig")
    if os.path.exists(names := class_names.path_for(prefix)):
        description["classes"] = class_names.read(names)
    return SavedModel(path, arg, aux, description)
