"""`export`, `predict`, and `inspect` on a run's checkpoint."""

import csv
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import modtrain as mx
from modtrain.cli import main
from tests.photos import TWO, epoch, write_photos

SHAPE, SETTINGS = (3, 32, 32), {"resize": 36, "mean_r": 110, "std_g": 2, "scale": 0.02}
NAMES = ["007", "=1+1", 'b, "é"']
RELEASED = Path(__file__).parents[1] / "released"


def command(*arguments):
    return main(list(map(str, arguments)))


def convnet():
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=4)
    net = mx.sym.Pooling(mx.sym.relu(mx.sym.BatchNorm(net)), kernel=(4, 4), stride=(4, 4))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3), name="softmax")


class Trained:
    """A run with an average of the weights, and what that gave for the validation images."""

    def __init__(self, folder, model, **options):
        self.photos, self.run = (
            write_photos(folder / "photos", dict.fromkeys(NAMES, 3)),
            folder / "run",
        )
        train = mx.io.ImageFolderIter(
            self.photos, SHAPE, 4, shuffle=True, rand_mirror=1, **SETTINGS
        )
        val = mx.io.ImageFolderIter(self.photos, SHAPE, 4, **SETTINGS)
        self.module = module = mx.mod.Module(model, context=TWO, **options)
        module.fit(train, val, num_epoch=2, ema=0.5, callbacks=[mx.callback.Checkpoint(self.run)])
        val.reset()
        self.images, _, self.paths = epoch(val)
        self.raw = module.predict(val).asnumpy()
        with module.averaged():
            self.validated = module.predict(val).asnumpy()
        assert np.abs(self.raw - self.validated).max() > 1e-3


@pytest.fixture(scope="module")
def symbol(tmp_path_factory):
    mx.random.seed(0)
    return Trained(tmp_path_factory.mktemp("symbol"), convnet())


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert command("predict", *arguments) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def assert_rows(rows, paths, probabilities):
    assert [row["file"] for row in rows] == paths
    shown = ["'007", "'=1+1", NAMES[2]]
    for row, own in zip(rows, probabilities, strict=True):
        assert [row[f"class_{n}"] for n in (1, 2, 3)] == [shown[k] for k in np.argsort(-own)]
        found = [float(row[f"probability_{n}"]) for n in (1, 2, 3)]
        np.testing.assert_allclose(found, -np.sort(-own), atol=1e-5)


def test_predict_gives_what_was_validated_unless_told_otherwise(symbol, capsys):
    assert_rows(predicted(capsys, symbol.run, symbol.photos), symbol.paths, symbol.validated)
    assert_rows(predicted(capsys, symbol.run, symbol.photos, "--raw"), symbol.paths, symbol.raw)


def test_an_exported_file_is_enough_to_predict_from(symbol, tmp_path):
    model = tmp_path / "model.safetensors"
    assert command("export", symbol.run, model) == 0
    table = tmp_path / "out.csv"
    assert command("predict", model, symbol.photos, "-o", table) == 0
    with table.open(encoding="utf-8-sig") as file:
        assert_rows(list(csv.DictReader(file)), symbol.paths, symbol.validated)


def test_mxnet_loads_the_pair_of_files(symbol, mxnet, tmp_path, capsys):
    prefix = tmp_path / "model"
    assert command("export", symbol.run, prefix) == 0
    module = mxnet.mod.Module.load(str(prefix), 0, label_names=["softmax_label"])
    module.bind([("data", symbol.images.shape)], for_training=False)
    np.testing.assert_allclose(module.predict(symbol.images).asnumpy(), symbol.validated, atol=1e-5)

    assert command("predict", prefix, symbol.photos) == 2
    assert "does not say how its images were prepared" in capsys.readouterr().err
    flags = ["--image-shape=3,32,32", "--resize=36", "--rgb-mean=110,0,0", "--rgb-std=50,100,50"]
    assert_rows(predicted(capsys, prefix, symbol.photos, *flags), symbol.paths, symbol.validated)


@pytest.mark.onnx
def test_onnx_runtime_gives_the_same_at_any_batch_size(symbol, tmp_path):
    import onnxruntime

    model = tmp_path / "model.onnx"
    assert command("export", symbol.run, model) == 0
    session = onnxruntime.InferenceSession(model)
    for rows in (1, 9):
        (found,) = session.run(["softmax_output"], {"data": symbol.images[:rows]})
        np.testing.assert_allclose(found, symbol.validated[:rows], atol=1e-5)
    described = json.loads(session.get_modelmeta().custom_metadata_map["modtrain"])
    assert described["model"]["classes"] == NAMES


class Odd(nn.Module):
    """With a tied weight, a scalar, a counter, and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight, self.gain = self.first.weight, nn.Parameter(torch.tensor(2.0))
        self.register_buffer("offset", torch.ones(3), persistent=False)

    def forward(self, images):
        return self.second(self.first(self.body(images))) * self.gain + self.offset


def test_plain_pytorch_loads_the_state_dict_strictly(tmp_path, capsys):
    trained = Trained(tmp_path, Odd(), loss="cross_entropy")
    path = tmp_path / "model.safetensors"
    assert command("export", trained.run, path) == 0
    model, weights = Odd().eval(), load_file(path)
    kinds = [
        {n: (t.shape, t.dtype) for n, t in each.items()} for each in (weights, model.state_dict())
    ]
    assert kinds[0] == kinds[1]
    model.load_state_dict(weights)
    found = model(torch.from_numpy(trained.images)).detach()
    np.testing.assert_allclose(found, trained.validated, atol=1e-5)

    for arguments, cause in [
        (("export", trained.run, tmp_path / "model.onnx"), "holds no symbol"),
        (("export", trained.run, path), "add --force"),
        (("export", trained.run, tmp_path / "model.pth"), "must end in .safetensors"),
        (("export", tmp_path / "photos", path), "there is no checkpoint at"),
        (("predict", trained.run, trained.photos), "with --model"),
    ]:
        assert command(*arguments) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.model_zoo
def test_predict_builds_a_named_timm_model(tmp_path, capsys):
    import timm

    model = timm.create_model("test_vit", img_size=32, num_classes=3)
    trained = Trained(tmp_path, model, loss="cross_entropy")
    rows = predicted(capsys, trained.run, trained.photos, "--model", "test_vit")
    assert_rows(rows, trained.paths, torch.from_numpy(trained.validated).softmax(1).numpy())
    assert command("predict", trained.run, trained.photos, "--model", "test_resnet") == 2
    assert "is not of timm's test_resnet" in capsys.readouterr().err


def test_a_model_that_normalised_its_own_bytes_is_not_taken_for_timms(tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", {"a": 1})
    described = {"model": {"preparation": {"data_shape": SHAPE, "dtype": "uint8"}}}
    save_file({}, model := tmp_path / "own.safetensors", {"modtrain": json.dumps(described)})
    assert command("predict", model, photos, "--model", "resnet18") == 2
    assert "normalised them itself" in capsys.readouterr().err


def test_inspect_describes_a_checkpoint(symbol, capsys):
    assert command("inspect", symbol.run / "step-00000006.safetensors") == 0
    printed = capsys.readouterr().out
    for text in (
        "Convolution",
        "6 step(s): 2 epoch(s)",
        "3: ['007', ",
        "resize=36",
        "val-accuracy=",
    ):
        assert text in printed


def test_the_first_releases_checkpoints_export_and_are_inspected(tmp_path, capsys):
    with zipfile.ZipFile(RELEASED / "runs" / "batch_norm_sgd_pad.zip") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".safetensors"))
        path = archive.extract(name, tmp_path)
    assert command("inspect", path) == command("export", path, tmp_path / "m.safetensors") == 0
    found, stored = load_file(tmp_path / "m.safetensors"), load_file(path)
    assert found.keys() == {name[4:] for name in stored if name.startswith(("arg/", "aux/"))}
    assert torch.equal(found["fc1_weight"], stored["arg/fc1_weight"])


def test_an_exported_file_of_version_1_opens_and_a_later_one_is_refused(symbol, tmp_path, capsys):
    assert command("inspect", RELEASED / "exported-1.safetensors") == 0
    assert "2: ['cat', 'dog']" in capsys.readouterr().out
    (row,) = predicted(capsys, RELEASED / "exported-1.safetensors", symbol.paths[0])
    assert (row["class_1"], row["probability_1"]) == ("dog", "0.731059")
    save_file({}, later := tmp_path / "later.safetensors", {"modtrain": '{"version": 2}'})
    assert command("inspect", later) == 2
    assert "Upgrade modtrain" in capsys.readouterr().err
