"""Macro F1 and the confusion matrix, against scikit-learn."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, f1_score

import modtrain as mx
from modtrain.errors import ShapeError


@pytest.mark.parametrize("seed", range(5))
def test_it_is_scikit_learns_whatever_the_batches(seed):
    draws = np.random.default_rng(seed)
    labels, scores = draws.integers(5, size=23), draws.random((23, 7))
    scores[:, 6] = 0  # Class 5 is only ever predicted, and class 6 is absent.
    metric = mx.metric.create("macro_f1")
    for rows in np.array_split(np.arange(23), 4):
        metric.update([mx.nd.array(labels[rows])], [mx.nd.array(scores[rows])])
    guesses = scores.argmax(1)
    assert metric.get() == ("macro_f1", pytest.approx(f1_score(labels, guesses, average="macro")))
    expected = confusion_matrix(labels, guesses, labels=range(7))
    np.testing.assert_array_equal(metric.confusion_matrix(), expected)


def test_mixed_labels_on_probabilities_stand_for_their_likeliest_class():
    metric, scores = mx.metric.Accuracy(), [mx.nd.array([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]])]
    metric.update([mx.nd.array([[1, 0, 0], [1, 0, 0]])], scores)
    metric.update([mx.nd.array([[0.6, 0.4, 0], [0.3, 0, 0.7]])], scores)
    assert metric.get() == ("accuracy", 0.75)


def test_the_picture_has_each_count_in_its_cell_and_names_as_they_are(tmp_path):
    names = ["$5 or $6", "cat"]
    figure = mx.viz.plot_confusion_matrix([[3, 1], [0, 20]], names, tmp_path / "matrix.png")
    axes = figure.axes[0]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "3", (1, 0): "1", (1, 1): "20"}
    assert axes.images[0].get_array().tolist() == [[0.75, 0.25], [0, 1]]
    assert [label.get_text() for label in axes.get_yticklabels()] == names
    with Image.open(tmp_path / "matrix.png") as image:
        assert image.format == "PNG"
    with pytest.raises(ShapeError, match="2 classes, but there are 1 names"):
        mx.viz.plot_confusion_matrix([[3, 1], [0, 20]], ["cat"])
