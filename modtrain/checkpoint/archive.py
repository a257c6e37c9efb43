"""Our one file format: a frozen tree as safetensors, with its JSON among the metadata."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._files import StrPath, atomic_write
from ..errors import FormatError, UnsupportedError
from .tree import Frozen, thaw

VERSION = 2

RUN, OPTIMIZER = "modtrain run", "modtrain optimizer"
"""What a file may hold."""


def write(path: StrPath, kind: str, frozen: Frozen) -> None:
    """Write the file whole and synced, or leave `path` as it was."""
    from safetensors.torch import save

    metadata = {
        "kind": kind,
        "version": str(VERSION),
        "state": frozen.text,
        "crc32": frozen.checksum(),
    }
    with atomic_write(path) as file:
        file.write(save(frozen.tensors, metadata))


def read(path: StrPath, kind: str) -> Any:
    """The tree in a file of this `kind`. Any damage is a FormatError."""
    name = os.fspath(path)
    with _opened(name) as file:
        metadata, tensors = file.metadata() or {}, _tensors(file)
    version = metadata.get("version", "")
    if metadata.get("kind") != kind or not version.isdecimal():
        found = metadata.get("kind", "something else")
        raise FormatError(f"'{name}' should hold a {kind}'s state, but holds {found}")
    if int(version) > VERSION:
        raise UnsupportedError(
            f"'{name}' has format version {version}, but this modtrain reads up to {VERSION}. "
            "Upgrade modtrain to open it."
        )
    frozen = Frozen(metadata.get("state", ""), tensors)
    if frozen.checksum() != metadata.get("crc32"):
        raise FormatError(f"'{name}' is damaged: its content does not match its checksum")
    return thaw(frozen)


def read_plain(path: StrPath) -> dict[str, torch.Tensor] | None:
    """The tensors in another program's safetensors file; None if the file is ours."""
    with _opened(os.fspath(path)) as file:
        return None if "crc32" in (file.metadata() or {}) else _tensors(file)


def is_archive(path: StrPath) -> bool:
    """Whether the file starts as safetensors does: the header's length, then its JSON."""
    with open(path, "rb") as file:
        return file.read(10)[5:] == b'\0\0\0{"'


@contextmanager
def _opened(name: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(name, "pt") as file:
            yield file
    except SafetensorError as error:
        raise FormatError(f"'{name}' is truncated, damaged or no checkpoint: {error}") from None


def _tensors(file: Any) -> dict[str, torch.Tensor]:
    # Copies, as safetensors maps the file.
    return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
