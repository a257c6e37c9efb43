"""Every use of PyTorch's private API, but for CUDA's, which is in `_cuda`.

Each name is looked up when it is needed, and may be missing. What an eager step needs then falls
back on the public API. What only a graph needs raises, and the step is not captured.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Tensors = Sequence[Tensor]

_TENSOR_TABLES = ("_parameters", "_buffers")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# By default, Dynamo saves a few guards on what scripts seldom change.
_ALL_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_recursive_dict_tags_for_guards": False,
}
# It would put PyTorch's functions in the place of NumPy's, and raise another class for `assert`.
_PYTHON_AS_IT_IS = {
    "trace_numpy": False,
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
}


# Kernels


def foreach(method: str, tensors: Tensors, *operands: Sequence[Any]) -> None:
    """Call an in-place `method` of each tensor with its own operands, in few kernels."""
    foreach_kernel(method)(tensors, *operands)


def foreach_kernel(method: str) -> Callable[..., Any]:
    """Calls a `method` of each tensor in a list. An operand is a list too, or serves them all."""

    def one_by_one(tensors: Tensors, *operands: Any, **numbers: Any) -> list[Tensor]:
        lists = [each if isinstance(each, Sequence) else [each] * len(tensors) for each in operands]
        calls = zip(tensors, *lists, strict=True)
        return [getattr(tensor, method)(*own, **numbers) for tensor, *own in calls]

    return getattr(torch, f"_foreach_{method}", one_by_one)


def norms(tensors: Tensors, order: float, dtype: Any = None) -> Tensors:
    if kernel := getattr(torch, "_foreach_norm", None):
        return kernel(tensors, order, dtype=dtype)
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def fused_optimizer(name: str) -> Callable[..., None] | None:
    """The one-pass kernel behind `torch.optim`'s "sgd" or "adam"."""
    return getattr(torch, f"_fused_{name}_", None)


def standard_gamma(alpha: Tensor) -> Tensor:
    if hasattr(torch, "_standard_gamma"):
        return torch._standard_gamma(alpha)
    return torch.distributions.Gamma(alpha, 1.0, validate_args=False).rsample()


# Autograd


def autograd_grad(roots: Tensors, seeds: Tensors, leaves: Tensors) -> Any:
    """`torch.autograd.grad` less its checks of the seeds, which import SymPy and take a second."""
    try:
        run = torch.autograd.Variable._execution_engine.run_backward
    except AttributeError:
        return torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    return run(roots, seeds, False, False, leaves, allow_unreachable=True, accumulate_grad=False)


def backward(roots: Tensors, seeds: Tensors) -> None:
    """`torch.autograd.backward`, likewise."""
    if not roots:
        return
    try:
        run = torch.autograd.Variable._execution_engine.run_backward
    except AttributeError:
        torch.autograd.backward(roots, seeds)
    else:
        run(
            tuple(roots),
            tuple(seeds),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def versions(tensors: Tensors) -> list[int] | None:
    """How often each has been written to, if PyTorch tells."""
    try:
        return [tensor._version for tensor in tensors]
    except AttributeError:
        return None


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(
        getattr(tensor, _GRADIENT_HOOKS[0], None) or getattr(tensor, _GRADIENT_HOOKS[1], None)
    )


def has_saved_tensors_hooks() -> bool:
    """Whether the caller is within `saved_tensors_hooks`, as far as PyTorch tells."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is not None


@contextmanager
def gradient_hooks_suspended(tensors: Iterable[Tensor]) -> Iterator[None]:
    tables = filter(None, (getattr(t, kind, None) for t in tensors for kind in _GRADIENT_HOOKS))
    saved = [(table, dict(table)) for table in tables]
    try:
        for table, _ in saved:
            table.clear()
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


# Modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and its own buffers. Assigning any tensor to a key swaps that in."""
    if hasattr(module, "_parameters") and hasattr(module, "_buffers"):
        return module._parameters, module._buffers
    params = _Attributes(module.named_parameters(recurse=False, remove_duplicate=False))
    buffers = _Attributes(module.named_buffers(recurse=False, remove_duplicate=False))
    params.module = buffers.module = module
    return params, buffers


@contextmanager
def tensor_tables_replaced(
    modules: Sequence[nn.Module], replace: Callable[[Any], Any]
) -> Iterator[None]:
    """Within `with`, modules, of which each `has_plain_tables`, use `replace(table)`."""
    own = [(vars(module), key, vars(module)[key]) for module in modules for key in _TENSOR_TABLES]
    try:
        for attributes, key, table in own:
            attributes[key] = replace(table)
        yield
    finally:
        for attributes, key, table in own:
            attributes[key] = table


def has_plain_tables(module: nn.Module) -> bool:
    """TorchScript's lie in C++."""
    return all(isinstance(vars(module).get(key), dict) for key in _TENSOR_TABLES)


class _Attributes(dict[str, Any]):
    module: nn.Module

    def __getitem__(self, key: str) -> Any:
        return getattr(self.module, key)

    def __setitem__(self, key: str, tensor: Any) -> None:
        vars(self.module).pop(key, None)
        if isinstance(self[key], nn.Parameter) and not isinstance(tensor, nn.Parameter):
            vars(self.module)[key] = tensor  # `setattr` would refuse it. This hides the parameter.
        else:
            setattr(self.module, key, tensor)


def submodules_if_known(module: nn.Module) -> dict[str, Any]:
    """The live table of its children."""
    return getattr(module, "_modules", {})


def is_transient_buffer(module: nn.Module, key: str) -> bool:
    transient = getattr(module, "_non_persistent_buffers_set", None)
    return key not in module.state_dict() if transient is None else key in transient


def is_batch_norm(module: nn.Module) -> bool:
    public = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    return isinstance(module, getattr(nn.modules.batchnorm, "_BatchNorm", public))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile` returned, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


# For graphs and the compiler


class Untraceable(Exception):
    """Dynamo cannot make one graph of some code. It says what, as the object of a sentence."""


class _SaidOnce(list[Any]):
    """Hugging Face's methods of a logger, which have spoken in the eager steps if they had to.

    It is a list, as Dynamo writes its settings as JSON.
    """

    def __contains__(self, method: Any) -> bool:
        return getattr(method, "__name__", None) in ("warning_once", "info_once")


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile`, less its turning off the checks of `torch.distributions` for good."""
    from torch._dynamo.eval_frame import TorchPatcher

    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    function = torch.compile(function, dynamic=False, **options)
    if distribution._validate_args != validates:
        distribution.set_default_validate_args(validates)
        TorchPatcher.patch.cache_clear()  # The script's own `torch.compile` counts on that.
    return function


def all_guards() -> AbstractContextManager[Any]:
    """Within `with`, what Dynamo traces gets a guard on all that it reads, hooks included."""
    return _dynamo_settings(_ALL_GUARDS | _PYTHON_AS_IT_IS)


@contextmanager
def strict_tracing() -> Iterator[None]:
    """`all_guards`, where code that Dynamo would not run as Python does raises `Untraceable`."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._dynamo.utils import warn_once_cache

    ignoring = dict.fromkeys(("ignore_logging_functions", "ignore_logger_methods"), _SaidOnce())
    warn_once_cache.clear()
    try:
        with all_guards(), _dynamo_settings(ignoring), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # It would run a cached function afresh, and so draw again what the model drew once.
            warnings.filterwarnings("error", "Dynamo detected a call to a `functools.lru_cache`")
            yield
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    except Exception as error:
        what = str(error).strip().partition("\n")[0] or type(error).__name__
        stack = getattr(error, "real_stack", None) or ()
        place = next(
            (f for f in reversed(stack) if not f.filename.startswith(torch.__path__[0])), None
        )
        where = f"{place.name}, line {place.lineno} of {place.filename}" if place else "the model"
        raise Untraceable(f"{where}: {what}") from None


def python_side_effects() -> str | None:
    """Within a backend of `torch.compile`: what the traced code changes, other than tensors."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if output.random_calls:
        return "the state of Python's generator"
    if output.side_effects.tensor_hooks:
        return "a tensor's hooks"
    for variable in output.side_effects._get_modified_vars():
        is_new = not type(variable.mutation_type).__name__.endswith("Existing")
        # A `with` puts the stack of modes back as it was.
        if is_new or type(variable).__name__ == "TorchFunctionModeStackVariable":
            continue
        if not (assigned := output.side_effects.store_attr_mutations.get(variable)):
            return f"a {variable.python_type_name()}"
        for name, value in assigned.items():
            # Hugging Face sets a flag for the length of a pass.
            before = getattr(getattr(variable, "value", None), name, NotImplemented)
            if not value.is_python_constant() or value.as_python_constant() is not before:
                return f"'{name}'"
    return None


class Guards:
    """Made within a backend, and read once Dynamo has built the guards of that trace."""

    def __init__(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        self._guards = list(InstructionTranslator.current_tx().output.guards)

    def numbers(self) -> list[str]:
        """Those that they compare with, but for ids and versions, which differ by process."""
        number = re.compile(r"[LG]\[.* == (-?[\d.e+-]+|True|False)$")
        lines = (line for guard in self._guards for line in guard.code_list or ())
        return sorted(found[1] for line in lines if (found := number.match(line)))

    def classes(self) -> set[Any]:
        """Those of the objects that they look at."""
        return {g.guarded_class_weakref() for g in self._guards if g.guarded_class_weakref} - {None}


def global_module_hooks() -> list[dict[int, Any]]:
    """The live tables of the hooks that run for every layer."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def guarded_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what Dynamo has made of `function` if its guards hold, and else `function` itself."""
    return torch._dynamo.run(function)


def holders(tensors: Iterable[Any]) -> list[int]:
    """For each, how many references there are to it in Python and in C++, and to its memory."""
    users = torch._C._storage_Use_Count
    return [
        sys.getrefcount(t) + t._use_count() + users(t.untyped_storage()._cdata) for t in tensors
    ]


def _dynamo_settings(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    from torch._dynamo import config

    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def observing_ops(
    observe: Callable[[Any, Any, Any, Any], None] = lambda *_: None,
    before: Callable[[Any, Any, Any], None] = lambda *_: None,
) -> AbstractContextManager[Any]:
    """Within `with`, `observe(op, args, kwargs, result)` follows each ATen call."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        observe: Any
        before: Any

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Or torch would guard the hook against its compiler, which takes seconds to import.
            return False

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.before(op, args, kwargs or {})
            result = op(*args, **(kwargs or {}))
            self.observe(op, args, kwargs or {}, result)
            return result

    # On the instance, as a class is freed late, and `observe` may hold tensors.
    mode = Mode()
    mode.observe, mode.before = observe, before
    return mode


def schema(op: Any) -> Any:
    return op._schema


def written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an ATen call writes to."""
    own = getattr(op, "_schema", None)
    if own is None or not (own.is_mutable or own.name.endswith("batch_norm")):
        return []
    given = dict(zip((formal.name for formal in own.arguments), args, strict=False)) | kwargs
    names = [each.name for each in own.arguments if each.alias_info and each.alias_info.is_write]
    if given.get("training"):  # BatchNorm's schema does not tell of its statistics.
        names += ["running_mean", "running_var"]
    values = [given[name] for name in names if given.get(name) is not None]
    tensors = [t for value in values for t in (value if isinstance(value, list) else [value])]
    return [tensor for tensor in tensors if tensor.layout is torch.strided]


def unwrapped(op: Any) -> Callable[..., Any]:
    """An ATen overload less its Python wrapper."""
    return getattr(op, "_op", op)


def inductor() -> Callable[..., Any] | None:
    """The compiler behind `torch.compile`'s default backend, as a function of a graph."""
    try:
        from torch._inductor import compile
    except ImportError:
        return None
    return compile


def inductor_settings(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """For what is compiled within `with`."""
    from torch._inductor import config

    return config.patch(settings)
