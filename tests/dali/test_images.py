"""`ImageIter`, against the native loader, which is compared with MXNet's."""

import numpy as np
import pytest
from PIL import Image

import modtrain as mx
from modtrain.cli import main
from modtrain.errors import FormatError, ModtrainWarning, UnsupportedError
from tests.photos import TWO, epoch, write_photos

pytestmark = [pytest.mark.dali, pytest.mark.cpu_only("no module takes part")]

SHAPE = (3, 24, 32)
WINDOWS = {"random_resized_crop": True, "min_random_area": 0.2, "max_aspect_ratio": 0.3}


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "photos", {"a": 7, "b": 6})


def both(root, shape=SHAPE, batch_size=5, **settings):
    loaders = mx.dali.ImageIter, mx.io.ImageFolderIter
    return [loader(root, shape, batch_size, seed=3, **settings) for loader in loaders]


# The arguments, and by how many levels of 255 an image's pixels may differ on average.
SETTINGS = [
    ({}, 0.01),
    ({"rand_crop": True, "rand_mirror": True, "shuffle": True, "pad": 3, "fill_value": 9}, 0.01),
    ({"resize": 36, "context": TWO, "num_parts": 2, "part_index": 1}, 1),
    ({"resize": 20, "inter_method": 2}, 3),
    ({"resize": 36, "max_rotate_angle": 20, "max_shear_ratio": 0.2, "min_random_scale": 0.9}, 1),
    ({"min_crop_size": 20, "max_crop_size": 36, "rand_crop": True}, 1),
    ({**WINDOWS, "reduced_decode": False}, 1),
    ({**WINDOWS, "shuffle": True, "context": [*TWO, mx.cpu(2)]}, 3),
    ({"brightness": 0.2, "contrast": 0.2, "saturation": 0.4, "pca_noise": 0.1}, 2),
    ({"mean_r": 100, "std_g": 0.5, "scale": 2, "dtype": "float16"}, 0.01),
    ({"dtype": "uint8", "shape": (1, 24, 32), "contrast": 0.3}, 1),
    ({"mixup": 1, "cutmix": 1, "random_erasing": 0.5, "context": TWO}, 0.01),
]


@pytest.mark.parametrize(("settings", "levels"), SETTINGS, ids=str)
def test_it_gives_the_native_loaders_samples_and_nearly_its_pixels(root, settings, levels):
    dalis, native = both(root, **settings)
    assert (dalis.provide_data, dalis.provide_label) == (native.provide_data, native.provide_label)
    for _ in range(2):
        (images, labels, paths), expected = epoch(dalis), epoch(native)
        assert (paths, images.dtype) == (expected[2], expected[0].dtype)
        np.testing.assert_array_equal(labels, expected[1])
        assert np.abs(images.astype(float) - expected[0]).mean((1, 2, 3)).max() < levels


@pytest.mark.parametrize("channels", [1, 3])
def test_rand_augment_does_to_each_image_what_pillow_does(root, channels):
    shape = (channels, 40, 40)
    dalis, native = both(root, shape, rand_augment=(1, 12))
    plain = epoch(mx.io.ImageFolderIter(root, shape, 5))[0]
    for _ in range(6):
        found, expected = epoch(dalis)[0], epoch(native)[0]
        change, gap = (np.abs(each - expected).mean((1, 2, 3)) for each in (plain, found))
        assert (gap < 1 + change / 3).all()
        assert change.mean() > 5


def test_records_and_lists_are_read_as_the_folder_is(root, tmp_path):
    assert main(["im2rec", str(root), str(tmp_path / "all"), "--no-shuffle"]) == 0
    expected = epoch(mx.io.ImageFolderIter(root, SHAPE, 5))
    for source in (
        {"root": tmp_path / "all.rec"},
        {"path_imgrec": tmp_path / "all.rec"},
        {"root": root, "path_imglist": tmp_path / "all.lst"},
    ):
        batches = mx.dali.ImageIter(data_shape=SHAPE, batch_size=5, **source)
        assert batches.classes == ["a", "b"]
        for found, wanted in zip(epoch(batches)[:2], expected, strict=False):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("channels", [1, 3])
def test_other_formats_and_turned_photos_have_the_native_loaders_pixels(root, tmp_path, channels):
    with Image.open(root / "a" / "0.jpg") as image:
        (turned := Image.Exif())[274] = 6
        image.save(tmp_path / "turned.jpg", exif=turned)
        for name, mode in {"a.png": "P", "b.tif": "RGBA", "c.gif": "L", "d.jpg": "CMYK"}.items():
            image.convert(mode).save(tmp_path / name)
    found, expected = map(epoch, both(sorted(tmp_path.glob("*.*")), (channels, 24, 32)))
    np.testing.assert_array_equal(found[0], expected[0])


def test_a_device_may_have_no_rows(root):
    found, expected = map(epoch, both(root, batch_size=1, context=TWO))
    np.testing.assert_array_equal(found[0], expected[0])


def test_it_resumes_in_mid_epoch_and_may_leave_one(root):
    def opened(seed):
        settings = {"shuffle": True, "rand_augment": True, "mixup": 1, "context": TWO, **WINDOWS}
        return mx.dali.ImageIter(root, SHAPE, 4, seed=seed, **settings)

    first, second = opened(0), opened(1)
    epoch(first)
    for batches in (first, second):
        batches.next()
    second.load_state_dict(first.state_dict())
    for _ in range(2):
        np.testing.assert_equal(epoch(second), epoch(first))


def damage(path):
    content = path.read_bytes()
    path.write_bytes(content.replace(b"\xff\xc4", b"\xff\xfe").replace(b"\xff\xdb", b"\xff\xfe"))


def test_a_damaged_image_is_named_and_the_next_batch_comes(root):
    damage(root / "a" / "6.jpg")
    batches = mx.dali.ImageIter(root, SHAPE, 5)
    batches.next()
    with pytest.raises(FormatError, match=r"a/6\.jpg.*damaged"):
        batches.next()
    assert batches.next().pad == 2


def test_or_it_is_skipped(root):
    damage(root / "a" / "6.jpg")
    with pytest.warns(ModtrainWarning, match=r"skipped 1 bad sample.*6\.jpg"):
        found, expected = map(epoch, both(root, on_error="skip", context=TWO))
    assert len(found[2]) == 12
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    "setting", [{"random_h": 5}, {"inter_method": 10}, {"transform": abs}, {"dtype": "float64"}]
)
def test_what_it_lacks_is_named(root, setting):
    with pytest.raises(UnsupportedError, match=f"does not implement {next(iter(setting))}"):
        mx.dali.ImageIter(root, SHAPE, 4, **setting)


@pytest.mark.gpu(count=2, waits=True)
@pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")
def test_each_gpu_gets_its_shard(root):
    gpus, mixing = [mx.gpu(0), mx.gpu(1)], {"mixup": 1, "cutmix": 1, "random_erasing": 0.5}
    dalis, native = both(root, context=gpus, **mixing)
    found, expected = epoch(dalis), epoch(native)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-6)
    assert np.abs(found[0] - expected[0]).mean() < 2  # A GPU decodes colour otherwise.
    assert [shard.data[0].context for shard in dalis.next()] == gpus


@pytest.mark.gpu(waits=True)
def test_if_the_gpus_decoder_cannot_be_had_the_cpus_serves(root, dali, monkeypatch):
    def decoder(*args, device, decode=dali.fn.decoders.image, **kwargs):
        if device == "mixed":
            raise RuntimeError("nvJPEG is missing")
        return decode(*args, device=device, **kwargs)

    monkeypatch.setattr(dali.fn.decoders, "image", decoder)
    with pytest.warns(ModtrainWarning, match="decoding on the CPU.*nvJPEG is missing"):
        found, expected = map(epoch, both(root, context=mx.gpu(0)))
    np.testing.assert_equal(found, expected)
