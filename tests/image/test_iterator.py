import random
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.errors import FormatError, LabelError, ModtrainWarning, ShapeError
from modtrain.image import ImageIter
from tests.io.resuming import check_every_checkpoint
from tests.records import encoded, picture, write_files, write_records

SHAPE = (3, 6, 5)


@pytest.fixture
def sources(tmp_path):
    """Ten images, in each way that ImageIter takes them."""
    rec, idx = write_records(tmp_path, 10)
    for n in range(10):
        (tmp_path / f"{n}.png").write_bytes(encoded(picture(n)))
    (lst := tmp_path / "a.lst").write_text("".join(f"{n}\t{n}\t-{n}\t{n}.png\n" for n in range(10)))
    listed = {"path_imglist": str(lst), "label_width": 2}
    return {
        "rec": {"path_imgrec": rec},
        "indexed": {"path_imgrec": rec, "path_imgidx": idx, "shuffle": True},
        "part": {"path_imgrec": rec, "path_imgidx": idx, "num_parts": 2, "part_index": 1},
        "relabelled": {"path_imgrec": rec, "path_imgidx": idx, **listed},
        "lst": {"path_root": str(tmp_path), "shuffle": True, **listed},
        "list": {"path_root": str(tmp_path), "imglist": [[n, f"{n}.png"] for n in range(10)]},
    }


def labels(batches):
    return [(batch.label[0].asnumpy().tolist(), batch.pad) for batch in batches]


@pytest.mark.parametrize("ending", ["pad", "discard", "roll_over"])
@pytest.mark.parametrize("kind", ["rec", "indexed", "part", "relabelled", "lst", "list"])
def test_three_seeded_epochs_are_mxnets(mxnet, sources, kind, ending):
    def epochs(lib):
        random.seed(5)
        options = {"rand_crop": True, "rand_mirror": True, "last_batch_handle": ending}
        batches = lib.image.ImageIter(4, SHAPE, **sources[kind], **options)
        seen = [batches.provide_data, batches.provide_label]
        for _ in range(3):
            for batch in batches:
                # MXNet calls the real rows that end a rolled-over batch padding.
                pad = 0 if lib is mxnet and ending == "roll_over" else batch.pad
                seen.append([pad, *(a.asnumpy().tolist() for a in batch.data + batch.label)])
            seen.append("end")
            batches.reset()
        return seen

    assert epochs(mx) == epochs(mxnet)


def test_parts_cover_every_image_once(sources):
    parts = [ImageIter(1, SHAPE, **sources["list"], num_parts=3, part_index=n) for n in range(3)]
    assert [label for part in parts for (label,), _ in labels(part)] == list(range(10))


def test_a_batch_larger_than_the_set_is_filled_and_scored_once(sources):
    batches = ImageIter(25, SHAPE, **sources["rec"])
    assert labels(batches) == [([n % 10 for n in range(25)], 15)]
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=10)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"))
    batches.reset()
    module.fit(batches, num_epoch=2)
    assert module.predict(batches).shape == (10, 10)


def test_hard_reset_forgets_rolled_over_rows(sources):
    batches = ImageIter(4, SHAPE, **sources["rec"], last_batch_handle="roll_over")
    first = labels(batches)
    batches.reset()
    assert labels(batches)[0] == ([8, 9, 0, 1], 0)
    batches.hard_reset()
    assert labels(batches) == first


def test_a_list_relabels_records_without_an_index(sources):
    options = sources["relabelled"] | {"path_imgidx": None}
    assert labels(ImageIter(2, SHAPE, **options))[1] == ([[2, -2], [3, -3]], 0)


def test_a_subclass_replaces_steps(sources):
    class OddOnly(ImageIter):
        def next_sample(self):
            self.label, encoded = super().next_sample()
            return 10 * self.label, encoded

        def check_valid_image(self, data):
            if self.label % 2 == 0:
                raise RuntimeError("even")

    assert labels(OddOnly(5, SHAPE, **sources["rec"])) == [([10, 30, 50, 70, 90], 0)]


def test_bad_samples_are_named(sources, tmp_path):
    rec, idx = write_files(tmp_path, [encoded(picture(0)), b"no image"], name="bad")
    with pytest.raises(FormatError, match="bad.rec', record 1"):
        ImageIter(2, SHAPE, path_imgrec=rec, path_imgidx=idx).next()
    with pytest.raises(ShapeError, match=r"'0.png'.* \(3, 8, 8\)"):
        ImageIter(2, SHAPE, **sources["list"], aug_list=[]).next()
    with pytest.raises(LabelError, match="1 label.* label_width is 3"):
        ImageIter(2, SHAPE, 3, **sources["rec"]).next()
    Path(tmp_path, "0.png").unlink()
    with pytest.raises(FileNotFoundError, match="0.png"):
        ImageIter(2, SHAPE, **sources["list"]).next()


def test_arguments_without_effect_are_named(sources):
    with pytest.warns(ModtrainWarning, match="rand_crop"):
        ImageIter(2, SHAPE, **sources["rec"], aug_list=[], rand_crop=True)
    with pytest.raises(TypeError, match="rand_corp"):
        ImageIter(2, SHAPE, **sources["rec"], rand_corp=True)
    with pytest.raises(ValueError, match="path_imgidx"):
        ImageIter(2, SHAPE, **sources["rec"], shuffle=True)
    with pytest.raises(ValueError, match="needs path_imgrec"):
        ImageIter(2, SHAPE)


def test_a_run_with_the_same_seeds_resumes_at_any_batch(sources):
    check_every_checkpoint(
        lambda: ImageIter(4, SHAPE, **sources["indexed"], rand_crop=True), seed=1
    )
