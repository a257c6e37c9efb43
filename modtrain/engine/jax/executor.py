"""A Flax model on one device, at one shape."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import torch
from torch import Tensor

from ... import _cuda
from ..._trees import map_arrays
from ...errors import CallOrderError
from ...ndarray.jax_views import JaxView, flat_range
from ...symbol.outline import Shape
from ...symbol.rows import RowAxis
from ..base import ExecutionMode, needs_out_grads
from ..losses import LossTerm
from ..network_executor import NetworkExecutor, unwrapped
from ..outputs import named_outputs, with_arrays
from ..replica import FlatReplica
from ..shape_plan import ShapePlan
from .devices import jax_device
from .step_functions import PackedTree, StepFunctions, StepInputs, StepOutputs


class _Place:
    """Stands for the array at this position."""

    shape = ()

    def __init__(self, at: int) -> None:
        self.at = at


class _Result:
    """An attribute that a fused step sets only when it is read, as that waits for JAX."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, executor: JaxExecutor, owner: type) -> Any:
        executor._read_results()
        return vars(executor)[self._name]

    def __set__(self, executor: JaxExecutor, value: Any) -> None:
        vars(executor)[self._name], executor._unread = value, None


class JaxExecutor(NetworkExecutor):
    """A pass is only launched here, so that devices work at once. `engine.wait` takes it in."""

    engine: Any
    replica: FlatReplica
    results: Any = _Result()
    returned: Any = _Result()
    term: Any = _Result()

    def __init__(
        self, engine: Any, replica: FlatReplica, plan: ShapePlan, grad_req: Mapping[str, str]
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self._device = jax_device(replica.context)
        self._seed = torch.zeros(2, dtype=torch.int32, device=replica.device)
        view = partial(JaxView, device=self._device)
        self._views = StepInputs(
            list(map(view, replica.params.buffers)),
            view(replica.aux.flat),
            {name: view(tensor) for name, tensor in self.inputs.items()},
            view(self._seed),
            view(replica.loss_scale),
        )
        self._trained: StepOutputs | None = None
        self._fetched_for: Any = None
        self._unread: PackedTree | None = None
        self._places: tuple[Any, Any] = None, None
        self._in_flight: deque[PackedTree] = deque(maxlen=_cuda.Throttle.STEPS_AHEAD + 1)

    def forward(self, is_train: bool = False) -> None:
        self._start_pass(is_train)

        def take(result: StepOutputs) -> None:
            assert result.results is not None
            returned, term = result.results.unpacked()
            self._take_results(returned, term, is_train)
            self._trained = result if is_train else None

        self._launch(self._functions.train if is_train else self._functions.infer, take)

    def start_fused_step(self) -> tuple[StepFunctions, dict[str, Any], Any]:
        """What a `FusedStep` runs, and on which inputs and seed."""
        self._start_pass(True)
        if self._seed.is_cuda:
            return self._functions, self._input_arrays(), self._views.seed()
        # Copies, as the next batch is loaded while JAX still reads this one.
        inputs = {
            name: self._copy(own) if type(own) is Tensor else map_arrays(self._copy, own.value)
            for name, own in self.inputs.items()
        }
        return self._functions, inputs, self._copy(self._seed)

    def take_fused_results(self, results: PackedTree) -> None:
        # This keeps the host within a few steps of JAX.
        self._in_flight.append(results)
        if len(self._in_flight) > _cuda.Throttle.STEPS_AHEAD and not self._seed.is_cuda:
            self._in_flight.popleft().arrays[0].block_until_ready()
        self._unread = results
        if results.skeleton is not self._places[0]:
            self._read_results()
            self._places = results.skeleton, self._find_places(results)
        elif self._places[1] is None:
            self._read_results()

    @property
    def unfinished(self) -> tuple[dict[str, Any], LossTerm] | None:
        if self._unread is None:
            return None
        arrays, (outputs, loss, weight) = self._unread.arrays, self._places[1]
        term = LossTerm(
            arrays[loss], arrays[weight.at] if isinstance(weight, _Place) else weight, {}
        )
        return {name: arrays[at] for name, at in outputs.items()}, term

    def check_backward(self, has_out_grads: bool) -> None:
        if not (self.has_labels or has_out_grads):
            raise needs_out_grads(self.engine)

    def backward(self, out_grads: Sequence[Tensor] | None = None) -> None:
        self.check_backward(bool(out_grads))
        self.backward_through(out_grads or ())

    def backward_through(self, grads: Sequence[Tensor | None]) -> None:
        if self._trained is None:
            self.engine.wait()
        if (trained := self._trained) is None:
            raise CallOrderError("call forward(batch, is_train=True) before backward()")

        def take(result: StepOutputs) -> None:
            self._store(result.gradients)
            if trained.aux is not None:
                self.replica.aux.flat.copy_(trained.aux)
            for name, values in (trained.written or {}).items():
                self.replica.params[name].copy_(values)

        if self.term is None and self._targets:
            heads = map_arrays(lambda grad: self._view(grad.float()), list(grads))
            self._launch(self._functions.pull_back, take, heads)
        else:
            take(trained)

    def free_activations(self) -> None:
        self._trained = None

    def release(self) -> None:
        super().release()
        self.free_activations()

    @property
    def outputs(self) -> list[Any]:
        self.engine.wait()
        return super().outputs

    @property
    def execution_mode(self) -> ExecutionMode:
        if self.engine.compile:
            return ExecutionMode("jit")
        return ExecutionMode("eager", "the module has compile=False")

    def _read_results(self) -> None:
        if (unread := self._unread) is not None:
            self._unread = None
            tensors = PackedTree(unread.skeleton, list(map(_cuda.from_dlpack, unread.arrays)))
            returned, term = tensors.unpacked()
            self._take_results(returned, term, training=True)

    def _find_places(self, results: PackedTree) -> Any:
        """Where the outputs, the loss and its weight lie among such results, if those can wait."""
        places = map(_Place, range(len(results.arrays)))
        returned, term = with_arrays(results.skeleton.tree, places)
        outputs = {name: place.at for name, place in named_outputs(returned)}
        has_rows_first = all(axis == RowAxis(0) for axis in self.output_axes)
        is_plain = (
            list(outputs) == list(self.output_names) and has_rows_first and not self.plan.trees
        )
        if self._seed.is_cuda or not is_plain or term.weight is None or term.parts:
            return None
        return outputs, term.value.at, term.weight

    def _copy(self, tensor: Tensor) -> Any:
        return (
            self._view(tensor.clone()) if tensor.dtype is torch.bfloat16 else tensor.numpy().copy()
        )

    def _start_pass(self, is_train: bool) -> None:
        if self._fetched_for != (self.engine.flax.revision, self.computes_loss):
            self._fetch_functions()
        if is_train or self.engine.flax.draws_in_inference:
            self._seed.random_()
        self._trained = self._unread = None

    def _fetch_functions(self) -> None:
        self._functions = functions = self.engine.step_functions(self)
        self._fetched_for = self.engine.flax.revision, self.computes_loss
        groups = functions.groups
        self._targets = [(req, flat_range(self.replica.grads.flat, at)) for req, at in groups]
        self._targets += [
            (self.grad_req[name], self.input_grads[name]) for name in functions.inputs
        ]

    def _launch(
        self,
        function: Callable[..., StepOutputs],
        take: Callable[[StepOutputs], None],
        *others: Any,
    ) -> None:
        params, aux, _, seed, scale = self._views
        given = StepInputs(
            [view() for view in params], aux(), self._input_arrays(), seed(), scale()
        )
        result = function(given, *others)
        self.engine.launched.append(lambda: take(jax.tree.map(_cuda.from_dlpack, result)))

    def _input_arrays(self) -> dict[str, Any]:
        arrays = {name: view() for name, view in self._views.inputs.items()}
        if trees := self.plan.trees:
            arrays |= map_arrays(self._view, unwrapped({n: self.inputs[n] for n in trees}))
        return arrays

    def _view(self, tensor: Tensor) -> jax.Array:
        return JaxView(tensor.contiguous(), self._device)()

    def _store(self, gradients: Sequence[Tensor]) -> None:
        share = 1 if self.term is None else self.loss_share
        for (req, target), gradient in zip(self._targets, gradients, strict=True):
            if req == "write":
                torch.mul(gradient, share, out=target)
            else:
                target.add_(gradient * share)

    def _dtype_for(self, given: torch.dtype) -> torch.dtype:
        return narrowed(super()._dtype_for(given))

    def _zeros(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return super()._zeros(shape, narrowed(dtype))


def narrowed(dtype: torch.dtype) -> torch.dtype:
    """The type in which JAX computes on `dtype`."""
    is_narrowed = dtype is torch.int64 and not jax.config.values["jax_enable_x64"]
    return torch.int32 if is_narrowed else dtype
