"""VGG: Simonyan and Zisserman, 2014."""

from collections.abc import Sequence
from typing import Any

from .... import initializer
from ...._files import StrPath
from ...hybrid_block import HybridBlock
from ...nn import BatchNorm, Conv2D, Dense, Dropout, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, chain, relu, variant

_FILTERS = [64, 128, 256, 512, 512]

# By depth: the convolutions of each stage, and their filters.
vgg_spec = {
    11: ([1, 1, 2, 2, 2], _FILTERS),
    13: ([2, 2, 2, 2, 2], _FILTERS),
    16: ([2, 2, 3, 3, 3], _FILTERS),
    19: ([2, 2, 4, 4, 4], _FILTERS),
}


class VGG(Classifier):
    """For each of `layers`, that many convolutions with its `filters`, and then max pooling."""

    def __init__(
        self,
        layers: Sequence[int],
        filters: Sequence[int],
        classes: int = 1000,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        he = initializer.Xavier(rnd_type="gaussian", factor_type="out", magnitude=2)
        with self.name_scope():
            self.features = features = chain()
            for count, channels in zip(layers, filters, strict=True):
                for _ in range(count):
                    features.add(Conv2D(channels, 3, padding=1, weight_initializer=he))
                    features.add(*[BatchNorm()] if batch_norm else (), relu())
                features.add(MaxPool2D(strides=2))
            for _ in range(2):
                features.add(Dense(4096, "relu", weight_initializer="normal"), Dropout(0.5))
            self.output = Dense(classes, weight_initializer="normal")


def get_vgg(
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """The VGG with this many layers. Other arguments are those of `get_model`."""
    name = f"vgg{num_layers}{'_bn' * bool(kwargs.get('batch_norm'))}"
    return with_weights(VGG(*vgg_spec[num_layers], **kwargs), name, pretrained, ctx, root)


MODELS = {(name := f"vgg{depth}"): variant(get_vgg, name, depth) for depth in vgg_spec} | {
    (name := f"vgg{depth}_bn"): variant(get_vgg, name, depth, batch_norm=True) for depth in vgg_spec
}
