"""A `torch.optim` optimizer on a module's flat buffers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from .flat import Slot
from .foreign import ForeignOptimizer

# In torch.optim's states these are single numbers, whatever the parameter's shape.
_COUNTERS = ("step", "mu", "mu_product", "eta")


class TorchOptimizer(ForeignOptimizer):
    """Runs `given`, or what `given(parameters, **settings)` makes, as `inner`.

    It is built on the model's own `parameters`, so that a factory may group them, and is then
    pointed at the module's. One of our schedules, as `lr_scheduler`, sets the first group's rate,
    and the others' in proportion.
    """

    def __init__(
        self,
        given: Any,
        parameters: Mapping[str, nn.Parameter],
        *,
        rescale_grad: float,
        lr_scheduler: Any = None,
        **settings: Any,
    ) -> None:
        if not isinstance(given, torch.optim.Optimizer):
            if "learning_rate" in settings:
                settings["lr"] = settings.pop("learning_rate")
            given = given(list(parameters.values()), **settings)
        elif settings:
            raise ValueError(f"the optimizer is already made, and cannot take {list(settings)}")
        if not isinstance(given, torch.optim.Optimizer):
            raise TypeError(f"the factory must return a torch.optim optimizer, not {given!r}")
        if isinstance(given, (torch.optim.LBFGS, torch.optim.SparseAdam)):
            raise UnsupportedError(
                f"{type(given).__name__} needs a closure or sparse gradients, but a Module takes "
                "each step from one dense gradient"
            )
        self.inner = given
        super().__init__(rescale_grad=rescale_grad, lr_scheduler=lr_scheduler)

        # A later `fit` may be given the same optimizer again, which by then has the module's.
        names = {id(param): name for name, param in parameters.items()}
        for group in given.param_groups:
            if "names" not in group and not all(id(param) in names for param in group["params"]):
                raise ValueError("the optimizer has parameters that are not the model's")
            group.setdefault("names", [names.get(id(param)) for param in group["params"]])
        self.first_rates = self._rates()

    @property
    def rule(self) -> str:
        return f"torch.optim.{type(self.inner).__name__}"

    @property
    def learning_rate(self) -> float:
        return self._rates()[0] if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        super().set_learning_rate(lr)
        self._set_rate(lr)

    def attach(self, weights: Tensor, grads: Tensor, slots: Mapping[str, Slot]) -> None:
        state = self.inner.state
        for group in self.inner.param_groups:
            for position, name in enumerate(group["names"]):
                old = group["params"][position]
                if name in slots:
                    new = nn.Parameter(slots[name].view(weights))
                    new.grad = slots[name].view(grads)
                else:
                    new = nn.Parameter(old.data)  # Without a gradient it is passed over.
                group["params"][position] = new
                if old in state:
                    # Adagrad, for one, makes its state at once, on the model's device.
                    state[new] = _laid_out(state.pop(old), new, group)

    def step_all(self) -> None:
        if self.lr_scheduler is not None:
            self._set_rate(self.learning_rate)
        self.inner.step()

    def get_state(self) -> Any:
        state = self.inner.state
        states = {name: dict(state[param]) for name, param in self._params() if param in state}
        return {"states": states, "rates": [self.first_rates, self._rates()]}

    def set_state(self, state: Any) -> None:
        whole, params = self.inner.state_dict(), list(self._params())
        whole["state"] = {
            number: _laid_out(state["states"][name], param)
            for number, (name, param) in enumerate(params)
            if name in state["states"]
        }
        self.inner.load_state_dict(whole)
        # Rates that the script now gives otherwise apply as given.
        if state["rates"] and state["rates"][0] == self.first_rates:
            for group, rate in zip(self.inner.param_groups, state["rates"][1], strict=True):
                group["lr"] = rate

    def _params(self) -> Any:
        for group in self.inner.param_groups:
            yield from zip(group["names"], group["params"], strict=True)

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.inner.param_groups]

    def _set_rate(self, rate: float) -> None:
        for group, first in zip(self.inner.param_groups, self.first_rates, strict=True):
            group["lr"] = rate * (first / self.first_rates[0] if self.first_rates[0] else 1)


def _laid_out(
    state: Mapping[str, Any], param: Tensor, group: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`state` on its parameter's device and in its layout, which fused kernels take for granted."""
    # Other kernels read their counters on the host. `load_state_dict` sees to this by itself.
    counts_on_device = group is not None and (group.get("fused") or group.get("capturable"))

    def placed(key: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if key in _COUNTERS:
            return value.to(param.device) if counts_on_device else value
        is_elementwise = torch.atleast_1d(value).shape == param.shape
        return torch.empty_like(param).copy_(value) if is_elementwise else value

    return {key: placed(key, value) for key, value in state.items()}
