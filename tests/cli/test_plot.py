import logging
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.cli.curves import read_curves
from modtrain.cli.plot import draw
from modtrain.errors import ModtrainWarning
from tests import models

TABLE = """\
epoch,step,elapsed_seconds,learning_rate,train-loss,val-loss
0,5,0.5,0.1,2.5,
0,10,1.0,0.1,2.0,2.25
1,12,1.5,0.01,1.5,
"""
CURVES = {
    "learning_rate": [(0.5, 5, 0.1), (1, 10, 0.1), (1.2, 12, 0.01)],
    "train-loss": [(0.5, 5, 2.5), (1, 10, 2), (1.2, 12, 1.5)],
    "val-loss": [(1, 10, 2.25)],
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        return read_curves(tmp_path / "log")

    return read


def logged_fit(lib, caplog, **options):
    caplog.set_level(logging.INFO)
    train, validation = (lib.io.NDArrayIter(*models.samples(rows), 8) for rows in (48, 16))
    module = lib.mod.Module(models.mlp(lib))
    speedometer = lib.callback.Speedometer(8, 2)
    module.fit(train, validation, ["acc", "ce"], None, speedometer, num_epoch=3, **options)
    return dict(module.score(validation, ["acc", "ce"]))


def test_both_kinds_of_log_give_the_same_curves_and_a_picture(run, caplog):
    logged_fit(mx, caplog, callbacks=[mx.callback.CSVLogger("a.csv")])
    Path("b.log").write_text(caplog.text)
    table, text = read_curves(Path("a.csv")), read_curves(Path("b.log"))
    for key in ("train-accuracy", "train-cross-entropy", "val-accuracy", "val-cross-entropy"):
        assert [p.epoch for p in text[key]] == [p.epoch for p in table[key]] == [1, 2, 3]
        expected = pytest.approx([point.value for point in table[key]], abs=1e-6)
        assert [point.value for point in text[key]] == expected
    result = run("plot a.csv b.log")
    assert result.code == 0 and result.out.count("val-accuracy") == 2
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_real_mxnets_log_is_read(mxnet, caplog, read):
    scores = logged_fit(mxnet, caplog)
    curves = read(caplog.text)
    assert {len(points) for points in curves.values()} == {3} and len(curves) == 5
    for name, value in scores.items():
        assert curves[f"val-{name}"][-1].value == pytest.approx(value, abs=1e-6)


def test_each_metric_has_a_panel_with_all_runs(read):
    figure = draw({"a": read(TABLE), "b": read(TABLE.replace("2.25", "3"))}, "step")
    loss, rate = figure.axes
    assert (loss.get_title("left"), rate.get_title("left")) == ("loss", "learning rate")
    training = [[5, 2.5], [10, 2], [12, 1.5]]
    drawn = [line.get_xydata().tolist() for line in loss.lines]
    assert drawn == [training, [[10, 2.25]], training, [[10, 3]]]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["a", "b", "training", "validation"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE + "1,14,2.0,0.0", "utf-8"),
        (TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), "utf-8-sig"),
        ("My run\n\n" + TABLE.replace(",", "\t") + "\t\t\n", "utf-16"),
        (TABLE.replace("learning_rate,train", "Learning Rate,TRAIN"), "utf-8"),
        (TABLE.replace("\n", ",remark\n"), "utf-8"),
    ],
    ids=["plain", "torn", "decimal-comma", "titled", "headings", "remarks"],
)
def test_a_table_is_read_however_it_was_saved(read, text, encoding):
    assert read(text, encoding) == CURVES


def test_a_text_log_with_restarts_workers_and_several_validations(read):
    lines = [
        "Node[0] Epoch[0] Train-top 5=0.1",
        "Node[1] Epoch[0] Train-top 5=0.9",
        "Epoch[1] Train-top 5=0.2",
        "Epoch[2] Train-top 5=0.3",
        "Update[50]: Change learning rate to 1.00000e-02",
        "Epoch[1] Validation-top 5=0.5",
        "Epoch[1] Train-top 5=0.4",
        "Epoch[1] Validation-top 5=0.6",
        "Epoch[1] Validation-top 5=0.6",
    ]
    with pytest.warns(ModtrainWarning, match="line 6: the run goes back to epoch 1"):
        assert read("\n".join(lines)) == {
            "train-top 5": [(1, None, 0.1), (2, None, 0.4)],
            "val-top 5": [(1.5, None, 0.5), (2, None, 0.6)],
            "learning_rate": [(2, None, 0.01)],
        }


def test_an_unfinished_first_epoch_is_drawn_from_the_speedometer(read):
    line = "Epoch[0] Batch [{}]\tSpeed: 10.00 samples/sec\tloss={}\n"
    curves = read(line.format("0-4", 2.5) + line.format(9, 1.5))
    assert curves["train-loss"] == [(0.5, None, 2.5), (1, None, 1.5)]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("hello\n", "", "has no curves"),
        (TABLE.replace("2.0,", "n/a,"), "", "line 3: 'train-loss' is 'n/a'"),
        (TABLE.replace(",12,", ",1.200,"), "", "line 4: 'step' is '1.200'"),
        (TABLE.replace(",12,", ",10,"), "", "line 4: step 10 comes twice"),
        ("Epoch[0] Train-loss=1\n", "--by step", "--by epoch"),
        (TABLE, "-o log", "must end in .png"),
        (TABLE, "-o nowhere/a.png", "no folder"),
        (TABLE, "other.csv", "'other.csv': No such file"),
    ],
)
def test_errors_name_the_cause(run, text, options, cause):
    Path("log").write_text(text)
    result = run(f"plot log {options}")
    assert result.code == 2 and cause in result.err
    assert not Path("curves.png").exists()
