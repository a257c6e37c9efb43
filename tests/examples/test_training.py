"""The training scripts, end to end on real digits."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import modtrain as mx
from tests.examples.scripts import EXAMPLES, GREY, RECORDS, ROOT, TRAIN, VAL, Log, arguments

MLP = "train_mnist --seed 0 --batch-size 32"


def test_the_demo_learns_and_counts_each_sample(example, capsys):
    example("digits").main([])
    printed = capsys.readouterr().out
    accuracy, count = re.findall(r"accuracy ([\d.]+) on (\d+) samples", printed)[-1]
    assert "[cpu(0), cpu(1)]" in printed
    assert float(accuracy) > 0.95
    assert int(count) == 450  # A quarter of 1,797.


def test_a_script_runs_as_a_process_from_any_folder(digits):
    script = EXAMPLES / "image-classification" / "train_mnist.py"
    done = subprocess.run(
        [sys.executable, script, *arguments("--data-dir mnist --cpus 2 --num-epochs 5 --seed 0")],
        cwd=digits,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert Log(done.stderr).accuracy > 0.85


def test_lenet_learns_from_records_and_scores_the_same_from_its_checkpoint(
    run, engine, loader, tmp_path
):
    prefix = tmp_path / "new folder" / "lenet"
    shared = f"{GREY} --rgb-std 255 --engine {engine} --cpus 2 {loader}"
    flags = "--network lenet --num-epochs 4 --lr-step-epochs pow1"
    log = run(MLP, flags, RECORDS, shared, "--model-prefix", prefix)
    assert log.count("with the native loader" if loader else "with 2 DALI pipeline(s)") == 2
    assert "cpu(0), cpu(1)" in log
    assert log.accuracy > 0.85

    scored = run("score --data-val val.rec", shared, "--model", prefix)
    assert f"Scored {VAL} samples" in scored
    assert scored.values("accuracy") == [log.accuracy]


@pytest.mark.parametrize(
    "script", ["train_cifar10 --pad-size 1", "train_imagenet --num-classes 10 --min-random-area .8"]
)
def test_a_resnet_learns_from_augmented_records(run, script, engine, loader):
    log = run(
        script,
        "--num-layers 8 --image-shape 3,8,8 --resize 8 --random-mirror 0 --seed 0",
        f"--batch-size 32 --num-epochs 3 --lr 0.1 --engine {engine} {loader}",
        RECORDS,
    )
    assert ("native loader" in log) == bool(loader)
    assert log.accuracy > 0.5


def test_image_folders_are_learned(run, loader):
    log = run(MLP, GREY, loader, "--data-train train --data-val val --cpus 2 --num-epochs 3")
    assert ("native loader" in log) == bool(loader)
    assert log.accuracy > 0.85


def test_a_seeded_run_repeats(run, loader):
    command = f"train_mnist {RECORDS} {GREY} {loader} --num-epochs 1 --loss ce --cpus 2"
    command += " --pad-size 1 --random-crop 1"
    losses = [run(command, f"--seed {seed}").values("Train-cross-entropy") for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]


def test_a_resumed_run_has_the_weights_and_the_rate_of_its_epoch(run, engine, tmp_path):
    command = (MLP, f"--data-dir mnist --engine {engine} --model-prefix", tmp_path / "mlp")
    first = run(*command, "--num-epochs 4 --save-period 2")
    assert sorted(p.name for p in tmp_path.glob("*.params")) == [
        "mlp-0002.params",
        "mlp-0004.params",
    ]

    # The rate fell to 0 after epoch 3, so a further epoch changes nothing.
    second = run(*command, "--load-epoch 4 --num-epochs 5 --lr-step-epochs 3 --lr-factor 0")
    assert re.findall(r"Epoch\[(\d)\] Time", second) == ["4"]
    assert second.accuracy == first.accuracy > 0.85
    before, after = (mx.nd.load(tmp_path / f"mlp-000{epoch}.params") for epoch in (4, 5))
    for name, value in before.items():
        np.testing.assert_array_equal(after[name].asnumpy(), value.asnumpy())


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer nag --kv-store local",
        "--optimizer adam --lr 0.003",
        "--dtype bfloat16",
        "--dtype float16",
        "--warmup-epochs 1 --warmup-strategy sqrt --lr-step-epochs pow1",
    ],
)
def test_other_ways_to_train_learn_too(run, flags):
    assert run(MLP, "--data-dir mnist --num-epochs 3", flags).accuracy > 0.8


def test_top_k_and_both_losses_are_reported(run):
    log = run(MLP, "--data-dir mnist --num-epochs 1 --top-k 3 --loss ce,nll --disp-batches 5")
    assert log.values("Validation-top_k_accuracy_3")[0] > log.accuracy
    assert log.values("Validation-cross-entropy") == log.values("Validation-nll-loss") != []
    assert log.count("samples/sec") == 3  # 19 batches


@pytest.mark.parametrize(
    ("name", "root_mean_square"),
    [
        # For a weight of 128 x 256.
        ("default", (2 / 256) ** 0.5),
        ("xavier", (1 / 192) ** 0.5),
        ("msra", (2 / (1 + 0.25**2) / 192) ** 0.5),
        ("orthogonal", 1.414 / 256**0.5),
        ("normal", 0.01),
        ("uniform", 0.07 / 3**0.5),
        ("one", 1),
        ("zero", 0),
    ],
)
def test_each_initializer_gives_its_spread(run, tmp_path, name, root_mean_square):
    flags = f"--data-dir mnist --num-epochs 1 --batch-size {TRAIN} --lr 0 --initializer {name}"
    run(MLP, flags, "--model-prefix", tmp_path / "mlp")
    weight = mx.nd.load(tmp_path / "mlp-0001.params")["arg:fc1_weight"].asnumpy()
    assert np.sqrt(np.mean(weight**2)) == pytest.approx(root_mean_square, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("--network alexnet", mx.init.Normal),
        ("--network vgg --initializer msra", mx.init.MSRAPrelu),
    ],
)
def test_a_network_without_batch_norm_has_its_own_default_initializer(example, flags, kind):
    fit = example("common.fit")
    assert type(fit.initializer(fit.make_parser().read(flags.split()))) is kind


def test_the_benchmark_needs_no_file_and_learns_its_one_batch(run, engine):
    log = run(
        "train_imagenet --benchmark 1 --network mlp --image-shape 3,8,8 --num-classes 5 --cpus 3",
        f"--batch-size 8 --num-examples 200 --num-epochs 2 --lr 0.02 --seed 0 --engine {engine}",
    )
    assert log.count("Batch [0-20]") == 2
    assert log.values("Train-accuracy")[-1] == 1


@pytest.mark.parametrize("source", ["--data-train train.rec", "--data-dir mnist"])
def test_test_io_reads_each_sample_and_trains_nothing(run, source, loader):
    log = run(MLP, GREY, source, loader, "--cpus 2 --test-io 1 --disp-batches 5")
    assert f"Read {TRAIN} samples" in log
    assert log.count("samples/sec") == 4
    assert "Epoch" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("source", [f"{RECORDS} {GREY}", "--data-dir mnist"])
def test_lenet_learns_on_a_gpu_named_twice(run, source, loader):
    on_gpu, on_cpu = (
        run(MLP, "--network lenet --num-epochs 2", devices, source, loader).accuracy
        for devices in ("--gpus 0,0", "--cpus 2")
    )
    assert on_cpu > 0.8
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)
