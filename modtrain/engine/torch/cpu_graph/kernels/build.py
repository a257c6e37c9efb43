"""Building the C++ in csrc/, once for each machine, and calling it."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ....._files import atomic_write
from ..graph import Kernel

# OpenMP is already in the process, so the kernels run on torch's own threads.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fopenmp -fno-exceptions "
    "-ffp-contract=fast -fno-math-errno -fno-trapping-math"
)
_TARGETS = {
    "AVX2": "-DLANES=8 -mavx2 -mfma",
    "AVX512": "-DLANES=16 -mavx512bw -mavx512vl -mavx512dq -mfma -mprefer-vector-width=512",
}
_FOLDER = Path(__file__).parent / "csrc"
_SEAL = hashlib.sha256().digest_size


def is_supported() -> bool:
    return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in _TARGETS


class Source(NamedTuple):
    """C++ that may include what is in csrc/."""

    name: str
    text: str

    @classmethod
    def of(cls, name: str, dtype: torch.dtype = torch.float32) -> "Source":
        """A file there, for arrays of this type."""
        return cls(name, f'#define ELEMENT {element(dtype)}\n#include "{name}.cpp"\n')


def element(dtype: torch.dtype) -> str:
    """Its name in csrc/elements.h."""
    return str(dtype).removeprefix("torch.")


class CppKernel(Kernel):
    """The `function` in `source`."""

    def __init__(
        self, source: Source, function: str, overwrites: Mapping[int, str] | None = None
    ) -> None:
        self.source, self._function = source, function
        self.name, self.overwrites = f"{source.name}::{function}", overwrites or {}

    def bind(self, values: list[Any]) -> Callable[[], Any]:
        function = getattr(_load(self.source, target=_target()), self._function)
        function.restype = None
        return partial(function, *map(_argument, values))


def build(sources: Iterable[Source]) -> None:
    """Have these ready, or raise an error that says why not."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(_load, target=_target()), sources))


def _target() -> str:
    return _TARGETS[torch.backends.cpu.get_cpu_capability()]


def _argument(value: Any) -> Any:
    """`value` for C: a pointer, a double, a long, or a pointer to a struct of longs."""
    if isinstance(value, torch.Tensor):
        pointer: Any = ctypes.c_void_p(value.data_ptr())
        pointer.keeps_alive = value
        return pointer
    if isinstance(value, tuple):
        return (ctypes.c_long * len(value))(*value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return None if value is None else ctypes.c_long(value)


@cache
def _load(source: Source, *, target: str) -> ctypes.CDLL:
    (name, text), flags = source, f"{_FLAGS} {target}"
    included = [*_FOLDER.glob("*.h"), *_FOLDER.glob(f"{name}.cpp")]
    # A home folder may be shared with a container that has another C library.
    recipe = "".join((text, *map(Path.read_text, sorted(included)), flags, *platform.libc_ver()))
    cached = _cache_folder() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    with suppress(OSError):
        # Loading half a library, such as an interrupted copy leaves, would crash the process.
        if (stored := cached.read_bytes()) == _sealed(stored[:-_SEAL]):
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built, written = Path(folder, cached.name), Path(folder, "source.cpp")
        written.write_text(text)
        _compile([*flags.split(), f"-I{_FOLDER}", str(written), "-o", str(built)])
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(cached) as file:
                file.write(_sealed(built.read_bytes()))
            return ctypes.CDLL(str(cached))
        return ctypes.CDLL(str(built))


def _sealed(contents: bytes) -> bytes:
    return contents + hashlib.sha256(contents).digest()


def _compile(arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    try:
        done = subprocess.run([*compiler, *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        message = f"there is no C++ compiler '{compiler[0]}'; install g++, or name another in CXX"
        raise RuntimeError(message) from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise RuntimeError(f"{compiler[0]} failed: {errors[0] if errors else done.stderr}")


def _cache_folder() -> Path:
    if own := os.environ.get("MODTRAIN_CACHE"):
        return Path(own).expanduser().absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "modtrain")
