"""The detection iterators and their augmenters, against MXNet's."""

import random

import numpy as np
import pytest

import modtrain as mx
from modtrain.errors import LabelError, ModtrainWarning
from tests.oracle import assert_alike, on_both, plain

COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)
SHAPE, TWO = (3, 24, 32), [mx.cpu(0), mx.cpu(1)]


def write(folder, labels=None):
    """Seven grey images, each with up to three coloured boxes that do not overlap."""
    draws, files = (
        np.random.RandomState(0),
        {"path_imgrec": str(folder / "d.rec"), "path_imgidx": str(folder / "d.idx")},
    )
    writer = mx.recordio.MXIndexedRecordIO(files["path_imgidx"], files["path_imgrec"], "w")
    for key in range(7):
        rows, columns = draws.randint(50, 70), 90
        pixels, label = np.full((rows, columns, 3), 100, np.uint8), [3, 6, key]
        for kind in range(1 + key % 3):
            left, top = 30 * kind + draws.randint(8), draws.randint(20)
            pixels[top : top + 25, left : left + 20] = COLOURS[kind, ::-1]
            label += [kind, left / columns, top / rows, (left + 20) / columns, (top + 25) / rows, 9]
        header = mx.recordio.IRHeader(0, (labels or {}).get(key, label), key, 0)
        writer.write_idx(key, mx.recordio.pack_img(header, pixels, quality=3, img_fmt=".png"))
    writer.close()
    return files


@pytest.fixture
def files(tmp_path):
    return write(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"resize": 40, "mean": True, "std": True, "shuffle": True, "last_batch_handle": "discard"},
        {
            "rand_crop": 0.8,
            "rand_mirror": True,
            "min_object_covered": [0.1, 0.9],
            "max_attempts": 9,
        },
        {"rand_pad": 0.8, "pad_val": (1, 2, 3), "brightness": 0.2, "hue": 0.1, "num_parts": 7},
        {"rand_pad": 1, "rand_crop": 1, "aspect_ratio_range": (0.5, 2), "area_range": (0.3, 2)},
    ],
    ids=str,
)
def test_a_seeded_epoch_is_mxnets(mxnet, files, settings):
    def run(mx):
        random.seed(0)
        # Builds of OpenCV round the default, cubic, differently.
        size = 1 if "num_parts" in settings else 3
        batches = mx.image.ImageDetIter(size, SHAPE, inter_method=1, **files, **settings)
        rows = [
            (b.data[0][: 3 - b.pad].copy(), b.label[0][: 3 - b.pad].copy(), b.pad) for b in batches
        ]
        return rows, [tuple(each[1]) for each in batches.provide_data + batches.provide_label]

    on_both(mxnet, run)


def test_lists_hold_the_rows_of_whole_batches(files):
    whole = list(mx.image.ImageDetIter(5, SHAPE, **files))
    listed = list(mx.image.ImageDetIter(5, SHAPE, **files, context=TWO))
    assert [[(each.pad, each.data[0].context) for each in step] for step in listed] == [
        [(0, TWO[0]), (0, TWO[1])],
        [(1, TWO[0]), (2, TWO[1])],
    ]
    for batch, shards in zip(whole, listed, strict=True):
        np.testing.assert_array_equal(
            np.concatenate([each.label[0] for each in shards]), batch.label[0]
        )


def test_shapes_can_be_changed_and_shared(files, tmp_path):
    train, small = (mx.image.ImageDetIter(1, SHAPE, **files, num_parts=n) for n in (1, 7))
    assert (small.label_shape, train.sync_label_shape(small).label_shape) == ((1, 6), (3, 6))
    small.reshape((3, 10, 12))
    batch = small.next()
    assert (batch.data[0].shape, batch.label[0].shape) == ((1, 3, 10, 12), (1, 3, 6))
    assert (batch.label[0].asnumpy()[0, 1:] == -1).all()


def test_boxes_are_drawn_around_their_objects(files):
    batches = mx.image.ImageDetIter(1, (3, 60, 90), **files, mean=True, std=True)
    (_, left, top, right, bottom, _) = batches.next().label[0].asnumpy()[0, 0] * (
        1,
        90,
        60,
        90,
        60,
        1,
    )
    batches.reset()
    pictures = list(batches.draw_next((255, 255, 255), 1, mean=True, std=True))
    rows, columns = np.nonzero((pictures[0] == 255).all(2))
    assert len(pictures) == 7
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx(
        [left, top, right, bottom], abs=1
    )
    np.testing.assert_allclose(pictures[0][int(top) + 9, int(left) + 9], COLOURS[0, ::-1], atol=1)


def test_bad_labels_are_named_and_images_without_objects_counted(tmp_path):
    files = write(tmp_path, {2: [2, 6, 0, 0.5, 0.5, 0.5, 0.9, 0]})
    with pytest.warns(ModtrainWarning, match="1 image.* no valid object"):
        assert len(list(mx.image.ImageDetIter(1, SHAPE, **files))) == 6
    files = write(tmp_path, {4: [1, 2, 3]})
    for read in (
        lambda: mx.image.ImageDetIter(1, SHAPE, **files),
        lambda: list(mx.io.ImageDetRecordIter(batch_size=1, data_shape=SHAPE, **files)),
    ):
        with pytest.raises(LabelError, match="d.rec.*4.*not one for detection"):
            read()


def record_iter(mx, files, **settings):
    settings = {"data_shape": SHAPE, "batch_size": 7, "verbose": False} | settings
    return mx.io.ImageDetRecordIter(path_imgrec=files["path_imgrec"], **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"label_pad_width": 30, "label_pad_value": -2, "mean_r": 10, "std_g": 2, "scale": 0.5},
        {"rand_mirror_prob": 1, "resize": 40, "inter_method": 0},
        {"resize_mode": "fit"},
        {"resize_mode": "shrink", "data_shape": (3, 60, 100)},
    ],
    ids=str,
)
def test_the_record_iterator_gives_mxnets_pixels_and_labels(mxnet, files, settings):
    def run(mx):
        batches = record_iter(mx, files, **settings)
        images, labels = plain([(batch := batches.next()).data[0], batch.label[0]])
        # Where an image leaves a part of its place free, MXNet does not fill that.
        pairs = zip(images, labels.astype(int), strict=True)
        return (
            [image[:, : own[1], : own[2]] for image, own in pairs],
            labels,
            batches.provide_label[0][0],
        )

    on_both(mxnet, run)


SSD = {
    "rand_crop_prob": 0.8,
    "num_crop_sampler": 2,
    "min_crop_scales": "(0.3, 0.5)",
    "min_crop_aspect_ratios": 0.5,
    "max_crop_aspect_ratios": (2, 2),
    "min_crop_overlaps": [0.1, 0.3],
    "rand_pad_prob": 0.5,
    "max_pad_scale": 2,
    "rand_mirror_prob": 0.5,
    "random_contrast_prob": 0.5,
    "max_random_contrast": 0.1,
    "random_hue_prob": 0.5,
    "max_random_hue": 3,
    "data_shape": (3, 96, 96),
    "shuffle": True,
}


@pytest.mark.parametrize("mode", ["center", "overlap"])
def test_boxes_follow_their_objects_through_crops_pads_and_mirrors(files, mode):
    batches, sizes = record_iter(mx, files, **SSD, crop_emit_mode=mode), []
    for _ in range(12):
        batch = batches.next()
        for image, label in zip(*plain([batch.data[0], batch.label[0]]), strict=True):
            objects = label[7 : 4 + int(label[3])].reshape(-1, 6)
            assert len(objects)
            for kind, *box, note in objects:
                rows, columns = np.nonzero(image[int(kind)] > image.sum(0) * 0.6)
                seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
                assert (np.array(box) * 96).tolist() == pytest.approx(seen, abs=5)
                assert note == 9
                sizes.append(box[2] - box[0])
        batches.reset()
    assert min(sizes) < 0.15 < 0.45 < max(sizes)


def test_the_record_iterator_gives_lists_and_resumes(files):
    first, second = (
        record_iter(mx, files, **SSD, batch_size=4, context=TWO, seed=n) for n in (1, 2)
    )
    seen = [each.index for each in first.next()]
    second.load_state_dict(first.state_dict())
    last = first.next()
    seen += [each.index[: len(each.index) - each.pad] for each in last]
    assert sorted(np.concatenate(seen)) == list(range(7))
    assert_alike(
        *(plain([each.data + each.label for each in step]) for step in (second.next(), last)), 0
    )
