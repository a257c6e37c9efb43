"""MXNet's file of arrays, as in a checkpoint's `.params`. It is little-endian throughout."""

import io
import os
import struct
from collections.abc import Mapping
from math import prod
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .._files import StrPath, atomic_write, open_to_read
from ..errors import FormatError, UnsupportedError
from ..ops.dtypes import TYPE_CODES
from .array import NDArray, as_tensor

Arrays = list[NDArray] | dict[str, NDArray]

_FILE_MAGIC = 0x112
_VERSION_1, _VERSION_2, _VERSION_3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE = 0
_CPU = 1
_MOST_AXES = 32
_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def save(fname: StrPath, data: Any) -> None:
    """Write an array, a list of arrays or a dict of them by name, whole or not at all."""
    names = list(data) if isinstance(data, Mapping) else []
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"the names of saved arrays must be strings, but are {names}")
    if isinstance(data, Mapping):
        arrays = list(data.values())
    else:
        arrays = list(data) if isinstance(data, (list, tuple)) else [data]

    with atomic_write(fname) as file:
        file.write(struct.pack("<3Q", _FILE_MAGIC, 0, len(arrays)))
        for array in arrays:
            _write_array(file, array)
        file.write(struct.pack("<Q", len(names)))
        for name in map(str.encode, names):
            file.write(struct.pack("<Q", len(name)) + name)


def _write_array(file: BinaryIO, array: Any) -> None:
    if not hasattr(array, "shape"):
        raise TypeError(f"only arrays can be saved, but got a {type(array).__name__}")
    if getattr(array, "stype", "default") != "default":
        raise UnsupportedError(f"{array.stype} storage cannot be saved; use tostype('default')")
    # In version 2, an array without axes has no values either.
    tensor = torch.atleast_1d(as_tensor(array)).detach().cpu()
    if tensor.dtype not in TYPE_CODES:
        raise TypeError(f"MXNet's files cannot hold values of type {tensor.dtype}")
    file.write(struct.pack(f"<I2i{tensor.ndim}q", _VERSION_2, _DENSE, tensor.ndim, *tensor.shape))
    file.write(struct.pack("<3i", _CPU, 0, TYPE_CODES[tensor.dtype]))
    file.write(_bytes_of(tensor.contiguous()))


def load(fname: StrPath) -> Arrays:
    """The arrays in a file, on the CPU: a dict if they have names, else a list."""
    with open_to_read(fname) as file:
        return _BoundedReader(file, f"'{os.fspath(fname)}'").arrays()


def load_frombuffer(buf: bytes) -> Arrays:
    """As `load`, from the bytes of such a file."""
    return _BoundedReader(io.BytesIO(buf), "the buffer").arrays()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


class _BoundedReader:
    """Checks each size against the bytes that are left before it takes memory for it."""

    def __init__(self, file: BinaryIO, source: str) -> None:
        self._file = file
        self._source = source
        self._left = file.seek(0, os.SEEK_END)
        self._place = "the header"
        file.seek(0)

    def arrays(self) -> Arrays:
        if self._numbers("Q") != (_FILE_MAGIC,):
            raise FormatError(f"{self._source} is not a file of MXNet arrays")
        _, count = self._numbers("2Q")
        self._check_room(4 * count)
        arrays = []
        for position in range(count):
            self._place = f"array {position + 1} of {count}"
            arrays.append(NDArray(self._tensor()))

        self._place = "the list of names"
        (named,) = self._numbers("Q")
        if named not in (0, count):
            raise self._damaged(f"has {named} names for {count} arrays")
        return {self._name(): array for array in arrays} if named else arrays

    def _tensor(self) -> Tensor:
        (version,) = self._numbers("I")
        if version in (_VERSION_2, _VERSION_3):
            self._check_dense(*self._numbers("i"))
        has_magic = version in (_VERSION_1, _VERSION_2, _VERSION_3)
        (rank,) = self._numbers("i") if has_magic else (version,)
        if rank == -1 or (rank == 0 and version != _VERSION_3):
            return torch.empty(0)  # MXNet's array that holds nothing.
        if not 0 <= rank <= _MOST_AXES:
            raise self._damaged(f"claims {rank} axes")
        shape = self._numbers(f"{rank}{'q' if has_magic else 'I'}")
        if any(size < 0 for size in shape) or prod(size or 1 for size in shape) >= 2**60:
            raise self._damaged(f"claims the shape {shape}")
        _, _, code = self._numbers("3i")
        if code not in _TYPES:
            raise self._damaged(f"has the unknown type {code}")

        self._take(prod(shape) * _TYPES[code].itemsize)
        tensor = torch.empty(shape, dtype=_TYPES[code])
        self._file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        return tensor

    def _check_dense(self, storage: int) -> None:
        if storage in (1, 2):
            raise UnsupportedError(
                f"in {self._source}, {self._place} has sparse storage, which modtrain lacks. "
                "Convert it in MXNet with tostype('default'), and save it again."
            )
        if storage != _DENSE:
            raise self._damaged(f"has the unknown storage type {storage}")

    def _name(self) -> str:
        (length,) = self._numbers("Q")
        try:
            return self._file.read(self._take(length)).decode()
        except UnicodeDecodeError:
            raise self._damaged("is not UTF-8") from None

    def _numbers(self, layout: str) -> tuple[int, ...]:
        size = struct.calcsize(f"<{layout}")
        return struct.unpack(f"<{layout}", self._file.read(self._take(size)))

    def _take(self, size: int) -> int:
        self._check_room(size)
        self._left -= size
        return size

    def _check_room(self, size: int) -> None:
        if size > self._left:
            raise self._damaged(f"needs {size} more bytes, but {self._left} are left")

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self._source} is truncated or damaged: {self._place} {problem}")
