"""A symbol on real MXNet executors.

The replica's flat buffers are shared with MXNet through DLPack, and copied to and from the
executor's own arrays at each step. The executor cannot work on them directly: on the CPU,
inference repacks weights in place into oneDNN's layouts.

On a GPU, MXNet's streams know nothing of torch's, so the host waits at each change of hands.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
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
        self._late_copies: list[tuple[Any, Any]] = []

    def join_buckets(self, first: Any, bucket: str) -> None:
        super().join_buckets(first, bucket)
        self._first_bound = first._first_bound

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
        wanted = {name for name, req in grad_req.items() if req != "null"}
        # oneDNN's dense layer gives its bias a gradient only along with its weight's.
        for node in self.outline.nodes:
            names = [self.outline.nodes[source].name for source, _ in node.inputs]
            if node.op == "FullyConnected" and wanted.intersection(names[2:]):
                wanted.add(names[1])
        # All shapes on a device share one set of weights and one pool of working memory.
        first = self._first_bound.get(replica)
        shared = [
            name
            for name, grad in (first.grad_dict if first else {}).items()
            if name in plan.states and (grad is not None or name not in wanted)
        ]
        with nullcontext() if wanted else _without_fusion():
            native = self.symbol.simple_bind(
                self._mxnet.Context(replica.context.device_type, replica.context.device_id),
                grad_req={name: "write" if name in wanted else "null" for name in self.arg_names},
                shared_arg_names=shared,
                shared_exec=first,
                shared_buffer={},  # Without one, MXNet passes over `shared_arg_names`.
                **plan.inputs,
            )
        self._first_bound.setdefault(replica, native)
        return MXNetExecutor(self, replica, plan, grad_req, native)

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
        self._native = native
        self._results: list[Any] = []
        self._arguments = _pairs(self.arguments, native.arg_dict)
        self._aux = _pairs(replica.aux, native.aux_dict)
        self._gradients = _pairs(self.gradients, native.grad_dict)

    def forward(self, is_train: bool = False) -> None:
        if not self.results:
            self.results = [self._zeros(shape) for shape in self.plan.outputs]
            self._results = list(map(mxnet_view, self.results))
        _cuda.wait_for_stream(self.replica.device)
        for ours, theirs in (*self._arguments.values(), *self._aux.values()):
            ours.copyto(theirs)
        self._native.forward(is_train=is_train)
        for ours, theirs in zip(self._results, self._native.outputs, strict=True):
            theirs.copyto(ours)

    @property
    def execution_mode(self) -> ExecutionMode:
        return ExecutionMode("mxnet")

    def release(self) -> None:
        self.results, self._results = (), []

    def backward(self, out_grads: Sequence[torch.Tensor] | None = None) -> None:
        _cuda.wait_for_stream(self.replica.device)
        heads = out_grads and [
            to_mxnet(grad).astype(output.dtype).as_in_context(output.context)
            for grad, output in zip(out_grads, self._native.outputs, strict=True)
        ]
        try:
            self._native.backward(heads or None)
        except import_mxnet().MXNetError as error:
            if "head_gradient is required" in str(error):
                raise needs_out_grads(self.engine) from None
            raise
        for name, (ours, theirs) in self._gradients.items():
            if self.grad_req[name] == "add":
                theirs = ours + theirs.astype(ours.dtype, copy=False).as_in_context(ours.context)
            theirs.copyto(ours)
        # BatchNorm's backward writes its running statistics without telling MXNet's scheduler, so
        # a copy that was queued now could overtake it.
        self.engine.copy_when_idle(self._aux.values())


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


def _pairs(
    ours: Mapping[str, torch.Tensor], theirs: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    return {name: (mxnet_view(ours[name]), theirs[name]) for name in ours if name in theirs}
