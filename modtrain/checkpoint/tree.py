"""Nested state as JSON beside named tensors, so that storing it needs no pickle.

Whatever JSON lacks becomes an object with the one key `$kind`, such as `{"$tuple": [1, 2]}`.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._dtensor import is_sharded
from .._optional import is_mxnet, is_mxnet_loaded
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor, to_mxnet


class Frozen(NamedTuple):
    """A tree at one moment. The tensors are host copies, named by their paths in the tree."""

    text: str
    tensors: dict[str, torch.Tensor]

    def checksum(self) -> str:
        total = zlib.crc32(self.text.encode())
        for name, tensor in sorted(self.tensors.items()):
            total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
            total = zlib.crc32(raw_bytes(tensor), total)
        return f"{total:08x}"


def freeze(tree: Any, sharded: dict[str, torch.Tensor] | None = None) -> Frozen:
    """Copy `tree`. A value that cannot be stored is a TypeError that gives its path.

    Sharded tensors go into `sharded` as they are. Without that, all workers gather them.
    """
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: Any, path: str) -> str:
        while path in tensors or path in (sharded or ()):
            path += "'"
        if is_sharded(tensor):
            if sharded is not None:
                sharded[path] = tensor.detach()
                return path
            tensor = tensor.full_tensor()
        tensors[path] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return path

    def encode(value: Any, path: str) -> Any:
        def each(pairs: Any) -> list[Any]:
            return [encode(item, f"{path}/{key}" if path else str(key)) for key, item in pairs]

        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
            raw = keep(bytes_as_tensor(value.tobytes()), path)
            kind = "$numpy" if isinstance(value, np.ndarray) else "$scalar"
            return {kind: [raw, value.dtype.str, value.shape]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, bytes):
            return {"$bytes": keep(bytes_as_tensor(value), path)}
        if isinstance(value, torch.Tensor):
            return {"$tensor": keep(value, path)}
        if isinstance(value, NDArray) or is_mxnet(value, "ndarray.NDArray"):
            kind = "$ndarray" if isinstance(value, NDArray) else "$mxnet"
            return {kind: keep(as_tensor(value), path)}
        if isinstance(value, (list, tuple)):
            items = each(enumerate(value))
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, Mapping):
            items = each(value.items())
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return dict(zip(value, items, strict=True))
            return {"$dict": list(zip(each(enumerate(value)), items, strict=True))}
        raise TypeError(
            f"'{path}' is a {type(value).__name__}, which a checkpoint cannot hold. It takes "
            "numbers, strings, bytes and arrays, in lists, tuples and dicts."
        )

    return Frozen(json.dumps(encode(tree, ""), allow_nan=False), tensors)


def thaw(frozen: Frozen) -> Any:
    """The tree that was frozen, with its arrays on the host."""

    def decode(node: dict[str, Any]) -> Any:
        match list(node.items()):
            case [("$numpy" | "$scalar" as kind, [name, dtype, shape])]:
                array = frozen.tensors[name].numpy().view(dtype).reshape(shape)
                return array if kind == "$numpy" else array[()]
            case [("$float", text)]:
                return float(text)
            case [("$bytes", name)]:
                return frozen.tensors[name].numpy().tobytes()
            case [("$tensor", name)]:
                return frozen.tensors[name]
            case [("$ndarray", name)] if frozen.tensors[name].is_meta:
                return frozen.tensors[name]  # It has not been read.
            case [("$mxnet", name)] if is_mxnet_loaded():
                return to_mxnet(frozen.tensors[name])
            case [("$ndarray" | "$mxnet", name)]:
                return NDArray(frozen.tensors[name])
            case [("$tuple", items)]:
                return tuple(items)
            case [("$dict", pairs)]:
                return dict(pairs)
        return node

    return json.loads(frozen.text, object_hook=decode)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of one of a `Frozen`'s tensors."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def bytes_as_tensor(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())
