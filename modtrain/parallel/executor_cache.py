"""Which executor runs a shard: one for each device and shape, all on that device's arrays."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..batch.normalise import InputSpec
from ..context import Context
from ..engine.base import DeviceExecutor, Engine
from ..engine.replica import FlatReplica, Replica
from ..engine.shape_plan import ShapePlan
from ..errors import ParameterError, ShapeError, UnsupportedError
from ..symbol.outline import Shape
from .scatter_gather import BatchSplit, Signature

SHAPES_PER_DEVICE = 8
"""How many bound shapes a device keeps. The least recently used goes first."""

Shapes = Mapping[str, Shape]


class ExecutorCache:
    """Binds `engine`'s model at the `usual` shapes of each device, and at others as they come.

    With `replicas`, it binds onto those arrays and not new ones.
    """

    def __init__(
        self,
        engine: Engine,
        contexts: Sequence[Context],
        workload: tuple[float, ...],
        inputs: InputSpec,
        usual: Sequence[Shapes],
        param_names: Sequence[str],
        fixed_param_names: Collection[str],
        grad_req: Mapping[str, str],
        replicas: Sequence[Replica] | None,
        state_names: Sequence[str] = (),
    ) -> None:
        self._engine = engine
        self._contexts, self._workload, self._inputs = contexts, workload, inputs
        self._state_names = tuple(state_names)
        self.usual = usual
        self._grad_req = grad_req
        self._input_names = [name for name in engine.arg_names if name not in param_names]
        self._cache: list[OrderedDict[Any, DeviceExecutor]] = [OrderedDict() for _ in contexts]
        self._latest: BatchSplit | None = None

        for context in contexts:
            engine.device(context)
        plan = self._plan(usual[0], contexts[0])
        if replicas is None:
            replicas = engine.make_replicas(contexts, plan, param_names, fixed_param_names)
        self.replicas = replicas
        for name, param in (
            replicas[0].params.items() if isinstance(replicas[0], FlatReplica) else ()
        ):
            if param.dtype is not torch.float32 and grad_req.get(name, "null") != "null":
                raise UnsupportedError(f"'{name}' is {param.dtype}, and only float32 is trained")

    def split(self, signature: Signature) -> BatchSplit:
        """Where batches of this signature run. One like the last needs no checks."""
        if self._latest is None or signature != self._latest.signature:
            workload = self._workload
            if self._engine.runs_unsplit:
                workload = (1, *[0] * (len(workload) - 1))
            split = BatchSplit(signature, self._inputs, self._contexts, workload, self.executor)
            self._latest = split
        return self._latest

    def forget_split(self) -> None:
        self._latest = None

    def executor(self, device: int, shapes: Shapes) -> DeviceExecutor:
        """The executor for inputs of these shapes on the device at position `device`."""
        self._latest = None  # Its executors may no longer be the most recently used.
        cache, key = self._cache[device], tuple(shapes.items())
        if (executor := cache.get(key)) is not None:
            cache.move_to_end(key)
            return executor

        replica = self.replicas[device]
        shapes = {name: tuple(shape) for name, shape in shapes.items()}
        plan = self._plan(shapes, replica.context)
        self._check_states(plan, shapes, replica)
        # With and without labels, or with labels as (N,) and as (N, 1), are one executor.
        executor = next((known for known in cache.values() if known.plan == plan), None)
        if executor is None:
            usual = all(shapes[name] == self.usual[device][name] for name in self._inputs.data)
            with torch.inference_mode(False):  # Its buffers outlive the caller's mode.
                executor = self._engine.bind(replica, plan, self._grad_req, usual=usual)
        cache[key] = executor
        if len(cache) > SHAPES_PER_DEVICE:
            cache.popitem(last=False)
        return executor

    def release(self) -> None:
        for cache in self._cache:
            for executor in cache.values():
                executor.release()

    def state_dict(self) -> list[list[tuple[Any, Any]]]:
        """The shapes that each device has bound, the latest last, with their executors' states."""
        return [[(key, each.state_dict()) for key, each in cache.items()] for cache in self._cache]

    def _plan(self, shapes: Shapes, context: Context) -> ShapePlan:
        try:
            plan = self._engine.plan(shapes, self.usual[0], self._inputs, self._input_names)
        except ShapeError as error:
            raise ShapeError(f"{self._misfit(shapes, context)}: {error}") from error.__cause__
        if not self._state_names:
            return plan
        obstacle = f"the state '{self._state_names[0]}' has a row for each of the batch's"
        rows = plan.rows._replace(obstacle=obstacle, fixed_size=True)
        return replace(plan, rows=rows, carried=self._state_names)

    def _check_states(self, plan: ShapePlan, shapes: Shapes, replica: Replica) -> None:
        held = {**replica.params, **replica.aux}
        for name, shape in plan.states.items():
            if name not in held:
                raise ParameterError(f"'{name}' is not a parameter of the shared module")
            if held[name].shape != shape:
                raise ShapeError(
                    f"{self._misfit(shapes, replica.context)}: '{name}' would need the shape "
                    f"{shape}, but has {tuple(held[name].shape)}"
                )

    def _misfit(self, shapes: Shapes, context: Context) -> str:
        usual = self.usual[0]
        found = " and ".join(
            f"input '{name}' on {context} has shape {shape}"
            + (f" (bound as {usual[name]})" if usual.get(name, shape) != shape else "")
            for name, shape in shapes.items()
        )
        return f"{found}, which the model cannot take"
