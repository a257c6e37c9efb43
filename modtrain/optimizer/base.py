"""What all optimizers share: rates, multipliers, update counts and the registry."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from .._registry import Registry
from ..errors import ModtrainWarning
from ..ndarray import NDArray
from ..ndarray.interop import as_tensor

__all__ = ["Optimizer", "create", "register"]

Index = int | str
C = TypeVar("C", bound=type)


class Optimizer:
    """The base of optimizers. A subclass defines `update` and, if it has state, `create_state`.

    Args:
        rescale_grad: multiplies the gradient, which is a sum over rows; usually 1 / batch size.
        param_idx2name: each index's parameter name. With it, only names that end in `_weight` or
            `_gamma` decay; without it, everything does.
        wd: weight decay.
        clip_gradient: clamps each element of the rescaled gradient to this magnitude.
        learning_rate: 0.01 by default. If given, it replaces the `base_lr` of `lr_scheduler`.
        lr_scheduler: a callable from the number of updates to the rate.
        sym: the symbol whose variables' `lr_mult` and `wd_mult` attributes apply.
        begin_num_update: how many updates came before, when a run is resumed.
        multi_precision: update 16-bit weights through a float32 copy. A Module's weights are
            float32 in any case.
        param_dict: for each index, an object whose `lr_mult` and `wd_mult` overrule all others.
    """

    opt_registry: ClassVar[dict[str, type[Optimizer]]]
    _default_lr: ClassVar[float] = 0.01
    _decays_by_name = True
    # MXNet's SGD and its kin keep (state, float32 copy); the others keep the copy first.
    _master_copy_last: ClassVar[bool] = False

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Any, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: Any = None,
        sym: Any = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        if not isinstance(param_idx2name, Mapping | None):
            raise TypeError(
                f"param_idx2name must be a dict from index to name, but is {param_idx2name!r}"
            )
        if lr_scheduler is None:
            learning_rate = self._default_lr if learning_rate is None else learning_rate
        elif not callable(lr_scheduler):
            raise TypeError(
                f"lr_scheduler must be an LRScheduler, but is {lr_scheduler!r}. One of PyTorch's "
                "needs its own optimizer as optimizer=."
            )
        elif learning_rate is not None:
            self._hand_rate_to(lr_scheduler, learning_rate)

        self.lr: Any = learning_rate
        self.lr_scheduler = lr_scheduler
        self.rescale_grad = rescale_grad
        self.wd = wd
        self.clip_gradient = clip_gradient
        self.multi_precision = multi_precision
        self.aggregate_num = 0

        self.begin_num_update = begin_num_update
        self.num_update = begin_num_update
        self._index_update_count: dict[Index, int] = {}
        self._all_index_update_counts = {0: self._index_update_count}

        self.idx2name = dict(param_idx2name or {})
        self.param_dict = param_dict or {}
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self.lr_mult: dict[Index, float] = {}
        self.wd_mult: dict[Index, float] = {}
        self.set_lr_mult({})
        self.set_wd_mult({})

    def _hand_rate_to(self, scheduler: Any, learning_rate: float) -> None:
        scheduler.base_lr = learning_rate
        start = getattr(scheduler, "base_lr_orig", learning_rate)
        if learning_rate not in (start, self._default_lr):
            warnings.warn(
                f"learning_rate={learning_rate} has no effect: as in MXNet, a "
                f"{type(scheduler).__name__} starts from its own base_lr, {start}. "
                "Give the rate to the schedule as base_lr.",
                ModtrainWarning,
                stacklevel=4,
            )

    @staticmethod
    def register(klass: C) -> C:
        """A class decorator: lets `create` and `fit` find an optimizer by its class's name."""
        return _registry.register(klass)

    @staticmethod
    def create_optimizer(name: str, **kwargs: Any) -> Optimizer:
        """The optimizer registered as `name`, in any case, built from `kwargs`."""
        return _registry.create(name, **kwargs)

    def create_state(self, index: Index, weight: NDArray) -> Any:
        """What `update` keeps between steps for one parameter."""
        return None

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        """Change `weight` and `state` in place."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(index, weight, grad, state)"
        )

    def create_state_multi_precision(self, index: Index, weight: NDArray) -> Any:
        """`create_state`; under `multi_precision`, paired with a copy of a 16-bit weight."""
        if not self._needs_master_copy(weight):
            return self.create_state(index, weight)
        master = NDArray(as_tensor(weight).float(), weight.context)
        state = self.create_state(index, master)
        return (state, master) if self._master_copy_last else (master, state)

    def update_multi_precision(
        self, index: Index, weight: NDArray, grad: NDArray, state: Any
    ) -> None:
        """`update`, on a state from `create_state_multi_precision`."""
        if not self._needs_master_copy(weight):
            self.update(index, weight, grad, state)
            return
        master, inner = reversed(state) if self._master_copy_last else state
        self.update(index, master, NDArray(as_tensor(grad).float(), grad.context), inner)
        as_tensor(weight).copy_(as_tensor(master))

    def _needs_master_copy(self, weight: NDArray) -> bool:
        return self.multi_precision and as_tensor(weight).dtype in (torch.float16, torch.bfloat16)

    @property
    def learning_rate(self) -> float:
        """The rate now, before any parameter's multiplier."""
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Change the rate of an optimizer that has no schedule."""
        if self.lr_scheduler is not None:
            # Scripts catch this class, which is what MXNet raises.
            raise UserWarning(
                "the rate comes from lr_scheduler, so set_learning_rate would have no effect: "
                "change the schedule, or set lr_scheduler to None first"
            )
        self.lr = lr

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Replace the rate's multipliers, by name or index. The symbol's fill in the rest."""
        self.lr_mult = {**self._symbol_multipliers("__lr_mult__"), **args_lr_mult}

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Replace weight decay's multipliers, by name or index. The symbol's fill in the rest.

        In a symbol, any other name gets 0 unless it ends in `_weight` or `_gamma`.
        """
        names = self.idx2name.values() if self._decays_by_name else ()
        spared = (name for name in names if not name.endswith(("_weight", "_gamma")))
        self.wd_mult = dict.fromkeys(spared, 0.0)
        self.wd_mult.update(self._symbol_multipliers("__wd_mult__"))
        self.wd_mult.update(args_wd_mult)

    def _symbol_multipliers(self, key: str) -> dict[Index, float]:
        attrs, names = self.sym_info or ({}, ())
        return {name: float(attrs[name][key]) for name in names if key in attrs.get(name, ())}

    def _multiplier(self, index: Index, kind: str) -> float:
        """One parameter's "lr_mult" or "wd_mult"."""
        if index in self.param_dict:
            return getattr(self.param_dict[index], kind)
        table = getattr(self, kind)
        return table[index] if index in table else table.get(self.idx2name.get(index), 1.0)

    def _get_lr(self, index: Index) -> float:
        return self._get_lrs([index])[0]

    def _get_lrs(self, indices: Iterable[Index]) -> list[float]:
        rate = self.learning_rate
        return [rate * self._multiplier(index, "lr_mult") for index in indices]

    def _get_wd(self, index: Index) -> float:
        return self._get_wds([index])[0]

    def _get_wds(self, indices: Iterable[Index]) -> list[float]:
        return [self.wd * self._multiplier(index, "wd_mult") for index in indices]

    def _update_count(self, index: Index | list[Index] | tuple[Index, ...]) -> None:
        """Count one more update of a parameter, or of several. `num_update` is the most of any."""
        counts = self._index_update_count
        for one in index if isinstance(index, list | tuple) else (index,):
            counts[one] = counts.get(one, self.begin_num_update) + 1
            self.num_update = max(self.num_update, counts[one])

    def _set_current_context(self, device_id: int) -> None:
        """Count apart for each device, so that updating replicas does not hurry the schedule."""
        self._index_update_count = self._all_index_update_counts.setdefault(device_id, {})


_registry = Registry(Optimizer, "optimizer")
Optimizer.opt_registry = _registry.classes
register = Optimizer.register
create = Optimizer.create_optimizer
