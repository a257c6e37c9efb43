"""SqueezeNet: Iandola and others, 2016."""

from typing import Any

from ...._files import StrPath
from ...hybrid_block import HybridBlock
from ...nn import AvgPool2D, Conv2D, Dropout, Flatten, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, branches, chain, relu, variant

# By version: the stem's channels and size, and after each pooling, the fire modules' squeezes.
_VERSIONS = {
    "1.0": ((96, 7), [(16, 16, 32), (32, 48, 48, 64), (64,)]),
    "1.1": ((64, 3), [(16, 16), (32, 32), (48, 48, 64, 64)]),
}


class SqueezeNet(Classifier):
    """`version` is "1.0", or the lighter "1.1"."""

    def __init__(self, version: str, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if version not in _VERSIONS:
            raise ValueError(f"version must be one of {list(_VERSIONS)}, but is {version!r}")
        stem, stages = _VERSIONS[version]
        with self.name_scope():
            self.features = chain(Conv2D(*stem, strides=2), relu())
            for squeezes in stages:
                self.features.add(MaxPool2D(3, 2, ceil_mode=True), *map(_fire, squeezes))
            self.features.add(Dropout(0.5))
            self.output = chain(Conv2D(classes, 1), relu(), AvgPool2D(13), Flatten())


def _fire(squeeze: int) -> HybridBlock:
    def convolution(channels: int, size: int) -> HybridBlock:
        return chain(Conv2D(channels, size, padding=size // 2), relu())

    narrow = convolution(squeeze, 1)
    return chain(narrow, branches(convolution(4 * squeeze, 1), convolution(4 * squeeze, 3)))


def get_squeezenet(
    version: str,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """The SqueezeNet of this version. Other arguments are those of `get_model`."""
    return with_weights(
        SqueezeNet(version, **kwargs), f"squeezenet{version}", pretrained, ctx, root
    )


MODELS = {
    f"squeezenet{version}": variant(
        get_squeezenet, f"squeezenet{version.replace('.', '_')}", version
    )
    for version in _VERSIONS
}
