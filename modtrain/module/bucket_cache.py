"""The modules behind a `BucketingModule`: one for each key, all on the default one's arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from .._optional import import_mxnet, is_mxnet, is_mxnet_loaded
from .._validation import as_list
from ..batch.data_batch import DataDesc
from ..batch.normalise import Batch, InputSpec, bucket_keys, desc_with_rows, provided_by, read_batch
from ..batch.rows import describe_source, full_batch_size
from ..errors import ParameterError, ShapeError
from ..name import NameManager
from ..symbol import load as load_symbol
from .module import Module
from .monitoring import MonitorHook

SymbolGenerator = Callable[[Any], tuple[Any, Any, Any]]


class BucketCache(dict[Hashable, Module]):
    """Each bucket's module, made on first use. `options` go to their constructor."""

    def __init__(
        self, sym_gen: SymbolGenerator, default_key: Hashable, options: Mapping[str, Any]
    ) -> None:
        self._sym_gen, self.default_key, self._options = sym_gen, default_key, dict(options)
        self.grad_req: Any = "write"
        self.monitor_hooks: list[MonitorHook] = []
        self._resumed: dict[str, Any] = {}
        self.add(default_key)

    def __missing__(self, key: Hashable) -> Module:
        return self.add(key)

    @property
    def default(self) -> Module:
        """The module that owns the parameters and the optimizer."""
        return self[self.default_key]

    def add(self, key: Hashable, symbol: Any = None) -> Module:
        """Make the module of `key`, from `symbol` or else from the generator's."""
        generated, data_names, label_names = self._generate(key)
        symbol, options = generated if symbol is None else symbol, self._options
        if key != self.default_key:
            used = symbol.list_arguments()
            fixed = [name for name in self.default._fixed_param_names if name in used]
            options = options | {"engine": self.default._engine.name, "fixed_param_names": fixed}
        module = Module(symbol, data_names, label_names, **options)
        if key != self.default_key:
            self._check_params(key, module)
        module._monitor_hooks, self[key] = self.monitor_hooks, module
        module._engine.join_buckets(self.default._engine, str(key))
        return module

    def load(self, symbols: Mapping[Hashable, Any], *params: Mapping[str, Any] | None) -> None:
        """Take these symbols or symbol files, and parameters, in the place of new ones."""
        is_real = is_mxnet(self.default.symbol, "symbol.Symbol")
        load = import_mxnet().sym.load if is_real else load_symbol
        for key in sorted(symbols, key=lambda key: key != self.default_key):
            self.add(key, load(given) if isinstance(given := symbols[key], str) else given)
        self.default._unbound_params, self.default.params_initialized = list(params), True

    def bind(self, key: Hashable, data_shapes: Any, label_shapes: Any) -> None:
        """Bind a bucket as the default one is bound, to the same arrays."""
        module, default, grad_req = self[key], self.default, self.grad_req
        if not isinstance(grad_req, str):
            wanted = default._exec_group.grad_req
            grad_req = {name: wanted[name] for name in module._engine.arg_names if name in wanted}
        module.bind(
            data_shapes,
            label_shapes,
            default.for_training,
            default.inputs_need_grad,
            force_rebind=True,
            shared_module=default,
            grad_req=grad_req,
        )
        group = module._exec_group
        group.label_check = default._exec_group.label_check
        if len(state := self._resumed.pop(str(key), ())) == len(group.execs):
            group.load_executors_state_dict(state)

    def unbind(self) -> None:
        """Have all but the default bucket bound afresh at their next use."""
        for key, module in self.items():
            module.binded &= key == self.default_key

    def state_dict(self) -> dict[str, Any]:
        """What decides how each bucket computes its next steps."""
        bound = {
            str(key): each._exec_group.executors_state_dict()
            for key, each in self.items()
            if each.binded
        }
        del bound[str(self.default_key)]
        return {"compiled": self._bucket_budget.compiled, "executors": self._resumed | bound}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Each bucket takes up its own as it is next bound."""
        self.unbind()
        self._bucket_budget.compiled, self._resumed = state["compiled"], state["executors"]

    def describe(self, source: Any, first: Any) -> tuple[list[DataDesc], list[DataDesc]]:
        """The default bucket's data and labels for `source`, whatever its `first` batch's key."""
        default = self.default
        if self.key_of(first) == self.default_key:
            return describe_source(source, first, default._inputs())
        data, labels = provided_by(source)
        provided = data
        if not provided and not default.binded:
            raise ShapeError(
                f"the shapes of the default bucket {self.default_key!r} are not known: the source "
                "has no provide_data, and starts in another bucket. Call bind() with them first."
            )
        data, labels = (data, labels) if provided else default._exec_group.bound_descs
        inputs = InputSpec.described_by(data, labels, default.label_names)
        rows = full_batch_size(self._read_unbound(first, inputs), provided, inputs)
        return [desc_with_rows(d, rows) for d in data], [desc_with_rows(d, rows) for d in labels]

    def key_of(self, source: Any) -> Hashable:
        """The bucket that a batch names, or else the default one."""
        keys = list(dict.fromkeys(key for key in bucket_keys(source) if key is not None))
        if len(keys) > 1:
            raise ShapeError(
                f"the batch has the bucket keys {keys}. All devices run one graph in a step, so "
                "the batches in a list need the same bucket_key."
            )
        return keys[0] if keys else self.default_key

    def read(self, source: Any, *, labels_optional: bool = True) -> Batch:
        """`source`, matched to the inputs of its bucket."""
        if (module := self[self.key_of(source)]).binded:
            return module._read(source, labels_optional=labels_optional)
        return self._read_unbound(source, self.default._inputs(), labels_optional)

    def ready_for(self, source: Any) -> Hashable:
        """The key of `source`, whose bucket is then bound."""
        key = self.key_of(source)
        module, group = self[key], self.default._exec_group
        # A bucket that has only predicted has yet to learn where its labels keep their rows.
        if module.binded and (module._exec_group.bound_descs[1] or not group.bound_descs[1]):
            return key
        batch = self.read(source)
        if module.binded and not any(shard.labels for shard in batch.shards):
            return key
        axes = {**batch.inputs.axes, **group.inputs.axes}
        batch = batch._replace(inputs=InputSpec(batch.inputs.data, batch.inputs.labels, axes))
        batch = batch.described()
        # A bucket's first batch may be short, and the graph may be written for a full one.
        with suppress(ShapeError):
            self.bind(key, *batch.describe(group.batch_size))
            return key
        self.bind(key, *batch.describe(sum(batch.rows())))
        return key

    def rows_to_run(self, batch: Batch) -> Batch:
        """`batch` as its bucket can run it. One warning about padding serves all buckets."""
        key = self.ready_for(batch.source)
        module, default = self[key], self.default
        module._has_warned_of_padding = default._has_warned_of_padding
        batch = module._rows_to_run(self.read(batch.source))
        default._has_warned_of_padding = module._has_warned_of_padding
        if self.key_of(batch.source) != key:
            # A dict that had to be filled up has become a DataBatch.
            for shard in batch.shards:
                shard.source.bucket_key = key
        return batch

    @property
    def _bucket_budget(self) -> Any:
        return self.default._engine.bucket_budget

    def _read_unbound(self, source: Any, usual: InputSpec, labels_optional: bool = True) -> Batch:
        """`source`, with its arrays in the default bucket's order if it has the same inputs."""
        module = self[self.key_of(source)]
        if set(module.data_names) != set(usual.data):
            usual = InputSpec(tuple(module.data_names), tuple(module.label_names), usual.axes)
        return read_batch(source, usual, labels_optional=labels_optional)

    def _generate(self, key: Hashable) -> tuple[Any, list[str], list[str]]:
        # Layers without names are numbered afresh, so that every bucket calls them the same.
        with NameManager(), ExitStack() as stack:
            if is_mxnet_loaded():
                stack.enter_context(import_mxnet().name.NameManager())
            made = self._sym_gen(key)
        if not isinstance(made, (tuple, list)) or len(made) != 3:
            raise TypeError(
                f"sym_gen must return (symbol, data_names, label_names), but gave {made!r} "
                f"for the key {key!r}"
            )
        return made[0], as_list(made[1]), as_list(made[2])

    def _check_params(self, key: Hashable, module: Module) -> None:
        owned = {*self.default._param_names, *self.default._aux_names}
        if extra := [n for n in (*module._param_names, *module._aux_names) if n not in owned]:
            raise ParameterError(
                f"bucket {key!r} has the parameter '{extra[0]}', which the default bucket "
                f"{self.default_key!r} lacks. The default bucket must have all parameters, "
                "and layers that share one must give it the same name."
            )
