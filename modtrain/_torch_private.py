"""Every use of PyTorch's private API, but for CUDA's, which is in `_cuda`.

Each name is looked up when it is needed, and may be missing. What an eager step needs then falls
back on the public API. What only a graph needs raises, and the step is not captured.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Tensors = Sequence[Tensor]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_TABLES = ("_parameters", "_buffers")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


# Kernels


def foreach(method: str, tensors: Tensors, *operands: Sequence[Any]) -> None:
    """Call an in-place `method` of each tensor with its own operands, in few kernels."""
    if kernel := getattr(torch, f"_foreach_{method}", None):
        kernel(tensors, *operands)
    else:
        for tensor, *own in zip(tensors, *operands, strict=True):
            getattr(tensor, method)(*own)


def scale_all(tensors: Tensors, factor: Tensor) -> None:
    """Multiply each by one number, which lies on their device."""
    if kernel := getattr(torch, "_foreach_mul_", None):
        kernel(list(tensors), factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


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


def submodule_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hook_tables(modules: Sequence[nn.Module]) -> list[dict[int, Any]]:
    """The live tables of all hooks that would run for these modules."""
    on_all = [getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS]
    return on_all + [getattr(module, kind) for module in modules for kind in _HOOKS]


def observing_ops(
    observe: Callable[[Any, Any, Any, Any], None],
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
    """The tensors that an ATen call says it writes to."""
    if (own := getattr(op, "_schema", None)) is None or not own.is_mutable:
        return []
    given = dict(zip((formal.name for formal in own.arguments), args, strict=False)) | kwargs
    names = [each.name for each in own.arguments if each.alias_info and each.alias_info.is_write]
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
