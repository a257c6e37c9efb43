"""`Checkpoint`: a resumed run is the unbroken one."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import modtrain as mx
from modtrain.callback import Callback, Checkpoint
from modtrain.checkpoint.folder import RunFolder
from modtrain.engine.torch.runners import policy
from modtrain.errors import ModtrainWarning, ParameterError, ShapeError, UnsupportedError
from tests.models import assert_same_weights, convnet, mlp, samples, weights
from tests.runs import Killed, dies_at, long_run, shuffled

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")


def killed(folder, step, *callbacks, every=1, **settings):
    with pytest.raises(Killed):
        long_run(Checkpoint(folder, every=every), *callbacks, dies_at(step), **settings)


def assert_resumes(folder, step, settings=dict, callbacks=tuple, every=1):
    """`settings` and `callbacks` make fresh objects for each launch, as a script does."""
    expected, history = long_run(*callbacks(), **settings())
    killed(folder, step, *callbacks(), every=every, **settings())
    # Another seed: nothing may depend on how the new process starts.
    found, resumed = long_run(Checkpoint(folder, every=every), *callbacks(), seed=9, **settings())
    assert_same_weights(found, expected, tolerance=0)
    assert resumed == [pytest.approx(record, rel=1e-12) for record in history]
    return found, expected


def held_out():
    """Shuffled too, so validating draws from the run's generators."""
    mx.random.seed(1)
    return shuffled(seed=1)


def steps_in(folder):
    return [int(path.stem[5:]) for path in sorted(folder.glob("step-*.safetensors"))]


class Counts(Callback):
    def reset(self, run):
        self.steps, self.seen = [], np.zeros(2)

    def on_step(self, run):
        self.steps.append(run.step)
        self.seen += 1

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


ALIKE_ON_GPUS = pytest.mark.cpu_only("the other steps show the same on a GPU")


@pytest.mark.parametrize(
    "step", [pytest.param(n, marks=[ALIKE_ON_GPUS] * (n % 4 != 2)) for n in range(2, 19)]
)
@pytest.mark.once
def test_a_run_resumes_bit_for_bit_from_any_step(tmp_path, step):
    assert_resumes(tmp_path, step, lambda: {"eval_data": held_out()})


def test_by_default_it_resumes_from_the_last_whole_epoch(tmp_path):
    assert_resumes(tmp_path, 16, every=None)
    assert steps_in(tmp_path) == [6, 12, 18]


def test_every_engine_resumes(tmp_path, engine):
    assert_resumes(tmp_path, 9, lambda: {"module": {"engine": engine}, "dropout": 0})


class Counting(mx.optimizer.Optimizer):
    """Keeps state in its own attributes too."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.calls = 0

    def create_state(self, index, weight):
        return [mx.nd.zeros(weight.shape, weight.context), 0.5]

    def update(self, index, weight, grad, state):
        self.calls += 1
        state[0][:] = state[0] * state[1] + grad
        weight[:] -= state[0] / (50 + self.calls)


class Worst(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__("worst")

    def reset(self):
        self.values = []

    def update(self, labels, preds):
        self.values.append(preds[0].asnumpy().min())

    def get(self):
        return self.name, float(np.sum(self.values))


SETTINGS = {
    "adam": lambda: {"optimizer": "adam", "optimizer_params": {"learning_rate": 0.01}},
    "own optimizer": lambda: {"optimizer": Counting(rescale_grad=1 / 8), "optimizer_params": None},
    "metrics": lambda: {"eval_metric": ["ce", Worst(), lambda label, pred: pred.max()]},
    "accumulation": lambda: {"accumulate": 4, "num_epoch": 6, "clip_norm": 0.5},
    "average": lambda: {"ema": 0.8, "eval_data": held_out(), "eval_metric": "ce"},
    "float16": lambda: {"module": {"precision": "float16"}},
    "validation within epochs": lambda: {
        "eval_data": held_out(),
        "eval_every": 4,
        "eval_batches": 2,
        "eval_metric": "ce",
    },
    "max_steps": lambda: {"num_epoch": None, "max_steps": 14},
}


@pytest.mark.parametrize("step", [pytest.param(7, marks=ALIKE_ON_GPUS), 9])
@pytest.mark.parametrize("name", SETTINGS)
def test_it_holds_the_state_of(tmp_path, name, step):
    assert_resumes(tmp_path, step, SETTINGS[name])


def test_it_holds_the_state_of_real_mxnets_optimizer_schedule_and_metric(tmp_path, mxnet):
    def settings():
        schedule = mxnet.lr_scheduler.MultiFactorScheduler([3, 11], 0.5)
        optimizer = mxnet.optimizer.Adam(0.01, rescale_grad=1 / 8, lr_scheduler=schedule)
        metric = mxnet.metric.create(["acc", "ce"])
        return {"optimizer": optimizer, "optimizer_params": None, "eval_metric": metric}

    assert_resumes(tmp_path, 9, settings)


def test_it_holds_a_lowered_rate_and_the_wait_for_the_next_drop(tmp_path):
    found, _ = assert_resumes(
        tmp_path,
        21,
        lambda: {"optimizer_params": {"learning_rate": 0.1}, "num_epoch": 6},
        lambda: [mx.callback.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=1)],
    )
    assert found._optimizer.learning_rate == 0.025


def test_it_holds_a_callbacks_state_and_repeats_no_saved_step(tmp_path):
    killed(tmp_path, 11, Counts(), every=4)
    long_run(counts := Counts(), Checkpoint(tmp_path, every=4))
    assert counts.steps == list(range(9, 19))
    assert counts.seen.tolist() == [18, 18]


def test_a_shuffled_data_loader_skips_ahead_says_so_and_is_exact(tmp_path):
    def source():
        dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, samples(43, (3, 8, 8))))
        return torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)

    with pytest.warns(ModtrainWarning, match="skip"):
        assert_resumes(tmp_path, 12, lambda: {"source": source})


def test_an_endless_generator_skips_ahead(tmp_path):
    def source():
        for seed in range(10**9):
            yield samples(8, (3, 8, 8), seed)

    with pytest.warns(ModtrainWarning, match="skip"):
        assert_resumes(tmp_path, 9, lambda: {"source": source, "num_epoch": None, "max_steps": 15})


def test_a_resumed_run_compiles_at_the_step_where_the_unbroken_one_does(tmp_path, monkeypatch):
    compiled_at = []

    class Watch(Callback):
        def on_step(self, run):
            (executor,) = run.module._exec_group.execs
            if executor.execution_mode.compiled and run.step % 6:
                compiled_at.append(run.step)

    def run(*callbacks):
        compiled_at.clear()
        with torch.compiler.set_stance("force_eager"):
            long_run(*callbacks, Watch(), devices=1, source=lambda: shuffled(rows=43))
        return list(compiled_at)

    monkeypatch.setattr(policy, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(policy, "_COMPILES_ON_A_GPU_AT", 9)
    monkeypatch.setattr(policy, "_COMPILES_ON_A_CPU_AFTER", 70_000)
    monkeypatch.setattr(policy, "_cpu_schedule", lambda _: (999, 999))
    unbroken = run()
    assert 6 < unbroken[0] < 15
    for step in (5, 17):
        with pytest.raises(Killed):
            run(Checkpoint(tmp_path / str(step), every=1), dies_at(step))
        assert run(Checkpoint(tmp_path / str(step))) == [n for n in unbroken if n >= step]


def test_a_longer_run_goes_on_from_where_max_steps_ended_the_last(tmp_path):
    long_run(Checkpoint(tmp_path), max_steps=8, eval_data=mx.io.NDArrayIter(*samples(8, (3, 8, 8))))
    assert_same_weights(long_run(Checkpoint(tmp_path))[0], long_run()[0], tolerance=0)


def test_an_epoch_that_max_steps_ended_is_captured_once(tmp_path):
    long_run(Checkpoint(tmp_path), max_steps=6)
    assert long_run(Checkpoint(tmp_path))[1] == long_run()[1]


def test_an_earlier_fit_of_a_script_leaves_a_later_ones_checkpoint_alone(tmp_path):
    def script(folder, *callbacks):
        mx.random.seed(0)
        train, valid = shuffled(), mx.io.NDArrayIter(*samples(8, (3, 8, 8)))
        callbacks = [Checkpoint(folder, every=1), *callbacks]
        module, _ = long_run(*callbacks, source=lambda: train, eval_data=valid, max_steps=4)
        return module, module.fit(train, valid, optimizer="adam", max_steps=15, callbacks=callbacks)

    with pytest.warns(ModtrainWarning, match="starts without"):
        expected, history = script(tmp_path / "unbroken")
        with pytest.raises(Killed):
            script(tmp_path, dies_at(10))
        found, resumed = script(tmp_path)
    assert_same_weights(found, expected, tolerance=0)
    assert resumed == history


def test_a_finished_run_is_restored_and_not_trained_again(tmp_path):
    expected, history = long_run(Checkpoint(tmp_path))
    found, again = long_run(Checkpoint(tmp_path), counts := Counts(), seed=9)
    assert (counts.steps, again) == ([], history)
    assert_same_weights(found, expected, tolerance=0)


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    for _ in range(2):
        stopping = mx.callback.EarlyStopping(patience=1, min_delta=1)
        _, history = long_run(Checkpoint(tmp_path), stopping, num_epoch=9)
        assert [record["epoch"] for record in history] == [0, 1]


def test_a_setting_that_the_script_has_changed_applies(tmp_path):
    killed(tmp_path, 9, optimizer_params={"learning_rate": 0.1, "momentum": 0.9})
    module, _ = long_run(
        Checkpoint(tmp_path), optimizer_params={"learning_rate": 0.02, "momentum": 0.9}
    )
    assert (module._optimizer.learning_rate, module._optimizer.num_update) == (0.02, 18)


def test_another_rule_starts_without_state_and_says_so(tmp_path):
    killed(tmp_path, 9)
    with pytest.warns(ModtrainWarning, match="SGD's state, so Adam starts without"):
        _, history = long_run(Checkpoint(tmp_path), **SETTINGS["adam"]())
    assert history[-1]["step"] == 18


@pytest.mark.parametrize("devices", [1, 3])
def test_momentum_and_step_carry_over_to_other_devices(tmp_path, devices, engine):
    def run(count, *callbacks, engine="torch"):
        mx.random.seed(0)
        module = mx.mod.Module(convnet(), context=[mx.cpu(i) for i in range(count)], engine=engine)
        settings = {"learning_rate": 0.1, "momentum": 0.9}
        module.fit(shuffled(), num_epoch=3, optimizer_params=settings, callbacks=callbacks)
        return module

    with pytest.raises(Killed):
        run(2, Checkpoint(tmp_path, every=1), dies_at(9))
    assert_same_weights(run(devices, Checkpoint(tmp_path), engine=engine), run(2), 1e-6)


def test_another_batch_size_restarts_the_epoch_and_says_so(tmp_path):
    killed(tmp_path, 10)
    metric = mx.metric.Accuracy()
    with pytest.warns(ModtrainWarning, match="epoch 1 starts over"):
        module, history = long_run(
            Checkpoint(tmp_path),
            source=lambda: shuffled(batch_size=16),
            num_epoch=2,
            eval_metric=metric,
        )
    assert (history[-1]["step"], metric.num_inst) == (9 + 3, 43)
    assert module._optimizer.rescale_grad == 1 / 16


def test_it_keeps_the_latest_and_the_best(tmp_path):
    values = iter([0.1, 0.9, 0.3, 0.2, 0.4])
    by_epoch = []

    class Planned(Worst):
        value = 0.0

        def get(self):
            return "score", self.value

    def plan(epoch, symbol, args, aux):
        metric.value = next(values)
        by_epoch.append({name: a.asnumpy() for name, a in (args | aux).items()})

    module, _ = long_run(
        Checkpoint(tmp_path, keep=2, best="score", mode="max"),
        num_epoch=5,
        eval_data=shuffled(),
        validation_metric=(metric := Planned()),
        epoch_end_callback=plan,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "best.safetensors",
        "step-00000024.safetensors",
        "step-00000030.safetensors",
    ]
    module.load_params(tmp_path / "best.safetensors")
    assert_same_weights(module, by_epoch[1], tolerance=0)


def test_the_weights_are_plain_safetensors(tmp_path):
    module, _ = long_run(Checkpoint(tmp_path))
    with safe_open(tmp_path / "step-00000018.safetensors", "np") as file:
        np.testing.assert_array_equal(
            file.get_tensor("arg/fc_weight"), weights(module)["fc_weight"]
        )
        assert file.metadata()["version"] == "3"


def flip(position):
    def damage(content):
        at = position(content)
        return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]

    return damage


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-100],
    "zeroed": lambda content: bytes(len(content)),
    "a bit of an array": flip(lambda content: len(content) - 50),
    "a bit of the state": flip(lambda content: content.index(b'\\"step\\": ') + 10),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(tmp_path, damage):
    killed(tmp_path, 11, every=4)
    newest = tmp_path / "step-00000008.safetensors"
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    with pytest.warns(ModtrainWarning, match=f"{newest}.*the one before is used"):
        module, _ = long_run(Checkpoint(tmp_path, every=4), counts := Counts())
    assert counts.steps[0] == 5
    assert_same_weights(module, long_run()[0], tolerance=0)


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    killed(tmp_path, 3)
    newest = tmp_path / "step-00000002.safetensors"
    newest.write_bytes(newest.read_bytes().replace(b'"version":"3"', b'"version":"4"'))
    with pytest.raises(UnsupportedError, match="version 4.*Upgrade"):
        long_run(Checkpoint(tmp_path))
    assert newest.exists()


def test_a_file_of_format_1_resumes(tmp_path):
    """Against the file's own tensors, as dropout's masks differ between builds of PyTorch."""
    path = Path(__file__).with_name("run-v1.safetensors")
    shutil.copy(path, tmp_path / "step-9.safetensors")
    module, history = long_run(Checkpoint(tmp_path), seed=9, max_steps=9)
    momentum = module._param_update.updater.states[module._param_names.index("fc_weight")]
    with safe_open(path, "np") as file:
        for kind, arrays in zip(("arg", "aux"), module.get_params(), strict=True):
            for name, array in arrays.items():
                np.testing.assert_array_equal(array.asnumpy(), file.get_tensor(f"{kind}/{name}"))
        expected = file.get_tensor("optimizers/0/states/fc_weight")
    np.testing.assert_array_equal(momentum.asnumpy(), expected)
    assert module._optimizer.learning_rate == pytest.approx(0.07)
    assert [record["step"] for record in history] == [6, 9]
    long_run(Checkpoint(tmp_path), counts := Counts())
    assert counts.steps == list(range(10, 19))


def test_a_full_disk_is_an_error_that_leaves_earlier_checkpoints_whole(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fills(Callback):
        def on_step(self, run):
            if run.step == 6:
                checkpoint._finish_writing()
                resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    try:
        with pytest.raises(OSError, match="step-00000008.*Earlier checkpoints are whole") as error:
            long_run(checkpoint := Checkpoint(tmp_path, every=4, keep=1), Fills())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000004.safetensors"]
    assert_same_weights(long_run(Checkpoint(tmp_path))[0], long_run()[0], tolerance=0)


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    has_gone_on, save = threading.Event(), RunFolder.save

    def slow_save(*args, **keywords):
        assert has_gone_on.wait(60)
        save(*args, **keywords)

    class GoesOn(Callback):
        def on_step(self, run):
            if run.step == 7:
                has_gone_on.set()

    monkeypatch.setattr(RunFolder, "save", slow_save)
    with pytest.raises(Killed):
        long_run(Checkpoint(tmp_path, every=4), GoesOn(), dies_at(7))
    assert_same_weights(long_run(Checkpoint(tmp_path))[0], long_run()[0], tolerance=0)


def test_without_resume_an_earlier_run_is_set_aside(tmp_path):
    long_run(Checkpoint(tmp_path))
    long_run(Checkpoint(tmp_path, resume=False), num_epoch=1)
    assert (steps_in(tmp_path), steps_in(tmp_path / "earlier-1")) == ([6], [6, 12, 18])


def test_another_models_checkpoint_is_refused_and_kept(tmp_path):
    long_run(Checkpoint(tmp_path))
    with pytest.raises(ParameterError, match="step-00000018.*another model.*resume=False"):
        mx.mod.Module(mlp()).fit(shuffled(), num_epoch=4, callbacks=[Checkpoint(tmp_path)])
    grey = lambda: mx.io.NDArrayIter(*samples(43, (1, 8, 8)), 8, shuffle=True)  # noqa: E731
    with pytest.raises(ShapeError, match="conv1_weight"):
        long_run(Checkpoint(tmp_path), source=grey, num_epoch=4)
    assert steps_in(tmp_path) == [6, 12, 18]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"every": 0}, ValueError, "every must be at least 1"),
        ({"keep": 0}, ValueError, "keep must be at least 1"),
        ({"best": "f1"}, ValueError, r"no metric 'f1'; it has \['train-accuracy'\]"),
        ({"best": True}, TypeError, "name of a metric"),
    ],
)
def test_bad_settings_fail_before_training(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        long_run(Checkpoint(tmp_path, **settings), dies_at(1))


def test_state_that_cannot_be_stored_is_named(tmp_path):
    class Odd(Callback):
        def state_dict(self):
            return {"lock": threading.Lock()}

    with pytest.raises(TypeError, match="'callbacks/Odd 0/lock' is a lock"):
        long_run(Checkpoint(tmp_path), Odd())


def signals_at(call, number):
    """A batch-end callback that sends this process a signal on its `call`th call."""
    calls = iter(range(1, 10**9))
    return lambda _: next(calls) == call and os.kill(os.getpid(), number)


ENDINGS = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]


@pytest.mark.parametrize(("number", "ending"), ENDINGS)
@pytest.mark.parametrize(("accumulate", "saved"), [(1, 9), (2, 5)])
def test_a_signal_saves_at_the_next_update(tmp_path, number, ending, accumulate, saved):
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        long_run(Checkpoint(tmp_path), signals_at(9, number), accumulate=accumulate)
    assert steps_in(tmp_path)[-1] == saved
    assert signal.getsignal(number) is handler
    found, _ = long_run(Checkpoint(tmp_path), accumulate=accumulate)
    assert_same_weights(found, long_run(accumulate=accumulate)[0], tolerance=0)


@pytest.mark.parametrize("every", [None, 4])
def test_a_signal_does_not_wait_for_a_validation(tmp_path, every):
    def settings():
        return {"eval_data": held_out(), "eval_every": every, "eval_metric": "ce"}

    batches = []
    callbacks = [batches.append, signals_at(8, signal.SIGTERM)]
    with pytest.raises(SystemExit):
        long_run(Checkpoint(tmp_path), eval_batch_end_callback=callbacks, **settings())
    assert len(batches) == 8
    found, history = long_run(Checkpoint(tmp_path), **settings())
    expected, unbroken = long_run(**settings())
    assert_same_weights(found, expected, tolerance=0)
    assert history == [pytest.approx(record, rel=1e-12) for record in unbroken]


def test_a_signal_that_also_ends_the_loader_still_saves(tmp_path):
    def source():
        yield from [samples(8, (3, 8, 8))] * 3
        os.kill(os.getpid(), signal.SIGINT)
        raise RuntimeError("the loader's worker was killed")

    with pytest.raises(KeyboardInterrupt):
        long_run(Checkpoint(tmp_path), source=source)
    assert steps_in(tmp_path) == [3]


def test_a_signal_that_kills_a_data_loaders_workers_within_a_step_still_saves(tmp_path):
    def signal_all(param):
        if param.nbatch == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
                worker.join()

    def source():
        rows = list(zip(*samples(43, (3, 8, 8)), strict=True))
        return torch.utils.data.DataLoader(rows, batch_size=8, num_workers=1)

    others = set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        long_run(Checkpoint(tmp_path), signal_all, source=source)
    assert steps_in(tmp_path) == [3]


def test_the_scripts_own_handler_is_called_after_the_save(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.extend(steps_in(tmp_path)))
    try:
        _, history = long_run(Checkpoint(tmp_path), signals_at(4, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, len(history)) == ([4], 3)


def test_the_same_objects_go_on_after_ctrl_c(tmp_path):
    mx.random.seed(0)
    module = mx.mod.Module(convnet(batch_norm=True, dropout=0.3), context=[mx.cpu(0), mx.cpu(1)])
    schedule = mx.lr_scheduler.FactorScheduler(step=5, factor=0.7)
    settings = {
        "train_data": shuffled(),
        "num_epoch": 3,
        "initializer": mx.init.Xavier(),
        "optimizer_params": {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": schedule},
        "callbacks": [Checkpoint(tmp_path), signals_at(9, signal.SIGINT)],
    }
    with pytest.raises(KeyboardInterrupt):
        module.fit(**settings)
    module.fit(**settings)
    assert_same_weights(module, long_run()[0], tolerance=0)


SECOND_RUN = """
import sys, modtrain as mx
from tests.runs import long_run
class Waits(mx.callback.Callback):
    def on_step(self, run):
        if run.step == 2:
            import os
            if not os.fork():  # As a loader's worker, which outlives a kill.
                sys.stdin.read()
                os._exit(0)
            print(flush=True)
            sys.stdin.read()
long_run(mx.callback.Checkpoint(sys.argv[1], every=1), Waits())
"""


@pytest.mark.once
@pytest.mark.cpu_only("it is about files")
def test_a_second_live_run_is_refused_until_the_first_is_killed(tmp_path):
    command, root = [sys.executable, "-c", SECOND_RUN, tmp_path], Path(__file__).parents[2]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root
    ) as first:
        assert first.stdout.readline()
        with pytest.raises(BlockingIOError, match="another run is saving"):
            long_run(Checkpoint(tmp_path, resume=False))
        assert not list(tmp_path.glob("earlier-*"))
        first.kill()
        first.wait()
        long_run(Checkpoint(tmp_path, keep=1), num_epoch=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000006.safetensors"]


def test_so_is_one_in_this_process_and_an_error_releases_the_folder(tmp_path):
    with pytest.raises(BlockingIOError, match="another run"):
        long_run(
            Checkpoint(tmp_path), Checkpoint(tmp_path), lambda _: long_run(Checkpoint(tmp_path))
        )
    assert len(long_run(Checkpoint(tmp_path), num_epoch=1)[1]) == 1
