"""MobileNet: Howard and others, 2017; and MobileNetV2: Sandler and others, 2018."""

from collections.abc import Callable
from typing import Any

from ...._files import StrPath
from ...hybrid_block import HybridBlock
from ...nn import BatchNorm, Conv2D, Dense, Flatten, GlobalAvgPool2D, HybridSequential
from ..model_store import with_weights
from .parts import Classifier, chain, relu, variant

# Each stage's channels, its layers, and its first layer's stride.
_STAGES = ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
_STAGES_V2 = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))

_MULTIPLIERS = (1.0, 0.75, 0.5, 0.25)


class RELU6(HybridBlock):
    """Limits each value to the range from 0 to 6."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.clip(x, 0, 6, name="relu6")


class LinearBottleneck(HybridBlock):
    """A depthwise convolution on `t` times `in_channels`, with a shortcut where shapes allow."""

    def __init__(self, in_channels: int, channels: int, t: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_shortcut, wide = stride == 1 and in_channels == channels, in_channels * t
        with self.name_scope():
            self.out = HybridSequential()
            self.out.add(
                *_conv(wide, RELU6), *_conv(wide, RELU6, 3, stride, wide), *_conv(channels)
            )

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.elemwise_add(self.out(x), x) if self.use_shortcut else self.out(x)


class MobileNet(Classifier):
    """Depthwise separable convolutions, with `multiplier` times the usual channels."""

    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(*_conv(before := int(32 * multiplier), relu, 3, 2))
            for channels, stride in _layers(_STAGES, multiplier):
                self.features.add(*_conv(before, relu, 3, stride, before), *_conv(channels, relu))
                before = channels
            self.features.add(GlobalAvgPool2D(), Flatten())
            self.output = Dense(classes)


class MobileNetV2(Classifier):
    """Inverted residual blocks, with `multiplier` times the usual channels."""

    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = features = HybridSequential(prefix="features_")
            with features.name_scope():
                features.add(*_conv(before := int(32 * multiplier), RELU6, 3, 2))
                for number, (channels, stride) in enumerate(_layers(_STAGES_V2, multiplier)):
                    features.add(LinearBottleneck(before, channels, 6 if number else 1, stride))
                    before = channels
                features.add(*_conv(int(1280 * max(multiplier, 1)), RELU6), GlobalAvgPool2D())
            self.output = output = HybridSequential(prefix="output_")
            with output.name_scope():
                output.add(Conv2D(classes, 1, use_bias=False, prefix="pred_"), Flatten())


def _conv(
    channels: int,
    activation: Callable[[], HybridBlock] | None = None,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
) -> list[HybridBlock]:
    convolution = Conv2D(channels, size, stride, size // 2, groups=groups, use_bias=False)
    return [convolution, BatchNorm(), *([activation()] if activation else [])]


def _layers(stages: Any, multiplier: float) -> list[tuple[int, int]]:
    """The channels and the stride of each."""
    return [
        (int(channels * multiplier), 1 if layer else stride)
        for channels, count, stride in stages
        for layer in range(count)
    ]


def get_mobilenet(
    multiplier: float,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """The MobileNet of this width. Other arguments are those of `get_model`."""
    net = MobileNet(multiplier, **kwargs)
    return with_weights(net, f"mobilenet{float(multiplier)}", pretrained, ctx, root)


def get_mobilenet_v2(
    multiplier: float,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """The MobileNetV2 of this width. Other arguments are those of `get_model`."""
    net = MobileNetV2(multiplier, **kwargs)
    return with_weights(net, f"mobilenetv2_{float(multiplier)}", pretrained, ctx, root)


MODELS = {
    f"{stem}{each}": variant(getter, f"{function}{each}".replace(".", "_"), each)
    for getter, stem, function in (
        (get_mobilenet, "mobilenet", "mobilenet"),
        (get_mobilenet_v2, "mobilenetv2_", "mobilenet_v2_"),
    )
    for each in _MULTIPLIERS
}
