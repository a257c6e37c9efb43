from modtrain.io.images import class_names


def test_an_empty_line_holds_a_labels_place_but_those_at_the_end_are_no_classes(tmp_path):
    (path := tmp_path / "photos.classes.txt").write_bytes(b"cat\r\n\r\ndog\r\n\r\n  \r\n")
    assert class_names.read(str(path)) == ["cat", "", "dog"]
