"""What the flags do to the images, in DALI's pipelines and in the native loader alike."""

import logging
import shutil
import sys

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.examples.scripts import GREY, TRAIN, arguments
from tests.records import picture, write_records


@pytest.fixture
def epoch(example, caplog):
    """The images and labels of one epoch, in the order they came."""
    caplog.set_level(logging.INFO)

    def epoch(*flags, training=True, **defaults):
        parser = example("common.fit").make_parser(**{"rgb_mean": "0", "seed": 0} | defaults)
        args, data = parser.read(arguments(*flags)), example("common.data")
        example("common.augmentation").settle(args)
        source = data.for_training(args) if training else data.for_validation(args)
        shards = [shard for batch in source.batches for shard in batch]
        images, labels = (
            np.concatenate([getattr(s, part)[0].asnumpy()[: -s.pad or None] for s in shards])
            for part in ("data", "label")
        )
        assert len(labels) == source.count
        return images, labels.astype(int)

    return epoch


def rgb(number, shape=(8, 8, 3)):
    return picture(number, shape)[:, :, ::-1].transpose(2, 0, 1)


def write_copies(folder, image, count):
    with mx.recordio.MXIndexedRecordIO(folder / "a.idx", folder / "a.rec", "w") as writer:
        for key in range(count):
            writer.write_idx(key, mx.recordio.pack_img((0, 0, key, 0), image, 1, ".png"))
    return folder / "a.rec"


def ramps(rows, columns):
    """An image whose red is 4 times the row, and whose green is 4 times the column."""
    y, x = 4 * np.indices((rows, columns), np.uint8)
    return np.dstack([0 * x, x, y])


def test_validation_is_the_normalised_centre_whatever_the_augmentation(epoch, loader, tmp_path):
    rec, _ = write_records(tmp_path, 11, (9, 13, 3))
    flags = "--image-shape 3,6,8 --rgb-mean 1,2,3 --rgb-std 2,4,8 --cpus 3 --batch-size 6"
    flags += " --random-crop 1 --random-mirror 1 --pad-size 2"
    images, labels = epoch(flags, loader, "--data-val", tmp_path / rec, training=False)
    assert sorted(labels) == list(range(11))
    centres = np.array([rgb(label, (9, 13, 3))[:, 1:7, 2:10] for label in labels])
    np.testing.assert_allclose(
        images, (centres - np.c_[[1, 2, 3]][..., None]) / np.c_[[2, 4, 8]][..., None]
    )


def test_pad_crop_and_mirror_give_every_window_and_no_other(epoch, loader, tmp_path):
    rec = write_copies(tmp_path, picture(0), 300)
    flags = "--image-shape 3,8,8 --pad-size 1 --fill-value 9 --random-crop 1 --random-mirror 1"
    images, _ = epoch(flags, loader, "--data-train", rec)
    padded = np.pad(rgb(0), [(0, 0), (1, 1), (1, 1)], constant_values=9).astype(np.float32)
    windows = [padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    expected = {window[:, :, ::step].tobytes() for window in windows for step in (1, -1)}
    assert {image.tobytes() for image in images} == expected


@pytest.mark.parametrize("before", ["", "--resize 48"])
def test_a_random_resized_crop_keeps_to_its_areas_and_aspects(epoch, loader, tmp_path, before):
    rec = write_copies(tmp_path, ramps(60, 60), 100)
    flags = "--image-shape 3,8,8 --random-resized-crop 1 --min-random-area .2 --max-random-area .5"
    flags += " --min-random-aspect-ratio .5 --max-random-aspect-ratio 2"
    images, _ = epoch(flags, before, loader, "--data-train", rec)
    # The centres of the outer pixels span 7/8 of the window.
    height, width = np.ptp(images[:, :2], axis=(2, 3)).T / 240 * 8 / 7
    assert 0.18 < min(height * width) < 0.25
    assert 0.45 < max(height * width) < 0.54
    assert 0.46 < min(width / height) < 0.7
    assert 1.4 < max(width / height) < 2.15


@pytest.mark.dali
@pytest.mark.parametrize(
    "flags", ["--image-shape 3,30,30", "--image-shape 3,9,9 --resize 11", "--image-shape 1,16,16"]
)
def test_both_loaders_enlarge_resize_and_turn_grey_alike(epoch, tmp_path, flags):
    command = (flags, "--data-val", write_copies(tmp_path, ramps(20, 31), 2))
    ours, dalis = (epoch(*command, each, training=False)[0] for each in ("--disable_dali", ""))
    np.testing.assert_allclose(dalis, ours, atol=1)


def test_a_sorted_file_is_mixed_and_each_record_comes_once(epoch, loader, tmp_path):
    rec, _ = write_records(tmp_path, 2500, (1, 1, 3))
    _, labels = epoch("--image-shape 3,1,1", loader, "--data-train", tmp_path / rec)
    assert sorted(labels) == list(range(2500))
    assert labels[:128].max() > 2200


def test_a_missing_index_is_made_up_for_without_writing_one(epoch, loader, tmp_path, digits):
    rec = tmp_path / "train.rec"
    shutil.copy(digits / "train.rec", rec)
    with pytest.warns(ModtrainWarning, match="train.idx"):
        _, labels = epoch(GREY, "--cpus 2", loader, "--data-train", rec)
    assert len(labels) == TRAIN
    assert list(tmp_path.iterdir()) == [rec]


def test_an_untidy_index_chooses_the_records(epoch, loader, tmp_path):
    rec, idx = (tmp_path / name for name in write_records(tmp_path, 9))
    idx.write_bytes("\r\n\r\n".join(idx.read_text().splitlines()[7::-3]).encode("utf-8-sig"))
    images, labels = epoch("--image-shape 3,8,8", loader, "--data-train", rec)
    assert sorted(labels) == [1, 4, 7]
    np.testing.assert_array_equal(images, [rgb(label) for label in labels])


@pytest.mark.parametrize(("count", "batch_size"), [(23, 8), (23, 2), (2, 6)])
def test_devices_need_divide_neither_batch_nor_file(epoch, loader, tmp_path, count, batch_size):
    rec, _ = write_records(tmp_path, count)
    flags = f"--image-shape 3,8,8 --cpus 3 --batch-size {batch_size}"
    _, labels = epoch(flags, loader, "--data-train", tmp_path / rec)
    assert sorted(labels) == list(range(count))


@pytest.mark.parametrize(
    "flags",
    [
        "--max-random-h 30",
        "--max-random-s 30",
        "--max-random-l 30",
        "--max-random-aspect-ratio 0.3",
        "--min-random-aspect-ratio 1.2 --max-random-aspect-ratio 1.5",
        "--max-random-rotate-angle 30",
        "--max-random-shear-ratio 0.3",
        "--min-random-scale 0.5",
        "--max-random-scale 2",
        "--min-crop-size 4 --max-crop-size 6",
        "--brightness 0.4",
        "--contrast 0.4",
        "--saturation 0.4",
        "--pca-noise 0.3",
    ],
)
def test_each_flag_takes_effect_in_dali_or_else_in_the_native_loader(
    epoch, tmp_path, caplog, flags
):
    rec = write_copies(tmp_path, picture(0), 8)
    images, _ = epoch("--image-shape 3,8,8", flags, "--data-train", rec)
    assert np.abs(images - rgb(0)).mean() > 1
    is_lacking = flags.split()[0] in ("--max-random-h", "--max-random-s", "--max-random-l")
    reason = "does not implement random_" if is_lacking else "with 1 DALI pipeline"
    assert reason in caplog.text or "DALI cannot be imported" in caplog.text


def test_without_dali_the_native_loader_takes_over(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    log = run("train_mnist --data-train train.rec --test-io 1", GREY)
    assert "native loader: NVIDIA DALI cannot be imported" in log
    assert f"Read {TRAIN} samples" in log


def test_a_validation_folder_takes_its_labels_from_the_training_folder(run, digits, tmp_path):
    shutil.copytree(digits / "val" / "6", tmp_path / "6")
    log = run(
        "train_mnist --data-train train --num-epochs 3 --seed 0", GREY, "--data-val", tmp_path
    )
    assert log.accuracy > 0.8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--random-crop 1", {"rand_crop": 1}),
        ("--random-resized-crop 0", {}),
        ("--max-random-scale 2", {"max_random_scale": 2}),
        (
            "--max-random-aspect-ratio 0.25",
            {"random_resized_crop": 1, "min_random_area": 0.08, "max_aspect_ratio": 0.25},
        ),
        (
            "--use-imagenet-data-augmentation 1 --random-resized-crop 0 --contrast 0",
            {"rand_mirror": 1, "brightness": 0.4, "saturation": 0.4, "pca_noise": 0.1},
        ),
    ],
)
def test_a_default_crop_gives_way_to_the_flags(example, flags, expected):
    augmentation = example("common.augmentation")
    args = example("common.fit").make_parser(**augmentation.RESIZED_CROP).read(flags.split())
    augmentation.settle(args)
    assert augmentation.arguments(args) == expected | {"fill_value": 127}
