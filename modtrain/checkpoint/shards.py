"""The sharded tensors of a checkpoint, in a folder of `torch.distributed.checkpoint`'s.

Each worker writes its own shards, and reads those that it needs. An `Index` stands for the folder
in the checkpoint's own file.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from .._distributed import ProcessGroup
from ..errors import FormatError

Allocate = Callable[[str, tuple[int, ...], torch.dtype], Tensor]
"""From a tensor's name, shape and type to where it is read to. A meta tensor is not read."""

_CHUNK = 1 << 24


class Index(TypedDict):
    folder: str
    """Its name. It lies beside the checkpoint's file."""
    files: dict[str, list[int]]
    """The size and the CRC-32 of each."""
    tensors: dict[str, tuple[tuple[int, ...], str]]
    """The whole shape and the type of each."""


def on_host(_: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def nowhere(_: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def write(folder: Path, tensors: Mapping[str, Tensor], workers: ProcessGroup) -> Index:
    """All workers call it. It returns when all files are synced."""
    from torch.distributed import checkpoint

    with _as_our_errors(OSError, f"cannot write the shards in '{folder}'"):
        checkpoint.save(dict(tensors), checkpoint_id=folder, process_group=workers.gloo)
    names = sorted(path.name for path in folder.iterdir())
    if any(other != names for other in workers.all_gather_object(names)):
        raise OSError(
            f"a sharded model's checkpoint needs '{folder.parent}' on a disk that all share"
        )
    own = {name: _size_and_checksum(folder / name) for name in names[workers.rank :: workers.size]}
    return Index(
        folder=folder.name,
        files={n: facts for each in workers.all_gather_object(own) for n, facts in each.items()},
        tensors={
            n: (tuple(t.shape), str(t.dtype).removeprefix("torch.")) for n, t in tensors.items()
        },
    )


def check_sizes(parent: Path, index: Index) -> None:
    for name, (size, _) in index["files"].items():
        path = parent / index["folder"] / name
        if not path.is_file() or path.stat().st_size != size:
            raise FormatError(f"the checkpoint's shard '{path}' is missing or truncated")


def check_contents(parent: Path, index: Index, workers: ProcessGroup) -> None:
    """The `workers` share the reading."""
    own = sorted(index["files"].items())[workers.rank :: workers.size]
    paths = {parent / index["folder"] / name: facts for name, facts in own}
    damaged = [path for path, facts in paths.items() if _size_and_checksum(path) != facts]
    for some in filter(None, workers.all_gather_object(damaged)):
        raise FormatError(f"the checkpoint's shard '{some[0]}' does not match its checksum")


def read(parent: Path, index: Index, allocate: Allocate) -> dict[str, Tensor]:
    """No other worker has to join in."""
    specs = index["tensors"].items()
    tensors = {n: allocate(n, tuple(shape), getattr(torch, dtype)) for n, (shape, dtype) in specs}
    if wanted := {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}:
        from torch.distributed import checkpoint

        folder = parent / index["folder"]
        with _as_our_errors(FormatError, f"cannot read the shards in '{folder}'"):
            warnings.filterwarnings("ignore", "torch.distributed is")
            checkpoint.load(wanted, checkpoint_id=folder, no_dist=True)
    return tensors


def _size_and_checksum(path: Path) -> list[int]:
    total = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            total = zlib.crc32(chunk, total)
        return [file.tell(), total]


@contextmanager
def _as_our_errors(kind: type[Exception], message: str) -> Iterator[None]:
    """PyTorch's is no `Exception`, and holds one for each worker."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            yield
    except CheckpointException as error:
        cause: Any = next(iter(error.failures.values()))[0]
        raise kind(f"{message}: {cause}") from error
