"""Our one file format: a frozen tree as safetensors, with its JSON among the metadata."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .._distributed import SINGLE_PROCESS, ProcessGroup
from .._files import StrPath, atomic_write
from ..errors import FormatError, UnsupportedError
from . import shards
from .tree import Frozen, bytes_as_tensor, raw_bytes, thaw

VERSION = 3

RUN, OPTIMIZER = "modtrain run", "modtrain optimizer"
"""What a file may hold."""

# The tensor that holds a `shards.Index`, as JSON.
_INDEX = "$shards"


def write(path: StrPath, kind: str, frozen: Frozen) -> None:
    """Write the file whole and synced, or leave `path` as it was.

    The tensors are streamed. safetensors' own writers copy them, or leave a stray file at a kill.
    """
    metadata = {
        "kind": kind,
        "version": str(VERSION),
        "state": frozen.text,
        "crc32": frozen.checksum(),
    }
    # The widest first, so that each is aligned.
    tensors = dict(sorted(frozen.tensors.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _type_code(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(map(raw_bytes, tensors.values()))


def with_shards(frozen: Frozen, index: shards.Index) -> Frozen:
    """`frozen`, which knows where the rest of its tensors are."""
    text = bytes_as_tensor(json.dumps(index).encode())
    return frozen._replace(tensors=frozen.tensors | {_INDEX: text})


def shards_of(path: StrPath) -> shards.Index | None:
    with _opened(os.fspath(path)) as file:
        has_some = _INDEX in file.keys()  # noqa: SIM118
        return _index(file.get_tensor(_INDEX)) if has_some else None


def read(
    path: StrPath,
    kind: str,
    allocate: shards.Allocate = shards.on_host,
    workers: ProcessGroup = SINGLE_PROCESS,
) -> Any:
    """The tree in a file of this `kind`. Any damage is a FormatError.

    Tensors that were sharded are read to where `allocate` says, by all of `workers`.
    """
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
    if _INDEX in tensors:
        index = _index(tensors[_INDEX])
        shards.check_sizes(parent := Path(name).resolve().parent, index)
        if allocate is not shards.nowhere:
            shards.check_contents(parent, index, workers)
        tensors |= shards.read(parent, index, allocate)
    return thaw(frozen)


def read_plain(path: StrPath) -> dict[str, torch.Tensor] | None:
    """The tensors in another program's safetensors file; None if the file is ours."""
    with _opened(os.fspath(path)) as file:
        return None if "crc32" in (file.metadata() or {}) else _tensors(file)


def read_metadata(path: StrPath) -> dict[str, str]:
    with _opened(os.fspath(path)) as file:
        return file.metadata() or {}


def is_archive(path: StrPath) -> bool:
    """Whether the file starts as safetensors does: the header's length, then its JSON."""
    with open(path, "rb") as file:
        return file.read(10)[5:] == b'\0\0\0{"'


def _index(text: torch.Tensor) -> shards.Index:
    return json.loads(bytes(raw_bytes(text)))


@cache
def _type_code(dtype: torch.dtype) -> str:
    from safetensors.torch import save

    return json.loads(save({"none": torch.empty(0, dtype=dtype)})[8:])["none"]["dtype"]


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
