"""Class names in training, validation and checkpoints; and images that have no labels."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain.cli import main
from modtrain.errors import LabelError, ModtrainWarning
from modtrain.io import ImageFolderIter
from tests.photos import TWO, both_loaders, epoch, write_photos

SHAPE, SETTINGS = (
    (3, 8, 8),
    {"resize": 8, "mean_r": 110, "mean_g": 110, "mean_b": 110, "scale": 0.02},
)


def opened(root, loader=ImageFolderIter, **settings):
    return loader(root, SHAPE, 4, **SETTINGS, **settings)


def new_module(**options):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    return mx.mod.Module(net, loss="cross_entropy", **options)


@pytest.fixture
def folders(tmp_path):
    sets = {"abc": 6, "ac": 3, "c": 3, "acd": 2}
    return {key: write_photos(tmp_path / key, dict.fromkeys(key, n)) for key, n in sets.items()}


@both_loaders
def test_a_validation_folder_that_lacks_a_class_is_matched_by_name(folders, loader):
    train, val = (opened(folders[key], loader, context=TWO, shuffle=True) for key in ("abc", "ac"))
    assert new_module(context=TWO).fit(train, val, num_epoch=5)[-1]["val-accuracy"] == 1
    val.reset()
    assert sorted(set(epoch(val)[1])) == [0, 1]  # The iterator is as it was.


def test_the_classes_come_back_with_the_weights(folders, tmp_path):
    saving = [mx.callback.Checkpoint(tmp_path / "run")]
    new_module().fit(opened(folders["abc"], shuffle=True), num_epoch=5, callbacks=saving)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model.safetensors")]) == 0
    assert main(["im2rec", str(folders["c"]), str(tmp_path / "c")]) == 0
    records = {"path_imgrec": tmp_path / "c.rec", "data_shape": SHAPE, "batch_size": 2}
    for file in ("run/step-00000025.safetensors", "model.safetensors"):
        (module := new_module()).load_params(tmp_path / file)
        for source in (
            mx.io.PrefetchingIter(opened(folders["ac"])),
            mx.io.ImageRecordIter(**records, **SETTINGS),
        ):
            assert module.score(source, "acc") == [("accuracy", 1)]
        with pytest.raises(LabelError, match=r"\['d'\].*trained on \['a', 'b', 'c'\]"):
            module.score(opened(folders["acd"]), "acc")
        assert module.predict(opened(folders["acd"])).shape == (6, 3)


def test_an_unknown_class_is_an_error_before_the_first_step(folders):
    module = new_module()
    with pytest.raises(LabelError, match=r"the classes \['d'\]"):
        module.fit(opened(folders["abc"]), opened(folders["acd"]), num_epoch=1)
    assert not module.binded


def test_a_run_does_not_resume_on_other_classes(folders, tmp_path):
    def fit(key, epochs):
        saving = [mx.callback.Checkpoint(tmp_path / "run")]
        new_module().fit(opened(folders[key]), num_epoch=epochs, callbacks=saving)

    fit("abc", 1)
    with pytest.raises(LabelError, match=r"\['a', 'b', 'c'\], but now they are \['a', 'c', 'd'\]"):
        fit("acd", 2)


@pytest.mark.model_zoo
def test_torchvisions_folders_with_other_classes_are_warned_of(folders):
    from torchvision import datasets
    from torchvision import transforms as T

    steps = T.Compose([T.Resize((8, 8)), T.ToTensor()])
    sets = (datasets.ImageFolder(folders[key], steps) for key in ("abc", "ac"))
    with pytest.warns(ModtrainWarning, match=r"has the classes \['a', 'c'\]"):
        new_module().fit(*(torch.utils.data.DataLoader(each, 4) for each in sets), num_epoch=1)


@both_loaders
@pytest.mark.parametrize("is_listed", [False, True])
def test_new_images_need_no_labels_and_batches_name_their_files(folders, loader, is_listed):
    folder = folders["abc"] / "b"
    files = sorted(map(str, folder.iterdir()), reverse=is_listed)
    batches = opened(files if is_listed else folder, loader, context=TWO)
    assert (batches.provide_label, batches.classes) == ([], None)
    module, named = new_module(context=TWO), {}
    for (outputs,), _, shards in module.iter_predict(batches):
        paths = [path for shard in shards for path in shard.paths]
        named |= zip(paths, outputs.asnumpy(), strict=True)
    assert list(named) == files
    for path, scores in named.items():
        alone = module.predict(opened([path], loader))
        np.testing.assert_allclose(alone.asnumpy()[0], scores, atol=1e-5)
    with pytest.raises(LabelError):
        module.fit(batches, num_epoch=1)


def test_shuffled_batches_name_each_rows_file(folders):
    _, labels, paths = epoch(opened(folders["abc"], shuffle=True, context=[*TWO, mx.cpu(2)]))
    assert ["abc".index(path.split("/")[-2]) for path in paths] == labels.tolist()
    assert len(set(paths)) == 18
