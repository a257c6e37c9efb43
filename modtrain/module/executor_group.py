"""One executor for each device, driven as one."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from .._cuda import to_device
from ..batch.normalise import InputSpec, as_descs, is_array, read_batch
from ..batch.split import count_rows, shard_shapes, split_rows, unpack
from ..context import as_context
from ..engine.base import Engine
from ..engine.collective import Collective
from ..engine.losses import share_out
from ..engine.replica import Replica
from ..engine.select import Compile, Precision, create_engine
from ..engine.transfer import fill
from ..errors import CallOrderError, LabelError, ShapeError
from ..ndarray.interop import as_tensor
from . import arguments, parameters
from .binder import Binder
from .group_views import GroupViews
from .label_check import LabelCheck
from .scoring import feed_metric
from .watching import Watch

__all__ = ["DataParallelExecutorGroup"]


class DataParallelExecutorGroup(GroupViews):
    """Runs a model on several devices, each on its own rows of a batch.

    `param_arrays`, `grad_arrays` and `aux_arrays` hold, for each name, one live array a device.
    """

    def __init__(
        self,
        symbol: Any,
        contexts: Sequence[Any],
        workload: Sequence[float] | None,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None,
        param_names: Sequence[str],
        for_training: bool,
        inputs_need_grad: bool,
        shared_group: DataParallelExecutorGroup | None = None,
        logger: Any = logging,
        fixed_param_names: Sequence[str] | None = None,
        grad_req: str | Sequence[str] | Mapping[str, str] = "write",
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        *,
        label_names: Sequence[str] = (),
        engine: str | Engine | None = None,
        compile: Compile = "auto",
        precision: Precision = "float32",
    ) -> None:
        arguments.refuse(group2ctxs=group2ctxs)
        if not isinstance(engine, Engine):
            engine = create_engine(symbol, engine, compile, precision)
        self.engine = engine
        self.symbol = engine.graph
        self.contexts = [as_context(context) for context in contexts]
        self.workload = arguments.workload(workload, self.contexts)
        self.logger = logger
        self.for_training = for_training
        self.inputs_need_grad = inputs_need_grad
        self.arg_names, self.aux_names = engine.arg_names, engine.aux_names
        self.output_names = engine.output_names
        self.param_names = list(param_names)
        self.fixed_param_names = list(fixed_param_names or ())
        self.state_names = list(state_names or ())
        self.data_names = [desc.name for desc in as_descs(data_shapes)]
        arguments.check_names(self.data_names, self.arg_names, "data_shapes")
        self.grad_req = arguments.grad_req(
            grad_req if for_training else "null",
            self.arg_names,
            [name for name in self.param_names if name not in self.fixed_param_names],
            self.data_names if inputs_need_grad else (),
        )
        inputs = (name for name in self.arg_names if name not in self.param_names)
        self._graph_labels = [n for n in inputs if n not in self.data_names + self.state_names]
        self._label_names = tuple(label_names) or tuple(self._graph_labels)
        self.first_index = 0
        """The optimizer's index for the first parameter."""
        self.watches: Sequence[Watch] = ()
        self.handed_over: Any = None
        """A batch to which nobody will write again, so that a GPU may read it at leisure."""
        self._labels_are_handed_over = False
        self._label_check = LabelCheck()
        self._binder: Binder
        self.bind_exec(data_shapes, label_shapes, shared_group)
        self._collective = Collective([replica.device for replica in self.replicas])

    def bind_exec(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None,
        shared_group: DataParallelExecutorGroup | None = None,
        reshape: bool = False,
    ) -> None:
        """Bind for this global batch: on the group's own arrays if `reshape`, else on new ones."""
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        inputs = InputSpec.described_by(data, labels, self._label_names)
        shapes = {desc.name: desc.shape for desc in (*data, *labels)}
        if empty := [name for name, shape in shapes.items() if min(shape, default=0) < 1]:
            raise ShapeError(f"cannot bind input '{empty[0]}' to the shape {shapes[empty[0]]}")
        rows = split_rows(count_rows(shapes, inputs), self.workload)
        usual = [shard_shapes(shapes, inputs, count or max(rows)) for count in rows]
        # The same shapes keep their executors, which may have been compiled by now.
        unchanged = reshape and (inputs, usual) == (self.inputs, self._binder.usual)
        binder = (
            self._binder
            if unchanged
            else Binder(
                self.engine,
                self.contexts,
                self.workload,
                inputs,
                usual,
                self.param_names,
                self.fixed_param_names,
                self.grad_req,
                self._replicas_of(self if reshape else shared_group),
                self.state_names,
            )
        )
        self.execs = [binder.executor(device, shapes) for device, shapes in enumerate(usual)]
        self.replicas = binder.replicas
        self.inputs = inputs
        self.batch_size = sum(rows)
        self.bound_rows = rows
        self.row_flow = self.execs[0].plan.rows
        self._binder = binder
        self._bound = data, labels
        self.spread = binder.spread((False, [(0, [desc.shape for desc in (*data, *labels)])]))
        self._last_pass = None
        self._has_input_grads = False

    def reshape(self, data_shapes: Sequence[Any], label_shapes: Sequence[Any] | None) -> None:
        """Bind for another global batch, keeping the parameters."""
        self.bind_exec(data_shapes, label_shapes, reshape=True)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run the rows as given, padding included. Nothing changes if the batch is refused."""
        is_train = self.for_training if is_train is None else bool(is_train)
        needs_labels = is_train and bool(self._graph_labels)
        batch = read_batch(data_batch, self.inputs, labels_optional=not needs_labels)
        arrays, form = unpack(batch)
        engine, spread = self.engine, self._binder.spread(form)
        shards = spread.sharding.deal(arrays)
        unchecked = {}
        if is_train:
            if spread.missing_labels and (self._bound[1] or engine.averages_loss):
                raise _no_labels(spread.missing_labels)
            for device, executor in spread.busy.items():
                unchecked[device] = self._label_check.check(executor, shards[device])

        engine.wait()
        if is_train and len(self.replicas) == 1:
            for name in engine.unit_params:
                self.replicas[0].params[name].fill_(1)
        pairs = []
        for device, executor in spread.busy.items():
            if executor is not self.execs[device]:
                self.execs[device].free_activations()
                self.execs[device] = executor
            pairs += executor.start_step(shards[device])
        # All before any pass, as a copy out of a GPU is queued behind that GPU's own work.
        self._labels_are_handed_over = data_batch is self.handed_over
        fill(pairs, handed_over=self._labels_are_handed_over)
        for device, executor in spread.busy.items():
            for watch in self.watches:
                watch.before_forward(device, executor, is_train)
            executor.forward(is_train)
            if labels := unchecked.get(device):
                self._label_check.watch_loaded(labels, shards[device], executor)
        engine.wait()
        self.spread = spread
        self._last_pass = "train" if is_train else "predict"

    def backward(self, out_grads: Any = None) -> None:
        """Give each device the gradient of its own rows, from the losses and `out_grads`."""
        if not self.for_training:
            raise CallOrderError("backward() needs a module bound with for_training=True")
        if self._last_pass != "train":
            raise CallOrderError("call forward(batch, is_train=True) before backward()")
        engine, busy = self.engine, self.spread.busy
        if self.spread.missing_labels:
            raise _no_labels(self.spread.missing_labels)
        shares = {} if out_grads is None else self._split_out_grads(out_grads)
        if engine.averages_loss and (terms := [e.term for e in busy.values() if e.term]):
            self.replicas[0].loss_weight = share_out(terms)
        engine.wait()
        for device, executor in enumerate(self.execs):
            if device in busy:
                executor.backward(shares.get(device, []))
            else:
                executor.skip_backward()
        engine.wait()
        self.replicas[0].has_gradients = self._has_input_grads = True

    def sit_out(self) -> None:
        """Leave the gradients of a step in which only other workers have rows."""
        self.engine.wait()
        for executor in self.execs:
            executor.skip_backward()
        self.replicas[0].has_gradients, self.replicas[0].loss_weight = True, 0

    @property
    def loss_weight(self) -> float | torch.Tensor | None:
        """Over how many rows or labels the gradients are a mean; None if they are a sum."""
        return self.replicas[0].loss_weight if self.engine.averages_loss else None

    def release(self) -> None:
        """Another bucket is taking over: let go of the last pass, and so of its memory."""
        self._binder.release()
        self._last_pass, self._has_input_grads = None, False

    def progress(self) -> list[Any]:
        """What a run that resumes needs in order to compute as this one would."""
        return [self._binder.progress(device) for device in range(len(self.execs))]

    def resume(self, progress: Sequence[Any]) -> None:
        for device, bound in enumerate(progress):
            for shapes, own in bound:
                # Another engine has nothing to go on from, and other inputs may not fit.
                with suppress(ShapeError, KeyError):
                    if own is not None:
                        self.execs[device] = self._binder.executor(device, dict(shapes))
                        self.execs[device].load_state_dict(own)

    def summed_gradients(self) -> torch.Tensor:
        """The flat sum of all devices' gradients, on the first device."""
        if not any(replica.has_gradients for replica in self.replicas):
            raise CallOrderError("call forward() and backward() before update()")
        self.engine.wait()
        return self._collective.sum([replica.grads.flat for replica in self.replicas])

    def broadcast_params(self) -> None:
        """Give every device the first one's parameters."""
        self._collective.broadcast([replica.params.flat for replica in self.replicas])

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last forward pass to `eval_metric`, leaving padded rows out."""
        spread = self._finished()
        by_device = spread.sharding.deal_labels(labels, pre_sliced)
        # A training pass has checked its labels already.
        check = None if self._last_pass == "train" else self._label_check
        handed_over, self._labels_are_handed_over = self._labels_are_handed_over, False
        feed_metric(eval_metric, spread, by_device, check, handed_over)

    def get_params(self, arg_params: Mapping[str, Any], aux_params: Mapping[str, Any]) -> None:
        """Copy the parameters into the given arrays. Auxiliary states are averaged over devices."""
        for values, arrays in zip(self.read_params(), (arg_params, aux_params), strict=True):
            for name, value in values.items():
                arrays[name][:] = value.numpy()

    def read_params(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """Copies of the parameters and the averaged auxiliary states, on the host."""
        self.engine.wait()
        self._label_check.settle()
        return parameters.read(self.replicas, self.param_names, self.aux_names)

    def set_params(
        self,
        arg_params: Mapping[str, Any],
        aux_params: Mapping[str, Any] | None,
        allow_extra: bool = False,
    ) -> None:
        """Copy these values to every device: all of them or, if one does not fit, none."""
        if not allow_extra:
            parameters.check_known(arg_params, self.arg_names, "parameter")
            parameters.check_known(aux_params, self.aux_names, "auxiliary state")
        self.engine.wait()
        parameters.write(
            self.replicas,
            parameters.select(arg_params, self.param_names),
            parameters.select(aux_params, self.aux_names),
        )

    def _replicas_of(self, group: DataParallelExecutorGroup | None) -> Sequence[Replica] | None:
        if group is None:
            return None
        if (
            group.contexts[: len(self.contexts)] != self.contexts
            or group.engine.name != self.engine.name
        ):
            raise ValueError(
                f"cannot share parameters on {group.contexts} (engine {group.engine.name!r}) "
                f"with a module on {self.contexts} (engine {self.engine.name!r})"
            )
        return group.replicas[: len(self.contexts)]

    def _split_out_grads(self, out_grads: Any) -> dict[int, list[torch.Tensor]]:
        shares: dict[int, list[torch.Tensor]] = {device: [] for device in self.spread.busy}
        out_grads = [out_grads] if is_array(out_grads) else out_grads or ()
        if out_grads and len(out_grads) != len(self.output_names):
            raise ShapeError(f"got {len(out_grads)} out_grads for the outputs {self.output_names}")
        for output, grad in enumerate(out_grads):
            pieces = self.spread.split(as_tensor(grad), output, self.output_names[output])
            for (device, share), piece in zip(shares.items(), pieces, strict=True):
                share.append(to_device(piece, self.replicas[device].device))
        return shares


def _no_labels(names: Sequence[str]) -> LabelError:
    return LabelError(
        f"training needs the labels {list(names)}, but the batch has none for them. Give the batch "
        "labels and list them in label_names, or pass is_train=False to predict."
    )
