import unicodedata

import numpy as np
import pytest

from modtrain.errors import FormatError, LabelError, ModtrainWarning
from modtrain.io import ImageFolderIter, ImageRecordIter
from tests.records import encoded, ids, picture, write_folders, write_records

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


@pytest.fixture
def root(tmp_path):
    return write_folders(tmp_path / "pets", {"cat": 2, "dog": 1, "émeu gris": 2})


def labels(root, **settings):
    batches = ImageFolderIter(root, (3, 8, 8), 1, **settings)
    return [batch.label[0].asnumpy()[0].tolist() for batch in batches]


def test_folders_give_the_batches_of_the_same_images_in_a_rec(root, tmp_path):
    settings = {"shuffle": True, "pad": 2, "rand_crop": True, "brightness": 0.3, "seed": 4}
    rec, _ = write_records(tmp_path, 5)
    folders = ImageFolderIter(root, (3, 8, 8), 2, **settings)
    records = ImageRecordIter(path_imgrec=rec, data_shape=(3, 8, 8), batch_size=2, **settings)
    for mine, other in zip(folders, records, strict=True):
        assert np.array_equal(mine.data[0].asnumpy(), other.data[0].asnumpy())
    assert folders.classes == ["cat", "dog", "émeu gris"]


def test_strays_are_passed_over_and_nested_or_shouted_images_are_not(root):
    for stray in ("cat/.DS_Store", "cat/Thumbs.db", "dog/._a.jpg", "notes.txt", "__MACOSX/a.jpg"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_bytes(b"junk")
    (root / "dog/more").mkdir()
    (root / "dog/more/A B.JPG").write_bytes(encoded(picture(0), ".jpg"))
    (root / "dog/more/loop").symlink_to(root)
    assert labels(root) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("name", ["cat/a.heic", "loose.png"])
def test_what_may_be_an_image_is_not_passed_over_silently(root, name):
    (root / name).touch()
    with pytest.warns(ModtrainWarning, match=f"1 file.*{name}"):
        assert len(labels(root)) == 5


def test_classes_fix_the_labels(root):
    assert labels(root, classes=["émeu gris", "ant", "cat", "dog"]) == [2, 2, 3, 0, 0]
    with pytest.raises(LabelError, match="classes lacks.*dog"):
        labels(root, classes=["cat", "émeu gris"])


def test_a_folder_without_images_is_refused(root):
    (root / "empty" / "cat").mkdir(parents=True)
    with pytest.raises(FormatError, match="no images in class folders"):
        labels(root / "empty")


def test_a_list_from_another_system_finds_its_files(root, tmp_path):
    text = unicodedata.normalize("NFD", "5\t1\t2\témeu gris\\003.png\r\n9\t3\t4\tcat/000.png\r\n")
    for lst in (root / "a.lst", tmp_path / "a.lst"):
        lst.write_text(text, "utf-8-sig")
    assert labels(root / "a.lst", label_width=2) == [[1, 2], [3, 4]]
    assert ids(ImageFolderIter(root, (3, 8, 8), 3, path_imglist=lst, label_width=2)) == [5, 9]
    with pytest.raises(FormatError, match="line 1.*no such file.*root"):
        labels(lst)


def test_a_missing_or_corrupt_file_is_named_or_skipped(root):
    (root / "a.lst").write_text("0\t0\tcat/000.png\n\n1\t1\tgone.png\n2\t2\tdog/002.png")
    with pytest.raises(FormatError, match="a.lst', line 3, '.*gone.png': it cannot be read"):
        labels(root / "a.lst")
    (root / "dog/002.png").write_bytes(b"junk")
    with pytest.raises(FormatError, match="dog/002.png': .*damaged"):
        labels(root)
    with pytest.warns(ModtrainWarning, match="skipped 2"):
        assert labels(root / "a.lst", on_error="skip") == [0]


def test_an_enormous_file_is_refused_unread(root):
    with open(root / "cat/000.png", "wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(FormatError, match="536,870,913 bytes"):
        labels(root)
