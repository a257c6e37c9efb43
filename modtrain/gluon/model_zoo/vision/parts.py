"""What the networks share. The order in which layers are made decides their names."""

from collections.abc import Callable
from typing import Any

from ...contrib.nn import HybridConcurrent
from ...hybrid_block import HybridBlock
from ...nn import Activation, BatchNorm, HybridSequential


class Classifier(HybridBlock):
    """`output(features(x))`. To fine-tune, assign another `output`."""

    features: HybridSequential
    output: HybridBlock

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.output(self.features(x))


def chain(*blocks: HybridBlock) -> HybridSequential:
    sequence = HybridSequential(prefix="")
    sequence.add(*blocks)
    return sequence


def branches(*blocks: HybridBlock) -> HybridConcurrent:
    """Side by side, with their channels joined."""
    joined = HybridConcurrent(axis=1, prefix="")
    joined.add(*blocks)
    return joined


def relu() -> Activation:
    return Activation("relu")


def norm_and_relu(**settings: Any) -> tuple[BatchNorm, Activation]:
    return BatchNorm(**settings), relu()


def variant(getter: Callable[..., Any], name: str, *args: Any, **fixed: Any) -> Callable[..., Any]:
    """The function of this `name`, which builds one network of a family."""

    def build(**kwargs: Any) -> Any:
        return getter(*args, **fixed, **kwargs)

    build.__name__ = build.__qualname__ = name
    build.__doc__ = f"The network {name}. The arguments are those of `get_model`."
    return build
