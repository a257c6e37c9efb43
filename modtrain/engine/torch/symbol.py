"""A symbol, lowered to PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..._torch_private import compiled
from ...symbol import Symbol, load_json
from ...symbol.lowering import Program, lower
from ..base import DeviceExecutor
from ..replica import Replica
from ..shape_plan import ShapePlan
from ..symbolic import SymbolEngine
from .executor import TorchExecutor
from .tuning import Backend, Tuning


class TorchEngine(SymbolEngine):
    name = "torch"

    def __init__(self, model: Any, compile: bool | str, precision: str) -> None:
        ours = model if isinstance(model, Symbol) else load_json(model.tojson())
        super().__init__(model, ours)
        self.channels_last = any(node.op == "Convolution" for node in self.outline.nodes)
        self.tuning = Tuning(compile, precision, self.compile_function)
        self.scales_loss = precision == "float16"
        self.programs = {mode: lower(self.symbol, training=mode) for mode in (False, True)}
        self._synchronised_states = {
            every: self.programs[True].synchronised_states(every_layer=every)
            for every in (False, True)
        }

    def bind(
        self, replica: Replica, plan: ShapePlan, grad_req: Mapping[str, str], *, usual: bool
    ) -> DeviceExecutor:
        return SymbolExecutor(self, self.tuning, replica, plan, grad_req, usual)

    @property
    def syncs_batch_norm(self) -> bool:
        return bool(self.synchronised_states)

    @property
    def synchronised_states(self) -> Collection[str]:
        return self._synchronised_states[self.syncs_every_batch_norm]

    def join_buckets(self, first: Any, bucket: str) -> None:
        super().join_buckets(first, bucket)
        self.tuning.failures = first.tuning.failures

    def compile_function(self, training: bool, backend: Backend | str) -> Callable[..., Any]:
        # Lowered anew, as torch.compile allows one code object only a few specialisations.
        function = lower(self.symbol, training=training).function
        return compiled(function, backend=backend, fullgraph=True)


class SymbolExecutor(TorchExecutor):
    engine: TorchEngine

    @cached_property
    def needs_out_grad(self) -> Sequence[bool]:
        return self.programs[True].needs_out_grad_for(self.grad_req)

    @property
    def trains_as_it_predicts(self) -> bool:
        program = self.programs[True]
        return not (program.running or program.is_random or program.runs_on_host)

    def _program(self, training: bool) -> Program:
        return self.engine.programs[training]
