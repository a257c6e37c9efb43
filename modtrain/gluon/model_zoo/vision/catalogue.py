"""All networks by name."""

from collections.abc import Callable
from typing import Any

from ...hybrid_block import HybridBlock
from . import alex_net, densenet, inception, mobilenet, resnet, squeezenet, vgg

_MODELS: dict[str, Callable[..., Any]] = {
    name: build
    for family in (alex_net, densenet, inception, mobilenet, resnet, squeezenet, vgg)
    for name, build in family.MODELS.items()
}


def get_model(name: str, **kwargs: Any) -> HybridBlock:
    """A network by its name, such as "resnet50_v1" or "mobilenetv2_1.0".

    It takes `classes`, and the family's own arguments. With `pretrained=True`, it gets its weights
    from the folder `root`, and puts them on `ctx`. Otherwise it has yet to be initialized.
    """
    if name.lower() not in _MODELS:
        raise ValueError(f"the model zoo has no '{name}', only {', '.join(_MODELS)}")
    return _MODELS[name.lower()](**kwargs)


# Each is a function too, such as `mobilenet_v2_1_0`.
_functions = {build.__name__: build for build in _MODELS.values()}
__all__ = sorted(["get_model", *_functions])
globals().update(_functions)
