"""The `.states` file of real MXNet's `Module.save_optimizer_states`, by parameter name."""

import io
import os
import pickle
import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._files import StrPath
from ..errors import FormatError, UnsupportedError
from ..ndarray import NDArray
from ..ndarray.file_format import _write_array, load_frombuffer
from ..ndarray.interop import as_tensor
from .base import Index
from .rules import map_arrays
from .safe_unpickle import PickledCall, read_pickle

__all__ = ["MXNetStates", "read_mxnet_states"]


class MXNetStates(NamedTuple):
    """Each trained parameter's state, and the update counts if the file holds its optimizer."""

    states: dict[str, Any]
    counts: dict[str, int]
    num_update: int | None


def read_mxnet_states(path: StrPath, param_names: Sequence[str]) -> MXNetStates:
    """Read the file without MXNet, and without running anything that it names.

    `param_names` lists all parameters in the symbol's order, fixed ones too. Of several devices'
    states, the first's is kept. A multi-precision state keeps its float32 copy of the weight,
    which only the optimizer can tell apart: `FlatUpdater.load_states` drops it.
    """
    source = f"'{os.fspath(path)}'"
    states, optimizer = decode_states(Path(path).read_bytes(), source)
    names = _names_of(states, param_names, source)
    saved = {} if optimizer is None else optimizer.attributes

    counts: dict[str, int] = {}
    by_device = saved.get("_all_index_update_counts", {0: saved.get("_index_update_count", {})})
    num_update = saved.get("num_update")
    tables: list[Any] = list(by_device.values()) if isinstance(by_device, dict) else [None]
    if not isinstance(num_update, int | None) or not all(map(_holds_counts, tables)):
        raise FormatError(f"{source} is damaged: its update counts are not whole numbers")
    for table in tables:
        for key in table.keys() & names.keys():
            counts[names[key]] = max(table[key], counts.get(names[key], 0))

    first_keys = {names[key]: key for key in sorted(states, reverse=True)}
    by_name = {name: states[first_keys[name]] for name in param_names if name in first_keys}
    return MXNetStates(by_name, counts, num_update)


def _holds_counts(table: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(count, int) for count in table.values())


def _names_of(states: dict[Any, Any], names: Sequence[str], source: str) -> dict[Index, str]:
    """The parameter of each key. A kvstore's keys are names; others are index * devices + k."""
    if not all(isinstance(key, int) for key in states):
        if unknown := [key for key in states if key not in names]:
            raise FormatError(
                f"{source} holds optimizer states for {unknown[:5]}, which are not parameters of "
                "this model"
            )
        return {key: key for key in states}
    if not states:
        return {}

    divisors = (count for count in range(1, len(states) + 1) if len(states) % count == 0)
    possible = [count for count in divisors if _could_be_from(count, states, len(names))]
    if not possible:
        raise FormatError(
            f"{source} holds {len(states)} optimizer states, which do not fit this model's "
            f"{len(names)} parameters on any number of devices"
        )
    # Fixed parameters leave several readings. Replicas give themselves away by equal states.
    devices = max((count for count in possible if _are_replicas(count, states)), default=0)
    return {key: names[key // (devices or possible[0])] for key in states}


def _could_be_from(devices: int, states: dict[int, Any], num_params: int) -> bool:
    shapes = {key: map_arrays(lambda array: array.shape, state) for key, state in states.items()}
    return (
        all(0 <= key < devices * num_params for key in states)
        and set(Counter(key // devices for key in states).values()) == {devices}
        and all(shape == shapes[key - key % devices] for key, shape in shapes.items())
    )


def _are_replicas(devices: int, states: dict[int, Any]) -> bool:
    tensors: dict[int, list[Any]] = {key: [] for key in states}
    for key, state in states.items():
        map_arrays(tensors[key].append, state)
    pairs = [
        (as_tensor(own), as_tensor(first))
        for key, arrays in tensors.items()
        for own, first in zip(arrays, tensors[key - key % devices], strict=False)
    ]
    return any(own.any() for own, _ in pairs) and all(torch.equal(*pair) for pair in pairs)


_ARRAY = re.compile(r"mxnet\.(ndarray\.){1,2}NDArray")
_BYTES = re.compile(r"(builtins|__builtin__)\.bytearray|_codecs\.encode")
_SCALAR = re.compile(r"numpy\._?core\.multiarray\.scalar")
_OBJECT = re.compile(r"mxnet\.(optimizer(\.optimizer|\.contrib)?|lr_scheduler)\.\w+")
# Early versions keep the symbol in the optimizer.
_SYMBOL = re.compile(r"mxnet\.(symbol\.){1,2}Symbol")
_HELPER = re.compile(
    r"copy_reg\._reconstructor|__builtin__\.object|numpy\.dtype|collections\.OrderedDict"
)
_ALLOWED = (_ARRAY, _BYTES, _SCALAR, _OBJECT, _SYMBOL, _HELPER)
_MOST_LEVELS = 16
# What a `.params` file has around one array without a name.
_BEFORE_ARRAY, _AFTER_ARRAY = struct.pack("<3Q", 0x112, 0, 1), struct.pack("<Q", 0)


class SavedObject(NamedTuple):
    """An optimizer or a schedule, as its module in MXNet, its class's name and its attributes."""

    module: str
    kind: str
    attributes: dict[str, Any]


def encode_states(states: dict[Index, Any], optimizer: SavedObject | None) -> bytes:
    """The pickle that MXNet would write, which `pickle` cannot make without MXNet's classes."""
    return (
        pickle.PROTO + b"\4" + _encoded((states, optimizer) if optimizer else states) + pickle.STOP
    )


def _encoded(value: Any) -> bytes:
    match value:
        case np.generic():
            return _encoded(value.item())
        case None | int() | float() | str() | bytearray():
            # Without the protocol's header and the final STOP.
            return pickle.dumps(value, 3)[2:-1]
        case NDArray():
            _write_array(raw := io.BytesIO(), value)
            built = _global("ndarray", "NDArray") + _encoded((None,)) + pickle.REDUCE
            return built + _encoded({"handle": bytearray(raw.getbuffer())}) + pickle.BUILD
        case SavedObject(module, kind, attributes):
            built = _global(module, kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            return built + _encoded(attributes) + pickle.BUILD
        case dict():
            parts, end = [part for entry in value.items() for part in entry], pickle.DICT
        case list() | tuple():
            parts, end = list(value), pickle.LIST if isinstance(value, list) else pickle.TUPLE
        case _:
            raise TypeError(
                "optimizer states can hold arrays, numbers, strings, and tuples, lists and dicts "
                f"of them, but not a {type(value).__name__}"
            )
    return b"".join([pickle.MARK, *map(_encoded, parts), end])


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"mxnet.{module}\n{name}\n".encode()


def decode_states(data: bytes, source: str) -> tuple[dict[Index, Any], SavedObject | None]:
    """The states by key, with their arrays on the CPU, and the optimizer if it was saved."""
    try:
        tree = read_pickle(data, lambda path: any(kind.fullmatch(path) for kind in _ALLOWED))
        match _Decoder(len(data)).decode(tree):
            case dict(states):
                return states, None
            case (dict(states), SavedObject("optimizer") as optimizer):
                return states, optimizer
        raise ValueError("it holds something other than a state for each parameter")
    except UnsupportedError as error:
        raise UnsupportedError(f"cannot read {source}: {error}") from None
    except ValueError as error:
        raise FormatError(
            f"{source} is damaged, or is not MXNet's optimizer states: {error}"
        ) from None


class _Decoder:
    """Turns `PickledCall`s into values. Parts may be shared or cyclic, so the work is bounded."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._arrays: dict[int, NDArray] = {}

    def decode(self, value: Any, level: int = 0) -> Any:
        self._budget -= 1
        if level > _MOST_LEVELS or self._budget < 0:
            raise ValueError("it is nested too deeply")
        match value:
            case None | int() | float() | str():
                return value
            case list() | tuple():
                return type(value)(self.decode(part, level + 1) for part in value)
            case dict():
                return {_key(key): self.decode(part, level + 1) for key, part in value.items()}
            case PickledCall(path, _, {"handle": handle}) if _ARRAY.fullmatch(path):
                if id(handle) not in self._arrays:
                    (array,) = load_frombuffer(_BEFORE_ARRAY + _bytes(handle) + _AFTER_ARRAY)
                    if not isinstance(array, NDArray):
                        raise ValueError("an array's bytes hold more than an array")
                    self._arrays[id(handle)] = array
                return self._arrays[id(handle)]
            case PickledCall(path, (PickledCall(args=(str(code), *_)), raw)) if _SCALAR.fullmatch(
                path
            ):
                if re.fullmatch(r"b1|f[248]|[iu][1248]", code):
                    return np.frombuffer(_bytes(raw), f"<{code}").item()
            case PickledCall(path, _, dict(attributes)) if _OBJECT.fullmatch(path):
                _, module, *_, kind = path.split(".")
                return SavedObject(module, kind, self.decode(attributes, level + 1))
            case PickledCall(path) if _SYMBOL.fullmatch(path):
                return None
        raise ValueError("it holds an object that is no array, number, optimizer or schedule")


def _key(key: Any) -> Index:
    return key.decode() if isinstance(key, bytes) else key


def _bytes(value: Any) -> bytes | bytearray:
    """Bytes, in any of the forms that Python 2 and 3 give them."""
    for _ in range(2):
        if isinstance(value, PickledCall) and _BYTES.fullmatch(value.path) and value.args:
            value = value.args[0]
    if isinstance(value, str):
        return value.encode("latin-1")
    if not isinstance(value, bytes | bytearray):
        raise ValueError("an array has no values")
    return value
