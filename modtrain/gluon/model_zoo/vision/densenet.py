"""DenseNet-BC: Huang and others, 2016."""

from collections.abc import Sequence
from typing import Any

from ...._files import StrPath
from ...contrib.nn import Identity
from ...hybrid_block import HybridBlock
from ...nn import AvgPool2D, Conv2D, Dense, Dropout, Flatten, HybridSequential, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, branches, chain, norm_and_relu, variant

# By depth: the stem's channels, those that each layer adds, and the layers of each stage.
densenet_spec = {
    121: (64, 32, [6, 12, 24, 16]),
    161: (96, 48, [6, 12, 36, 24]),
    169: (64, 32, [6, 12, 32, 32]),
    201: (64, 32, [6, 12, 48, 32]),
}


class DenseNet(Classifier):
    """Stages whose layers each add `growth_rate` channels, through `bn_size` times as many."""

    def __init__(
        self,
        num_init_features: int,
        growth_rate: int,
        block_config: Sequence[int],
        bn_size: int = 4,
        dropout: float = 0,
        classes: int = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        channels = num_init_features
        with self.name_scope():
            stem = Conv2D(channels, 7, 2, 3, use_bias=False)
            self.features = features = chain(stem, *norm_and_relu(), MaxPool2D(3, 2, 1))
            for number, count in enumerate(block_config, 1):
                features.add(stage := HybridSequential(prefix=f"stage{number}_"))
                with stage.name_scope():
                    stage.add(*[_layer(growth_rate, bn_size, dropout) for _ in range(count)])
                channels += count * growth_rate
                if number < len(block_config):
                    channels //= 2
                    features.add(chain(*_convolution(channels, 1), AvgPool2D(2, 2)))
            features.add(*norm_and_relu(), AvgPool2D(7), Flatten())
            self.output = Dense(classes)


def _convolution(channels: int, size: int) -> list[HybridBlock]:
    return [*norm_and_relu(), Conv2D(channels, size, padding=size // 2, use_bias=False)]


def _layer(growth_rate: int, bn_size: int, dropout: float) -> HybridBlock:
    new = chain(*_convolution(bn_size * growth_rate, 1), *_convolution(growth_rate, 3))
    new.add(*[Dropout(dropout)] if dropout else ())
    return branches(Identity(), new)


def get_densenet(
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """The DenseNet with this many layers. Other arguments are those of `get_model`."""
    net = DenseNet(*densenet_spec[num_layers], **kwargs)
    return with_weights(net, f"densenet{num_layers}", pretrained, ctx, root)


MODELS = {(name := f"densenet{n}"): variant(get_densenet, name, n) for n in densenet_spec}
