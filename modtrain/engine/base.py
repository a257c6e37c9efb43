"""What every engine provides. It knows nothing of epochs, lists, metrics or files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from .._distributed import ProcessGroup
from ..batch.normalise import InputSpec
from ..batch.tree import ArrayTree, TreeReader
from ..context import Context, torch_device
from ..errors import ShapeError
from ..ndarray import NDArray
from ..symbol.outline import Shape
from ..symbol.rows import RowAxis
from ..symbol.summary import Summary
from .losses import LossTerm
from .replica import FlatReplica, Replica, lay_out
from .shape_plan import ShapePlan, channels_last

T = TypeVar("T")

Capture = Callable[[str, Callable[[], Any]], Callable[[], None] | None]
"""From a name and some work, which it runs, to what launches that as a CUDA graph; or to None."""

Broadcast = Callable[[Sequence[torch.Tensor]], None]
"""Copies the first of one tensor for each device over the others."""

Paused = Callable[[], AbstractContextManager[None]]
"""What a pass waits within, while other devices' passes run the same model."""

_PLAINLY = nullcontext()
_COMPILED_BUCKETS = 4


class ExecutionMode(NamedTuple):
    """How a step runs, and why not faster."""

    name: str
    """One of "eager", "compiled", "cpu_graph", "cuda_graph", "jit" and "mxnet"."""
    reason: str = ""
    """Why the step is in no faster mode, for people to read. It is empty if there is none."""
    compiled: bool = False
    """Whether the code is `torch.compile`'s, as that in a CUDA graph may be too."""
    cpu_kernels: bool = False
    """Whether a CPU graph calls modtrain's own kernels."""


class Engine(ABC):
    """One `model`, ready to be bound to devices."""

    name: ClassVar[str]
    model: Any
    arg_names: list[str]
    """Inputs and parameters."""
    aux_names: list[str]
    output_names: list[str]

    graph: Any = None
    """The model, if it is a symbol."""
    unit_params: Sequence[str] = ()
    """Unused parameters that a training pass on a lone device resets to 1, as in MXNet."""
    scales_loss = False
    """Whether backward passes use their replica's `loss_scale`."""
    averages_loss = False
    """Whether the devices' gradients add up to the mean over the batch, and not to its sum."""
    gives_logits = False
    channels_last = False
    bucket_budget: BucketBudget | None = None
    """Set if the model is one bucket of several, which is then called `bucket`."""
    bucket = ""
    trees: TreeReader | None = None
    """Set if the model takes inputs that are more than one array."""
    optional_states: Collection[str] = ()
    """Auxiliary states that a file of parameters may lack."""
    runs_unsplit = False
    """Whether its first device has to run every batch whole."""
    syncs_every_batch_norm = False
    """`Module`'s `sync_batch_norm`."""
    shard_workers: ProcessGroup | None = None
    """Set if each of these holds a part of the parameters, and so has to join in every pass."""
    replicas: Sequence[Replica] = ()
    """Those of the module, once it is bound."""

    @abstractmethod
    def plan(
        self,
        given: Mapping[str, Shape],
        usual: Mapping[str, Shape],
        described: InputSpec,
        input_names: Collection[str],
    ) -> ShapePlan:
        """All that follows from one device's `given` input shapes, or a ShapeError.

        Variables that are not among `input_names` are states. The `usual` shapes say what a label
        should look like where the model does not.
        """

    @abstractmethod
    def last_layer(self, param_names: Collection[str]) -> list[str]:
        """The parameters and states of the last layer that has parameters."""

    @abstractmethod
    def summarise(
        self, inputs: Mapping[str, Shape], param_names: Sequence[str], fixed: Collection[str]
    ) -> Summary:
        """The table of layers."""

    @abstractmethod
    def bind(
        self, replica: Any, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        """An executor for one device and shape. `usual` marks the shape that `bind` was given."""

    def make_replicas(
        self,
        contexts: Sequence[Context],
        plan: ShapePlan,
        params: Sequence[str],
        fixed: Collection[str],
    ) -> list[Replica]:
        """One for each of `contexts`."""
        # Parameters with the same weight decay lie together, so that one kernel updates them.
        in_order = sorted(params, key=lambda n: (n in fixed, not n.endswith(("_weight", "_gamma"))))
        layouts = (
            lay_out({name: plan.states[name] for name in in_order}, self.strides, plan.dtypes),
            lay_out({name: plan.states[name] for name in self.aux_names}, self.strides, {}),
        )
        return [FlatReplica(context, self.device(context), *layouts) for context in contexts]

    def join_buckets(self, first: Any, bucket: str) -> None:
        """Run `bucket` of a model, sharing costs with the `first` of its engines: perhaps this."""
        self.bucket_budget, self.bucket = first.bucket_budget or BucketBudget(), bucket

    def device(self, context: Context) -> torch.device:
        """Where `context`'s arrays lie, or an error if this engine cannot run there."""
        return torch_device(context)

    def strides(self, shape: Shape) -> Shape:
        """How this engine wants a parameter or an input laid out in memory."""
        if self.channels_last and len(shape) == 4:
            return channels_last(shape)
        return torch.empty(shape, device="meta").stride()

    def in_call(self, training: bool | None = None) -> AbstractContextManager[None]:
        """What `fit`, `get_params` and the like run within. They may be nested.

        After the outermost, a model that holds its own weights is as its user had it.
        """
        return _PLAINLY

    def stepping(self, training: bool | None = None) -> AbstractContextManager[None]:
        """What each step runs within, and whatever else reads or writes the replicas."""
        return _PLAINLY

    def end_step(self) -> None:  # noqa: B027
        """A script that steps by hand may next use its model, which has to be where it was."""

    def measuring(self) -> AbstractContextManager[None]:
        """What a metric's update runs within."""
        return _PLAINLY

    def forwarding(
        self, broadcast: Broadcast, grad_req: Mapping[str, str] | None
    ) -> AbstractContextManager[None]:
        """What the devices' forward passes run within. Those in training have a `grad_req`."""
        return _PLAINLY

    @property
    def syncs_batch_norm(self) -> bool:
        """Whether any layer's statistics are over all devices and workers."""
        return False

    @property
    def synchronised_states(self) -> Collection[str]:
        """The running statistics of those layers."""
        return ()

    def in_threads(self) -> AbstractContextManager[None]:
        """Within `with`, each device's pass may run on a thread of its own."""
        return _PLAINLY

    def sharing_statistics(self, devices: int) -> AbstractContextManager[Paused]:
        """What that many devices' training passes run within, if it `syncs_batch_norm`."""
        return nullcontext(nullcontext)

    def send_weights(self, broadcast: Broadcast) -> None:
        """An update has changed the first replica's weights, which the others need."""
        broadcast([replica.params.buffers[0] for replica in self.replicas])

    def show_weights(self) -> None:  # noqa: B027
        """The replicas' values have changed, which a model with arrays of its own has to follow."""

    def note_loaded_states(self) -> None:  # noqa: B027
        """Each replica has been given states of its own, from a checkpoint."""

    def multipliers(self, kind: str) -> dict[str, float]:
        """The "lr_mult" or "wd_mult" that a model which is no symbol gives some parameters."""
        return {}

    def own_parameters(self) -> Mapping[str, torch.Tensor] | None:
        """The parameters as PyTorch's optimizers know them, if the model has them so."""
        return None

    def follow_with(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:  # noqa: B027
        """These train `own_parameters` from now on, so their states have to move with those."""

    def share_with(self, other: Engine) -> None:  # noqa: B027
        """It is about to be bound to the replicas of `other`."""

    def wait(self) -> None:  # noqa: B027
        """Return once torch may touch the arrays, which the engine may have queued work on."""

    def fused_train_step(self, updater: Any) -> Callable[[Sequence[DeviceExecutor]], None] | None:
        """Forward, backward, all-reduce and `updater`'s step as one call, if the engine has that.

        The call gets the executors that have loaded a shard, and leaves their `results`. It may
        keep parameters and optimizer state in a form of its own, which `wait` then writes back.
        """
        return None

    def describe(self) -> dict[str, Any]:
        """What a checkpoint needs besides the arrays, to give a model's own `state_dict`."""
        return {}

    def as_stored(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """An array like the parameter `name`, with what a checkpoint needs to place it."""
        return shard

    def as_held(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """This worker's shard of such an array, or of a whole one."""
        return value

    def as_mxnet_has(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Contiguous copies on the host, in float32 wherever that holds them."""

        def copy(name: str, value: torch.Tensor) -> torch.Tensor:
            stays = value.dtype is torch.float64 or name in self.optional_states
            dtype = value.dtype if stays else torch.float32
            return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

        return {name: copy(name, value) for name, value in values.items()}

    def live(self, tensor: Any, context: Context) -> Any:
        """An array through which a script reads and writes `tensor`."""
        return tensor.value if isinstance(tensor, ArrayTree) else NDArray(tensor, context)

    def result(self, tensor: torch.Tensor, context: Context) -> Any:
        """A fresh `tensor` for the user to keep, as an array of the model's own library."""
        return NDArray(tensor.contiguous(), context)


class DeviceExecutor(ABC):
    """The model on one device, at one shape.

    The properties carry MXNet's names, for scripts that reach into `_exec_group.execs`.
    """

    autotunes = False
    """Whether cuDNN times its algorithms for this shape."""

    def __init__(
        self, engine: Engine, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str]
    ) -> None:
        self.engine = engine
        self.replica = replica
        self.plan = plan
        self.grad_req = {name: req for name, req in grad_req.items() if req != "null"}
        self.inputs: dict[str, Any] = {
            name: self._zeros(shape, plan.dtypes.get(name, torch.float32))
            for name, shape in plan.inputs.items()
            if name not in plan.trees
        }
        self._fed = {name: t for name, t in self.inputs.items() if name not in plan.carried}
        for name in plan.carried:
            self.inputs[name] = replica.carried.setdefault(
                (name, plan.inputs[name]), self.inputs[name]
            )
        self.input_grads = {
            n: self._zeros(plan.inputs[n]) for n in self.grad_req if n in self.inputs
        }
        self.results: Sequence[Any] = ()
        """The outputs of the last forward pass, in float32, valid until the next."""
        self.output_names: Sequence[str] = engine.output_names
        self.output_axes: Sequence[RowAxis | None] = plan.rows.outputs
        self.term: LossTerm | None = None
        """The last forward pass's loss, where that is not among the outputs."""

    @property
    def arguments(self) -> dict[str, torch.Tensor]:
        return {**self.replica.params, **self.inputs}

    @property
    def gradients(self) -> dict[str, torch.Tensor]:
        """Where they are to be found after a backward pass."""
        wants_params = len(self.grad_req) > len(self.input_grads)
        held = {**self.replica.grads, **self.input_grads} if wants_params else self.input_grads
        return {name: held[name] for name in self.grad_req if name in held}

    @property
    def output_shapes(self) -> Sequence[Shape]:
        return [tuple(result.shape) for result in self.results] or self.plan.outputs

    def start_step(self, shard: Mapping[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each input with the tensor of `shard` to fill it from. An absent label reads as zeros."""
        if self.replica.throttle is not None:
            self.replica.throttle.start_step()
        pairs = []
        for name, buffer in self._fed.items():
            if (source := shard.get(name)) is None:
                buffer.zero_()
            elif isinstance(source, ArrayTree):
                raise ShapeError(
                    f"'{name}' was bound as one array, but is now a tree of {source.describe()}. "
                    f"Bind it as DataDesc('{name}', {source.shape}, object)."
                )
            else:
                pairs.append((buffer, source))
        return pairs

    @property
    def work(self) -> int:
        """About how many values a pass computes."""
        return self.plan.activations

    def forward_is_self_contained(self, is_train: bool) -> bool:
        """Get ready for it, and tell if it runs no user's Python and draws no random numbers."""
        return False

    def backward_is_self_contained(self) -> bool:
        """Likewise."""
        return False

    @abstractmethod
    def forward(self, is_train: bool = False) -> None:
        """Compute `results` from the loaded inputs."""

    @property
    def needs_out_grad(self) -> Sequence[bool] | None:
        """For each output, whether a backward pass starts from its gradient; or None if unknown."""
        return None

    @property
    def trains_as_it_predicts(self) -> bool:
        """Whether a forward pass is known to compute the same in both modes."""
        return False

    def check_backward(self, has_out_grads: bool) -> None:  # noqa: B027
        """Raise what `backward` would, while the gradients of the last one are still there."""

    @abstractmethod
    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        """Write or add to `gradients`, and move the auxiliary states."""

    @property
    @abstractmethod
    def execution_mode(self) -> ExecutionMode:
        """That of the last pass; or before any, the one planned for the first in training."""

    @property
    def unfinished(self) -> tuple[dict[str, Any], LossTerm] | None:
        """The last step's outputs and loss in the engine's own arrays, if a read would wait."""
        return None

    @property
    def is_graphed(self) -> bool:
        """Whether the last forward pass was a CUDA graph, whose `results` never move."""
        return False

    @property
    def is_short(self) -> bool:
        """Whether the last step was a CUDA graph so short that the host's launches count."""
        return False

    def launch(self, key: Hashable, work: Callable[[], Any]) -> None:
        """Run `work`, which can be captured: as the `side_graph` for `key`, once there is one."""
        raise NotImplementedError

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        """What `make` gave for `key`, which is kept for as long as the graphs of the last pass.

        It is for work on `inputs` and `results` that a step `is_graphed` would otherwise launch
        kernel by kernel. Work that is rare is not worth it, so the first call gives None.
        """
        raise NotImplementedError

    def skip_backward(self) -> None:
        """Leave the gradients of a step without rows."""
        for name, gradient in self.gradients.items():
            if self.grad_req[name] == "write":
                gradient.zero_()

    def free_activations(self) -> None:  # noqa: B027
        """Another shape is taking over: let go of whatever a backward pass would have needed."""

    def release(self) -> None:
        """Another bucket is taking over: let go of the last pass, its results too."""
        self.results = ()

    def state_dict(self) -> Any:
        """What decides how this executor computes its next steps, as plain values; or None."""
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027
        """Compute from here on as the executor would that gave this `state_dict`."""

    @property
    def arg_dict(self) -> dict[str, Any]:
        return self._live("arguments", self.engine.arg_names)

    @property
    def grad_dict(self) -> dict[str, Any]:
        self.replica.has_gradients = True
        return self._live("gradients", self.engine.arg_names)

    @property
    def aux_dict(self) -> dict[str, Any]:
        return self._live("replica.aux", self.engine.aux_names)

    @property
    def output_dict(self) -> dict[str, Any]:
        return dict(zip(self.output_names, self.outputs, strict=False))

    @property
    def arg_arrays(self) -> list[Any]:
        return list(self.arg_dict.values())

    @property
    def grad_arrays(self) -> list[Any]:
        return list(self.grad_dict.values())

    @property
    def aux_arrays(self) -> list[Any]:
        return list(self.aux_dict.values())

    @property
    def outputs(self) -> list[Any]:
        results = self.results or [self._zeros(shape) for shape in self.plan.outputs]
        return [self.engine.live(result, self.replica.context) for result in results]

    def _live(self, kind: str, names: Sequence[str]) -> dict[str, Any]:
        with self.engine.stepping():
            self.engine.wait()
            tensors = attrgetter(kind)(self)
        context, self.replica.has_live_arrays = self.replica.context, True
        return {n: self.engine.live(tensors[n], context) if n in tensors else None for n in names}

    def _zeros(self, shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        strides, device = self.engine.strides(shape), self.replica.device
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()


class BucketBudget:
    """Bounds what a model's buckets compile and capture. The first to ask are the most used."""

    def __init__(self) -> None:
        self.compiled: list[str] = []
        """The buckets that may compile. A resumed run needs the same, to round in the same way."""
        self._captured: WeakKeyDictionary[DeviceExecutor, set[bool]] = WeakKeyDictionary()

    def may_compile(self, bucket: str) -> bool:
        if bucket not in self.compiled and len(self.compiled) < _COMPILED_BUCKETS:
            self.compiled.append(bucket)
        return bucket in self.compiled

    def may_capture(self, executor: DeviceExecutor, training: bool, limit: float) -> bool:
        """Whether the captured steps of its replica would stay within `limit` activations."""
        modes = self._captured.setdefault(executor, set())
        held = sum(
            other.plan.activations * len(theirs)
            for other, theirs in self._captured.items()
            if other.replica is executor.replica
        )
        if held + executor.plan.activations <= limit:
            modes.add(training)
        return training in modes


def needs_out_grads(engine: Engine) -> ValueError:
    """The error for a `backward()` that has nothing to start from."""
    if engine.graph is None:
        return ValueError(
            "the model has no loss to train on: pass loss= to Module, or out_grads to backward()"
        )
    return ValueError(
        f"backward() needs out_grads, as not every output of {engine.output_names} is a loss. "
        "Pass a gradient for each output, or end the graph in a loss such as SoftmaxOutput or "
        "MakeLoss, with BlockGrad on outputs that are only for reading."
    )
