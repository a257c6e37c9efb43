"""The training benchmark still runs, and can tell when a contender does other work."""

import importlib
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

pytestmark = pytest.mark.once

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        for name in ("modtrain_fit", "profiling", "worker"):
            importlib.import_module(f"fit_benchmark.{name}")
        script = importlib.import_module("fit")
        yield SimpleNamespace(fit=script, **vars(sys.modules["fit_benchmark"]))
    del sys.modules["fit"]


def cells(text):
    """The rows of the Markdown tables in `text`."""
    rows = [line[1:-1].split("|") for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows if not row[0].startswith(" ---")]


def entry(bench, job, name, steps, **options):
    """A contender at the checked step, having trained in this process."""
    trainer = bench.modtrain_fit.SymbolFit(job, **options)
    accuracy = trainer.train(steps)
    loss = bench.referee.loss(job, trainer.weights())
    return bench.results.Entry(name, start_up=0, loss=loss, accuracy=accuracy)


@pytest.mark.mxnet
def test_a_race_is_printed_and_saved_and_a_missing_peer_is_named(
    bench, tmp_path, capsys, monkeypatch
):
    heats, saved = bench.heats, tmp_path / "results.json"
    absent = heats.Peer(replace(heats.LIGHTNING, needs=("no_such_package",)))
    heat = heats.Heat(heats.SYMBOL, [heats.Peer(heats.MXNET), absent])
    monkeypatch.setattr(heats, "on_cpu", lambda *_: [heat])

    bench.fit.main(["--tiny", "--workloads", "resnet20", "--rounds", "2", "--save", str(saved)])

    printed = capsys.readouterr().out
    heading, *rows = cells(printed)
    ours, theirs = (dict(zip(heading, row, strict=True)) for row in rows)
    assert (ours["contender"], theirs["contender"]) == ("**fit**", "MXNet's fit")
    assert theirs["ours over it (quartiles)"] and theirs["peak MB"]
    assert "Skipped 'Lightning': no_such_package is not installed." in printed
    (race,) = json.loads(saved.read_text())["races"]
    assert len(race["ours"]["rates"]) == len(race["peers"][0]["rates"]) == 2
    assert race["ours"]["loss"] == pytest.approx(race["peers"][0]["loss"], rel=1e-4)


def test_a_contender_with_a_wrong_learning_rate_ends_the_race(bench, monkeypatch):
    def in_this_process(*arguments):
        worker = bench.worker.Worker(*arguments)
        return nullcontext(SimpleNamespace(call=lambda name, *a: getattr(worker, name)(*a)))

    heats = bench.heats
    hasty = replace(heats.PYTORCH, name="hasty", options={"rate": 1.05 * bench.workloads.RATE})
    heat = heats.Heat(heats.LISTS, [heats.Peer(heats.PYTORCH), heats.Peer(hasty)])
    monkeypatch.setattr(heats, "on_cpu", lambda *_: [heat])
    monkeypatch.setattr(bench.race, "Remote", in_this_process)
    # The PyTorch loop sets this for good.
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with pytest.raises(SystemExit, match="LeNet: .* and 'hasty' did not do the same work. In 4"):
        bench.fit.main(["--tiny", "--workloads", "lenet"])


def test_the_check_can_still_fail_once_the_mlp_has_converged(bench):
    workload = replace(bench.workloads.ON_CPU["mlp"], batches=2, checked_step=250)
    with bench.referee.prepared(workload, gpu=False) as job:
        right = entry(bench, job, "right", workload.checked_step, compile=False)
        wrong = entry(bench, job, "wrong", workload.checked_step, compile=False, rate=0.0105)
        assert max(right.loss, wrong.loss) < 0.01
        bench.referee.check(job, right, [right])
        for peer in (wrong, replace(right, loss=float("nan")), replace(right, accuracy=0.5)):
            with pytest.raises(SystemExit, match="did not do the same work"):
                bench.referee.check(job, right, [peer])


def test_contenders_that_all_learn_nothing_do_not_pass(bench):
    with bench.referee.prepared(bench.workloads.ON_CPU["mlp"].tiny(), gpu=False) as job:
        idle = entry(bench, job, "idle", steps=2, rate=0.0)
        with pytest.raises(SystemExit, match="It has to fall"):
            bench.referee.check(job, idle, [idle])


def test_saved_results_are_judged_and_drawn(bench, tmp_path, capsys):
    Entry, saved, chart = bench.results.Entry, tmp_path / "results.json", tmp_path / "speed.svg"
    peers = [
        Entry("slow", 1, rates=[50, 100, 100], speed_target=1.5),
        Entry("fast", 1, rates=[100, 200, 300], speed_target=1.25, megabytes=80, memory_target=1.1),
    ]
    ours = Entry("fit", 1, rates=[100, 200, 300], megabytes=100)
    bench.results.Results("a machine", [bench.results.Race("MLP", ours, peers)]).save(saved)

    bench.fit.main(["--load", str(saved), "--chart", str(chart)])

    assert [row[3:6] for row in cells(capsys.readouterr().out)[2:]] == [
        ["2.00 (2.00 to 2.50)", "1.50", "yes"],
        ["1.00 (1.00 to 1.00)", "1.25", "no"],
        ["1.25", "at most 1.10", "no"],
    ]
    words = set(ElementTree.parse(chart).getroot().itertext())
    assert {"MLP", "over slow", "2.00\N{MULTIPLICATION SIGN}", "target missed"} <= words


@pytest.mark.parametrize("compile", ["auto", False])
def test_a_profile_accounts_for_the_whole_step(bench, compile):
    with bench.referee.prepared(bench.workloads.ON_CPU["mlp"].tiny(), gpu=False) as job:
        trainer = bench.modtrain_fit.SymbolFit(job, compile=compile)
        trainer.train(job.workload.checked_step)
        _, stages, kernels = bench.profiling.profile(trainer, steps=2).split("\n\n")
    assert [row[0] for row in cells(stages)[1:5]] == ["forward", "backward", "update", "metric"]
    for rows in (cells(stages)[1:], cells(kernels)[1:]):
        assert sum(float(row[-1].rstrip("%")) for row in rows) == pytest.approx(100, abs=1)


def test_workers_race_against_ddp(bench, capsys, monkeypatch):
    script = importlib.import_module("workers")
    monkeypatch.setattr(script, "can_make_hosts", lambda: False)
    script.main(["--work", "tiny", "--rounds", "2", "--steps", "1"])
    _, loopback, slow = cells(capsys.readouterr().out)
    assert loopback[:2] == ["tiny", "loopback"] and float(loopback[4].split()[0]) > 0
    assert "namespaces" in slow[1]
