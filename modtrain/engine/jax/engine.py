"""A Flax model, computing on the replicas' torch buffers."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ...context import Context
from ...errors import ModtrainWarning
from ...ndarray.interop import as_tensor
from ..base import Executor
from ..losses import Loss
from ..network import LossTrial, NetworkEngine, Spec, Trial, named_outputs
from ..plan import Plan
from ..replica import Replica
from .devices import jax_device, warn_of_preallocation
from .executor import JaxExecutor, narrowed
from .losses import loss_function
from .model import FlaxModel, Watch
from .passes import Passes, widened
from .trees import Arrays

Tensors = Mapping[str, torch.Tensor]


class JaxEngine(NetworkEngine):
    name = "jax"
    usual_class_axis = -1

    def __init__(self, model: Any, loss: Loss | None, compile: bool | str, precision: str) -> None:
        super().__init__(model, loss)
        # Without `jit` JAX compiles each operator by itself, so "auto" has nothing to weigh up.
        self.compile = bool(compile)
        self.scales_loss = precision == "float16"
        self.criterion = loss_function(loss) if loss else None
        self.launched: list[Callable[[], None]] = []
        """For each pass that JAX may still be running, what takes in its results."""
        self._dtype = None if precision == "float32" else jnp.dtype(precision)
        self.flax = _adapter(model)(model, self._dtype)
        self._passes: WeakValueDictionary[Any, Passes] = WeakValueDictionary()

    def device(self, context: Context) -> torch.device:
        device = super().device(context)
        jax_device(context)
        warn_of_preallocation(context)
        return device

    def bind(
        self, replica: Replica, plan: Plan, grad_req: Mapping[str, str], *, usual: bool
    ) -> Executor:
        return JaxExecutor(self, replica, plan, grad_req)

    def passes(self, executor: JaxExecutor) -> Passes:
        """Shared by the executors of one shape, and freed, executables and all, with the last."""
        params, aux = executor.replica.params.slices, executor.replica.aux.slices
        wishes = (executor.plan.inputs, executor.grad_req, params, aux)
        on_cpu = executor.replica.device.type == "cpu"
        key = (self.flax.revision, on_cpu, *(tuple(each.items()) for each in wishes))
        if (passes := self._passes.get(key)) is None:
            has_loss = executor.term is not None
            passes = Passes(self, params, aux, executor.grad_req, has_loss, on_cpu)
            self._passes[key] = passes
        return passes

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Torch keeps to one thread: its others would spin after each kernel, on XLA's cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def wait(self) -> None:
        launched, self.launched = self.launched, []
        for take in launched:
            take()

    def own_values(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        params, aux = (
            {name: torch.atleast_1d(as_tensor(jnp.asarray(leaf))) for name, leaf in kind.items()}
            for kind in self.flax.held()
        )
        return params, aux

    def publish(self, params: Tensors, aux: Tensors) -> None:
        self.flax.hold(_as_numpy(params), _as_numpy(aux))

    def edited(self) -> list[str]:
        return self.flax.edited()

    def frozen(self) -> list[str]:
        specs = self.flax.params.specs.items()
        return [name for name, spec in specs if not jnp.issubdtype(spec.dtype, jnp.floating)]

    def variables(self, params: Tensors, aux: Tensors) -> Any:
        return self.flax.variables(_as_numpy(params), _as_numpy(aux))

    def flattened(self, given: Mapping[Any, Any]) -> Mapping[str, Any]:
        is_flat = all(isinstance(key, str) and _is_plain(value) for key, value in given.items())
        if is_flat:
            return given
        # Flax's files give bfloat16 as NumPy arrays of a type that torch cannot read.
        leaves = self.flax.flattened(given).items()
        return {n: jnp.asarray(a) if isinstance(a, np.ndarray) else a for n, a in leaves}

    def _try_model(self, data: tuple[Spec, ...]) -> Trial:
        flax, watch, outputs = self.flax, Watch(), {}
        if not flax.is_started:
            flax.start(_structs(data), self.compile)

        def run(params: Arrays, aux: Arrays, key: jax.Array, inputs: Sequence[Any]) -> None:
            returned, _ = flax.apply(params, aux, key, inputs, training=False, watch=watch)
            outputs.update({name: out.shape or (1,) for name, out in named_outputs(returned)})

        self._on_trial(run, data)
        if not outputs:
            raise TypeError("the model returned no array")
        if self._dtype is not None and not flax.is_lowered:
            flax.is_lowered = True  # Once is enough.
            warnings.warn(
                f"precision='{self._dtype}' has no effect: it sets the dtype of layers that have "
                "dtype=None, and this model has none",
                ModtrainWarning,
                stacklevel=2,
            )
        return Trial(outputs, flax.layers(watch))

    def _try_loss(self, data: tuple[Spec, ...], labels: tuple[Spec, ...]) -> LossTrial:
        shapes = []

        def run(params: Arrays, aux: Arrays, key: jax.Array, inputs: Sequence[Any]) -> None:
            assert self.criterion is not None
            returned, _ = self.flax.apply(params, aux, key, inputs[: len(data)], training=True)
            value = self.criterion(widened(returned), *inputs[len(data) :])
            shapes.append(value.shape if isinstance(value, jax.Array) else None)

        self._on_trial(run, data + labels)
        return LossTrial(shapes[0])

    def _on_trial(self, function: Callable[..., None], inputs: Sequence[Spec]) -> None:
        """Call it with the variables, a key and the inputs: shapes, or without `jit`, zeros."""
        params, aux = self.flax.held()
        if self.compile:
            jax.eval_shape(function, params, aux, jax.random.key(0), _structs(inputs))
        else:
            zeros = [jnp.zeros(spec.shape, spec.dtype) for spec in _structs(inputs)]
            function(*jax.tree.map(jnp.asarray, (params, aux)), jax.random.key(0), zeros)


def _adapter(model: Any) -> type[FlaxModel]:
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        from .nnx import NNXModel

        return NNXModel
    from .linen import LinenModel

    return LinenModel


def _structs(specs: Sequence[Spec]) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(shape, str(narrowed(dtype)).removeprefix("torch."))
        for shape, dtype in specs
    ]


def _as_numpy(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_plain(value: Any) -> bool:
    return jax.tree_util.all_leaves([value]) and not isinstance(value, Mapping)
