"""A symbol on real MXNet executors.

The replica's flat buffers are shared with MXNet through DLPack, and training works on them
directly. Inference has an executor with copies: on the CPU, it repacks weights in place into
oneDNN's layouts.

On a GPU, MXNet's streams know nothing of torch's, so the host waits at each change of hands.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .. import _cuda
from .._optional import import_mxnet, is_mxnet
from ..context import Context
from ..errors import DeviceError, UnsupportedError
from ..ndarray.interop import mxnet_view, to_mxnet
from ..operator.bridge import share_with_mxnet
from ..random import pass_seed_to_mxnet
from .base import DeviceExecutor, ExecutionMode, needs_out_grads
from .replica import Replica
from .shape_plan import ShapePlan
from .symbolic import SymbolEngine
from .threads import one_thread

Arrays = dict[str, Any]
Pairs = dict[str, tuple[Any, Any]]


class Binding(NamedTuple):
    """An executor of MXNet's, with the pairs of our array and its own where those are two."""

    native: Any
    arguments: Pairs
    aux: Pairs
    gradients: Pairs


class MXNetEngine(SymbolEngine):
    name = "mxnet"

    def __init__(self, model: Any, precision: str) -> None:
        if precision != "float32":
            raise UnsupportedError(
                f"precision={precision!r} needs engine='torch'. On MXNet, put Cast operators in "
                "the symbol instead."
            )
        # Or MXNet keeps a kernel for every shape that it has ever seen, and logs every bind.
        os.environ.setdefault("MXNET_MKLDNN_CACHE_NUM", "128")
        os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")
        self._mxnet = import_mxnet()
        pass_seed_to_mxnet()
        share_with_mxnet()
        real = is_mxnet(model, "symbol.Symbol")
        super().__init__(model, model if real else self._mxnet.sym.load_json(model.tojson()))
        self._first_bound: WeakKeyDictionary[Replica, Any] = WeakKeyDictionary()
        self._first_trained: WeakKeyDictionary[Replica, Any] = WeakKeyDictionary()
        self._late_copies: list[tuple[Any, Any]] = []

    def join_buckets(self, first: Any, bucket: str) -> None:
        super().join_buckets(first, bucket)
        self._first_bound, self._first_trained = first._first_bound, first._first_trained

    def device(self, context: Context) -> torch.device:
        if context.device_type == "gpu" and not self._mxnet.runtime.Features().is_enabled("CUDA"):
            raise DeviceError(
                f"{context} needs a CUDA build of MXNet, but this one is CPU-only. Install "
                "modtrain's 'cu112' extra (mxnet-cu112) in its place, or use engine='torch' with "
                "a CUDA build of PyTorch."
            )
        return super().device(context)

    def bind(
        self, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        # All shapes on a device share one copy of the weights and one pool of working memory.
        first = self._first_bound.get(replica)
        # With any gradient it fuses nothing, and need not be told so, which it would log.
        last = [name for name in self.arg_names if grad_req.get(name, "null") != "null"][-1:]
        shared = [
            name
            for name, grad in (first.grad_dict if first else {}).items()
            if name in plan.states and (grad is not None or name not in last)
        ]
        with nullcontext() if last else _without_fusion():
            native = self.symbol.simple_bind(
                self._native_context(replica),
                grad_req={name: "write" if name in last else "null" for name in self.arg_names},
                shared_arg_names=shared,
                shared_exec=first,
                shared_buffer={},  # Without one, MXNet passes over `shared_arg_names`.
                **plan.inputs,
            )
        self._first_bound.setdefault(replica, native)
        return MXNetExecutor(self, replica, plan, grad_req, native)

    def with_companions(self, wanted: Collection[str]) -> set[str]:
        """oneDNN's dense layer gives its bias a gradient only along with its weight's."""
        found = set(wanted)
        for node in self.outline.nodes:
            names = [self.outline.nodes[source].name for source, _ in node.inputs]
            if node.op == "FullyConnected" and found.intersection(names[2:]):
                found.add(names[1])
        return found

    def bind_to_train(self, replica: Replica, arguments: Arrays, grads: Arrays, aux: Arrays) -> Any:
        native = self.symbol.bind(
            self._native_context(replica),
            arguments,
            grads,
            dict.fromkeys(grads, "write"),
            aux,
            shared_exec=self._first_trained.get(replica),
        )
        self._first_trained.setdefault(replica, native)
        return native

    def _native_context(self, replica: Replica) -> Any:
        return self._mxnet.Context(replica.context.device_type, replica.context.device_id)

    def stepping(self, training: bool | None = None) -> AbstractContextManager[None]:
        return one_thread()

    def measuring(self) -> AbstractContextManager[None]:
        return one_thread()

    def wait(self) -> None:
        self._mxnet.nd.waitall()
        if self._late_copies:
            pairs, self._late_copies = self._late_copies, []
            for ours, theirs in pairs:
                theirs.copyto(ours)
            self._mxnet.nd.waitall()

    def copy_when_idle(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Have the next `wait` copy each pair's second array to its first, after all other work."""
        self._late_copies.extend(pairs)

    def live(self, tensor: torch.Tensor, context: Context) -> Any:
        if not self._speaks_mxnet:
            return super().live(tensor, context)
        _cuda.wait_for_stream(tensor.device)
        return mxnet_view(tensor)


class MXNetExecutor(DeviceExecutor):
    engine: MXNetEngine

    def __init__(
        self,
        engine: MXNetEngine,
        replica: Replica,
        plan: ShapePlan,
        grad_req: Mapping[str, str],
        native: Any,
    ) -> None:
        super().__init__(engine, replica, plan, grad_req)
        self._results: list[Any] = []
        arguments, aux = (
            _pairs(self.arguments, native.arg_dict),
            _pairs(replica.aux, native.aux_dict),
        )
        self._inference = Binding(native, arguments, aux, {})
        self._training = self._inference
        if self.grad_req and any(node.op == "Custom" for node in engine.outline.nodes):
            # A script's operator may remember its passes, and each executor would make its own.
            self._training = self._inference = self._bind_to_train({*arguments, *aux})
        elif self.grad_req:
            self._training = self._bind_to_train(engine.unit_params)  # MXNet fills those with ones.

    def _bind_to_train(self, keep_apart: Collection[str]) -> Binding:
        """On our own arrays, where they have MXNet's type and device, and it writes as we would."""
        engine, copying = self.engine, self._inference
        arguments, copied = _chosen(copying.arguments, keep_apart)
        aux, copied_aux = _chosen(copying.aux, keep_apart)
        wanted, ours = engine.with_companions(self.grad_req), self.gradients
        grads, copied_grads = {}, {}
        for name in wanted:
            view = mxnet_view(ours[name]) if name in ours else None
            # oneDNN may leave the gradient of an input in a layout of its own.
            is_direct = self.grad_req.get(name) == "write" and name not in {*copied, *self.inputs}
            grads[name] = view if is_direct else copying.native.arg_dict[name].zeros_like()
            if view is not None and not is_direct:
                copied_grads[name] = view, grads[name]
        native = engine.bind_to_train(self.replica, arguments, grads, aux)
        return Binding(native, copied, copied_aux, copied_grads)

    def forward(self, is_train: bool = False) -> None:
        if not self.results:
            self.results = [self._zeros(shape) for shape in self.plan.outputs]
            self._results = list(map(mxnet_view, self.results))
        _cuda.wait_for_stream(self.replica.device)
        native, arguments, aux, _ = self._training if is_train else self._inference
        for ours, theirs in (*arguments.values(), *aux.values()):
            ours.copyto(theirs)
        native.forward(is_train=is_train)
        for ours, theirs in zip(self._results, native.outputs, strict=True):
            theirs.copyto(ours)

    @property
    def execution_mode(self) -> ExecutionMode:
        return ExecutionMode("mxnet")

    def release(self) -> None:
        self.results, self._results = (), []

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        _cuda.wait_for_stream(self.replica.device)
        native, _, aux, gradients = self._training
        heads = out_grads and [
            to_mxnet(grad).astype(output.dtype).as_in_context(output.context)
            for grad, output in zip(out_grads, native.outputs, strict=False)
        ]
        try:
            native.backward(heads or None)
        except import_mxnet().MXNetError as error:
            if "head_gradient is required" in str(error):
                raise needs_out_grads(self.engine) from None
            raise
        for name, (ours, theirs) in gradients.items():
            if self.grad_req[name] == "add":
                theirs = ours + theirs.astype(ours.dtype, copy=False).as_in_context(ours.context)
            theirs.copyto(ours)
        # BatchNorm's backward writes its running statistics without telling MXNet's scheduler, so
        # a copy that was queued now could overtake it.
        self.engine.copy_when_idle(aux.values())


@contextmanager
def _without_fusion() -> Iterator[None]:
    """For inference, MXNet would fuse layers that then keep the first weights they are given."""
    name = "MXNET_SUBGRAPH_BACKEND"
    before, os.environ[name] = os.environ.get(name), "NONE"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _chosen(pairs: Pairs, keep_apart: Collection[str]) -> tuple[Arrays, Pairs]:
    """Of each pair our array, if it can stand for MXNet's; and the pairs where it cannot."""
    apart = {
        name: (ours, theirs)
        for name, (ours, theirs) in pairs.items()
        if name in keep_apart or (ours.dtype, ours.context) != (theirs.dtype, theirs.context)
    }
    return {name: pair[name in apart] for name, pair in pairs.items()}, apart


def _pairs(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, Any]) -> Pairs:
    return {name: (mxnet_view(ours[name]), theirs[name]) for name in ours if name in theirs}
