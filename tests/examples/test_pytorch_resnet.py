"""examples/pytorch-resnet50, on Fashion-MNIST and on scikit-learn's photograph."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_image

import modtrain as mx
from tests.examples.folders import importing_from, logged
from tests.examples.scripts import EXAMPLES, ROOT, arguments

pytestmark = pytest.mark.pytorch_models

IMAGES = 499  # In each part. A prime, so that nothing divides it.
SMALL = "--arch resnet18 --crop-size 32 --resize 32 --min-area 0.8 --batch-size 32 --workers 0"
NARROW = f"{SMALL} --width 8 --lr 0.4"


@pytest.fixture(scope="module")
def example():
    with importing_from("pytorch-resnet50") as import_module:
        yield import_module


@pytest.fixture(scope="module")
def clothes(example, fashion_mnist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clothes")
    example("unpack_mnist").main(arguments(fashion_mnist, folder, f"--limit {IMAGES}"))
    return folder


@pytest.fixture(params=[pytest.param("DALI", marks=pytest.mark.dali), "native"])
def loader(request):
    return request.param


@pytest.fixture
def train(example, clothes, tmp_path):
    """Runs main.py, and returns the rows of its log."""

    def train(*flags):
        example("main").main(arguments(clothes, "--checkpoints", tmp_path, *flags))
        return logged(tmp_path)

    return train


@pytest.fixture
def evaluate(example, clothes, capsys):
    def evaluate(weights, *flags):
        capsys.readouterr()
        example("main").main(arguments(clothes, "--evaluate", weights, *flags))
        return scores(capsys.readouterr().out)

    return evaluate


def flag(loader):
    return "" if loader == "DALI" else "--disable_dali"


def scores(printed):
    """The count of images, and their accuracy."""
    ((count, accuracy),) = re.findall(r"(\d+) images:.* accuracy=([\d.]+)", printed)
    return int(count), float(accuracy)


def from_hub(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(name, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


def test_it_learns_and_scores_its_best_checkpoint(train, evaluate, loader, tmp_path):
    log = train(NARROW, flag(loader), "--epochs 5")
    assert [row["step"] for row in log] == [16, 32, 48, 64, 80]
    best = max(row["val-accuracy"] for row in log)
    assert best > 0.5
    assert evaluate(tmp_path / "best.safetensors", NARROW, flag(loader)) == (IMAGES, round(best, 4))


def test_a_resumed_run_ends_as_an_unbroken_one(train, loader, tmp_path):
    command = NARROW, flag(loader), "--epochs 2 --batch-size 128 --lr 0.1"
    unbroken = train(*command)
    (tmp_path / "step-00000008.safetensors").unlink()
    resumed = train(*command, "--resume")
    assert resumed[0] == unbroken[0]  # With its times, so that epoch was not run again.
    for name in ("step", "train-loss", "val-loss"):
        assert resumed[1][name] == unbroken[1][name]


def test_resnet_50_trains_in_mixed_precision(train):
    command = (
        NARROW,
        "--disable_dali --arch resnet50 --width 2 --epochs 1 --batch-size 250 --lr 0.1",
    )
    (mixed,), (plain,) = train(*command, "--precision bfloat16"), train(*command)
    assert mixed["train-loss"] != plain["train-loss"]
    assert mixed["train-loss"] == pytest.approx(plain["train-loss"], rel=0.01)


def test_training_images_are_cropped_and_flipped_at_random(example, loader, tmp_path):
    across, down = np.meshgrid(np.arange(256), np.arange(256))
    Image.fromarray(np.uint8(np.dstack([across, down, down]))).save(tmp_path / "ramps.png")
    args = example("main").parse(arguments(tmp_path, flag(loader), "--crop-size 64 --min-area .25"))
    vars(args).update(rank=0, world_size=1, device=mx.cpu(), batch_size=200)
    paths = [tmp_path / "ramps.png"] * 200
    batch = example("main").batches(paths, args, training=True).next()
    pixels = batch.data[0].asnumpy().astype(int)
    # Each pixel tells where it came from. The outermost lie half a pixel within the window.
    widths = (pixels[:, 0, 0, -1] - pixels[:, 0, 0, 0]) / 252
    heights = (pixels[:, 1, -1, 0] - pixels[:, 1, 0, 0]) / 252
    areas, ratios = abs(widths) * heights, abs(widths) / heights
    assert 0.24 < areas.min() < 0.3 and 0.85 < areas.max() < 1.01
    assert 0.73 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.36
    assert 70 < (widths < 0).sum() < 130
    assert pixels[:, 1, 0, 0].min() < 10 and pixels[:, 1, 0, 0].max() > 80


# One launch serves all four commands, as starting the processes takes the most time.
UNDER_TORCHRUN = """
import sys, main
best, *flags = sys.argv[1:]
main.main([*flags, "--epochs", "2", "--disable_dali"])
main.main([*flags, "--epochs", "4", "--resume"])
main.main([*flags, "--evaluate", best])
main.main([*flags, "--evaluate", best, "--disable_dali"])
"""


@pytest.mark.dali
@pytest.mark.once
def test_two_processes_train_one_model_and_count_each_image_once(clothes, evaluate, tmp_path):
    common = f"{NARROW} --batch-size 83"  # Which leaves a fourth batch to one process alone.
    best = tmp_path / "best.safetensors"
    done = subprocess.run(
        [
            *(sys.executable, *arguments("-m torch.distributed.run --standalone")),
            *("--nproc-per-node", "2", "--no-python", sys.executable, "-c", UNDER_TORCHRUN),
            *arguments(best, clothes, common, "--lr 0.05 --checkpoints", tmp_path),
        ],
        cwd=EXAMPLES / "pytorch-resnet50",
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    log = logged(tmp_path)
    assert [row["step"] for row in log] == [4, 8, 12, 16]
    assert [row["learning_rate"] > 0 for row in log] == [True, False, True, False]
    assert log[-1]["train-loss"] < log[0]["train-loss"]
    alone = [evaluate(best, common, loader) for loader in ("", "--disable_dali")]
    assert [scores(line) for line in done.stdout.splitlines()] == alone
    assert [count for count, _ in alone] == [IMAGES, IMAGES]


@pytest.mark.parametrize(
    ("architecture", "logits"), [("resnet18", [-0.4519, -2.0697]), ("resnet50", [-1.7626, 1.8844])]
)
def test_timms_weights_give_what_they_give_in_torchvision(example, architecture, logits):
    network = example("resnet").ResNet(architecture, 1000).eval()
    network.load_state_dict(load_file(from_hub(f"timm/{architecture}.a1_in1k")))
    pixels = torch.tensor(load_sample_image("china.jpg")[100:324, 208:432]).permute(2, 0, 1)
    boathouse, palace = 449, 698
    assert network(pixels[None])[0, [boathouse, palace]].tolist() == pytest.approx(logits, abs=1e-3)


def test_pretrained_weights_learn_ten_classes_sooner_than_random_ones(
    example, fashion_mnist, tmp_path
):
    from_hub(name := "timm/resnet18.a1_in1k")
    example("unpack_mnist").main(arguments(fashion_mnist, tmp_path, "--limit 300"))
    flags = f"{SMALL} --disable_dali --crop-size 64 --resize 64 --batch-size 16 --lr 0.4 --epochs 1"

    def accuracy(start):
        example("main").main(arguments(tmp_path, flags, start, "--checkpoints", tmp_path / "run"))
        return logged(tmp_path / "run")[0]["val-accuracy"]

    assert accuracy(f"--pretrained {name}") > accuracy("") + 0.1


@pytest.mark.parametrize(("name", "save"), [("a.pth", torch.save), ("a.safetensors", save_file)])
def test_a_state_dict_of_other_classes_loads_without_its_last_layer(example, tmp_path, name, save):
    network, donor = (example("resnet").ResNet("resnet18", classes, 2) for classes in (3, 7))
    donor(torch.randint(256, (2, 3, 8, 8)))  # This moves its statistics.
    save(donor.state_dict(), tmp_path / name)
    module = mx.mod.Module(network, label_names=None)
    module.bind([("data", (2, 3, 8, 8))])
    with pytest.raises(mx.errors.ShapeError, match="fc"):
        example("main").load(module, str(tmp_path / name), drop_last_layer=False)
    example("main").load(module, str(tmp_path / name), drop_last_layer=True)
    for key, value in donor.state_dict().items():
        assert key.startswith("fc.") or torch.equal(network.state_dict()[key], value)
