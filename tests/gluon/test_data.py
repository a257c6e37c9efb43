"""Datasets, the loader and transforms against MXNet's."""

import gzip
import io
import random
import tarfile

import cv2
import numpy as np
import pytest

import modtrain as mx
from modtrain import gluon, nd
from modtrain.errors import FormatError, ShapeError
from tests.oracle import assert_alike, normal, on_both, plain

PIXELS = np.random.RandomState(0).randint(0, 256, (12, 10, 3), np.uint8)


def pairs(mx, count=10):
    return mx.gluon.data.ArrayDataset(normal(0, count, 2), mx.nd.arange(count, dtype="int32"))


@pytest.mark.parametrize("last_batch", ["keep", "discard", "rollover"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_epochs_are_mxnets(mxnet, last_batch, shuffle):
    def run(mx):
        np.random.seed(3)
        loader = mx.gluon.data.DataLoader(pairs(mx), 4, shuffle, last_batch=last_batch)
        return [(len(loader), list(loader)) for _ in range(3)]

    on_both(mxnet, run)


@pytest.mark.parametrize("thread_pool", [False, True])
def test_workers_give_the_same_batches(thread_pool):
    def epochs(**options):
        np.random.seed(3)
        dataset = pairs(mx, 11).transform(lambda x, y: (nd.array(x) * 2, (y, float(y))))
        loader = gluon.data.DataLoader(dataset, 2, True, last_batch="rollover", **options)
        return plain([list(loader) for _ in range(2)])

    assert_alike(epochs(num_workers=2, thread_pool=thread_pool), epochs(), 0)


def test_workers_draw_numbers_of_their_own():
    dataset = pairs(mx, 8).transform(
        lambda x, y: nd.random.uniform() + np.random.rand() + random.random()
    )
    loader = gluon.data.DataLoader(dataset, 1, num_workers=2)
    assert len({float(batch) for _ in range(2) for batch in loader}) == 16


def test_derived_datasets_are_mxnets(mxnet):
    def run(mx):
        numbers = mx.gluon.data.SimpleDataset(list(range(10)))
        derived = [
            numbers.filter(lambda x: x % 3),
            numbers.take(4),
            numbers.take(40),
            *(numbers.shard(4, index) for index in range(4)),
            numbers.sample(mx.gluon.data.SequentialSampler(3, start=2)),
            numbers.transform(lambda x: (x, -x), lazy=False).transform_first(lambda x: x * 10),
        ]
        return [[each[position] for position in range(len(each))] for each in derived]

    on_both(mxnet, run)


def test_samples_that_make_no_batch_are_named():
    with pytest.raises(ShapeError, match=r"shapes \[\(1,\), \(2,\)\].*batchify_fn"):
        list(gluon.data.DataLoader([nd.ones(1), nd.ones(2)], 2))
    with pytest.raises(ShapeError, match=r"one length, but got \[1, 2\]"):
        gluon.data.ArrayDataset([1], [1, 2])


def test_a_loader_serves_as_an_iterator_with_padding(mxnet):
    def run(mx):
        batches = mx.contrib.io.DataLoaderIter(mx.gluon.data.DataLoader(pairs(mx), 4))
        return [(b.data[0][: 4 - b.pad], b.label[0][: 4 - b.pad], b.data[0].shape) for b in batches]

    on_both(mxnet, run)


def test_images_in_folders_and_records_are_mxnets(mxnet, tmp_path):
    records = mx.recordio.MXIndexedRecordIO(tmp_path / "all.idx", tmp_path / "all.rec", "w")
    for key, name in enumerate(["b/2.png", "a/1.jpg", "b/10.png"]):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), PIXELS + key)
        records.write_idx(key, mx.recordio.pack((0, key, key, 0), path.read_bytes()))
    records.close()

    def run(mx):
        vision = mx.gluon.data.vision
        folder = vision.ImageFolderDataset(str(tmp_path / "images"))
        packed = vision.ImageRecordDataset(str(tmp_path / "all.rec"), 0, lambda x, y: (x, y + 1))
        return (
            folder.synsets,
            folder.items,
            [[each[n] for n in range(3)] for each in (folder, packed)],
        )

    on_both(mxnet, run)


def test_fashion_mnist_is_read_from_its_files(fashion_mnist):
    dataset = gluon.data.vision.FashionMNIST(fashion_mnist, train=False)
    image, label = dataset[9999]
    pixels, labels = (
        gzip.decompress(path.read_bytes()) for path in sorted(fashion_mnist.glob("t10k*"))
    )
    assert (len(dataset), image.shape, label, label.dtype) == (
        10000,
        (28, 28, 1),
        labels[-1],
        "int32",
    )
    assert image.asnumpy().tobytes() == pixels[-784:]


def test_cifar_is_read_from_its_archive_or_its_files(tmp_path):
    planes = np.random.RandomState(0).randint(0, 256, (2, 3, 32, 32), np.uint8)
    content = b"".join(bytes([3 + n, 70 + n]) + planes[n].tobytes() for n in range(2))
    with tarfile.open(tmp_path / "cifar-100-binary.tar.gz", "w:gz") as archive:
        (member := tarfile.TarInfo("cifar-100-binary/test.bin")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    (tmp_path / "train.bin").write_bytes(content)
    for train, fine_label, expected in [(False, True, 71), (True, False, 4)]:
        image, label = gluon.data.vision.CIFAR100(tmp_path, fine_label, train)[1]
        assert label == expected
        np.testing.assert_array_equal(image, planes[1].transpose(1, 2, 0))
    (tmp_path / "test_batch.bin").write_bytes(content)
    with pytest.raises(FormatError, match="truncated"):
        gluon.data.vision.CIFAR10(tmp_path, train=False)


TRANSFORMS = [
    "Cast('float16')",
    "Compose([Resize(6, True), CenterCrop(5), ToTensor(), Normalize((0.1, 0.2, 0.3), 0.5)])",
    "Resize((7, 15), interpolation=0)",
    "CropResize(1, 2, 5, 4, (3, 8), interpolation=1)",
    "RandomResizedCrop(4)",
    "RandomApply(Cast(), p=0.9)",
    "Compose([ToTensor(), Rotate(30, zoom_in=True)])",
]


@pytest.mark.parametrize("code", TRANSFORMS)
def test_a_transform_gives_mxnets_pixels(mxnet, code):
    def run(mx):
        random.seed(0)
        transform = eval(code, dict(vars(mx.gluon.data.vision.transforms)))
        return transform(mx.nd.array(PIXELS, dtype="uint8"))

    on_both(mxnet, run)


@pytest.mark.parametrize(
    "code",
    [
        *(f"Random{kind}(0.4)" for kind in ("Brightness", "Contrast", "Hue", "Lighting")),
        *("RandomFlipLeftRight()", "RandomFlipTopBottom()", "RandomColorJitter(0.3, 0.3, 0, 0.1)"),
    ],
)
def test_a_random_transform_spreads_pixels_as_mxnets_does(mxnet, code):
    def run(mx):
        transform = eval(code, dict(vars(mx.gluon.data.vision.transforms)))
        image = mx.nd.array(PIXELS[:2, :2], dtype="uint8")
        draws = np.stack([transform(image).asnumpy() for _ in range(600)])
        return str(draws.dtype), np.stack([draws.mean(0), draws.std(0)])

    mxnet.random.seed(0)
    on_both(mxnet, run, tolerance=0.05)


@pytest.mark.parametrize("rollover", [True, False])
def test_an_interval_sampler_has_mxnets_order_and_its_true_length(mxnet, rollover):
    ours, theirs = (
        each.gluon.contrib.data.IntervalSampler(10, 3, rollover) for each in (mx, mxnet)
    )
    assert list(ours) == list(theirs) and len(ours) == len(list(theirs))
