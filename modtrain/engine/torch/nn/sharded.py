"""A model that the script has given to FSDP2's `fully_shard`.

FSDP2 gathers parameters and reduces gradients within the model's own passes. To the rest of
modtrain, the model's arrays are this worker's shards.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .... import _distributed
from ...._dtensor import copies, distributed_like, is_sharded, shard_of, sharded_like
from ....context import Context
from ....errors import DeviceError, UnsupportedError
from ....ndarray.interop import as_tensor
from ...base import Broadcast
from ...losses import LossSpec
from ...replica import Arrays, Shards
from .engine import TorchNetworkEngine
from .live import LiveModel
from .replica import ModelReplica


class ShardedEngine(TorchNetworkEngine):
    """Every pass is all workers' to run together, so the model is never probed."""

    can_probe = False

    def __init__(
        self,
        model: nn.Module,
        loss: LossSpec | None,
        contexts: Sequence[Context],
        precision: str,
    ) -> None:
        _reshard(model)
        super().__init__(model, loss, False, precision)
        self.live_model = _ShardedModel(self.model, self.objective)
        self.channels_last = False
        self.shard_workers = _distributed.join()
        self._check(contexts)

    def as_stored(self, name: str, shard: Tensor) -> Tensor:
        param = self.own_parameters().get(name)
        is_shard = param is not None and shard.shape == shard_of(param).shape
        return sharded_like(shard, param) if is_shard else shard

    def as_held(self, name: str, value: Tensor) -> Tensor:
        param = self.own_parameters().get(name)
        if param is not None and not is_sharded(value) and value.shape == param.shape:
            value = distributed_like(value, param)
        return shard_of(value)

    def as_mxnet_has(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole, so all workers call it."""
        device, copied = self.live_model.current_device, dict[str, Tensor]()
        for name, value in values.items():
            stored: Any = self.as_stored(name, value.to(device))
            whole = stored.full_tensor() if is_sharded(stored) else stored
            copied |= super().as_mxnet_has({name: whole})
        return copied

    def flattened(self, given: Mapping[Any, Any]) -> Mapping[str, Any]:
        values = super().flattened(given).items()
        return {n: self.as_held(n, v if is_sharded(v) else as_tensor(v)) for n, v in values}

    def own_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        _reshard(self.model)
        params, aux = super().own_values()
        return {name: shard_of(param) for name, param in params.items()}, aux

    def _dry(self, training: bool | None) -> Any:
        raise UnsupportedError(
            "this needs a trial pass, which a sharded model cannot run by itself. Do it before "
            "fully_shard."
        )

    def _check(self, contexts: Sequence[Context]) -> None:
        if plain := [name for name, p in self.own_parameters().items() if not is_sharded(p)]:
            raise UnsupportedError(
                f"'{plain[0]}' is not sharded, so nothing would reduce its gradient. Call "
                "fully_shard on the whole model, after its layers."
            )
        first: Any = next(iter(self.own_parameters().values()))
        mesh, devices = first.device_mesh, [self.device(context) for context in contexts[:1]]
        assert self.shard_workers is not None
        if mesh.size() != self.shard_workers.size or not hasattr(self.model, "reshard"):
            raise UnsupportedError("the model has to be sharded by fully_shard, over all workers")
        if len(contexts) > 1 or devices[0].type != mesh.device_type:
            raise DeviceError(
                f"the model is sharded over one {mesh.device_type} device for each worker, but "
                f"the context is {list(contexts)}. Pass context='auto', or this worker's device."
            )


class _ShardedModel(LiveModel):
    """FSDP2 decides where its tensors lie, and in which types."""

    def forwarding(
        self, broadcast: Broadcast, grad_req: Mapping[str, str] | None
    ) -> AbstractContextManager[None]:
        _reshard(self.model)
        super().forwarding(broadcast, grad_req)
        return self._passing(is_train=grad_req is not None)

    @contextmanager
    def _passing(self, *, is_train: bool) -> Iterator[None]:
        yield
        if not is_train:
            _reshard(self.model)

    def _first_replica(self, context: Context, device: torch.device) -> ModelReplica:
        return _ShardedReplica(context, device, self.state)

    def _take(self) -> None:
        _reshard(self.model)
        super()._take()

    def _move(self) -> None:
        pass

    def _give_back(self) -> None:
        _reshard(self.model)
        super()._give_back()


class _ShardedReplica(ModelReplica):
    @property
    def params(self) -> Arrays:
        return self._arrays_of(self.parameters)

    @property
    def shards(self) -> Shards:
        workers, share = (
            _distributed.current_group(),
            1 / copies(next(iter(self.parameters.values()))),
        )

        def total(own: Tensor) -> Tensor:
            workers.all_reduce(sums := torch.atleast_1d(own * share).to(self.device))()
            return sums.view(own.shape).to(own.device)

        return Shards(total, {name: param.numel() for name, param in self.parameters.items()})

    def _arrays_of(self, tensors: Mapping[str, Tensor]) -> Arrays:
        return Arrays({name: shard_of(tensor) for name, tensor in tensors.items()})

    def _attached(self) -> Arrays:
        return self._arrays_of(super()._attached())

    def _attach(self, gradients: Mapping[str, Tensor | None]) -> None:
        for name, grad in gradients.items():
            param = self.parameters[name]
            param.grad = None if grad is None else sharded_like(grad, param)


def _reshard(model: nn.Module) -> None:
    """After a forward pass that no backward pass follows, some layers hold whole parameters."""
    layer: Any
    for layer in model.modules():
        if hasattr(type(layer), "reshard"):
            layer.reshard()
