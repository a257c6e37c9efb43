"""What the loops ask of a module: its public steps, and a few private questions."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._distributed import SINGLE_PROCESS, ProcessGroup
from .._files import StrPath
from ..batch.normalise import Batch, InputSpec, as_descs, read_batch
from ..checkpoint import read_params, write_params
from ..errors import CallOrderError, ModtrainWarning
from ..io import DataDesc
from . import loop
from .arguments import given, refuse
from .assigning import DEFAULT_INITIALIZER
from .optimizer_choice import DEFAULT_OPTIMIZER, DEFAULT_OPTIMIZER_PARAMS

if TYPE_CHECKING:
    from .module import Module


class Steps:
    """`BaseModule` without its loops."""

    def __init__(self, logger: Any = logging) -> None:
        self.logger = logger
        self.binded = False
        self.for_training = False
        self.inputs_need_grad = False
        self.params_initialized = False
        self.optimizer_initialized = False
        self._symbol: Any = None

    def forward_backward(self, data_batch: Any) -> None:
        """A training pass: `forward`, then `backward`."""
        self.forward(data_batch, is_train=True)
        self.backward()

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        """Called by the loops with each batch, before it runs."""
        if sparse_row_id_fn is not None:
            refuse(sparse_row_id_fn=sparse_row_id_fn)

    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Assign parameters and auxiliary states."""
        self.init_params(
            initializer=None,
            arg_params=arg_params,
            aux_params=aux_params,
            allow_missing=allow_missing,
            force_init=force_init,
            allow_extra=allow_extra,
        )

    def save_params(self, fname: StrPath) -> None:
        """Write the parameters, atomically, to a file that MXNet reads."""
        write_params(fname, *self.get_params())

    def load_params(
        self, fname: StrPath, *, averaged: bool = False, drop_last_layer: bool = False
    ) -> None:
        """Assign the parameters in a file from `save_params`, or in a checkpoint of either kind.

        With `averaged`, it takes the average that a run with `ema` left in its checkpoint. With
        `drop_last_layer`, the model's last layer is not taken from the file, and may differ.
        """
        options = given(drop_last_layer=drop_last_layer or None)
        self.set_params(*read_params(fname, averaged=averaged), **options)

    @property
    def symbol(self) -> Any:
        return self._symbol

    # What a subclass provides.

    @property
    def data_names(self) -> list[str]:
        raise NotImplementedError

    @property
    def output_names(self) -> list[str]:
        raise NotImplementedError

    @property
    def data_shapes(self) -> list[DataDesc]:
        raise NotImplementedError

    @property
    def label_shapes(self) -> list[DataDesc] | None:
        raise NotImplementedError

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        raise NotImplementedError

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Any = None,
        grad_req: Any = "write",
    ) -> None:
        raise NotImplementedError

    def get_params(self) -> tuple[dict[str, Any], dict[str, Any]]:
        raise NotImplementedError

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        raise NotImplementedError

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIMIZER_PARAMS,
        force_init: bool = False,
    ) -> None:
        raise NotImplementedError

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        raise NotImplementedError

    def backward(self, out_grads: Any = None) -> None:
        raise NotImplementedError

    def update(self) -> None:
        raise NotImplementedError

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        raise NotImplementedError

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        raise NotImplementedError

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        raise NotImplementedError

    def install_monitor(self, mon: Any) -> None:
        raise NotImplementedError

    # What the loops ask of a module that knows its graph. These answers suit one that does not.

    def _inputs(self) -> InputSpec:
        if self.binded:
            return InputSpec.described_by(as_descs(self.data_shapes), as_descs(self.label_shapes))
        return InputSpec(tuple(self.data_names), tuple(getattr(self, "label_names", ())))

    def _describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        """The data and labels to bind for `source`, whose first batch is `first`."""
        return loop.global_shapes(source, first, self._inputs())

    def _read(self, source: Any, *, labels_optional: bool = True) -> Batch:
        return read_batch(source, self._inputs(), labels_optional=labels_optional)

    def _bind_to_train(self, data: list[DataDesc], labels: list[DataDesc], force: bool) -> None:
        if force or not self.binded:
            self.bind(
                data_shapes=data, label_shapes=labels or None, for_training=True, force_rebind=force
            )

    def _retune_optimizer(
        self, kvstore: Any, optimizer: Any, settings: Any, **options: Any
    ) -> None:
        self.init_optimizer(kvstore, optimizer, settings, force_init=True, **options)

    def _parts(self) -> list[Module]:
        """The `Module`s that hold the parameters and the optimizers."""
        return []

    def _progress(self) -> Any:
        """What a resumed run needs, in plain values, beyond that which the parts hold."""

    def _resume(self, progress: Any) -> None:
        """Take up `_progress`."""

    @property
    def _workers(self) -> ProcessGroup:
        parts = self._parts() if self.optimizer_initialized else []
        return parts[0]._optimizing.workers if parts else SINGLE_PROCESS

    def _gpu_to_pin_for(self) -> torch.device | None:
        """One of its GPUs, if it has any, and no code of a script's sees the batches of a loop."""
        return None

    def _take_over(self, batch: Any) -> None:
        """Nobody will write to `batch` again, which is the next to run."""

    def _rows_to_run(self, batch: Batch) -> Batch:
        return batch.without_padding()

    def _drop_padded_rows(self, outputs: list[Any]) -> list[Any]:
        return outputs

    def _output_axis(self, output: int) -> int:
        return 0

    def _may_assign(self, action: str, force: bool) -> bool:
        if self.params_initialized and not force:
            message = f"{action}() is ignored: parameters are already set, and force_init=False"
            warnings.warn(message, ModtrainWarning, stacklevel=3)
            return False
        self._require(action)
        return True

    def _stays_bound(self, force_rebind: bool) -> bool:
        if stays := self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
        return stays

    def _require(self, action: str, *, params: bool = False, optimizer: bool = False) -> None:
        if not self.binded:
            raise CallOrderError(f"call bind() before {action}()")
        if params and not self.params_initialized:
            raise CallOrderError(f"call init_params() or set_params() before {action}()")
        if optimizer and not self.optimizer_initialized:
            raise CallOrderError(f"call init_optimizer() before {action}()")
