"""A Flax model, computing on the replicas' torch buffers."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ... import _cuda
from ..._cuda import JAX_PREALLOCATES
from ...context import Context
from ...errors import CallOrderError, DeviceError, ModtrainWarning
from ...ndarray.interop import as_tensor
from ...ndarray.jax_views import JaxView, flat_range
from ...symbol.outline import Shape
from ..base import DeviceExecutor, ExecutionMode, needs_out_grads
from ..losses import LossSpec
from ..network import LossProbe, NetworkEngine, ShapeProbe, TensorSpecs, named_outputs
from ..replica import Replica
from ..shape_plan import ShapePlan
from .max_pool_grad import with_fast_max_pool_grad
from .model import Arrays, FlaxModel, LayerTrace
from .step_functions import (
    StepFunctions,
    StepInputs,
    StepOutputs,
    StepSignature,
    loss_function,
    widened,
)

Tensors = Mapping[str, torch.Tensor]


class JaxEngine(NetworkEngine):
    name = "jax"
    usual_class_axis = -1

    def __init__(
        self, model: Any, loss: LossSpec | None, compile: bool | str, precision: str
    ) -> None:
        super().__init__(model, loss)
        # Without `jit` JAX compiles each operator by itself, so "auto" has nothing to weigh up.
        self.compile = bool(compile)
        self.scales_loss = precision == "float16"
        self.criterion = loss_function(loss) if loss else None
        self.launched: list[Callable[[], None]] = []
        """For each pass that JAX may still be running, what takes in its results."""
        self._dtype = None if precision == "float32" else jnp.dtype(precision)
        self.flax = _adapter(model)(model, self._dtype)
        self._functions: WeakValueDictionary[Any, StepFunctions] = WeakValueDictionary()

    def device(self, context: Context) -> torch.device:
        device = super().device(context)
        _jax_device(context)
        _warn_of_preallocation(context)
        return device

    def bind(
        self, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        return JaxExecutor(self, replica, plan, grad_req)

    def step_functions(self, executor: JaxExecutor) -> StepFunctions:
        """Shared by the executors of one shape, and freed, executables and all, with the last."""
        params, aux = executor.replica.params.slices, executor.replica.aux.slices
        wanted = executor.grad_req
        wishes = (executor.plan.inputs, wanted, params, aux)
        on_cpu = executor.replica.device.type == "cpu"
        key = (self.flax.revision, on_cpu, *(tuple(each.items()) for each in wishes))
        if (functions := self._functions.get(key)) is None:
            criterion = None if executor.term is None else self.criterion
            names = self.data_names, self.label_names
            signature = StepSignature(*names, len(self.output_names), criterion, self.scales_loss)
            jit = (lambda f: jax.jit(with_fast_max_pool_grad(f))) if on_cpu else jax.jit
            transform = jit if self.compile else lambda f: f
            functions = StepFunctions(self.flax, signature, params, aux, wanted, transform)
            self._functions[key] = functions
        return functions

    def param_tree(self, arrays: Arrays) -> Any:
        """With `param_arrays`, what Optax needs of a model. Any that `arrays` lacks are zeros."""
        specs = self.flax.params.specs.items()
        zeros = {name: jnp.zeros(spec.shape) for name, spec in specs if name not in arrays}
        return self.flax.optax_tree({**zeros, **arrays})

    def param_arrays(self, tree: Any) -> Arrays:
        return self.flax.params.named(tree)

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

    def _probe_model(self, data: TensorSpecs) -> ShapeProbe:
        flax, trace, outputs = self.flax, LayerTrace(), {}
        if not flax.is_started:
            flax.start(_structs(data), self.compile)

        def run(params: Arrays, aux: Arrays, key: jax.Array, inputs: Sequence[Any]) -> None:
            returned, _ = flax.apply(params, aux, key, inputs, training=False, trace=trace)
            outputs.update({name: out.shape or (1,) for name, out in named_outputs(returned)})

        self._probe(run, data)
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
        return ShapeProbe(outputs, flax.layers(trace))

    def _probe_loss(self, data: TensorSpecs, labels: TensorSpecs) -> LossProbe:
        shapes = []

        def run(params: Arrays, aux: Arrays, key: jax.Array, inputs: Sequence[Any]) -> None:
            assert self.criterion is not None
            returned, _ = self.flax.apply(params, aux, key, inputs[: len(data)], training=True)
            value = self.criterion(widened(returned), *inputs[len(data) :])
            shapes.append(value.shape if isinstance(value, jax.Array) else None)

        self._probe(run, data + labels)
        return LossProbe(shapes[0])

    def _probe(self, function: Callable[..., None], inputs: TensorSpecs) -> None:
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


def _structs(specs: TensorSpecs) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(shape, str(_narrowed(dtype)).removeprefix("torch."))
        for shape, dtype in specs
    ]


def _as_numpy(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_plain(value: Any) -> bool:
    return jax.tree_util.all_leaves([value]) and not isinstance(value, Mapping)


class JaxExecutor(DeviceExecutor):
    """A pass is only launched here, so that devices work at once. `engine.wait` takes it in."""

    engine: JaxEngine

    def __init__(
        self, engine: JaxEngine, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str]
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self.term = engine.loss_term(plan, self.inputs)
        self._device = _jax_device(replica.context)
        self._seed = torch.zeros(2, dtype=torch.int32, device=replica.device)
        view = partial(JaxView, device=self._device)
        self._views = StepInputs(
            view(replica.params.flat),
            view(replica.aux.flat),
            {name: view(tensor) for name, tensor in self.inputs.items()},
            view(self._seed),
            view(replica.loss_scale),
        )
        self._trained: StepOutputs | None = None
        self._fetch_functions()

    def forward(self, is_train: bool = False) -> None:
        if self._revision != self.engine.flax.revision:
            self._fetch_functions()
        if is_train or self.engine.flax.draws_in_inference:
            self._seed.random_()
        self._trained = None

        def take(result: StepOutputs) -> None:
            self.results, self._trained = result.outputs, result if is_train else None
            if self.term is not None:
                self.term.value = result.loss

        self._launch(self._functions.train if is_train else self._functions.infer, take)

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        if self.term is None and not out_grads:
            raise needs_out_grads(self.engine)
        if self._trained is None:
            self.engine.wait()
        if (trained := self._trained) is None:
            raise CallOrderError("call forward(batch, is_train=True) before backward()")

        def take(result: StepOutputs) -> None:
            self._store(result.gradients)
            if trained.aux is not None:
                self.replica.aux.flat.copy_(trained.aux)

        if self.term is None and self._targets:
            heads = [JaxView(grad.float().contiguous(), self._device)() for grad in out_grads or ()]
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

    def _fetch_functions(self) -> None:
        self._functions = functions = self.engine.step_functions(self)
        self._revision, grads = self.engine.flax.revision, self.replica.grads.flat
        self._targets = [(req, flat_range(grads, slices)) for req, slices in functions.groups]
        self._targets += [(self.grad_req[name], self.gradients[name]) for name in functions.inputs]

    def _launch(
        self,
        function: Callable[..., StepOutputs],
        take: Callable[[StepOutputs], None],
        *others: Any,
    ) -> None:
        params, aux, inputs, seed, scale = self._views
        arrays = {name: view() for name, view in inputs.items()}
        result = function(StepInputs(params(), aux(), arrays, seed(), scale()), *others)
        self.engine.launched.append(lambda: take(jax.tree.map(_cuda.from_dlpack, result)))

    def _store(self, gradients: Sequence[torch.Tensor]) -> None:
        share = 1 if self.term is None else self.term.share
        for (req, target), gradient in zip(self._targets, gradients, strict=True):
            if req == "write":
                torch.mul(gradient, share, out=target)
            else:
                target.add_(gradient * share)

    def _zeros(self, shape: Shape, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return super()._zeros(shape, _narrowed(dtype))


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    """The type in which JAX computes on `dtype`."""
    is_narrowed = dtype is torch.int64 and not jax.config.values["jax_enable_x64"]
    return torch.int32 if is_narrowed else dtype


def reserve(contexts: Sequence[Context]) -> None:
    """Set JAX up for these, if its backend has yet to start. The user's own settings stand."""
    count = 1 + max((c.device_id for c in contexts if c.device_type != "gpu"), default=0)
    if count == 1:
        return
    has_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not has_flag and jax.config.values["jax_num_cpu_devices"] < 0:
        with suppress(RuntimeError):  # It has started, as building an NNX model makes it.
            jax.config.update("jax_num_cpu_devices", count)
    if (found := len(jax.local_devices(backend="cpu"))) < count:
        warnings.warn(
            f"JAX has {found} CPU device(s), so some of {list(contexts)} share one and take turns; "
            f"the results are the same. Set JAX_NUM_CPU_DEVICES={count}, or call jax.config.update("
            f"'jax_num_cpu_devices', {count}) before the first array or NNX model is made.",
            ModtrainWarning,
            stacklevel=4,
        )


def _warn_of_preallocation(context: Context) -> None:
    """Importing modtrain turns that off, which is too late if JAX had started by then."""
    stats = (context.device_type == "gpu" and _jax_device(context).memory_stats()) or {}
    is_taken = stats.get("pool_bytes", 0) >= 0.99 * stats.get("bytes_limit", math.inf)
    if is_taken and os.environ.get(JAX_PREALLOCATES) == "false":
        warnings.warn(
            f"JAX has taken {stats['pool_bytes'] / 1e9:.1f} GB of {context} at once, and the "
            "module's own buffers and DALI's may not fit beside that. Import modtrain before the "
            f"first JAX array or NNX model is made, or set {JAX_PREALLOCATES}=false.",
            ModtrainWarning,
            stacklevel=2,
        )


def _jax_device(context: Context) -> Any:
    if context.device_type != "gpu":
        devices = jax.local_devices(backend="cpu")
        return devices[context.device_id % len(devices)]
    with suppress(RuntimeError):
        for device in jax.local_devices(backend="gpu"):
            if device.local_hardware_id == context.device_id:
                return device
    raise DeviceError(
        f"JAX does not see {context}, only {jax.local_devices()}. Install a CUDA build of JAX, as "
        "in pip install 'jax[cuda13]', and check CUDA_VISIBLE_DEVICES; or use cpu() contexts."
    )
