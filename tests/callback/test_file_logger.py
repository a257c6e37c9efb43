"""`CSVLogger` and `TensorBoard`, read back with `csv` and with TensorBoard's own reader."""

import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import modtrain as mx
from modtrain.callback import Checkpoint, CSVLogger, ProgressBar, Run, TensorBoard
from tests import models

TIMING = ("elapsed_seconds", "samples_per_second")


def fit(folder, *more, **options):
    """Three epochs of six steps, with both logs."""
    mx.random.seed(0)
    train = mx.io.NDArrayIter(*models.samples(48), 8, shuffle=True)
    validation = mx.io.NDArrayIter(*models.samples(16, seed=1), 8)
    logs = [CSVLogger(f"{folder}/log.csv", every=2), TensorBoard(folder, every=2)]
    options = {"num_epoch": 3, "callbacks": [*logs, *more]} | options
    return mx.mod.Module(models.mlp()).fit(train, validation, "ce", **options)


def from_csv(folder, name="log.csv"):
    """Each column's (step, value) pairs."""
    with open(folder / name) as file:
        rows = list(csv.DictReader(file))
    columns = {k: [(int(r["step"]), float(r[k])) for r in rows if r[k] != ""] for k in rows[0]}
    return {key: pairs for key, pairs in columns.items() if key != "step" and pairs}


def from_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = events.Tags()["scalars"]
    return {t.replace("/", "-"): [(e.step, e.value) for e in events.Scalars(t)] for t in tags}


def untimed(log):
    return {k: [step for step, _ in pairs] if k in TIMING else pairs for k, pairs in log.items()}


def assert_same_logs(found, expected):
    for read in (from_csv, from_events):
        assert untimed(read(found)) == untimed(read(expected))


@pytest.fixture(params=[from_csv, from_events])
def read(request):
    return request.param


def dying_at(step, die):
    return lambda param: die() if 6 * param.epoch + param.nbatch == step else None


def test_records_and_reports_are_logged_with_each_step_once(read, tmp_path):
    history = fit(tmp_path / "new" / "folder", eval_every=3)
    log = read(tmp_path / "new" / "folder")
    steps = sorted({*range(2, 19, 2), *range(3, 19, 3)})
    for key in ("epoch", "learning_rate", "train-cross-entropy", *TIMING):
        assert [step for step, _ in log[key]] == steps
    assert [step for step, _ in log["val-cross-entropy"]] == [3, 6, 9, 12, 15, 18]
    for record in history:
        for key in record.keys() - {"step"}:
            assert dict(log[key])[record["step"]] == pytest.approx(record[key], rel=1e-6)


def test_speed_leaves_out_validation_and_a_column_may_come_late(read, tmp_path, monkeypatch):
    run, now = Run(None, None), [50.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    log = CSVLogger(tmp_path / "log.csv") if read is from_csv else TensorBoard(tmp_path)
    log.on_start(run)
    for step, extra in enumerate([{}, {'val-a,"b"': 0.5}, {}], 1):
        now[0] += 4
        run.step, run.samples, run.seconds_validating = step, 300 * step, step
        log.on_report(run, {"epoch": 0, "step": step})
        log.on_record(run, {"epoch": 0, "step": step, **extra})
    assert read(tmp_path) == {
        "epoch": [(1, 0), (2, 0), (3, 0)],
        "elapsed_seconds": [(1, 4), (2, 8), (3, 12)],
        "samples_per_second": [(1, 100), (2, 100), (3, 100)],
        'val-a,"b"': [(2, 0.5)],
    }
    log.on_end(run)


@pytest.mark.parametrize(
    ("every", "deaths"), [(1, [5]), (None, [11]), (3, [8, 11]), (5, [9, 9, 14])]
)
def test_a_resumed_log_is_that_of_an_unbroken_run(every, deaths, tmp_path):
    fit(tmp_path / "whole")
    folder = tmp_path / "broken"
    for step in deaths:
        with pytest.raises(ZeroDivisionError):
            fit(folder, Checkpoint(folder, every=every), dying_at(step, lambda: 1 / 0))
        for path in [folder / "log.csv", max(folder.glob("events*"))]:
            path.write_bytes(path.read_bytes() + b"1,1")
    fit(folder, Checkpoint(folder, every=every))
    assert_same_logs(folder, tmp_path / "whole")
    assert not list(folder.glob("*earlier*"))
    elapsed = [value for _, value in from_csv(folder)["elapsed_seconds"]]
    assert elapsed == sorted(elapsed)


def die_by_sigkill(folder):
    fit(folder, Checkpoint(folder, every=5), dying_at(14, lambda: os.kill(os.getpid(), 9)))


def test_the_logs_survive_sigkill(tmp_path):
    folder = tmp_path / "killed"
    script = f"from tests.callback.test_file_logger import *; die_by_sigkill({str(folder)!r})"
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL
    assert from_csv(folder)["epoch"][-1] == from_events(folder)["epoch"][-1] == (14, 2)
    fit(folder, Checkpoint(folder, every=5))
    fit(tmp_path / "whole")
    assert_same_logs(folder, tmp_path / "whole")


def test_another_runs_log_is_moved_aside(tmp_path):
    (tmp_path / "log.csv").write_text("notes")
    fit(tmp_path, Checkpoint(tmp_path / "saves"), num_epoch=1)
    fit(tmp_path, optimizer_params={"learning_rate": 0.5})
    second = from_csv(tmp_path), from_events(tmp_path)
    fit(tmp_path, Checkpoint(tmp_path / "saves"), num_epoch=2)
    assert (tmp_path / "log.earlier-1.csv").read_text() == "notes"
    assert (from_csv(tmp_path, "log.earlier-3.csv"), from_events(tmp_path / "earlier-2")) == second
    for log in (from_csv(tmp_path), from_events(tmp_path)):
        assert log["epoch"] == [(8, 1), (10, 1), (12, 1)]


@pytest.mark.parametrize(
    ("kind", "path"), [(CSVLogger, "."), (CSVLogger, "file/log.csv"), (TensorBoard, "file")]
)
def test_a_bad_path_fails_before_training(kind, path, tmp_path):
    (tmp_path / "file").write_text("kept")
    batches = []
    with pytest.raises(OSError, match=tmp_path.name):
        fit(tmp_path, callbacks=[kind(tmp_path / path), batches.append])
    assert not batches and (tmp_path / "file").read_text() == "kept"


def test_rank_0_alone_writes(tmp_path, capsys):
    run, record = Run(None, None, step=1, rank=1), {"epoch": 0, "step": 1}
    for callback in (CSVLogger(tmp_path / "a/log.csv"), TensorBoard(tmp_path / "b"), ProgressBar()):
        callback.on_start(run)
        callback.on_step(run)
        callback.on_record(run, record)
        assert callback.state_dict() == {}
        callback.on_end(run)
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_any_metric_name_survives_the_csv_log_and_a_resume(tmp_path):
    names = ["cat\r", "a\nb", "c\r\nd", 'q",', "=1+1", " é\u2028", "nul\0", "stray\udcff"]
    for epochs in (1, 2):
        mx.mod.Module(models.mlp()).fit(
            mx.io.NDArrayIter(*models.samples(8), 8),
            eval_metric=[mx.metric.Accuracy(name=name) for name in names],
            num_epoch=epochs,
            callbacks=[CSVLogger(tmp_path / "log.csv"), Checkpoint(tmp_path)],
        )
    with open(tmp_path / "log.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[5:] == [f"train-{name}" for name in [*names[:-2], r"nul\x00", r"stray\udcff"]]
    assert [(row[1], len(row), all(row)) for row in rows] == [("1", 13, True), ("2", 13, True)]
