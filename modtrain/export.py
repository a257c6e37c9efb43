"""A way out: a symbol and its parameters, or a hybrid block, as a `torch.nn.Module`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .gluon import HybridBlock
from .ndarray.interop import as_tensor
from .symbol import load_json
from .symbol.torch_module import SymbolModule


def to_torch(
    symbol: Any,
    arg_params: Mapping[str, Any] | None = None,
    aux_params: Mapping[str, Any] | None = None,
    *,
    data_names: Sequence[str] | None = None,
) -> nn.Module:
    """A module in eval mode, with copies of the parameters under their own names.

    It takes a tensor for each of `data_names`, by position or by name. By default those are the
    variables that have no value, labels aside. It gives a tensor, or a tuple of several.

    A `HybridBlock` brings its own values. Its inputs are those of `export`, unless `data_names`
    names them. What it does not train does not require a gradient.

    Example:
        >>> net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
        >>> model = mx.to_torch(net, {"fc_weight": mx.nd.array([[2, 3]])})
        >>> model(torch.ones(1, 2)).item()
        5.0
    """
    frozen: list[str] = []
    if isinstance(block := symbol, HybridBlock):
        symbol, args, aux = block._as_checkpoint(data_names)
        arg_params, aux_params = args | dict(arg_params or {}), aux | dict(aux_params or {})
        data_names = data_names or block._cached_graph.input_names
        frozen = [
            name for name, param in block.collect_params().items() if param.grad_req == "null"
        ]
    elif not hasattr(symbol, "tojson"):
        raise TypeError(f"to_torch takes a Symbol or a HybridBlock, not a {type(symbol).__name__}")
    values = {
        name: as_tensor(value).clone(memory_format=torch.contiguous_format)
        for name, value in {**(arg_params or {}), **(aux_params or {})}.items()
    }
    return SymbolModule(load_json(symbol.tojson()), values, data_names, frozen).eval()
