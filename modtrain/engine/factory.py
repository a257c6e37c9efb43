"""Choosing an engine for a model. Each is imported on first use."""

import os
import sys
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch

from .._dtensor import is_sharded
from .._files import StrPath
from .._optional import import_mxnet, is_mxnet
from ..context import Context
from ..errors import UnsupportedError
from ..symbol import Symbol, load
from .base import Engine
from .losses import LossSpec
from .network import NetworkEngine

Compile = Literal["auto", True, False]
Precision = Literal["float32", "bfloat16", "float16"]


def create_engine(model: Any, name: str | None, compile: Compile, precision: Precision) -> Engine:
    """For a symbol: the engine called `name`, else the one in MODTRAIN_ENGINE, else its own."""
    check_options(compile, precision)
    name = _engine_name(name, default="mxnet" if is_mxnet(model, "symbol.Symbol") else "torch")
    if isinstance(model, (str, os.PathLike)):
        model = _load(model, name)
    elif not isinstance(model, Symbol) and not is_mxnet(model, "symbol.Symbol"):
        raise TypeError(
            "expected a Symbol, the path of a symbol file, a torch.nn.Module or a Flax module, "
            f"but got a {type(model).__name__}"
        )

    if name == "torch":
        from .torch.symbol import TorchEngine

        return TorchEngine(model, compile, precision)
    from .mxnet import MXNetEngine

    return MXNetEngine(model, precision)


def create_network_engine(
    model: Any,
    loss: LossSpec | None,
    contexts: Sequence[Context],
    name: str | None,
    compile: Compile,
    precision: Precision,
) -> NetworkEngine:
    """The engine of a PyTorch or Flax model. Each has only one, so MODTRAIN_ENGINE has no say."""
    check_options(compile, precision)
    own = "torch" if isinstance(model, torch.nn.Module) else "jax"
    if name not in (None, own):
        raise ValueError(f"a {type(model).__name__} runs on engine={own!r}, not on {name!r}")
    if own == "torch" and _is_fully_sharded(model):
        from .torch.nn.sharded import ShardedEngine

        return ShardedEngine(model, loss, contexts, precision)
    if own == "torch":
        from .torch.nn.engine import TorchNetworkEngine

        return TorchNetworkEngine(model, loss, compile, precision)
    from .jax.devices import reserve
    from .jax.engine import JaxEngine

    reserve(contexts)
    return JaxEngine(model, loss, compile, precision)


def is_network(model: Any) -> bool:
    """Whether `model` is a `torch.nn.Module`, or a Flax module of either kind."""
    flax = (getattr(sys.modules.get(name), "Module", None) for name in ("flax.linen", "flax.nnx"))
    return isinstance(model, (torch.nn.Module, *filter(None, flax)))


def _is_fully_sharded(model: torch.nn.Module) -> bool:
    """A layer of it may hold whole parameters for now."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    is_wrapped = any(isinstance(layer, kind) for layer in model.modules())
    return is_wrapped or any(map(is_sharded, model.parameters()))


def check_options(compile: Compile, precision: Precision) -> None:
    if not isinstance(compile, bool) and compile != "auto":
        raise ValueError(f"compile must be 'auto', True or False, but is {compile!r}")
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be one of {get_args(Precision)}, but is {precision!r}")


def _load(path: StrPath, engine: str) -> Any:
    """Our symbol; or real MXNet's, if MXNet is to run it and it has operators that we lack."""
    try:
        return load(path)
    except UnsupportedError:
        if engine != "mxnet":
            raise
        return import_mxnet().sym.load(os.fspath(path))


def _engine_name(name: str | None, default: str) -> str:
    """`name`, else MODTRAIN_ENGINE, else `default`."""
    origin = "engine" if name else "MODTRAIN_ENGINE"
    name = name or os.environ.get("MODTRAIN_ENGINE") or default
    if name not in ("torch", "mxnet"):
        raise ValueError(f"{origin} must be 'torch' or 'mxnet' for a symbol, but is {name!r}")
    return name
