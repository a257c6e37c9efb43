"""Image classifiers with MXNet's parameter names: `mx.gluon.model_zoo.vision`."""

from . import catalogue as _catalogue
from .alex_net import AlexNet
from .catalogue import *  # noqa: F403
from .densenet import DenseNet
from .inception import Inception3
from .mobilenet import MobileNet, MobileNetV2, get_mobilenet, get_mobilenet_v2
from .resnet import (
    BasicBlockV1,
    BasicBlockV2,
    BottleneckV1,
    BottleneckV2,
    ResNetV1,
    ResNetV2,
    get_resnet,
)
from .squeezenet import SqueezeNet
from .vgg import VGG, get_vgg

__all__ = [
    "VGG",
    "AlexNet",
    "BasicBlockV1",
    "BasicBlockV2",
    "BottleneckV1",
    "BottleneckV2",
    "DenseNet",
    "Inception3",
    "MobileNet",
    "MobileNetV2",
    "ResNetV1",
    "ResNetV2",
    "SqueezeNet",
    "get_mobilenet",
    "get_mobilenet_v2",
    "get_resnet",
    "get_vgg",
]
__all__ += _catalogue.__all__
