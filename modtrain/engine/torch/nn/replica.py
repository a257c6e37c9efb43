"""A `torch.nn.Module` on one device: the user's model itself, or a mirror of its tensors."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._torch_private import backward, foreach, gradient_hooks_suspended, has_gradient_hooks
from ....context import Context
from ...replica import Arrays, FlatArrays, GradientSinks, Layout, Replica, layout_of
from .functional_call import swapped_in
from .state import ModuleState, tensors_of

_AS_IT_IS = nullcontext()


class ModelReplica(Replica):
    """The gradients are autograd's, in each parameter's `.grad`.

    They move into a flat buffer only for what needs one: a collective, or `grad_arrays`.
    """

    skips_unused = True

    def __init__(self, context: Context, device: torch.device, state: ModuleState) -> None:
        super().__init__(context, device)
        self.state = state
        self.grad_req: Mapping[str, str] = {}
        """That of the last training pass, without "null"."""
        self._views: tuple[list[int], Arrays] = [], Arrays()
        self._layout: tuple[Any, Layout] = None, {}
        self._flat: FlatArrays | None = None
        self._filled: Collection[str] = ()
        self._stays_flat = self._is_spent = False
        self._own: Arrays | None = None
        self._carried: Mapping[str, Tensor] = {}

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """Autograd's leaves."""
        return self.state.parameters

    @property
    def buffers(self) -> dict[str, Tensor]:
        return self.state.buffers

    def in_model(self, state: ModuleState) -> AbstractContextManager[None]:
        """Within `with`, the model of `state` holds this replica's tensors."""
        return _AS_IT_IS if state is self.state else self._in_another_model(state)

    @property
    def params(self) -> Arrays:
        # A script may assign to a parameter's `.data` at any time.
        addresses = [param.data_ptr() for param in self.parameters.values()]
        if addresses != self._views[0]:
            self._views = addresses, _as_arrays(self.parameters)
        return self._views[1]

    @property
    def aux(self) -> Arrays:
        buffers = self.buffers
        return _as_arrays({name: buffers[name] for name in self.state.aux})

    @property
    def trained(self) -> dict[str, Tensor]:
        wanted = self.grad_req
        return {n: p for n, p in self.parameters.items() if p.requires_grad and n in wanted}

    def states(self) -> dict[str, Tensor]:
        buffers = self.buffers
        return {**self.aux, **{name: buffers[name] for name in self.state.saved_constants()}}

    def load_states(self, saved: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers.items():
            if name in saved and saved[name].numel() == buffer.numel():
                buffer.data.copy_(saved[name].reshape(buffer.shape))
            elif name in saved:
                buffer.data = saved[name].to(buffer.device, buffer.dtype, copy=True)

    # Gradients

    @property
    def grads(self) -> FlatArrays:
        self.gradients(flat=True)
        return self.flat_gradients()

    @property
    def gradient_layout(self) -> Layout:
        trained = self.trained
        if (key := [(name, p.dtype, p.stride()) for name, p in trained.items()]) != self._layout[0]:
            self._layout = key, layout_of(self._arrays_of(trained))
        return self._layout[1]

    def flat_gradients(self) -> FlatArrays:
        """The buffer alone, whatever it holds."""
        layout = self.gradient_layout
        if self._flat is None or self._flat.slices is not layout:
            with torch.inference_mode(False):  # It outlives the caller's mode.
                self._flat, self._filled = FlatArrays(layout, self.device), ()
        return self._flat

    def gradients(self, *, flat: bool = False) -> Arrays:
        self._stays_flat |= flat
        found = self._attached() if self._own is None else self._own
        return self._flattened(found) if self._stays_flat else found

    def show_gradients(self, gradients: Arrays) -> None:
        self._is_spent, own = True, self.gradients()
        if _addresses(gradients) != _addresses(own):
            self._own = own
            self._attach({name: gradients.get(name) for name in self.parameters})

    def set_gradients_aside(self) -> None:
        """Leave the model without any, which a script's own backward pass would add to."""
        self._own = self.gradients()
        self._attach(dict.fromkeys(self.parameters))

    def start_training_pass(self, grad_req: Mapping[str, str]) -> None:
        """Gradients that an update has used are freed, to make room for the activations."""
        self.grad_req = grad_req
        if self._is_spent and "add" not in grad_req.values():
            self._drop_gradients()

    def start_backward(self) -> None:
        added = [name for name, req in self.grad_req.items() if req == "add"]
        before = self.gradients() if added else {}
        self._carried = {name: before[name].clone() for name in added if name in before}
        self._drop_gradients()

    def take_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """A graph's backward pass has given these."""
        parameters = self.parameters
        for name, grad in gradients.items():
            param = parameters[name]
            if self.sink is None and has_gradient_hooks(param):  # Since the forward pass.
                self.launches.flush()
                backward([param], [grad.clone()])
            else:
                # A gathered loss may have reached the parameter, as a penalty on weights does.
                param.grad = grad if (earlier := param.grad) is None else earlier.add_(grad)

    def keep_gradients(self, lent: Mapping[str, Tensor]) -> None:
        """A graph is about to overwrite `lent`: copy those that no update has used yet."""
        if self._own is not None and not isinstance(self._own, FlatArrays):
            self._own = Arrays({name: grad.clone() for name, grad in self._own.items()})
        for name, grad in lent.items():
            if (param := self.parameters[name]).grad is grad:
                param.grad = grad.clone()

    def end_backward(self, loss_scale: Tensor | None) -> None:
        for param in self.parameters.values():
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.to_dense()
        if loss_scale is None and not self._carried:
            return
        self.launches.flush()
        found = self._attached()
        if loss_scale is not None:
            for grad in found.values():
                grad.div_(loss_scale)
        self._attach({n: g.add_(found[n]) if n in found else g for n, g in self._carried.items()})
        self._carried = {}

    @contextmanager
    def sending_to(self, sinks: GradientSinks) -> Iterator[None]:
        def hand_over(name: str, param: Tensor) -> None:
            if (grad := param.grad) is not None:
                sinks.taking(name, torch.atleast_1d(grad.to_dense() if grad.is_sparse else grad))
                param.grad = None

        with ExitStack() as hooks, super().sending_to(sinks):
            for name, param in self.trained.items():
                handle = param.register_post_accumulate_grad_hook(partial(hand_over, name))
                hooks.enter_context(handle)
            yield

    @property
    def has_gradient_hooks(self) -> bool:
        return any(map(has_gradient_hooks, self.parameters.values()))

    def holding_back_hooks(self) -> AbstractContextManager[None]:
        return gradient_hooks_suspended(self.parameters.values())

    def run_hooks(self, total: Arrays) -> None:
        for name, param in self.parameters.items():
            if name in total and has_gradient_hooks(param):
                own, param.grad = param.grad, None
                backward([param], [total[name].view(param.shape).clone()])
                total[name].copy_(torch.zeros(()) if param.grad is None else param.grad)
                param.grad = own

    @contextmanager
    def fixing(self, training: bool) -> Iterator[None]:
        """Within `with`, autograd passes over the parameters that the module holds fixed."""
        wanted, params = self.grad_req, self.parameters.items() if training else ()
        fixed = [param for name, param in params if name not in wanted and param.requires_grad]
        try:
            for param in fixed:
                param.requires_grad_(False)
            yield
        finally:
            for param in fixed:
                param.requires_grad_(True)

    @contextmanager
    def _in_another_model(self, state: ModuleState) -> Iterator[None]:
        """That of a module which was bound with `shared_module`."""
        with swapped_in(state, {**self.parameters, **tensors_of(self.state.aux)}):
            yield

    def _arrays_of(self, tensors: Mapping[str, Tensor]) -> Arrays:
        return _as_arrays(tensors)

    def _attached(self) -> Arrays:
        found = Arrays()
        for name, param in self.parameters.items():
            if (grad := param.grad) is not None and name in self.grad_req:
                found[name] = grad if grad.ndim else grad[None]
        return found

    def _attach(self, gradients: Mapping[str, Tensor | None]) -> None:
        parameters = self.parameters
        for name, grad in gradients.items():
            param = parameters[name]
            param.grad = grad if grad is None or param.ndim else grad[0]

    def _drop_gradients(self) -> None:
        self._own, self._is_spent = None, False
        for param in self.parameters.values():
            param.grad = None

    def _flattened(self, found: Arrays) -> FlatArrays:
        self.launches.flush()
        flat = self.flat_gradients()
        used = {name for name in found if name in flat}
        moved = [name for name in used if found[name].data_ptr() != flat[name].data_ptr()]
        if moved:
            foreach("copy_", [flat[name] for name in moved], [found[name] for name in moved])
        for name in flat.keys() - used:
            if name in self._filled:
                flat[name].zero_()
            elif self.has_live_arrays and flat[name].any():  # A script has written it.
                used.add(name)
                moved.append(name)
        self._filled = used
        if self._own is None:
            self._attach({name: flat[name] for name in moved})
        else:
            self._own = flat.only(used)
        return flat.only(used)


class MirrorReplica(ModelReplica):
    """For a device after the first. `Mirrors` fills its `tensors`."""

    def __init__(self, context: Context, device: torch.device, state: ModuleState) -> None:
        super().__init__(context, device, state)
        self.tensors: dict[str, Any] = {}

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        return {name: self.tensors[name] for name in self.state.params}

    @property
    def buffers(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if name not in self.state.params}

    def in_model(self, state: ModuleState) -> AbstractContextManager[None]:
        return swapped_in(state, self.tensors)


def _as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return Arrays({name: torch.atleast_1d(tensor.data) for name, tensor in tensors.items()})


def _addresses(arrays: Arrays) -> dict[str, int]:
    return {name: array.data_ptr() for name, array in arrays.items()}
