"""The model zoo against MXNet's."""

import json

import pytest

import modtrain as mx
from modtrain.errors import MissingFileError
from modtrain.gluon.model_zoo import vision
from tests.oracle import assert_alike, fill, normal, on_both, one_pass, plain

pytestmark = pytest.mark.once

NAMES = [
    *(f"resnet{depth}_v{version}" for depth in (18, 34, 50, 101, 152) for version in (1, 2)),
    *(f"vgg{depth}{norm}" for depth in (11, 13, 16, 19) for norm in ("", "_bn")),
    *(f"densenet{depth}" for depth in (121, 161, 169, 201)),
    *(f"mobilenet{v}{width}" for v in ("", "v2_") for width in (1.0, 0.75, 0.5, 0.25)),
    *("alexnet", "squeezenet1.0", "squeezenet1.1", "inceptionv3"),
]


def without_spelling(attrs):
    return {key: text.replace(" ", "").lower() for key, text in attrs.items() if key != "cudnn_off"}


@pytest.mark.parametrize("name", NAMES)
def test_each_network_is_mxnets_graph_with_its_parameters(mxnet, name):
    def described(mx):
        net = mx.gluon.model_zoo.vision.get_model(name, classes=7)
        nodes = json.loads(net(mx.sym.var("data")).tojson())["nodes"]
        graph = [
            (
                node["op"],
                node["name"],
                [entry[0] for entry in node["inputs"]],
                node.get("attrs", {}),
            )
            for node in nodes
        ]
        params = net._collect_params_with_prefix().items()
        return (
            [(*rest, sorted(without_spelling(attrs).items())) for *rest, attrs in graph if rest[2]],
            [
                (path, each.name, each.shape, each.grad_req, bool(each.init))
                for path, each in params
            ],
        )

    on_both(mxnet, described)


def test_each_of_mxnets_names_is_here(mxnet):
    theirs = vars(mxnet.gluon.model_zoo.vision).items()
    names = {name for name, value in theirs if callable(value) and name[0] != "_"}
    assert names <= set(vision.__all__)


# One of each family and kind of block, on the smallest images that it takes.
SIDES = {
    "resnet18_v1": 32,
    "resnet50_v1": 32,
    "resnet18_v2": 32,
    "resnet50_v2": 32,
    "vgg11_bn": 32,
    "alexnet": 64,
    "mobilenet0.25": 32,
    "mobilenetv2_0.25": 32,
    "squeezenet1.1": 224,
    "densenet121": 224,
    "inceptionv3": 299,
}


@pytest.mark.parametrize("name", SIDES)
def test_outputs_and_gradients_are_mxnets_hybridized_and_not(mxnet, name, tmp_path):
    """In training, as MXNet's max pooling has a wrong gradient in inference."""

    def steady(layer):
        """Dropout's draws differ, and one image has no statistics to speak of."""
        if type(layer).__name__ == "Dropout":
            layer._rate = 0
        elif type(layer).__name__ == "BatchNorm":
            layer._kwargs["use_global_stats"] = True

    def run(mx, net):
        result = one_pass(mx, net.apply(steady), [mx.nd.array(images)])
        return result["outputs"], result["inputs' gradients"], list(result["gradients"].values())

    images = normal(0, 1, 3, SIDES[name], SIDES[name])
    ours = vision.get_model(name, classes=5)
    ours.initialize(mx.init.Zero())
    ours(mx.nd.array(images))
    fill(mx, ours)
    ours.save_parameters(tmp_path / "saved")
    theirs = mxnet.gluon.model_zoo.vision.get_model(name, classes=5)
    theirs.load_parameters(str(tmp_path / "saved"))
    expected = plain(run(mxnet, theirs))
    for hybridize in (False, True):
        ours.hybridize(hybridize)
        outputs, *gradients = plain(run(mx, ours))
        assert_alike(outputs, expected[0], 1e-4)
        # A ReLU whose input rounds to the other side of 0 changes the gradients under it.
        assert_alike(gradients, expected[1:], 1e-2)


def test_pretrained_weights_come_from_a_local_folder(tmp_path, monkeypatch):
    net, images = vision.mobilenet0_25(), mx.nd.ones((1, 3, 32, 32))
    net.initialize(mx.init.Xavier())
    expected = net(images).asnumpy()
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    with pytest.raises(
        MissingFileError, match="no weights for mobilenet0.25.*mobilenet0.25.params"
    ):
        vision.mobilenet0_25(pretrained=True)
    (tmp_path / "models").mkdir()
    net.save_parameters(tmp_path / "models" / "mobilenet0.25-9f83e440.params")
    assert (vision.get_model("MobileNet0.25", pretrained=True)(images).asnumpy() == expected).all()
    elsewhere = vision.mobilenet0_25(pretrained=True, root=tmp_path / "models", ctx=mx.cpu(1))
    assert elsewhere.collect_params().list_ctx() == [mx.cpu(1)]
    with pytest.raises(ValueError, match="no 'resnet19', only alexnet"):
        vision.get_model("resnet19")
