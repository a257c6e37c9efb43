"""A Flax model, computing on the replicas' torch buffers."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxprs_in_params
from torch import Tensor

from ... import _cuda
from ..._torch_private import backward
from ..._trees import leaves_with_paths, map_arrays
from ...batch.tree import TreeType
from ...context import Context
from ...errors import ModtrainWarning
from ...ndarray.interop import as_tensor
from ...ndarray.jax_views import JaxView, unpack
from ...symbol.outline import Shape
from ..base import DeviceExecutor
from ..calling import Signature
from ..losses import LossSpec, LossTerm
from ..network import DryPass, LossProbe, NetworkEngine, ShapeProbe, Specs
from ..objective import Objective, ShardForm
from ..outputs import named_outputs, with_arrays
from ..replica import Replica, mean_of
from ..shape_plan import ShapePlan
from ..threads import one_thread
from .devices import jax_device, warn_of_preallocation
from .executor import JaxExecutor, narrowed
from .fused_step import FusedStep
from .losses import built_in_loss
from .max_pool_grad import with_fast_max_pool_grad
from .model import MODE_FLAGS, Arrays, FlaxModel, LayerTrace
from .step_functions import BoundModel, PackedTree, StepFunctions, StepSignature, unpack_all

Tensors = Mapping[str, Tensor]


class JaxEngine(NetworkEngine):
    """JAX's arrays never change, so an NNX model is given new ones after each update."""

    name = "jax"

    def __init__(
        self, model: Any, loss: LossSpec | None, compile: bool | str, precision: str
    ) -> None:
        self._dtype = None if precision == "float32" else jnp.dtype(precision)
        self.flax = _adapter(model)(model, self._dtype)
        signature = Signature(partial(type(model).__call__, model), [*MODE_FLAGS, "rngs"])
        super().__init__(model, Objective(signature, loss, built_in_loss, -1))
        # Without `jit` JAX compiles each operator by itself, so "auto" has nothing to weigh up.
        self.compile = bool(compile)
        self.scales_loss = precision == "float16"
        self.launched: list[Callable[[], None]] = []
        """For each pass that JAX may still be running, what takes in its results."""
        self._jit: Any = jax.jit if compile else lambda function: function
        self._functions: WeakValueDictionary[Any, StepFunctions] = WeakValueDictionary()
        self._losses: dict[Any, Callable[..., Any]] = {}
        self._copy_out = jax.jit(self._as_variables)
        self._as_given = jax.jit(
            lambda p, a: (self.flax.params.as_given(p), self.flax.aux.as_given(a))
        )
        self._fused: FusedStep | None = None
        self._calls, self._has_new_weights = 0, False

    def device(self, context: Context) -> torch.device:
        device = super().device(context)
        jax_device(context)
        warn_of_preallocation(context)
        return device

    def make_replicas(
        self,
        contexts: Sequence[Context],
        plan: ShapePlan,
        params: Sequence[str],
        fixed: Collection[str],
    ) -> list[Replica]:
        own, aux = self.own_values()
        halves = {n: own[n].dtype for n in fixed if own[n].dtype in (torch.float16, torch.bfloat16)}
        states = {**plan.states, **{name: tuple(value.shape) for name, value in aux.items()}}
        plan = replace(plan, states=states, dtypes=halves)
        replicas = super().make_replicas(contexts, plan, params, fixed)
        _write(replicas, own | aux)
        self.flax.note_held()
        self.flax.warn_of_eval_layers(fixed)
        return replicas

    def bind(
        self, replica: Any, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        return JaxExecutor(self, replica, plan, grad_req)

    def step_functions(self, executor: JaxExecutor) -> StepFunctions:
        """Shared by the executors of one shape, and freed, executables and all, with the last."""
        params, aux = executor.replica.params.slices, executor.replica.aux.slices
        wanted = executor.grad_req
        wishes = (executor.plan.inputs, wanted, params, aux)
        on_cpu = executor.replica.device.type == "cpu"
        signature = StepSignature(executor.form, executor.computes_loss, self.scales_loss)
        key = (self.flax.revision, on_cpu, signature, *(tuple(each.items()) for each in wishes))
        if (functions := self._functions.get(key)) is None:
            fast = on_cpu and self.compile
            transform = _jit_for_a_cpu if fast else self._jit
            self._functions[key] = functions = StepFunctions(
                self.flax, self.objective, signature, params, aux, wanted, transform
            )
        return functions

    def param_tree(self, arrays: Arrays) -> Any:
        """With `param_arrays`, what Optax needs of a model. Any that `arrays` lacks are zeros."""
        specs = self.flax.params.specs.items()
        zeros = {name: jnp.zeros(spec.shape) for name, spec in specs if name not in arrays}
        return self.flax.optax_tree({**zeros, **arrays})

    def param_arrays(self, tree: Any) -> Arrays:
        return self.flax.params.named(tree)

    @contextmanager
    def in_call(self, training: bool | None = None) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self._calls == 0 and self._has_new_weights:
                self._give_back()

    def stepping(self, training: bool | None = None) -> AbstractContextManager[None]:
        if self.replicas and (edited := self.flax.edited()):
            self.wait()
            _write(self.replicas, _as_tensors(edited))
        return self.measuring()

    def measuring(self) -> AbstractContextManager[None]:
        return one_thread()

    def show_weights(self) -> None:
        if self.flax.holds_variables:
            first = self.replicas[0]
            view = partial(self._view, device=jax_device(first.context))
            params, aux = self._copy_out(
                *([*map(view, a.buffers)] for a in (first.params, first.aux))
            )
            self.flax.hold(params, aux)
            # JAX has to have read the buffers before torch next writes them.
            for array in [*params.values(), *aux.values()][:1]:
                _cuda.from_dlpack(array)
            self._has_new_weights = True

    def wait(self) -> None:
        launched, self.launched = self.launched, []
        for take in launched:
            take()
        if self._fused is not None:
            self._fused.write_back()

    def fused_train_step(self, updater: Any) -> Callable[[Sequence[Any]], None] | None:
        first: Any = self.replicas[0]
        is_plain = self.compile and len(self.replicas) == 1 and self.loss is not None
        if not (is_plain and (updater.is_portable or hasattr(updater.optimizer, "step_within"))):
            return None
        if (fused := self._fused) is None or (fused.replica, fused.updater) != (first, updater):
            self.wait()
            self._fused = FusedStep(first, updater, donated=not self.flax.holds_variables)
        return self._run_fused

    def _run_fused(self, executors: Sequence[Any]) -> None:
        assert self._fused is not None
        self._fused(executors[0])
        if self.flax.holds_variables and (variables := self._fused.variables):
            self.flax.hold(*self._as_given(variables.params, variables.aux))
            self._has_new_weights = True

    @property
    def has_values(self) -> bool:
        return self.flax.holds_variables

    def own_values(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        params, aux = map(_as_tensors, self.flax.held())
        return params, aux

    def assign(self, values: Tensors) -> None:
        params, aux = ({n: values.get(n, t) for n, t in own.items()} for own in self.own_values())
        self._hold(params, aux)

    def untrainable(self) -> list[str]:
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

    def gathered_loss(
        self, returned: Any, labels: Mapping[str, Any], plan: ShapePlan, rows: int, training: bool
    ) -> tuple[LossTerm, Callable[[Any], None]]:
        form, outputs = ShardForm(rows, plan.reshapes_labels), list(named_outputs(returned))
        tensors, skeleton = [output for _, output in outputs], PackedTree.of(returned).skeleton

        def loss(arrays: Sequence[Any], labels: Arrays) -> tuple[Any, PackedTree]:
            term = self.objective.term(with_arrays(skeleton.tree, arrays), labels, form)
            assert term is not None
            return term.value, PackedTree.of(term)

        if (key := (form, training, *(name for name, _ in outputs))) not in self._losses:
            with_grads = jax.grad(loss, has_aux=True, allow_int=True)
            self._losses[key] = self._jit(with_grads if training else loss)
        grads, term = self._losses[key](*map_arrays(self._view, (tensors, dict(labels))))

        def send_back(factor: Any) -> None:
            pairs = [(t, grad) for t, grad in zip(tensors, grads, strict=True) if t.requires_grad]
            backward([t for t, _ in pairs], [_cuda.from_dlpack(g) * factor for _, g in pairs])

        return jax.tree.map(_cuda.from_dlpack, term).unpacked(), send_back

    def dry_pass(
        self, inputs: Mapping[str, Any], form: ShardForm, *, loss: bool, is_trial: bool = False
    ) -> DryPass:
        def run(varied: Arrays, params: Arrays, aux: Arrays, inputs: Arrays) -> Any:
            model = BoundModel(self.flax, {**params, **varied}, aux, jax.random.key(0), False)
            returned, term = self.objective(model, inputs, form, loss)
            return term.value if term else 0.0, PackedTree.of((returned, term))

        first = self.replicas[0]
        params, aux = map_arrays(self._view, (dict(first.params), dict(first.aux)))
        trained = {name: params[name] for name in first.grads} if loss and is_trial else {}
        varied = {name: array for name, array in trained.items() if array.ndim < 2} or trained
        if (key := ("dry", self.flax.revision, form, loss)) not in self._losses:
            self._losses[key] = self._jit(jax.grad(run, has_aux=True))
        found = self._losses[key](varied, params, aux, map_arrays(self._view, dict(inputs)))
        grads, results = jax.tree.map(_cuda.from_dlpack, found)
        vector = torch.cat([g.flatten().double() for g in grads.values()]) if grads else None
        returned, term = results.unpacked()
        return DryPass(returned, term, vector, self.flax.draws_in_inference)

    def loss_reads_side_state(self, inputs: Mapping[str, Any], form: ShardForm) -> bool:
        """An object such as a distribution holds arrays that are not among the outputs."""
        returned = self.dry_pass(inputs, form, loss=False).returned
        others = [leaf for _, leaf in leaves_with_paths(returned) if not isinstance(leaf, Tensor)]
        return any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(others))

    def _start(self, data: Specs) -> None:
        if not self.flax.is_started:
            self.flax.start(
                lambda: self.objective.arguments(_filled(data, jnp.zeros)), self.compile
            )

    def _probe_model(self, data: Specs) -> ShapeProbe:
        flax, trace, outputs = self.flax, LayerTrace(), {}

        def run(params: Arrays, aux: Arrays, key: jax.Array) -> None:
            arguments = self.objective.arguments(_filled(data, jnp.zeros))
            returned, _ = flax.apply(params, aux, key, arguments, training=False, trace=trace)
            outputs.update({name: out.shape or (1,) for name, out in named_outputs(returned)})

        self._start(data)
        self._probe(run)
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

    def _probe_loss(self, inputs: Specs, form: ShardForm) -> LossProbe:
        shapes: list[Shape] = []

        def run(params: Arrays, aux: Arrays, key: jax.Array) -> None:
            given = _filled(inputs, jnp.zeros)
            model = BoundModel(self.flax, params, aux, key, training=True)
            packed = PackedTree.of(self.objective(model, given, form, False)[0])

            def loss(packed: PackedTree, given: Arrays) -> None:
                self.objective.term(packed.unpacked(), given, form)

            try:
                shapes.extend(_shapes_in(jax.make_jaxpr(loss)(packed, given).jaxpr))
            except jax.errors.JAXTypeError:
                if self.compile:
                    raise
                # It branches on values, so nothing rules out that labels as they come broadcast.
                loss(packed, given)
                shapes.extend([(form.rows, form.rows)] * (not form.reshapes_labels))

        self._probe(run)
        return LossProbe(shapes)

    def _probe(self, function: Callable[..., None]) -> None:
        """Call it with the variables and a key: their shapes, or without `jit`, their values."""
        variables = *self.flax.held(), jax.random.key(0)
        if self.compile:
            jax.eval_shape(function, *variables)
        else:
            function(*jax.tree.map(jnp.asarray, variables))

    def _view(self, tensor: Tensor, device: Any = None) -> jax.Array:
        own = tensor.detach().to(narrowed(tensor.dtype)).contiguous()
        return JaxView(own, device or jax_device(self.replicas[0].context))()

    def _as_variables(self, params: Sequence[Any], aux: Sequence[Any]) -> tuple[Arrays, Arrays]:
        """Copies of the arrays in these buffers, in the model's own shapes and types."""
        first: Any = self.replicas[0]
        own = self.flax.params.as_given(unpack_all(params, first.params.slices))
        states = self.flax.aux.as_given(unpack(aux[0], first.aux.slices))
        return jax.tree.map(jnp.copy, (own, states))

    def _give_back(self) -> None:
        """Leave the model with the mean of the devices' statistics, and on JAX's default device."""
        with self.stepping():
            self.wait()
            params = self.replicas[0].params.on_host()
            self._hold(params, mean_of([replica.aux.on_host() for replica in self.replicas]))
        self._has_new_weights = False

    def _hold(self, params: Tensors, aux: Tensors) -> None:
        flax = self.flax
        own = flax.params.as_given(_as_numpy(params)), flax.aux.as_given(_as_numpy(aux))
        flax.hold(*jax.device_put(own))


def _jit_for_a_cpu(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.jit(with_fast_max_pool_grad(function), **options)


def _adapter(model: Any) -> type[FlaxModel]:
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        from .nnx import NNXModel

        return NNXModel
    from .linen import LinenModel

    return LinenModel


def _filled(specs: Specs, fill: Callable[..., Any]) -> dict[str, Any]:
    def array(shape: Shape, dtype: torch.dtype) -> Any:
        dtype = torch.float32 if dtype is torch.float64 else narrowed(dtype)
        return fill(shape, str(dtype).removeprefix("torch."))

    return {n: s.example(array) if isinstance(s, TreeType) else array(*s) for n, s in specs}


def _shapes_in(jaxpr: Any) -> Iterator[Shape]:
    for equation in jaxpr.eqns:
        yield from (getattr(result.aval, "shape", ()) for result in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _shapes_in(inner)


def _write(replicas: Sequence[Replica], values: Tensors) -> None:
    for replica in replicas:
        held = replica.params | replica.aux
        for name, value in values.items():
            held[name].copy_(_cuda.to_device(value, replica.device))


def _as_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.atleast_1d(as_tensor(jnp.asarray(leaf))) for name, leaf in arrays.items()}


def _as_numpy(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.to("cpu", torch.float32).numpy() for name, tensor in tensors.items()}


def _is_plain(value: Any) -> bool:
    return jax.tree_util.all_leaves([value]) and not isinstance(value, Mapping)
