"""The shared libraries that a CUDA 11 build of MXNet links: finding, loading and naming them.

MXNet's wheel does not look in NVIDIA's wheels for them. But the dynamic linker takes a library
that the process has already loaded under the soname it wants, so it is enough to load them first.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path

from .errors import MissingDependencyError

# cuDNN opens these at its first use, and aborts the process if it cannot.
_CUDNN_PARTS = [
    f"libcudnn_{part}_{mode}.so.8" for part in ("ops", "cnn", "adv") for mode in ("infer", "train")
]

# A library stands after those that it links.
_PROVIDERS = {
    "libcuda.so.1": "the NVIDIA driver, which pip cannot install",
    "libgomp.so.1": "the system's package libgomp1 or libgomp",
    "libquadmath.so.0": "the system's package libquadmath0 or libquadmath",
    "libz.so.1": "the system's package zlib1g or zlib",
    "libcudart.so.11.0": "pip's nvidia-cuda-runtime-cu11",
    "libcublasLt.so.11": "pip's nvidia-cublas-cu11",
    "libcublas.so.11": "pip's nvidia-cublas-cu11",
    "libcufft.so.10": "pip's nvidia-cufft-cu11",
    "libcusolver.so.11": "pip's nvidia-cusolver-cu11",
    "libnvrtc.so.11.2": "pip's nvidia-cuda-nvrtc-cu11",
    "libnvToolsExt.so.1": "pip's nvidia-nvtx-cu11",
    **dict.fromkeys(["libcudnn.so.8", *_CUDNN_PARTS], "pip's nvidia-cudnn-cu11, below version 9"),
    # PyTorch links these two as well, and the cu11 wheels would displace its copies.
    "libcurand.so.10": "a CUDA build of PyTorch, as pip's nvidia-curand",
    "libnccl.so.2": "a CUDA build of PyTorch, as pip's nvidia-nccl-cu13",
}

# Left to the linker, these could come from another release, on LD_LIBRARY_PATH.
_INDIRECT = {
    "libcublas.so.11": ["libcublasLt.so.11"],
    "libcudnn.so.8": [*_CUDNN_PARTS, "libz.so.1"],
    "libgfortran.so.3": ["libquadmath.so.0"],
}


def load_cuda_libraries(libmxnet: Path) -> None:
    """Load what `libmxnet` needs if it is built for CUDA 11, or name all that is missing."""
    linked = _linked_by(libmxnet)
    if "libcudart.so.11.0" not in linked:
        return
    needed = linked.union(*(_INDIRECT.get(soname, []) for soname in linked))
    problems: dict[str, str] = {}
    for soname in filter(needed.__contains__, _PROVIDERS):
        try:
            _load(soname)
        except OSError as error:
            problems[soname] = str(error)
    # A build from source may find its libraries by a search path of its own.
    if not problems or (linked & problems.keys() and _opens(str(libmxnet))):
        return
    lines = []
    for soname, reason in problems.items():
        culprit = reason.partition(": cannot open shared object file")[0]
        if culprit == soname:
            lines.append(f"  {soname} is missing. It comes with {_PROVIDERS[soname]}.")
        elif culprit not in problems:
            lines.append(f"  {soname}, from {_PROVIDERS[soname]}, does not load: {reason}")
    raise MissingDependencyError(
        "this MXNet is built for CUDA 11, and needs these libraries even on the CPU:\n"
        + "\n".join(lines)
        + "\nmodtrain's 'cu112' extra installs the pip packages; see docs/mxnet-gpu.md. Without a "
        "GPU, use the 'mxnet' extra in its place."
    )


def _load(soname: str) -> None:
    """Keep the copy that is loaded, such as PyTorch's; or take a wheel's; or else the system's."""
    if _opens(soname, os.RTLD_NOLOAD):
        return
    copies = (path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{soname}"))
    # Not RTLD_GLOBAL: PyTorch's newer libraries define many of the same symbols.
    ctypes.CDLL(str(next(copies, soname)), os.RTLD_LOCAL)


def _opens(library: str, mode: int = 0) -> bool:
    try:
        ctypes.CDLL(library, mode)
    except OSError:
        return False
    return True


def _linked_by(library: Path) -> set[str]:
    """The DT_NEEDED entries of a little-endian ELF64 file, and none for anything else.

    Package metadata cannot tell the builds apart, as each overwrites the other's `mxnet` folder.
    """
    sht_dynamic, dt_needed = 6, 1
    try:
        with library.open("rb") as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            magic, table, count = struct.unpack("<6s34xQ12xH", read(0, 62))
            if magic != b"\x7fELF\x02\x01":
                return set()
            sections = list(struct.iter_unpack("<4xI16xQQI20x", read(table, 64 * count)))
            return {
                read(sections[strings][1] + value, 256).partition(b"\0")[0].decode()
                for kind, offset, size, strings in sections
                if kind == sht_dynamic
                for tag, value in struct.iter_unpack("<qQ", read(offset, size))
                if tag == dt_needed
            }
    except (OSError, struct.error):
        return set()
