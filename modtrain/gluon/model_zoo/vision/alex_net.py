"""AlexNet, in the form of Krizhevsky's "One weird trick", 2014."""

from typing import Any

from ...._files import StrPath
from ...hybrid_block import HybridBlock
from ...nn import Conv2D, Dense, Dropout, Flatten, MaxPool2D
from ..model_store import with_weights
from .parts import Classifier, chain


class AlexNet(Classifier):
    """Five convolutions and three dense layers."""

    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(
                *(Conv2D(64, 11, 4, 2, activation="relu"), MaxPool2D(3, 2)),
                *(Conv2D(192, 5, padding=2, activation="relu"), MaxPool2D(3, 2)),
                *(Conv2D(each, 3, padding=1, activation="relu") for each in (384, 256, 256)),
                *(MaxPool2D(3, 2), Flatten()),
                *(Dense(4096, "relu"), Dropout(0.5), Dense(4096, "relu"), Dropout(0.5)),
            )
            self.output = Dense(classes)


def alexnet(
    pretrained: bool = False, ctx: Any = None, root: StrPath | None = None, **kwargs: Any
) -> HybridBlock:
    """AlexNet. The arguments are those of `get_model`."""
    return with_weights(AlexNet(**kwargs), "alexnet", pretrained, ctx, root)


MODELS = {"alexnet": alexnet}
