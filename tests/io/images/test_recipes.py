"""RandAugment, random erasing, mixup, CutMix, and a script's own transform."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

import modtrain as mx
from modtrain.errors import LabelError, ModtrainWarning, ShapeError
from modtrain.io import ImageFolderIter
from tests.photos import TWO, both_loaders, epoch, write_photos

SHAPE = (3, 20, 24)


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path, {"a": 5, "b": 6})


@pytest.fixture
def colours(tmp_path):
    """Each class is plain red, green or blue, so that a mean tells its share of an image."""
    for number in range(21):
        (folder := tmp_path / str(number % 3)).mkdir(exist_ok=True)
        colour = tuple(255 * (channel == number % 3) for channel in range(3))
        Image.new("RGB", (24, 20), colour).save(folder / f"{number}.png")
    return tmp_path


@both_loaders
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_label_is_each_classs_share_of_the_image(colours, loader, kind):
    batches = loader(colours, SHAPE, 8, shuffle=True, scale=1 / 255, context=TWO, **{kind: 2})
    assert batches.provide_label[0].shape == (8, 3)
    images, labels, _ = epoch(batches)
    np.testing.assert_allclose(labels, images.mean((2, 3)), atol=1e-5)
    np.testing.assert_allclose(labels.sum(0), 7, atol=1e-4)  # The padding is no part of a mix.
    assert 0.2 < (labels.max(1) < 1).mean() < 1
    assert np.isin(images.round(5), (0, 1)).all() == (kind == "cutmix")


def test_erasing_blanks_one_box_in_a_share_of_the_images(colours):
    batches = ImageFolderIter(colours, SHAPE, 8, random_erasing=0.4)
    is_blank = np.concatenate([epoch(batches)[0] for _ in range(20)]).max(1) == 0
    areas = is_blank.sum((1, 2))
    assert (areas == is_blank.any(1).sum(1) * is_blank.any(2).sum(1)).all()
    assert (areas > 0).mean() == pytest.approx(0.4, abs=0.07)
    assert areas[areas > 0].min() > 0.01 * 480
    assert 0.3 * 480 < areas.max() < 0.36 * 480


@pytest.mark.model_zoo
@pytest.mark.parametrize("magnitude", [9, 24])
def test_rand_augment_changes_images_as_much_as_torchvisions_does(root, magnitude):
    from torchvision.transforms import InterpolationMode, v2

    theirs = v2.RandAugment(2, magnitude, interpolation=InterpolationMode.BILINEAR, fill=128)
    plain, changes = epoch(ImageFolderIter(root, SHAPE, 11))[0], []
    for setting in ({"rand_augment": (2, magnitude)}, {"transform": theirs, "pad": 1}):
        batches = ImageFolderIter(root, SHAPE, 11, **setting)
        changes.append(np.mean([np.abs(epoch(batches)[0] - plain).mean() for _ in range(60)]))
    assert changes[0] == pytest.approx(changes[1], rel=0.15)


def noisy(image):
    pixels = torch.from_numpy(np.array(image.resize(SHAPE[:0:-1]))).permute(2, 0, 1).float()
    return pixels + torch.randn_like(pixels) + torch.empty(1).uniform_() + torch.randint(9, (1,))


@pytest.mark.parametrize(
    "recipe",
    [{"rand_augment": True, "random_erasing": 0.5, "mixup": 1, "cutmix": 1}, {"transform": noisy}],
)
def test_the_seed_decides_every_draw_and_a_resumed_epoch_has_the_same(root, recipe):
    def opened(seed, threads):
        return ImageFolderIter(root, SHAPE, 4, seed=seed, preprocess_threads=threads, **recipe)

    before = torch.get_rng_state()
    first, again, resumed = opened(0, 1), opened(0, 3), opened(1, 2)
    np.testing.assert_equal(earlier := epoch(first), epoch(again))
    assert not np.array_equal(epoch(resumed)[0], earlier[0])
    first.next()
    resumed.load_state_dict(first.state_dict())
    np.testing.assert_equal(later := epoch(first), epoch(resumed))
    assert not np.array_equal(later[0], earlier[0][4:])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.model_zoo
@pytest.mark.parametrize(
    "context", [mx.cpu(), pytest.param(mx.gpu(), marks=pytest.mark.gpu(waits=True))], ids=str
)
def test_torchvisions_transform_gives_what_its_image_folder_does(root, context):
    from torchvision import datasets
    from torchvision import transforms as T

    steps = T.Compose([T.Resize(24), T.CenterCrop(SHAPE[1:]), T.ToTensor(), T.Normalize(0.4, 0.2)])
    images, labels, _ = epoch(ImageFolderIter(root, SHAPE, 4, transform=steps, context=context))
    expected = list(datasets.ImageFolder(root, steps))
    np.testing.assert_array_equal(images, [image.numpy() for image, _ in expected])
    assert labels.tolist() == [label for _, label in expected]


def test_a_transform_of_pixels_comes_between_the_augmentation_and_the_mean(root):
    settings = {"resize": 30, "mean_r": 9, "std_b": 2}
    mirror = Image.Transpose.FLIP_LEFT_RIGHT
    found = ImageFolderIter(root, SHAPE, 4, transform=lambda x: x.transpose(mirror), **settings)
    np.testing.assert_equal(
        epoch(found), epoch(ImageFolderIter(root, SHAPE, 4, mirror=1, **settings))
    )


def test_a_transform_that_draws_from_pythons_generator_is_warned_of(root):
    with pytest.warns(ModtrainWarning, match="will not repeat"):
        ImageFolderIter(root, SHAPE, 4, resize=30, transform=lambda x: x.rotate(random.random()))


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"transform": lambda image: image}, ShapeError, r"a/0\.jpg.*Have it resize"),
        ({"transform": noisy, "mean_r": 1}, ValueError, "gives floats"),
        ({"rand_augment": (2, 31)}, ValueError, "magnitude from 0 to 30"),
        ({"random_erasing": 25}, ValueError, "is a probability"),
        ({"mixup": 1, "dtype": "uint8"}, mx.errors.UnsupportedError, "after mixup"),
        ({"cutmix": 1, "num_classes": 1}, LabelError, r"b/0\.jpg.*none of the 1 classes"),
    ],
)
def test_what_cannot_work_is_named(root, settings, error, cause):
    with pytest.raises(error, match=cause):
        epoch(ImageFolderIter(root, SHAPE, 4, **settings))


@pytest.mark.parametrize("kind", ["symbol", "torch"])
def test_a_model_trains_on_mixed_images_and_validates_on_plain_ones(colours, kind):
    if kind == "symbol":
        scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3)
        module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"), context=TWO)
    else:
        net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 20 * 24, 3))
        module = mx.mod.Module(net, loss="cross_entropy", context=TWO)
    settings = {"scale": 1 / 255, "context": TWO}
    mixed = ImageFolderIter(colours, SHAPE, 8, shuffle=True, mixup=1, **settings)
    plain = ImageFolderIter(colours, SHAPE, 8, **settings)
    last = module.fit(mixed, plain, ["acc", "macro_f1"], num_epoch=6)[-1]
    assert last["val-accuracy"] == last["val-macro_f1"] == 1
    assert min(last["train-accuracy"], last["train-macro_f1"]) > 0.8
