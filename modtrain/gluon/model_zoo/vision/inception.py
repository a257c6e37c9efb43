"""Inception v3: Szegedy and others, 2015. It takes images of 299 by 299."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...._files import StrPath
from ...contrib.nn import HybridConcurrent
from ...hybrid_block import HybridBlock
from ...nn import AvgPool2D, Conv2D, Dense, Dropout, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, branches, chain, norm_and_relu

_ROW, _COLUMN = (1, 7), (7, 1)


class Inception3(Classifier):
    """The network without its auxiliary classifier."""

    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        modules: dict[str, Callable[[], list[HybridBlock]]] = {
            **{f"A{n}_": partial(_a, pooled) for n, pooled in enumerate((32, 64, 64), 1)},
            "B_": _b,
            **{f"C{n}_": partial(_c, width) for n, width in enumerate((128, 160, 160, 192), 1)},
            "D_": _d,
            "E1_": _e,
            "E2_": _e,
        }
        with self.name_scope():
            self.features = chain(
                *(_unpadded(32, 3, 2), _unpadded(32, 3), _conv(64, 3), MaxPool2D(3, 2)),
                *(_conv(80), _unpadded(192, 3), MaxPool2D(3, 2)),
            )
            for prefix, make_branches in modules.items():
                self.features.add(module := HybridConcurrent(axis=1, prefix=prefix))
                with module.name_scope():
                    module.add(*make_branches())
            self.features.add(AvgPool2D(8), Dropout(0.5))
            self.output = Dense(classes)


def _unpadded(channels: int, size: Any, stride: int = 1, padding: Any = 0) -> HybridBlock:
    convolution = Conv2D(channels, size, stride, padding, use_bias=False)
    return chain(convolution, *norm_and_relu(epsilon=0.001))


def _conv(channels: int, size: int | tuple[int, int] = 1) -> HybridBlock:
    """It keeps the size of the image."""
    sides = (size, size) if isinstance(size, int) else size
    return _unpadded(channels, sides, padding=[side // 2 for side in sides])


def _averaged(channels: int) -> HybridBlock:
    return chain(AvgPool2D(3, 1, 1), _conv(channels))


def _a(pooled: int) -> list[HybridBlock]:
    return [
        chain(_conv(64)),
        chain(_conv(48), _conv(64, 5)),
        chain(_conv(64), _conv(96, 3), _conv(96, 3)),
        _averaged(pooled),
    ]


def _b() -> list[HybridBlock]:
    return [
        chain(_unpadded(384, 3, 2)),
        chain(_conv(64), _conv(96, 3), _unpadded(96, 3, 2)),
        chain(MaxPool2D(3, 2)),
    ]


def _c(width: int) -> list[HybridBlock]:
    return [
        chain(_conv(192)),
        chain(_conv(width), _conv(width, _ROW), _conv(192, _COLUMN)),
        chain(*(_conv(width, size) for size in ((1, 1), _COLUMN, _ROW, _COLUMN)), _conv(192, _ROW)),
        _averaged(192),
    ]


def _d() -> list[HybridBlock]:
    return [
        chain(_conv(192), _unpadded(320, 3, 2)),
        chain(_conv(192), _conv(192, _ROW), _conv(192, _COLUMN), _unpadded(192, 3, 2)),
        chain(MaxPool2D(3, 2)),
    ]


def _e() -> list[HybridBlock]:
    def split() -> HybridBlock:
        return branches(chain(_conv(384, (1, 3))), chain(_conv(384, (3, 1))))

    return [
        chain(_conv(320)),
        chain(chain(_conv(384)), split()),
        chain(chain(_conv(448), _conv(384, 3)), split()),
        _averaged(192),
    ]


def inception_v3(
    pretrained: bool = False, ctx: Any = None, root: StrPath | None = None, **kwargs: Any
) -> HybridBlock:
    """Inception v3. The arguments are those of `get_model`."""
    return with_weights(Inception3(**kwargs), "inceptionv3", pretrained, ctx, root)


MODELS = {"inceptionv3": inception_v3}
