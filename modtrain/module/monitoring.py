"""A module's devices, as a `Monitor` sees executors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._optional import is_mxnet
from ..engine.base import DeviceExecutor, Engine
from ..errors import UnsupportedError
from ..ndarray.interop import to_mxnet
from ..symbol import Symbol, load_json
from ..symbol.internals import Internals

_internals: WeakKeyDictionary[Engine, Internals] = WeakKeyDictionary()


def _internal_outputs(
    executor: DeviceExecutor, is_train: bool, *, with_inputs: bool = False
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each layer's outputs, by name, for the inputs that `executor` has loaded.

    PyTorch computes them, on either engine, and the run goes on as if nobody had looked.
    """
    variables = {**executor.arguments, **executor.replica.aux}
    return _internals_of(executor.engine).outputs(variables, is_train, with_inputs=with_inputs)


def install(monitor: Any, hooks: list["MonitorHook"], group: Callable[[], Any]) -> None:
    """Have `monitor` watch each device of the current `group()`, unless `hooks` has it."""
    if not hasattr(monitor, "install"):
        raise TypeError(f"monitor must be a Monitor, but is {monitor!r}")
    if any(hook.monitor is monitor for hook in hooks):
        return
    _internals_of(group().engine)
    kind = _MXNetMonitorHook if is_mxnet(monitor, "monitor.Monitor") else MonitorHook
    for device in range(len(group().execs)):
        hooks.append(kind(monitor, group, device))
        monitor.install(hooks[-1])


class MonitorHook:
    """One device, whichever executor its shape or bucket calls for."""

    def __init__(self, monitor: Any, group: Callable[[], Any], device: int) -> None:
        self.monitor, self._group, self._device = monitor, group, device
        self._callback: Callable[[str, Any], None] | None = None
        self._with_inputs = False
        self._gradients: Callable[..., Iterator[tuple[str, torch.Tensor]]] | None = None

    def set_monitor_callback(self, callback: Any, monitor_all: bool = False) -> None:
        self._callback, self._with_inputs, self._gradients = callback, monitor_all, None

    def __call__(self, device: int, executor: DeviceExecutor, is_train: bool) -> None:
        if device == self._device and self._callback is not None:
            for name, tensor in _internal_outputs(
                executor, is_train, with_inputs=self._with_inputs
            ):
                self._callback(name, self._copy(executor, tensor))
            if is_train:
                variables = {**executor.arguments, **executor.replica.aux}
                self._gradients = _internals_of(executor.engine).gradients(
                    variables, executor.grad_req
                )

    def backward(self, out_grads: Mapping[int, Sequence[torch.Tensor | None]]) -> None:
        """Report the layers' gradients for the last pass, from each device's `out_grads`."""
        gradients, self._gradients = self._gradients, None
        if gradients is not None and self._callback is not None:
            for name, tensor in gradients(out_grads.get(self._device, ())):
                self._callback(name, self._copy(self._executor, tensor))

    @property
    def arg_dict(self) -> dict[str, Any]:
        return self._copies(self._executor.arguments, self._executor.engine.arg_names)

    @property
    def aux_dict(self) -> dict[str, Any]:
        return self._copies(self._executor.replica.aux, self._executor.engine.aux_names)

    @property
    def _executor(self) -> DeviceExecutor:
        return self._group().execs[self._device]

    def _copies(self, tensors: Mapping[str, torch.Tensor], names: list[str]) -> dict[str, Any]:
        return {name: self._copy(self._executor, tensors[name]) for name in names}

    def _copy(self, executor: DeviceExecutor, tensor: torch.Tensor) -> Any:
        return executor.engine.result(tensor.clone(), executor.replica.context)


class _MXNetMonitorHook(MonitorHook):
    """For real MXNet's `Monitor`, whose own callback takes a C handle."""

    def set_monitor_callback(self, callback: Any, monitor_all: bool = False) -> None:
        super().set_monitor_callback(self._enqueue, monitor_all)

    def __call__(self, device: int, executor: DeviceExecutor, is_train: bool) -> None:
        if self.monitor.activated:
            super().__call__(device, executor, is_train)

    @property
    def _symbol(self) -> Any:
        return self._executor.engine.graph

    @property
    def arg_arrays(self) -> list[Any]:
        return list(self.arg_dict.values())

    @property
    def aux_arrays(self) -> list[Any]:
        return list(self.aux_dict.values())

    def _enqueue(self, name: str, array: Any) -> None:
        if (monitor := self.monitor).re_prog.match(name):
            monitor.queue.append((monitor.step, name, monitor.stat_func(array)))

    def _copy(self, executor: DeviceExecutor, tensor: torch.Tensor) -> Any:
        return to_mxnet(tensor)


def _internals_of(engine: Engine) -> Internals:
    if (graph := engine.graph) is None:
        raise UnsupportedError(
            "a Monitor watches the layers of a symbol. For a PyTorch or Flax model, use that "
            "library's own hooks."
        )
    if engine not in _internals:
        _internals[engine] = Internals(
            graph if isinstance(graph, Symbol) else load_json(graph.tojson())
        )
    return _internals[engine]
