"""`torch.optim`'s optimizers, on a module's parameters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dtensor import distributed_like, is_sharded, sharded_like
from .._trees import map_with_paths
from .._validation import as_list
from ..errors import UnsupportedError
from .foreign import ForeignOptimizer
from .torch_schedulers import TorchSchedulers, is_torch_scheduler, settings_in, with_settings

COUNTERS = ("step", "mu", "mu_product", "eta")
"""In torch.optim's states these are single numbers, whatever the parameter's shape."""

Group = dict[str, Any]


class TorchOptimizer(ForeignOptimizer):
    """Runs the optimizers in `given`, or those that `given(parameters, **settings)` makes.

    `lr_scheduler` is PyTorch's, or a function that makes one of an `optimizer`. Or it is one of our
    schedules, which sets the first group's rate, and the others' in proportion.
    """

    def __init__(
        self,
        given: Any,
        parameters: Callable[[], Mapping[str, Tensor]],
        *,
        rescale_grad: float,
        lr_scheduler: Any = None,
        lr_scheduler_interval: str | None = None,
        lr_scheduler_monitor: str | None = None,
        **settings: Any,
    ) -> None:
        self._parameters, self._known = parameters, parameters()
        self.optimizers = _made(given, list(self._known.values()), settings)
        self._check_parameters()
        if _makes_scheduler(lr_scheduler):
            lr_scheduler = [lr_scheduler(optimizer) for optimizer in self.optimizers]
        theirs = lr_scheduler if is_torch_scheduler(lr_scheduler) else None
        self._schedulers = TorchSchedulers(
            theirs, self.optimizers, lr_scheduler_interval, lr_scheduler_monitor
        )
        super().__init__(rescale_grad=rescale_grad, lr_scheduler=None if theirs else lr_scheduler)
        self.first_rates = self._rates()
        self._first_settings = [_settings_of(group) for group in self._groups()]

    @property
    def inner(self) -> torch.optim.Optimizer:
        """The first of `optimizers`."""
        return self.optimizers[0]

    @property
    def rule(self) -> str:
        return " and ".join(f"torch.optim.{type(each).__name__}" for each in self.optimizers)

    @property
    def learning_rate(self) -> float:
        return self._rates()[0] if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    @property
    def has_unmoved_schedule(self) -> bool:
        return self._schedulers.are_at_start

    def set_learning_rate(self, lr: float) -> None:
        super().set_learning_rate(lr)
        self._set_rate(lr)

    def step_all(self, grads: Mapping[str, Tensor]) -> None:
        if self.lr_scheduler is not None:
            self._set_rate(self.learning_rate)
        for name, param in self._follow_parameters().items():
            if (grad := grads.get(name)) is None:
                param.grad = None
            elif is_sharded(param):
                param.grad = sharded_like(
                    grad if self.rescale_grad == 1 else grad * self.rescale_grad, param
                )
            elif self.rescale_grad != 1:
                param.grad = (grad * self.rescale_grad).view(param.shape)
            elif param.grad is None or param.grad.data_ptr() != grad.data_ptr():
                param.grad = grad.view(param.shape)
        for optimizer in self.optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                _step_sparsely(optimizer)
            else:
                optimizer.step()
        self.skip_step()

    def skip_step(self) -> None:
        if self._schedulers:
            self._schedulers.end_step()

    def check_metrics(self, keys: Sequence[str]) -> None:
        self._schedulers.check_metrics(keys)

    def end_epoch(self, record: Mapping[str, Any]) -> None:
        self._schedulers.end_epoch(record)

    def get_state(self) -> Any:
        names = self._names()
        return {
            "states": {
                names[id(param)]: state
                for each in self.optimizers
                for param, state in _states(each)
            },
            "rates": [self.first_rates, self._rates()],
            "groups": [
                [([names[id(p)] for p in g["params"]], _settings_of(g)) for g in each.param_groups]
                for each in self.optimizers
            ],
            "first_settings": self._first_settings,
            "schedulers": self._schedulers.state_dict(),
        }

    def set_state(self, state: Any) -> None:
        """Settings that the script now gives otherwise apply as given."""
        if state["rates"] and "groups" in state:
            self._load_settings(state)
        elif state["rates"] and state["rates"][0] == self.first_rates:
            # Version 1 of the format has no other settings.
            for group, rate in zip(self._groups(), state["rates"][1], strict=True):
                group["lr"] = rate
        names = self._names()
        for optimizer in self.optimizers:
            params = enumerate(p for group in optimizer.param_groups for p in group["params"])
            saved = ((number, p, state["states"].get(names[id(p)])) for number, p in params)
            states = {number: _laid_out(own, p) for number, p, own in saved if own is not None}
            # PyTorch's own loading puts the counters where its kernels want them.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})

    def _load_settings(self, state: Any) -> None:
        before, now = state["first_settings"], self._first_settings
        as_before = before == now and state["schedulers"]["first"] == self._schedulers.first
        parameters, first = self._follow_parameters(), iter(zip(before, now, strict=False))
        for optimizer, saved in zip(self.optimizers, state["groups"], strict=True):
            own = list(optimizer.param_groups)
            for group, (_, settings), (then, given) in zip(own, saved, first, strict=False):
                if as_before or not self._schedulers:
                    kept = {k: v for k, v in settings.items() if then.get(k) == given.get(k)}
                    _assign_settings(group, kept)
            held = {id(param) for group in own for param in group["params"]}
            # The run had added these on its way.
            for names, settings in saved[len(own) :]:
                if held.isdisjoint(map(id, params := [parameters[name] for name in names])):
                    optimizer.add_param_group({"params": params})
                    _assign_settings(optimizer.param_groups[-1], settings)
        self._schedulers.load_state_dict(state["schedulers"], as_before=as_before)
        if before == now:
            self.first_rates = state["rates"][0]

    def _check_parameters(self) -> None:
        held = [id(param) for group in self._groups() for param in group["params"]]
        names = {id(param): name for name, param in self._known.items()}
        if not names.keys() >= set(held):
            raise ValueError(
                "the optimizer has parameters that are not the model's. Move those of a loss into "
                "the model, and make the optimizer after the model's layers are in place."
            )
        counts = [
            {id(p) for g in each.param_groups for p in g["params"]} for each in self.optimizers
        ]
        if twice := [name for key, name in names.items() if sum(key in own for own in counts) > 1]:
            raise ValueError(f"'{twice[0]}' is in several of the optimizers, and would step twice")

    def _follow_parameters(self) -> Mapping[str, Tensor]:
        """The module's parameters. One that a script has replaced takes its forerunner's place."""
        if (now := self._parameters()) is not self._known:
            successors = {id(param): now[name] for name, param in self._known.items()}
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    for position, old in enumerate(group["params"]):
                        if (new := successors.get(id(old), old)) is not old:
                            group["params"][position] = new
                            if old in optimizer.state:
                                optimizer.state[new] = optimizer.state.pop(old)
            self._known = now
        return now

    def _names(self) -> dict[int, str]:
        parameters = self._follow_parameters()
        self._check_parameters()
        return {id(param): name for name, param in parameters.items()}

    def _groups(self) -> Iterator[Group]:
        return (group for optimizer in self.optimizers for group in optimizer.param_groups)

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._groups()]

    def _set_rate(self, rate: float) -> None:
        first, now = self.first_rates, self._rates()
        # A group that a script has added since keeps the proportion that it came with.
        first += [own * (first[0] / now[0] if now[0] else 1) for own in now[len(first) :]]
        for group, own in zip(self._groups(), first, strict=True):
            group["lr"] = rate * (own / first[0] if first[0] else 1)


def _made(given: Any, parameters: list[Tensor], settings: dict[str, Any]) -> list[Any]:
    if callable(given):
        if "learning_rate" in settings:
            settings["lr"] = settings.pop("learning_rate")
        given = given(parameters, **settings)
    elif settings:
        raise ValueError(f"the optimizer is already made, and cannot take {list(settings)}")
    if not (made := as_list(given)) or not all(isinstance(o, torch.optim.Optimizer) for o in made):
        raise TypeError(f"expected one or more torch.optim optimizers, but got {given!r}")
    if any(isinstance(each, torch.optim.LBFGS) for each in made):
        raise UnsupportedError(
            "LBFGS needs a closure, but a Module takes each step from one gradient"
        )
    return made


def _states(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Through `state_dict`, which is where a wrapper such as Lookahead shows them."""
    packed = optimizer.state_dict()
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for param, number in zip(group["params"], numbered["params"], strict=True):
            if number in packed["state"]:
                yield param, dict(packed["state"][number])


def _makes_scheduler(given: Any) -> bool:
    """Our schedules are functions too, but of a number."""
    if not callable(given) or hasattr(given, "base_lr"):
        return False
    try:
        given(1)
    except (TypeError, AttributeError):
        return True
    return False


def _step_sparsely(optimizer: torch.optim.Optimizer) -> None:
    """It leaves the rows alone that the batch has not used, which are those without a gradient."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    for param in params:
        param.grad = param.grad.to_sparse(1)
    optimizer.step()
    for param in params:
        param.grad = param.grad.to_dense()


def _settings_of(group: Group) -> dict[Any, Any]:
    return settings_in({key: value for key, value in group.items() if key != "params"})


def _assign_settings(group: Group, settings: dict[Any, Any]) -> None:
    own = {key: value for key, value in group.items() if key != "params"}
    added = {path[0]: value for path, value in settings.items() if len(path) == 1}
    group.update(added | with_settings(own, settings))


def _laid_out(state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """`state` in its parameter's shape and layout, which fused kernels take for granted."""

    def placed(path: tuple[Any, ...], value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or path[0] in COUNTERS:
            return value
        if is_sharded(param):
            return value if is_sharded(value) or not value.ndim else distributed_like(value, param)
        is_elementwise = torch.atleast_1d(value).shape == torch.atleast_1d(param).shape
        return (
            torch.empty_like(param.data).copy_(value.view(param.shape)) if is_elementwise else value
        )

    return map_with_paths(placed, dict(state))
