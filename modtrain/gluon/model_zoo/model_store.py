"""Where the model zoo's weights are read from: a local folder, by default ~/.mxnet/models."""

import glob
from pathlib import Path
from typing import Any, TypeVar

from ... import _download
from ..._files import StrPath
from ...errors import MissingFileError
from ..block import Block

__all__ = ["get_model_file"]

B = TypeVar("B", bound=Block)


def get_model_file(name: str, root: StrPath | None = None) -> str:
    """The path of `NAME.params`, or of MXNet's download `NAME-HASH.params`, in `root`."""
    folder = Path(root or _download.home("models")).expanduser()
    if (plain := folder / f"{name}.params").exists():
        return str(plain)
    found = sorted(folder.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 8}.params"))
    if len(found) != 1:
        has = (
            f"several files of weights, {[path.name for path in found]}" if found else "no weights"
        )
        raise MissingFileError(
            f"'{folder}' has {has} for {name}, and modtrain downloads none. Put the file of "
            f"save_parameters there as '{plain.name}', or pass its folder as root."
        )
    return str(found[0])


def with_weights(net: B, name: str, pretrained: bool, ctx: Any, root: StrPath | None) -> B:
    if pretrained:
        net.load_parameters(get_model_file(name, root), ctx)
    return net
