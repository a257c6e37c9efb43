"""An optimizer's step on a block's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import optimizer as optimizers
from .._distributed import SINGLE_PROCESS
from .._files import StrPath, atomic_write
from ..context import Context, torch_device
from ..errors import CallOrderError, DeviceError, lacking
from ..kvstore import as_kvstore
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor
from ..ndarray.tape import Scope
from ..parallel.communicator import Communicator
from .parameter import Parameter


class Trainer:
    """Updates `params` from the gradients that a backward pass has left on their contexts.

    Args:
        params: a `ParameterDict`, a dict or a list.
        optimizer: a name, or an `Optimizer`. Its weight decay applies to every parameter whose
            `wd_mult` is not 0.
        optimizer_params: the arguments for a name.
        kvstore: as for a module: "dist_sync" also sums over workers. With None nothing is summed.
        update_on_kvstore: by default the first context takes the step, and the others copy its
            weights. With False each takes the step itself, and `allreduce_grads` and `update` may
            be called apart.
    """

    def __init__(
        self,
        params: Mapping[str, Parameter] | Sequence[Parameter],
        optimizer: Any,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: Any = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if compression_params and compression_params.get("type") != "none":
            raise lacking("compression_params is set, but modtrain does not compress gradients")
        listed = (
            [params[n] for n in sorted(params)] if isinstance(params, Mapping) else list(params)
        )
        if odd := [each for each in listed if not isinstance(each, Parameter)]:
            raise ValueError(f"Trainer takes Parameters, as collect_params() gives, not {odd[0]!r}")
        self._params = list(dict.fromkeys(listed))

        self._optimizer = optimizers.create(optimizer, **(optimizer_params or {}))
        self._optimizer.param_dict = dict(enumerate(self._params))
        self._scale = self._optimizer.rescale_grad
        self._kvstore = None if kvstore is None else as_kvstore(kvstore)
        self._workers = self._kvstore._workers if self._kvstore else SINGLE_PROCESS
        self._update_on_kvstore = update_on_kvstore
        self._shared: set[Parameter] = set()
        """Those whose values all contexts and workers have agreed on."""
        self._loss_scaler: Any = None
        """Set by `amp.init_trainer`."""

    @property
    def optimizer(self) -> optimizers.Optimizer:
        """The `Optimizer` that takes the steps."""
        return self._optimizer

    @property
    def learning_rate(self) -> float:
        """The rate now, before any parameter's multiplier."""
        return self._optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Change the rate of an optimizer that has no schedule."""
        self._optimizer.set_learning_rate(lr)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Sum the gradients over contexts and workers, divide them by `batch_size`, and update.

        A gradient is stale if no backward pass has reached it since the last step. That is an
        error, or with `ignore_stale_grad`, counts as none.
        """
        self._optimizer.rescale_grad = self._scale / batch_size
        self._check_fresh(ignore_stale_grad)
        if self._has_one_update:
            self._update_first_context()
        else:
            self._allreduce_grads()
            self._update(ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """The first half of `step`: each gradient becomes the sum over contexts and workers."""
        self._require_own_updates("allreduce_grads")
        self._allreduce_grads()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The second half of `step`: each context updates from the gradients that it has."""
        self._require_own_updates("update")
        self._optimizer.rescale_grad = self._scale / batch_size
        self._check_fresh(ignore_stale_grad)
        self._update(ignore_stale_grad)

    def save_states(self, fname: StrPath) -> None:
        """Write the optimizer's states, settings and counts, in MXNet's format."""
        states = self._updaters[0].get_states(dump_optimizer=True)
        with atomic_write(fname) as file:
            file.write(states)

    def load_states(self, fname: StrPath) -> None:
        """Go on from a file of `save_states`, ours or MXNet's, from any contexts."""
        states = Path(fname).read_bytes()
        for updater in self._updaters:
            updater.set_states(states)
            updater.optimizer = self._optimizer = self._updaters[0].optimizer
        by_device = self._optimizer._all_index_update_counts
        counts = max(by_device.values(), key=len)
        by_device.update({context.device_id: dict(counts) for context in self._contexts})

    @cached_property
    def _contexts(self) -> list[Context]:
        trained = [each for each in self._params if each.grad_req != "null"] or self._params
        contexts = trained[0].list_ctx() if trained else []
        if odd := [param for param in trained if param.list_ctx() != contexts]:
            raise DeviceError(
                f"a Trainer's parameters must be on the same contexts, but '{trained[0].name}' is "
                f"on {contexts} and '{odd[0].name}' on {odd[0].list_ctx()}"
            )
        return contexts

    @cached_property
    def _updaters(self) -> list[optimizers.Updater]:
        return [optimizers.get_updater(self._optimizer) for _ in self._contexts]

    @cached_property
    def _communicator(self) -> Communicator:
        return Communicator(list(map(torch_device, self._contexts)))

    @property
    def _is_reduced(self) -> bool:
        return self._workers.size > 1 or (self._kvstore is not None and len(self._contexts) > 1)

    @property
    def _has_one_update(self) -> bool:
        return self._is_reduced and self._update_on_kvstore is not False and not self._loss_scaler

    @property
    def _trained(self) -> dict[int, Parameter]:
        """By the optimizer's index. A layer that has never run may still lack its values."""
        params = enumerate(self._params)
        return {
            i: each for i, each in params if each.grad_req != "null" and not each._deferred_init
        }

    def _require_own_updates(self, action: str) -> None:
        if self._has_one_update:
            raise CallOrderError(f"{action}() needs a Trainer with update_on_kvstore=False")

    def _check_fresh(self, ignore_stale_grad: bool) -> None:
        for param in self._trained.values() if ignore_stale_grad else self._params:
            if param.grad_req == "null":
                continue
            if param.list_ctx() != self._contexts:
                raise DeviceError(
                    f"parameter '{param.name}' has moved from {self._contexts} to "
                    f"{param.list_ctx()}: make a new Trainer"
                )
            stale = [array.context for array in param.list_data() if not array._fresh_grad]
            if stale and not ignore_stale_grad:
                # Scripts catch this class, which is what MXNet raises.
                raise UserWarning(
                    f"no backward pass has reached parameter '{param.name}' on {stale[0]} since "
                    "the last step. If only a part of the model was meant to run, pass "
                    "ignore_stale_grad=True."
                )

    def _allreduce_grads(self) -> None:
        for group, sums in self._summed() if self._is_reduced else ():
            self._communicator.broadcast(sums)
            for device, flat in enumerate(sums):
                arrays = [param.list_data()[device] for param in group.values()]
                for array, total in zip(arrays, _parts(flat, arrays), strict=True):
                    as_tensor(array.grad).copy_(total)
                    array._fresh_grad = True

    def _update(self, ignore_stale_grad: bool = False) -> None:
        trained = self._trained
        is_skipped = self._loss_scaler and self._loss_scaler.has_overflow(list(trained.values()))
        for device, updater in enumerate(self._updaters):
            arrays = {index: param.list_data()[device] for index, param in trained.items()}
            fresh = {index: array for index, array in arrays.items() if array._fresh_grad}
            with Scope(False):
                if fresh and not is_skipped:
                    updater(list(fresh), [each.grad for each in fresh.values()], [*fresh.values()])
            for array in fresh.values():
                array._fresh_grad = False

    def _update_first_context(self) -> None:
        for group, (total, *_) in self._summed():
            first, *others = zip(*(param.list_data() for param in group.values()), strict=True)
            grads = [NDArray(part, self._contexts[0]) for part in _parts(total, first)]
            with Scope(False):
                self._updaters[0](list(group), grads, list(first))
            self._copy_weights(first, others)
            for array in (array for arrays in (first, *others) for array in arrays):
                array._fresh_grad = False

    def _summed(self) -> Iterator[tuple[dict[int, Parameter], list[Tensor]]]:
        """For each type, the parameters and a flat buffer a device. The first holds the sum."""
        self._agree_on_weights()
        groups: dict[torch.dtype, dict[int, Parameter]] = {}
        for index, param in self._trained.items():
            arrays = param.list_data()
            # Workers have to sum the same parameters, whichever each has used.
            if self._workers.size > 1 or any(array._fresh_grad for array in arrays):
                groups.setdefault(as_tensor(arrays[0]).dtype, {})[index] = param
        for group in groups.values():
            by_device = zip(*(param.list_data() for param in group.values()), strict=True)
            flats = [torch.cat(list(map(_fresh_gradient, arrays))) for arrays in by_device]
            if len(flats) > 1:
                self._communicator.reduce(flats, flats[0])
            self._workers.all_reduce(flats[0])()
            yield group, flats

    def _agree_on_weights(self) -> None:
        """As under MXNet's stores, all go on from the first worker's first context's values."""
        if self._kvstore is None:
            return
        for param in self._params:
            if param._data is not None and param not in self._shared:
                first, *others = map(as_tensor, param._data)
                self._workers.broadcast(first.view(-1))
                for other in others:
                    other.copy_(first)
                self._shared.add(param)

    def _copy_weights(self, first: Sequence[NDArray], others: Sequence[Sequence[NDArray]]) -> None:
        if not others:
            return
        flat = torch.cat([as_tensor(array).flatten() for array in first])
        copies = [torch.empty_like(flat, device=as_tensor(each[0]).device) for each in others]
        self._communicator.broadcast([flat, *copies])
        for arrays, copy in zip(others, copies, strict=True):
            for array, part in zip(arrays, _parts(copy, arrays), strict=True):
                as_tensor(array).copy_(part)


def _fresh_gradient(array: NDArray) -> Tensor:
    grad = as_tensor(array.grad).flatten()
    return grad if array._fresh_grad else torch.zeros_like(grad)


def _parts(flat: Tensor, arrays: Sequence[NDArray]) -> list[Tensor]:
    parts = flat.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
