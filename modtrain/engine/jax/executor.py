"""A Flax model on one device, at one shape."""

from __future__ import annotations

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
from ..base import ExecutionMode, needs_out_grads
from ..network_executor import NetworkExecutor, unwrapped
from ..replica import FlatReplica
from ..shape_plan import ShapePlan
from .devices import jax_device
from .step_functions import PackedTree, StepFunctions, StepInputs, StepOutputs


class JaxExecutor(NetworkExecutor):
    """A pass is only launched here, so that devices work at once. `engine.wait` takes it in."""

    engine: Any
    replica: FlatReplica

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

    def forward(self, is_train: bool = False) -> None:
        self._start_pass(is_train)

        def take(result: StepOutputs) -> None:
            assert result.results is not None
            returned, term = result.results.unpacked()
            self._take_results(returned, term, is_train)
            self._trained = result if is_train else None

        self._launch(self._functions.train if is_train else self._functions.infer, take)

    def start_fused_step(self) -> tuple[StepFunctions, dict[str, Any], jax.Array]:
        """What a `FusedStep` runs, and on which inputs and seed."""
        self._start_pass(True)
        return self._functions, self._input_arrays(), self._views.seed()

    def take_fused_results(self, results: PackedTree) -> None:
        tensors = PackedTree(results.skeleton, list(map(_cuda.from_dlpack, results.arrays)))
        returned, term = tensors.unpacked()
        self._take_results(returned, term, training=True)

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

    def _start_pass(self, is_train: bool) -> None:
        if self._fetched_for != (self.engine.flax.revision, self.computes_loss):
            self._fetch_functions()
        if is_train or self.engine.flax.draws_in_inference:
            self._seed.random_()
        self._trained = None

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
