"""What every engine provides. It knows nothing of epochs, lists, metrics or files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from ..batch.normalise import InputSpec
from ..context import Context, torch_device
from ..ndarray import NDArray
from ..symbol.outline import Shape
from ..symbol.summary import Summary
from .losses import LossTerm
from .replica import Replica
from .shape_plan import ShapePlan, channels_last

T = TypeVar("T")

Capture = Callable[[str, Callable[[], Any]], Callable[[], None] | None]
"""From a name and some work, which it runs, to what launches that as a CUDA graph; or to None."""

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
    devices: Sequence[torch.device] = ()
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
        self, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        """An executor for one device and shape. `usual` marks the shape that `bind` was given."""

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

    def stepping(self) -> AbstractContextManager[None]:
        """What each step of a module runs within."""
        return _PLAINLY

    def wait(self) -> None:  # noqa: B027
        """Return once torch may touch the arrays, which the engine may have queued work on."""

    def fused_train_step(self, updater: Any) -> Callable[[Sequence[DeviceExecutor]], None] | None:
        """Forward, backward, all-reduce and `updater`'s step as one call, if the engine has that.

        The call gets the executors that have loaded a shard, and leaves their `results`. It may
        keep parameters and optimizer state in a form of its own, which `wait` then writes back.
        """
        return None

    def live(self, tensor: torch.Tensor, context: Context) -> Any:
        """An array through which a script reads and writes `tensor`."""
        return NDArray(tensor, context)

    def result(self, tensor: torch.Tensor, context: Context) -> Any:
        """A fresh `tensor` for the user to keep, as an array of the model's own library."""
        return NDArray(tensor.contiguous(), context)


class DeviceExecutor(ABC):
    """The model on one device, at one shape.

    The properties carry MXNet's names, for scripts that reach into `_exec_group.execs`.
    """

    def __init__(
        self, engine: Engine, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str]
    ) -> None:
        self.engine = engine
        self.replica = replica
        self.plan = plan
        self.grad_req = {name: req for name, req in grad_req.items() if req != "null"}
        self.inputs = {
            name: self._zeros(shape, plan.dtypes.get(name, torch.float32))
            for name, shape in plan.inputs.items()
        }
        self._fed = {name: t for name, t in self.inputs.items() if name not in plan.carried}
        for name in plan.carried:
            self.inputs[name] = replica.carried.setdefault(
                (name, plan.inputs[name]), self.inputs[name]
            )
        self.arguments = {**replica.params, **self.inputs}
        self.gradients = {
            name: self._zeros(plan.inputs[name]) if name in plan.inputs else replica.grads[name]
            for name in self.grad_req
        }
        self.results: Sequence[torch.Tensor] = ()
        """The outputs of the last forward pass, in float32, valid until the next."""
        self.term: LossTerm | None = None
        """The loss, where it is not among the outputs."""

    def start_step(
        self, shard: Mapping[str, torch.Tensor]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each input with the tensor of `shard` to fill it from. An absent label reads as zeros."""
        if self.replica.throttle is not None:
            self.replica.throttle.start_step()
        pairs = []
        for name, buffer in self._fed.items():
            if name in shard:
                pairs.append((buffer, shard[name]))
            else:
                buffer.zero_()
        return pairs

    @abstractmethod
    def forward(self, is_train: bool = False) -> None:
        """Compute `results` from the loaded inputs."""

    @abstractmethod
    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        """Write or add to `gradients`, and move the auxiliary states."""

    @property
    @abstractmethod
    def execution_mode(self) -> ExecutionMode:
        """That of the last pass; or before any, the one planned for the first in training."""

    @property
    def is_graphed(self) -> bool:
        """Whether the last forward pass was a CUDA graph, whose `results` never move."""
        return False

    def side_graph(self, key: Hashable, make: Callable[[Capture], T]) -> T | None:
        """What `make` gave for `key`, which is kept for as long as the graphs of the last pass.

        It is for work on `inputs` and `results` that a step `is_graphed` would otherwise launch
        kernel by kernel. Work that is rare is not worth it, so the first call gives None.
        """
        raise NotImplementedError

    def skip_backward(self) -> None:
        """Leave the gradients of a step without rows."""
        for name, req in self.grad_req.items():
            if req == "write":
                self.gradients[name].zero_()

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
        return self._live(self.arguments, self.engine.arg_names)

    @property
    def grad_dict(self) -> dict[str, Any]:
        self.replica.has_gradients = True
        return self._live(self.gradients, self.engine.arg_names)

    @property
    def aux_dict(self) -> dict[str, Any]:
        return self._live(self.replica.aux, self.engine.aux_names)

    @property
    def output_dict(self) -> dict[str, Any]:
        return dict(zip(self.engine.output_names, self.outputs, strict=False))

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

    def _live(self, tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> dict[str, Any]:
        self.engine.wait()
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
