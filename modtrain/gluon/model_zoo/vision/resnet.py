"""Residual networks: He and others, 2015 (v1), and with pre-activation, 2016 (v2)."""

from collections.abc import Sequence
from typing import Any

from ...._files import StrPath
from ...hybrid_block import HybridBlock
from ...nn import BatchNorm, Conv2D, Dense, Flatten, GlobalAvgPool2D, HybridSequential, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, chain, norm_and_relu, variant

_THIN, _WIDE = [64, 64, 128, 256, 512], [64, 256, 512, 1024, 2048]

# By depth: the kind of block, the blocks in each stage, and the channels of the stem and stages.
resnet_spec = {
    18: ("basic_block", [2, 2, 2, 2], _THIN),
    34: ("basic_block", [3, 4, 6, 3], _THIN),
    50: ("bottle_neck", [3, 4, 6, 3], _WIDE),
    101: ("bottle_neck", [3, 4, 23, 3], _WIDE),
    152: ("bottle_neck", [3, 8, 36, 3], _WIDE),
}


def _conv3x3(channels: int, stride: int, in_channels: int) -> Conv2D:
    return Conv2D(channels, 3, stride, 1, use_bias=False, in_channels=in_channels)


def _conv1x1(channels: int, stride: int = 1, in_channels: int = 0) -> Conv2D:
    return Conv2D(channels, 1, stride, use_bias=False, in_channels=in_channels)


class _BlockV1(HybridBlock):
    def __init__(
        self,
        channels: int,
        stride: int,
        downsample: bool = False,
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.body = chain(*self._layers(channels, stride, in_channels), BatchNorm())
        self.downsample = (
            chain(_conv1x1(channels, stride, in_channels), BatchNorm()) if downsample else None
        )

    def _layers(self, channels: int, stride: int, in_channels: int) -> list[HybridBlock]:
        raise NotImplementedError

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        branch, shortcut = self.body(x), x if self.downsample is None else self.downsample(x)
        return F.Activation(self._sum(branch, shortcut), act_type="relu")

    def _sum(self, branch: Any, shortcut: Any) -> Any:
        return branch + shortcut


class BasicBlockV1(_BlockV1):
    """Two convolutions of 3 by 3, beside a shortcut."""

    def _layers(self, channels: int, stride: int, in_channels: int) -> list[HybridBlock]:
        first = _conv3x3(channels, stride, in_channels)
        return [first, *norm_and_relu(), _conv3x3(channels, 1, channels)]

    def _sum(self, branch: Any, shortcut: Any) -> Any:
        return shortcut + branch  # This order is that of the arguments in MXNet's exports.


class BottleneckV1(_BlockV1):
    """A convolution of 3 by 3 on a quarter of the channels, beside a shortcut."""

    def _layers(self, channels: int, stride: int, in_channels: int) -> list[HybridBlock]:
        narrow = channels // 4
        return [
            *(Conv2D(narrow, 1, stride), *norm_and_relu()),
            *(_conv3x3(narrow, 1, narrow), *norm_and_relu()),
            Conv2D(channels, 1),
        ]


class _BlockV2(HybridBlock):
    def __init__(
        self,
        channels: int,
        stride: int,
        downsample: bool = False,
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        convolutions = self._convolutions(channels, stride, in_channels)
        self._depth = len(convolutions)
        for number, convolution in enumerate(convolutions, 1):
            setattr(self, f"bn{number}", BatchNorm())
            setattr(self, f"conv{number}", convolution)
        self.downsample = _conv1x1(channels, stride, in_channels) if downsample else None

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Conv2D]:
        raise NotImplementedError

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        shortcut = x
        for number in range(1, self._depth + 1):
            x = F.Activation(getattr(self, f"bn{number}")(x), act_type="relu")
            if number == 1 and self.downsample is not None:
                shortcut = self.downsample(x)
            x = getattr(self, f"conv{number}")(x)
        return x + shortcut


class BasicBlockV2(_BlockV2):
    """`BasicBlockV1`, with BatchNorm and ReLU before each convolution."""

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Conv2D]:
        return [_conv3x3(channels, stride, in_channels), _conv3x3(channels, 1, channels)]


class BottleneckV2(_BlockV2):
    """`BottleneckV1`, with BatchNorm and ReLU before each convolution."""

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Conv2D]:
        narrow = channels // 4
        return [_conv1x1(narrow), _conv3x3(narrow, stride, narrow), _conv1x1(channels)]


class _ResNet(Classifier):
    def __init__(
        self,
        block: type[HybridBlock],
        layers: Sequence[int],
        channels: Sequence[int],
        classes: int = 1000,
        thumbnail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(channels) != len(layers) + 1:
            raise ValueError(
                f"the stem and {len(layers)} stages do not fit the channels {channels}"
            )
        with self.name_scope():
            self.features = chain(*self._before_stem(), *_stem(channels[0], thumbnail))
            for number, count in enumerate(layers, 1):
                self.features.add(_stage(block, number, count, *channels[number - 1 : number + 1]))
            self.features.add(*self._after_stages())
            self.output = Dense(classes, in_units=channels[-1])

    def _before_stem(self) -> list[HybridBlock]:
        return []

    def _after_stages(self) -> list[HybridBlock]:
        return [GlobalAvgPool2D()]


class ResNetV1(_ResNet):
    """A stem, and for each of `layers` a stage of that many `block`s.

    `channels` has the stem's and each stage's. `thumbnail` makes the stem suit small images.
    """


class ResNetV2(_ResNet):
    """`ResNetV1` for blocks with pre-activation. It normalises its input."""

    def _before_stem(self) -> list[HybridBlock]:
        return [BatchNorm(scale=False, center=False)]

    def _after_stages(self) -> list[HybridBlock]:
        return [*norm_and_relu(), GlobalAvgPool2D(), Flatten()]


def _stem(channels: int, thumbnail: bool) -> list[HybridBlock]:
    if thumbnail:
        return [_conv3x3(channels, 1, 0)]
    return [Conv2D(channels, 7, 2, 3, use_bias=False), *norm_and_relu(), MaxPool2D(3, 2, 1)]


def _stage(block: Any, number: int, count: int, before: int, channels: int) -> HybridSequential:
    stage = HybridSequential(prefix=f"stage{number}_")
    with stage.name_scope():
        stride = 1 if number == 1 else 2
        stage.add(block(channels, stride, channels != before, in_channels=before, prefix=""))
        stage.add(
            *[block(channels, 1, False, in_channels=channels, prefix="") for _ in range(1, count)]
        )
    return stage


resnet_net_versions = [ResNetV1, ResNetV2]
resnet_block_versions: list[dict[str, Any]] = [
    {"basic_block": BasicBlockV1, "bottle_neck": BottleneckV1},
    {"basic_block": BasicBlockV2, "bottle_neck": BottleneckV2},
]


def get_resnet(
    version: int,
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: StrPath | None = None,
    **kwargs: Any,
) -> HybridBlock:
    """A ResNet of `version` 1 or 2. Other arguments are those of `get_model`."""
    if version not in (1, 2) or num_layers not in resnet_spec:
        raise ValueError(
            f"there are versions 1 and 2 with {list(resnet_spec)} layers, but no version "
            f"{version} with {num_layers}"
        )
    kind, layers, channels = resnet_spec[num_layers]
    block = resnet_block_versions[version - 1][kind]
    net = resnet_net_versions[version - 1](block, layers, channels, **kwargs)
    return with_weights(net, f"resnet{num_layers}_v{version}", pretrained, ctx, root)


MODELS = {
    (name := f"resnet{depth}_v{version}"): variant(get_resnet, name, version, depth)
    for version in (1, 2)
    for depth in resnet_spec
}
