"""MXNet's interface from before `Module`, on top of one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from .._files import StrPath
from .._validation import as_list
from ..batch.normalise import is_array
from ..callback import BatchEndParam
from ..checkpoint import load_checkpoint, save_checkpoint
from ..context import cpu
from ..errors import CallOrderError
from ..io import ResizeIter
from ..io.adapters.epoch_iterator import one_epoch
from ..metric.shards import as_metric
from ..module.arguments import check_known
from ..module.params import DEFAULT_INITIALIZER
from . import arrays
from .module_factory import input_names, module_for

_FIT_ARGUMENTS = (
    "eval_data",
    "eval_metric",
    "epoch_end_callback",
    "batch_end_callback",
    "kvstore",
    "logger",
    "work_load_list",
    "eval_end_callback",
    "eval_batch_end_callback",
)


class FeedForward:
    """A symbol with its parameters, which `fit` leaves in `arg_params` and `aux_params`.

    `symbol` may be a function from a bucket key to a symbol. `epoch_size` is a number of batches,
    `numpy_batch_size` serves data that comes as arrays, and `kwargs` are the optimizer's settings.
    """

    def __init__(
        self,
        symbol: Any,
        ctx: Any = None,
        num_epoch: int | None = None,
        epoch_size: int | None = None,
        optimizer: Any = "sgd",
        initializer: Any = DEFAULT_INITIALIZER,
        numpy_batch_size: int = 128,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_extra_params: bool = False,
        begin_epoch: int = 0,
        *,
        engine: str | None = None,
        **kwargs: Any,
    ) -> None:
        is_symbol = hasattr(symbol, "list_arguments")
        if not (is_symbol or callable(symbol)):
            raise TypeError(f"expected a Symbol or a function that makes one, but got {symbol!r}")
        self.symbol: Any = symbol if is_symbol else None
        self.sym_gen = None if is_symbol else symbol
        self.ctx = as_list(cpu() if ctx is None else ctx)
        self.arg_params, self.aux_params = arg_params, aux_params
        self.allow_extra_params = allow_extra_params
        self.begin_epoch, self.num_epoch, self.epoch_size = begin_epoch, num_epoch, epoch_size
        self.optimizer, self.kwargs, self.initializer = optimizer, kwargs, initializer
        self.numpy_batch_size, self.engine = numpy_batch_size, engine
        self._predictor: tuple[Any, Any] = None, None

    @staticmethod
    def load(prefix: StrPath, epoch: int, ctx: Any = None, **kwargs: Any) -> FeedForward:
        """The model in a checkpoint. `fit` goes on from that epoch."""
        symbol, args, aux = load_checkpoint(prefix, epoch)
        return FeedForward(
            symbol, ctx, arg_params=args, aux_params=aux, begin_epoch=epoch, **kwargs
        )

    @staticmethod
    def create(
        symbol: Any,
        X: Any,
        y: Any = None,
        ctx: Any = None,
        num_epoch: int | None = None,
        epoch_size: int | None = None,
        optimizer: Any = "sgd",
        initializer: Any = DEFAULT_INITIALIZER,
        *args: Any,
        **kwargs: Any,
    ) -> FeedForward:
        """Make a model and train it. It takes the constructor's arguments and `fit`'s."""
        for_fit = dict(zip(_FIT_ARGUMENTS[: len(args)], args, strict=True))
        for_fit |= {name: kwargs.pop(name) for name in _FIT_ARGUMENTS if name in kwargs}
        model = FeedForward(symbol, ctx, num_epoch, epoch_size, optimizer, initializer, **kwargs)
        model.fit(X, y, **for_fit)
        return model

    def save(self, prefix: StrPath, epoch: int | None = None, remove_amp_cast: bool = True) -> None:
        """Write a checkpoint for `epoch`, by default `num_epoch`."""
        if (epoch := self.num_epoch if epoch is None else epoch) is None:
            raise ValueError("save needs an epoch, as the model has no num_epoch")
        save_checkpoint(prefix, epoch, self.symbol, *self._params("save"), remove_amp_cast)

    def fit(
        self,
        X: Any,
        y: Any = None,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: Any = "local",
        logger: Any = None,
        work_load_list: Sequence[float] | None = None,
        monitor: Any = None,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
    ) -> None:
        """Train on a source of batches, or on the arrays `X` and `y`.

        `eval_data` is a source or a pair of arrays. Missing parameters are initialised.
        """
        source = arrays.for_training(X, y, self.symbol, self.numpy_batch_size)
        eval_data = arrays.for_validation(eval_data, self.symbol, self.numpy_batch_size)
        module = self._module(source, logger=logger or logging, work_load_list=work_load_list)
        one_epoch(source, reset=True, limit=0)
        if self.epoch_size is not None:
            source = ResizeIter(source, self.epoch_size, reset_internal=False)

        def keep(epoch: int, symbol: Any, *params: Any) -> None:
            self.arg_params, self.aux_params = params

        is_named = isinstance(self.optimizer, str)
        module.fit(
            source,
            eval_data,
            eval_metric,
            [keep, *as_list(epoch_end_callback)],
            list(map(_counting_from_one, as_list(batch_end_callback))),
            kvstore,
            self.optimizer,
            self.kwargs if is_named or self.kwargs else None,
            eval_end_callback,
            eval_batch_end_callback,
            self.initializer,
            self.arg_params,
            self.aux_params,
            allow_missing=True,
            begin_epoch=self.begin_epoch,
            num_epoch=self.num_epoch,
            monitor=monitor,
        )
        self.arg_params, self.aux_params = module.get_params()

    def predict(
        self, X: Any, num_batch: int | None = None, return_data: bool = False, reset: bool = True
    ) -> Any:
        """The outputs for each sample, in NumPy; with `return_data`, (outputs, data, labels).

        Each is one array, or a list if there are several.
        """
        source = arrays.as_source(X, None, self.symbol, self.numpy_batch_size)
        found = arrays.predictions(*self._predicting(source, num_batch, reset), return_data)
        return tuple(found) if return_data else found[0]

    def score(
        self,
        X: Any,
        eval_metric: Any = "acc",
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        reset: bool = True,
    ) -> Any:
        """The value of `eval_metric` over a source of labelled batches."""
        if is_array(X):
            raise TypeError("score needs labels: pass an iterator, such as NDArrayIter(X, y)")
        module, batches = self._predicting(X, num_batch, reset)
        module.score(batches, metric := as_metric(eval_metric), None, batch_end_callback)
        return metric.get()[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictor": (None, None)}

    def _params(self, action: str) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        if self.arg_params is None:
            raise CallOrderError(f"call fit(), or give arg_params, before {action}()")
        return self.arg_params, self.aux_params or {}

    def _module(self, source: Any, **options: Any) -> Any:
        is_bucketed = getattr(source, "default_bucket_key", None) is not None
        sym_gen = self.sym_gen if is_bucketed or self.symbol is None else None
        symbol = None if sym_gen else self.symbol
        module = module_for(
            symbol, sym_gen, source, context=self.ctx, engine=self.engine, **options
        )
        self.symbol = module.symbol
        return module

    def _predicting(self, source: Any, num_batch: int | None, reset: bool) -> tuple[Any, Any]:
        """A module with the model's present parameters, and the batches of one pass."""
        args, aux = self._params("predict")
        batches = one_epoch(source, reset=reset, limit=num_batch)
        if (first := next(batches, None)) is None:
            raise ValueError("there are no batches to predict from")
        if self._predictor[0] != (wanted := (id(self.symbol), [*self.ctx], input_names(source))):
            module = self._module(source)
            module.bind(*module._describe(source, first), for_training=False)
            self._predictor = wanted, module
        module = self._predictor[1]
        if not self.allow_extra_params:
            check_known(args, self.symbol.list_arguments(), "parameter")
        module.set_params(args, aux)
        return module, chain([first], batches)


def _counting_from_one(callback: Callable[[BatchEndParam], Any]) -> Callable[[BatchEndParam], Any]:
    return lambda param: callback(param._replace(nbatch=param.nbatch + 1))
