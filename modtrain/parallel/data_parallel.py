"""One executor for each device, driven as one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import random
from .._cuda import to_device
from .._distributed import SINGLE_PROCESS, has_default_group
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, InputSpec, is_array, read_batch
from ..batch.rows import count_rows, shard_shapes, split_rows
from ..context import Context
from ..engine.base import DeviceExecutor, Engine
from ..engine.losses import no_scalar
from ..engine.network import NetworkEngine
from ..engine.network_executor import unwrapped
from ..engine.replica import GradientSinks, Replica
from ..engine.transfer import fill
from ..errors import CallOrderError, LabelError, ShapeError
from ..metric.loss_parts import LossParts
from ..ndarray.interop import as_tensor
from ..symbol.rows import RowAxis
from . import metrics, passes
from .batch_loss import (
    BatchLoss,
    GatheredLoss,
    Rescale,
    ShardLosses,
    as_it_is,
    join_inputs,
    over_workers,
)
from .communicator import Communicator
from .executor_cache import ExecutorCache
from .filler import Filler
from .label_check import LabelCheck
from .loss_placement import LossPlacer
from .scatter_gather import BatchSplit, Tensors, unpack
from .weights import ReplicatedWeights


class PassHook(Protocol):
    """Called before each pass, as a monitor is."""

    def __call__(self, device: int, executor: DeviceExecutor, is_train: bool) -> None:
        """With each device's position and its loaded executor, before a forward pass."""

    def backward(self, out_grads: Mapping[int, Sequence[Tensor | None]]) -> None:
        """With the devices' gradients of the outputs."""


class NextBatch(NamedTuple):
    """What a loop has read for the coming `forward`, where no script's code gets to change it."""

    batch: Batch
    is_handed_over: bool
    """Whether its iterator is done with it too, so that a GPU may read it at leisure."""


class DataParallel:
    """Runs `engine`'s model on several devices, each with a replica and its own rows of a batch.

    It leaves each device's gradients in its replica, for `ParameterUpdate` to reduce.
    """

    def __init__(
        self,
        engine: Engine,
        contexts: list[Context],
        workload: tuple[float, ...],
        *,
        data_names: list[str],
        label_names: Sequence[str],
        state_names: list[str],
        param_names: list[str],
        fixed_param_names: list[str],
        grad_req: dict[str, str],
        for_training: bool,
    ) -> None:
        self.engine, self.contexts, self.workload = engine, contexts, workload
        self.data_names, self.state_names = data_names, state_names
        self.param_names, self.fixed_param_names = param_names, fixed_param_names
        self.grad_req, self.for_training = grad_req, for_training
        others = {*param_names, *data_names, *state_names}
        self._graph_labels = [name for name in engine.arg_names if name not in others]
        self._label_names = tuple(label_names or self._graph_labels)
        self.first_index = 0
        """The optimizer's index for the first parameter."""
        self.workers = engine.shard_workers or SINGLE_PROCESS
        """Those with which its training passes share BatchNorm's statistics, or parameters."""
        self.hooks: Sequence[PassHook] = ()
        self.label_check = LabelCheck()
        self.next_batch: NextBatch | None = None
        self._labels_are_handed_over = False
        self.inputs, self.replicas = InputSpec((), ()), list[Replica]()
        self._network = engine if isinstance(engine, NetworkEngine) else None
        self._placer = self._network and LossPlacer(self._network)
        self._filler = Filler()
        self._loss: BatchLoss | None = None
        self.communicator: Communicator
        self._cache: ExecutorCache

    def bind(
        self, data: list[DataDesc], labels: list[DataDesc], shared: DataParallel | None
    ) -> None:
        """Bind for this global batch: on new replicas, or those of `shared`, which may be this."""
        replicas = shared.replicas[: len(self.contexts)] if shared else None
        inputs = InputSpec.described_by(data, labels, self._label_names)
        inputs = replace(inputs, trees=self.engine.trees)
        shapes = {desc.name: desc.shape for desc in (*data, *labels)}
        if empty := [name for name, shape in shapes.items() if min(shape, default=0) < 1]:
            raise ShapeError(f"cannot bind input '{empty[0]}' to the shape {shapes[empty[0]]}")
        rows = split_rows(count_rows(shapes, inputs), self.workload)
        usual = [shard_shapes(shapes, inputs, count or max(rows)) for count in rows]
        # The same shapes keep their executors, which may have been compiled by now.
        if shared is self and (inputs, usual) == (self.inputs, self._cache.usual):
            cache = self._cache
        else:
            cache = ExecutorCache(
                self.engine,
                self.contexts,
                self.workload,
                inputs,
                usual,
                self.param_names,
                self.fixed_param_names,
                self.grad_req,
                replicas,
                self.state_names,
            )
        self.execs = [cache.executor(device, shapes) for device, shapes in enumerate(usual)]
        self._cache, self.replicas, self.inputs = cache, list(cache.replicas), inputs
        self.engine.replicas = self.replicas
        self.bound_descs, self.bound_rows, self.batch_size = (data, labels), rows, sum(rows)
        self.devices = [replica.device for replica in self.replicas]
        self.communicator = shared.communicator if shared else Communicator(self.devices)
        self.weights = ReplicatedWeights(self.engine, self.replicas, self.communicator)
        self.row_flow = self.execs[0].plan.rows
        self.split = cache.split((False, [(0, [desc.shape for desc in (*data, *labels)])]))
        """Of the last batch, or else of the bound one."""
        self._last_pass: str | None = None
        self._has_input_grads = False

    # A step

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        """Run the rows as given, padding included. Nothing changes if the batch is refused."""
        is_train = self.for_training if is_train is None else bool(is_train)
        engine, self._loss = self.engine, None
        with engine.stepping(is_train):
            engine.wait()
            split, check_labels = self._scatter(data_batch, is_train)
            grad_req = split.first.grad_req if is_train else None
            self._last_pass = None
            with engine.forwarding(self.communicator.broadcast, grad_req):
                self._forward_on(split.executors, is_train)
            for check in check_labels:
                check()
            engine.wait()
            self._loss = self._loss_of([*split.executors.values()], is_train)
        self.split, self._last_pass = split, "train" if is_train else "predict"

    def backward(
        self, out_grads: Any = None, *, sinks: Callable[[DataParallel], GradientSinks] | None = None
    ) -> None:
        """Give each device the gradient of its own rows, from the losses and `out_grads`.

        A lone device may send them to `sinks` as they come.
        """
        if not self.for_training:
            raise CallOrderError("backward() needs a module bound with for_training=True")
        may_repeat = self._last_pass == "predict" and self.split.first.trains_as_it_predicts
        if self._last_pass != "train" and not may_repeat:
            raise CallOrderError("call forward(batch, is_train=True) before backward()")
        self._require_labels(self.split)
        if may_repeat:
            self._forward_on(self.split.executors, True)
            self._last_pass = "train"
        engine, active, loss, first = (
            self.engine,
            self.split.executors,
            self._loss,
            self.replicas[0],
        )
        shares = {} if out_grads is None else self._scatter_out_grads(out_grads)
        self.split.first.check_backward(any(shares.values()))
        for hook in self.hooks:
            hook.backward(shares)
        with engine.stepping(True), self._watching_gradients():
            for replica in self.replicas:
                replica.start_backward()
            if loss is not None:
                first.loss_weight = loss.start_backward(self._rescale(is_filler=False))
            engine.wait()
            for device, executor in enumerate(self.execs):
                if device not in active:
                    executor.skip_backward()
            with first.sending_to(sinks(self)) if sinks else nullcontext():
                self._backward_on(active, loss, shares)
            engine.wait()
        first.has_gradients = self._has_input_grads = True

    def run_fused(self, data_batch: Any, step: Callable[[Sequence[DeviceExecutor]], None]) -> None:
        """Run an engine's `fused_train_step`, in the place of `forward`, `backward` and update."""
        split, check_labels = self._scatter(data_batch, is_train=True)
        step(executors := list(split.executors.values()))
        for check in check_labels:
            check()
        self._loss = self._loss_of(executors, training=True)
        self.split, self._last_pass, self.replicas[0].has_gradients = split, "train", True

    @property
    def only_writes_gradients(self) -> bool:
        """Whether some parameter is trained, and no pass adds to an earlier one's gradients."""
        return set(self.grad_req.values()) - {"null"} == {"write"}

    @property
    def needs_all_workers(self) -> bool:
        """Whether a training pass waits for theirs."""
        is_sharded = self.engine.shard_workers is not None
        return self.workers.size > 1 and (is_sharded or self.engine.syncs_batch_norm)

    def skip_forward(self, is_train: bool) -> None:
        """Only other workers have rows. If their passes need this one's, it runs on filler."""
        engine, self._loss, self._last_pass = self.engine, None, None
        with engine.stepping(is_train):
            engine.wait()
            if is_needed := self._runs_with_workers(is_train):
                self._load_filler(is_train)
            first = self.execs[0]
            with engine.forwarding(
                self.communicator.broadcast, first.grad_req if is_train else None
            ):
                if is_needed:
                    drawn = random.get_state()
                    with self._keeping_own_statistics():
                        self._forward_on({0: first}, is_train, is_filler=True)
                    random.set_state(drawn)
                    self._loss = self._loss_of([first], is_train)

    def skip_backward(self) -> None:
        """After `skip_forward`: leave gradients that add nothing to the others'."""
        first, loss, weight = self.replicas[0], self._loss, None
        with self.engine.stepping(True):
            if self.needs_all_workers:
                first.start_backward()
                weight = loss.start_backward(self._rescale(is_filler=True)) if loss else 0
                zeros = {0: [] if loss else list(map(torch.zeros_like, self.execs[0].results))}
                with self._keeping_own_statistics():
                    self._backward_on({0: self.execs[0]}, loss, zeros, is_filler=True)
            # A shard has been sent its part of the others' gradients.
            for executor in self.execs if self.engine.shard_workers is None else ():
                executor.replica.start_backward()
                executor.skip_backward()
        first.has_gradients, first.loss_weight, self._loss = True, weight if loss else 0, None

    def require_gradients(self) -> None:
        """Raise unless a backward pass has left gradients."""
        if not any(replica.has_gradients for replica in self.replicas):
            raise CallOrderError("call forward() and backward() before update()")
        self.engine.wait()

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Add the last forward pass to `eval_metric`, leaving padded rows out."""
        split = self._last_split()
        by_device = split.scatter_labels(labels, pre_sliced)
        # A training pass has checked its labels already.
        check = None if self._last_pass == "train" else self.label_check
        handed_over, self._labels_are_handed_over = self._labels_are_handed_over, False
        if metrics.defer_update(eval_metric, split, by_device):
            return
        if self._loss and self.split.first.term is None and metrics.reads_loss(eval_metric):
            self._compute_missing_losses()
        terms = dict(zip(split.executors, self._loss.terms(), strict=True)) if self._loss else {}
        metrics.update_metric(eval_metric, split, by_device, terms, check, handed_over)

    def count_loss_parts(self, parts: LossParts) -> None:
        """Add those of the last forward pass, if its loss has any."""
        if self._loss and not self.split.first.unfinished and self._loss.has_parts:
            for term in filter(None, self._loss.terms()):
                parts.add({"loss": term.value, **term.parts}, term.weight)

    def release(self) -> None:
        """Another bucket is taking over: let go of the last pass, and so of its memory."""
        self._cache.release()
        self._last_pass, self._has_input_grads, self._loss = None, False, None

    @property
    def indexed_names(self) -> dict[int, str]:
        """The parameters, by the index that the optimizer knows them by."""
        return dict(enumerate(self.param_names, self.first_index))

    def trained_names(self) -> list[str]:
        """The parameters that a backward pass may give a gradient, in the model's order."""
        layout, wanted = self.replicas[0].gradient_layout, self.grad_req
        return [n for n in self.param_names if n in layout and wanted.get(n, "null") != "null"]

    @property
    def loss_weight(self) -> float | Tensor | None:
        """Over how many rows or labels the gradients are a mean; None if they are a sum."""
        return self.replicas[0].loss_weight if self.engine.averages_loss else None

    # Parameters and state

    def named_arrays(self, *, on_host: bool = True) -> tuple[Tensors, Tensors]:
        """`weights.read`, which raises if a GPU has yet to tell of a wrong label."""
        self.label_check.settle()
        return self.weights.read(self.param_names, on_host=on_host)

    def set_loss_scale(self, scale: Tensor) -> None:
        """Have backward passes start from this factor, for float16."""
        for replica in self.replicas:
            replica.loss_scale.copy_(scale)

    def state_dict(self) -> dict[str, Any]:
        """What differs between this process's devices, and how they share the work."""
        self.engine.wait()
        state: dict[str, Any] = {
            "aux": [dict(replica.states()) for replica in self.replicas],
            "executors": self.executors_state_dict(),
            "carried": [replica.carried for replica in self.replicas],
            # A watched step is not fused, and so rounds otherwise.
            "is_watched": self.replicas[0].has_live_arrays,
        }
        if network := self._network:
            axes = {name: axis and tuple(axis) for name, axis in network.gather_axes.items()}
            state["loss"] = {"placement": network.loss_placement, "axes": axes}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the `state_dict` of as many devices."""
        self.weights.load_aux(state["aux"])
        self.replicas[0].has_live_arrays |= state.get("is_watched", False)
        if (
            (network := self._network)
            and (loss := state.get("loss"))
            and not network.loss_decomposes
        ):
            network.loss_placement = loss["placement"]
            network.gather_axes = {
                n: None if a is None else RowAxis(*a) for n, a in loss["axes"].items()
            }
            self._cache.forget_split()
        self.load_executors_state_dict(state["executors"])
        for replica, carried in zip(self.replicas, state["carried"], strict=True):
            for key, value in carried.items():
                replica.carried.setdefault(key, value.to(replica.device)).copy_(value)

    def executors_state_dict(self) -> list[Any]:
        """What decides each shape's execution mode, and so how a resumed run rounds."""
        return self._cache.state_dict()

    def load_executors_state_dict(self, progress: Sequence[Any]) -> None:
        """Take up `executors_state_dict`."""
        for device, bound in enumerate(progress):
            for shapes, own in bound:
                # Another engine has nothing to go on from, and other inputs may not fit.
                with suppress(ShapeError, KeyError):
                    if own is not None:
                        self.execs[device] = self._cache.executor(device, dict(shapes))
                        self.execs[device].load_state_dict(own)

    def _forward_on(
        self, executors: Mapping[int, DeviceExecutor], is_train: bool, *, is_filler: bool = False
    ) -> None:
        def forward(device: int, executor: DeviceExecutor) -> None:
            for hook in self.hooks:
                hook(device, executor, is_train)
            executor.forward(is_train)

        jobs = {own: partial(forward, device, own) for device, own in executors.items()}
        if is_train and self._shares_statistics:
            self._in_lockstep(executors, jobs, is_filler)
        elif not self.hooks and passes.forward_is_self_contained([*jobs], is_train):
            passes.side_by_side(self.engine, jobs)
        else:
            passes.in_turn(jobs)

    def _backward_on(
        self,
        executors: Mapping[int, Any],
        loss: BatchLoss | None,
        out_grads: Mapping[int, Sequence[Tensor]],
        *,
        is_filler: bool = False,
    ) -> None:
        jobs = {
            own: partial(loss.backward, own)
            if loss
            else partial(own.backward, out_grads.get(at, []))
            for at, own in executors.items()
        }
        if self._shares_statistics:
            self._in_lockstep(executors, jobs, is_filler)
        elif passes.backward_is_self_contained([*jobs]):
            passes.side_by_side(self.engine, jobs)
        else:
            passes.in_turn(jobs)
        if loss is None and self.engine.shard_workers is not None:
            for gradient in self.replicas[0].gradients().buffers:
                gradient.mul_(self.workers.size)  # FSDP2 has taken the mean, where the sum is due.

    def _in_lockstep(self, executors: Collection[int], jobs: passes.Jobs, is_filler: bool) -> None:
        passes.in_lockstep(self.engine, jobs, self.workers, self.devices[0], is_filler=is_filler)
        for device, replica in enumerate(self.replicas):
            if device not in executors:  # It has no rows, and the same statistics all the same.
                theirs = self.replicas[min(executors)].aux
                replica.load_states(theirs.only(self.engine.synchronised_states))

    def _runs_with_workers(self, is_train: bool) -> bool:
        return self.needs_all_workers and (is_train or self.engine.shard_workers is not None)

    def _load_filler(self, is_train: bool) -> None:
        """A symbol runs on whatever its inputs hold."""
        if self._network is not None:
            self._filler.share(None, is_train, self.workers)
            shard = self._filler.shards[is_train]
            self.execs[0].free_activations()
            self.execs[0] = self._cache.executor(0, {n: value.shape for n, value in shard.items()})
            fill(self.execs[0].start_step(shard))

    @contextmanager
    def _keeping_own_statistics(self) -> Iterator[None]:
        """Filler moves only those that are synchronised."""
        first, shared = self.replicas[0], self.engine.synchronised_states
        before = {name: state.clone() for name, state in first.aux.items() if name not in shared}
        yield
        first.load_states(before)

    @property
    def _shares_statistics(self) -> bool:
        # Where there is a process group, `nn.SyncBatchNorm` would use that by itself.
        return (len(self.replicas) > 1 or has_default_group()) and self.engine.syncs_batch_norm

    def _rescale(self, *, is_filler: bool) -> Rescale:
        if not self.needs_all_workers:
            return as_it_is
        is_sharded = self.engine.shard_workers is not None
        return over_workers(
            self.workers, self.devices[0], is_filler=is_filler, is_averaged=is_sharded
        )

    def _scatter(
        self, data_batch: Any, is_train: bool
    ) -> tuple[BatchSplit, list[Callable[[], None]]]:
        """Check a batch, and load each device's shard. Labels on a GPU are left to check later."""
        read, self.next_batch = self.next_batch, None
        if (
            read is None
            or read.batch.source is not data_batch
            or read.batch.inputs is not self.inputs
        ):
            needs_labels = is_train and self._network is not None and bool(self._graph_labels)
            read = NextBatch(
                read_batch(data_batch, self.inputs, labels_optional=not needs_labels), False
            )
        arrays, signature = unpack(read.batch)
        split = self._cache.split(signature)
        shards = split.scatter(arrays)
        if self._has_placed_loss(split, shards):
            split = self._cache.split(signature)
            shards = split.scatter(arrays)
        later: list[Callable[[], None]] = []
        if is_train:
            if self.engine.averages_loss:  # A symbol needs its labels only in the backward pass.
                self._require_labels(split)
            for device, executor in split.executors.items():
                if on_gpu := self.label_check.check(executor, shards[device]):
                    later.append(
                        partial(self.label_check.watch_loaded, on_gpu, shards[device], executor)
                    )
            if len(self.replicas) == 1:
                for name in self.engine.unit_params:
                    self.replicas[0].params[name].fill_(1)

        if self._network is not None and self._runs_with_workers(is_train):
            self._filler.share(shards[min(split.executors)], is_train, self.workers)
        copies = []
        for device, executor in split.executors.items():
            if executor is not self.execs[device]:
                self.execs[device].free_activations()
                self.execs[device] = executor
            copies += executor.start_step(shards[device])
        # All before any pass, as a copy out of a GPU is queued behind that GPU's own work.
        fill(copies, handed_over=read.is_handed_over)
        self._labels_are_handed_over = read.is_handed_over
        return split, later

    def _has_placed_loss(self, split: BatchSplit, shards: Sequence[Tensors]) -> bool:
        """Whether this batch has decided where the loss of a split batch is computed."""
        placer, executors = self._placer, split.executors
        if not placer or len(executors) < 2 or placer.is_settled or not split.first.has_labels:  # type: ignore[attr-defined]
            return False
        by_executor: Any = {executor: shards[device] for device, executor in executors.items()}
        if is_changed := placer.review(by_executor, self.inputs, self.execs[0]):  # type: ignore[arg-type]
            self._cache.forget_split()
        return is_changed

    def _loss_of(self, executors: list[Any], training: bool) -> BatchLoss | None:
        if self._network is None or not executors[0].has_labels:
            return None
        if self._network.gathers_loss:
            return GatheredLoss(self._network, executors, self.inputs, training)
        return ShardLosses(executors)

    def _compute_missing_losses(self) -> None:
        """A detector gives its loss only in training, so validation needs a second pass for it."""
        if (network := self._network) is None or network.gathers_loss:
            return
        executor: Any
        for executor in self.split.executors.values():
            inputs = join_inputs([executor.inputs], self.inputs, self.devices[0])
            found = network.dry_pass(unwrapped(inputs), executor.form, loss=True)
            if found.term is None:
                raise no_scalar(found.returned, "for the metric 'loss', the model")
            executor.term = found.term

    def _watching_gradients(self) -> AbstractContextManager[None]:
        """A parameter's hooks are to see the gradient of the whole batch, and see it once."""
        return self.replicas[0].holding_back_hooks() if len(self.replicas) > 1 else nullcontext()

    def _scatter_out_grads(self, out_grads: Any) -> dict[int, list[Any]]:
        """As in MXNet, a symbol's outputs that need no gradient may have none, or any."""
        shares: dict[int, list[Any]] = {device: [] for device in self.split.executors}
        names, needed = self.split.first.output_names, self.split.first.needs_out_grad
        out_grads = [out_grads] if is_array(out_grads) else list(out_grads or ())
        given = [each is not None for each in out_grads] + [False] * len(names)
        if needed is not None:
            fits = all(is_given for is_given, needs in zip(given, needed, strict=False) if needs)
            out_grads = [g if needs else None for g, needs in zip(out_grads, needed, strict=False)]
        else:
            fits = len(out_grads) == len(names) or self._network is None
        if out_grads and not fits:
            raise ShapeError(f"got {sum(given)} out_grads for the outputs {names}")
        for output, grad in enumerate(out_grads[: len(names)]):
            pieces: Sequence[torch.Tensor | None] = [None] * len(shares)
            if grad is not None:
                pieces = self.split.scatter_out_grad(as_tensor(grad), output, names[output])
            for (device, share), piece in zip(shares.items(), pieces, strict=True):
                share.append(
                    piece if piece is None else to_device(piece, self.replicas[device].device)
                )
        return shares

    def _require_labels(self, split: BatchSplit) -> None:
        if missing := [name for name in self._graph_labels if name not in split.first_shapes]:
            raise LabelError(
                f"training needs the labels {missing}, but the batch has none for them. Give the "
                "batch labels and list them in label_names, or pass is_train=False to predict."
            )

    def _last_split(self) -> BatchSplit:
        if self._last_pass is None:
            raise CallOrderError("there are no outputs yet: call forward() first")
        return self.split
