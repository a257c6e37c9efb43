"""Parameters as real MXNet arrays, for real MXNet's optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _cuda
from .._optional import import_mxnet
from ..ndarray.interop import lend_to_mxnet

__all__: list[str] = []


class MXNetParameters:
    """Within `with`, gives (index, weight, grad) as MXNet arrays; writes to the weights count.

    MXNet works on torch's own memory where it can. It gets a copy of what is channels-last, and of
    what lies on a GPU that its build cannot drive.
    """

    def __init__(self, parameters: Sequence[tuple[int, Tensor, Tensor]]) -> None:
        self._mxnet = import_mxnet()
        self._weight_copies: list[tuple[Tensor, Tensor]] = []
        self._grad_copies: list[tuple[Tensor, Tensor]] = []
        self._gpus = {weight.device for _, weight, _ in parameters if weight.is_cuda}
        self._arrays = [
            (index, self._lend(weight, self._weight_copies), self._lend(grad, self._grad_copies))
            for index, weight, grad in parameters
        ]

    def _lend(self, tensor: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Any:
        within_reach = not tensor.is_cuda or self._mxnet.context.num_gpus() > 0
        if within_reach and tensor.is_contiguous():
            return lend_to_mxnet(tensor)
        device = tensor.device if within_reach else "cpu"
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        copies.append((tensor, copy))
        return lend_to_mxnet(copy)

    def __enter__(self) -> list[tuple[int, Any, Any]]:
        for tensor, copy in self._weight_copies + self._grad_copies:
            copy.copy_(tensor)
        for device in self._gpus:
            _cuda.wait_for_stream(device)
        return self._arrays

    def __exit__(self, *exception: object) -> None:
        self._mxnet.nd.waitall()
        for tensor, copy in self._weight_copies:
            tensor.copy_(copy)
