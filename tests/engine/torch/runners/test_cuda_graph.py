"""Which steps become CUDA graphs, what they may keep, and what a steady step launches."""

import gc
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modtrain as mx
from modtrain.errors import LabelError, ModtrainWarning
from tests.models import CLASSES, as_list, assert_same_weights, batch, mlp, ready, samples, train
from tests.modes import modes
from tests.networks import assert_same_model, by_hand, sgd
from tests.simulated_gpus import memory, runtime

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")]

METRICS = ["acc", "ce", '["top_k_acc", {"top_k": 2}]']


def is_graphed(module):
    return all(mode.name == "cuda_graph" for mode in modes(module))


def on_devices(shards, contexts):
    return [
        mx.io.DataBatch([shard.data[0].copyto(context)], [shard.label[0].copyto(context)])
        for shard, context in zip(shards, contexts, strict=True)
    ]


@pytest.mark.gpu(count=8)
@pytest.mark.parametrize("lies", ["on the host", "on its GPUs", "on the first GPU"])
def test_a_steady_step_on_eight_gpus_takes_few_launches_and_no_wait(simulated, lies):
    # A shard is large enough to be staged by threads, and to be sent on the copy stream.
    contexts, (data, label) = [mx.gpu(i) for i in range(8)], samples(64, (4096,))
    step = {
        "on the host": batch(data, label),
        "on its GPUs": on_devices(as_list(data, label, [8] * 8), contexts),
        "on the first GPU": on_devices([batch(data, label)], contexts[:1])[0],
    }[lies]
    module, seen = ready(mlp(), data.shape, context=contexts), {}

    class Counter(mx.callback.Callback):
        def on_step(self, run):
            seen[run.step] = [simulated.launches_on(gpu) for gpu in range(8)], {*simulated.waits}
            simulated.forget_work()

    (record,) = module.fit([step] * 8, eval_metric=METRICS, num_epoch=1, callbacks=[Counter()])
    launches, waits = seen[8]
    # A copy out of the first GPU is a launch of that GPU's.
    assert sum(launches) <= 15 * 8 and (max(launches) <= 15 or lies == "on the first GPU")
    assert waits == {"start_step"}
    on_cpu = ready(mlp(), data.shape, 8)
    (expected,) = on_cpu.fit([batch(data, label)] * 8, eval_metric=METRICS, num_epoch=1)
    assert record == pytest.approx(expected, rel=1e-4)


def test_a_graphed_metric_follows_reads_resets_new_settings_and_other_labels():
    def run(context):
        module = ready(mlp(), (8, 6), context=context)
        top, other, seen = mx.metric.TopKAccuracy(2), mx.metric.CrossEntropy(), []
        for step in range(30):
            data, label = samples(8, seed=step)
            train(module, [batch(data, label)])
            module.update_metric(top, [label])
            module.update_metric(other, [label[::-1].astype(np.int64)])
            if step in (8, 9, 20):
                seen += [top.get()[1], top.num_inst]
                top.reset_local()
            if step == 12:
                other.reset()
            if step == 15:
                top.top_k = 3
            if step == 25:
                seen += [value for _, value in mx.metric.glance.glance(other)]
        return [*seen, top.get_global()[1], top.global_num_inst, other.get()[1], other.num_inst]

    found, expected = run(mx.gpu()), run(mx.cpu())
    assert found == pytest.approx(expected, rel=1e-5)
    assert list(map(type, found)) == list(map(type, expected))


@pytest.mark.parametrize("metric", ["pearsonr", "rmse", "mae", "loss", "f1", "pcc", "miou"])
def test_each_kind_of_metric_gives_the_hosts_value_as_a_graph(metric):
    is_numbers = metric in ("pearsonr", "rmse", "mae")
    data, label = samples(67, (2,))
    label = data[:, ::-1] + data if is_numbers else label % 2
    head = mx.sym.LinearRegressionOutput if is_numbers else mx.sym.SoftmaxOutput

    def score(context):
        module = mx.mod.Module(head(mx.sym.var("data"), name="softmax"), context=context)
        source = mx.io.NDArrayIter(data, label, 8)
        module.bind(source.provide_data, source.provide_label, for_training=False)
        module.init_params()
        return [module.score(source, metric)[0][1] for _ in range(2)]

    assert score([mx.gpu(0)] * 2) == pytest.approx(score(mx.cpu()), rel=1e-6)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.model_graphs
def test_a_metric_on_a_networks_logits_is_one_launch_too(simulated, metric):
    module = mx.mod.Module(nn.Linear(6, CLASSES), loss="cross_entropy", context=mx.gpu())
    module.fit(
        [step := samples(8)] * 6, eval_metric=(metric := mx.metric.create(metric)), num_epoch=1
    )
    train(module, [step]).update_metric(metric, [step[1]])
    simulated.forget_work()
    module.update_metric(metric, [step[1]])
    assert simulated.launches == {(0, "copy_"): 1, (0, "graph"): 1}


def test_a_bad_label_is_still_reported_once_its_check_and_the_metric_are_graphs():
    module, metric = ready(mlp(), (8, 6), context=mx.gpu()), mx.metric.Accuracy()
    data, label = (torch.tensor(array, device="cuda") for array in samples(8))
    for step in range(10):
        given = label + 7 * (step == 8)
        train(module, [(data, given)]).update_metric(metric, [given])
    for read in (metric.get, module.get_params):
        with pytest.raises(LabelError, match="10.*0 to 3"):
            read()
    train(module, [(data, label)]).update_metric(metric, [label])
    assert metric.num_inst == 8 and module.get_params()


class Through(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, CLASSES)


class CopiesToTheHost(Through):
    def forward(self, x):
        return self.fc(x.to("cpu").tanh().to(x.device))


class CopiesFromTheHost(Through):
    def forward(self, x):
        return self.fc(x + torch.arange(6.0).to(x.device))


class IndexesByTheHost(Through):
    def forward(self, x):
        return self.fc(x[:, torch.arange(6).flip(0)])


class CountsWithAHiddenWait(Through):
    def forward(self, x):
        return self.fc(x * torch.histc(x.detach(), 6) / x.numel())


class CopiesOnlyInTraining(Through):
    def forward(self, x):
        return self.fc(x.to("cpu").to(x.device) if self.training else x)


@pytest.mark.parametrize("kind", Through.__subclasses__())
@pytest.mark.model_graphs
def test_a_step_that_cannot_be_captured_is_refused_beforehand_with_the_reason(kind, caplog):
    caplog.set_level(logging.INFO, "modtrain")
    model, steps = kind(), [samples(8, seed=seed) for seed in range(6)]
    expected = by_hand(model, [(data, label.astype(np.int64)) for data, label in steps])
    module = mx.mod.Module(model, loss="cross_entropy", context=mx.gpu())
    module.fit(steps, num_epoch=1, optimizer=sgd)
    assert not is_graphed(module)
    assert "a step on cuda:0 runs without a CUDA graph: " in caplog.text
    assert modes(module)[0].reason.startswith("a step cannot be captured: ")
    assert_same_model(model, expected, 1e-4)
    module.predict(steps)
    assert is_graphed(module) == (kind is CopiesOnlyInTraining)


class MakesATensor(nn.Linear):
    def forward(self, x):
        return super().forward(x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device).add_(1))


@pytest.mark.model_graphs
def test_a_tensor_of_pythons_values_is_a_constant_of_the_graph():
    model, steps = MakesATensor(6, CLASSES), [samples(8, seed=seed) for seed in range(6)]
    expected = by_hand(model, [(data, label.astype(np.int64)) for data, label in steps])
    module = mx.mod.Module(model, loss="cross_entropy", context=mx.gpu())
    module.fit(steps, num_epoch=1, optimizer=sgd)
    assert is_graphed(module)
    assert_same_model(model, expected, 1e-4)


def small(kind, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, CLASSES))
    model, loss = (mlp(), None) if kind == "symbol" else (network, "cross_entropy")
    return ready(model, (8, 6), optimizer=None, loss=loss, **options)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "kind", ["symbol", pytest.param("network", marks=pytest.mark.model_graphs)]
)
def test_a_short_step_is_one_graph_with_its_update_and_its_metrics(simulated, kind, precision):
    class Counter(mx.callback.Callback):
        def on_step(self, run):
            self.launches = dict(simulated.launches)
            simulated.forget_work()

    step = tuple(torch.tensor(array, device="cuda") for array in samples(8))
    small(kind, context=mx.gpu(), precision=precision).fit(
        [step] * 12, eval_metric=METRICS, num_epoch=1, callbacks=[counter := Counter()]
    )
    # The data and the labels for the step, and the labels for the metrics.
    assert counter.launches == {(0, "copy_"): 3, (0, "graph"): 1}


@pytest.mark.parametrize("kind", ["symbol", "network"])
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("sgd", {"momentum": 0.9, "clip_gradient": 0.1}),
        ("sgd", {}),
        ("nag", {"momentum": 0.9}),
        ("adam", {"epsilon": 1e-3}),
        ("adamw", {"epsilon": 1e-3}),
    ],
)
def test_a_whole_steps_graph_follows_the_schedule_and_new_settings(kind, optimizer, settings):
    class Edits(mx.callback.Callback):
        def on_step(self, run):
            (rule,) = run.optimizers
            rule.wd = 0.1 * (run.step > 9)
            rule.rescale_grad *= 0.99
            if run.step == 14:
                rule.set_lr_mult({run.module._param_names[0]: 0.25})

    def run(**options):
        schedule = mx.lr_scheduler.CosineScheduler(30, base_lr=0.05)
        history = (module := small(kind, **options)).fit(
            mx.io.NDArrayIter(*samples(93), 8),
            eval_metric=METRICS,
            optimizer=optimizer,
            optimizer_params={"lr_scheduler": schedule, **settings},
            num_epoch=2,
            callbacks=[Edits()],
        )
        return module, history

    (found, history), (expected, on_cpu) = run(context=mx.gpu()), run(compile=False)
    assert_same_weights(found, expected, 1e-4)
    assert history == [pytest.approx(record, rel=1e-4) for record in on_cpu]


def test_a_capture_that_fails_all_the_same_warns_and_the_run_goes_on(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no graphs today")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", refuse)
    steps = [batch(*samples(8, seed=seed)) for seed in range(6)]
    with pytest.warns(ModtrainWarning, match="without CUDA graphs.*no graphs today"):
        module = train(ready(mlp(), (8, 6), context=mx.gpu()), steps)
    assert modes(module)[0].reason.endswith("failed to set up: no graphs today")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_same_weights(module, train(ready(mlp(), (8, 6)), steps), 1e-4)


def test_a_graph_outlives_the_others_of_its_gpu():
    step = batch(*samples(8))
    kept, dropped = (train(ready(mlp(), (8, 6), context=mx.gpu()), [step] * 4) for _ in range(2))
    del dropped
    gc.collect()
    assert_same_weights(train(kept, [step] * 2), train(ready(mlp(), (8, 6)), [step] * 6), 1e-4)


def test_the_collector_destroys_no_graph_during_a_capture():
    step, thresholds = batch(*samples(8)), gc.get_threshold()
    garbage = [train(ready(mlp(), (8, 6), context=mx.gpu()), [step] * 4)]
    garbage.append(garbage)
    gc.collect()

    def work():
        garbage.clear()
        gc.set_threshold(1, 1, 1)
        return [[] for _ in range(1000)], torch.ones(1, device="cuda")

    cycle = garbage[:1]
    cycle.append(cycle)
    del cycle
    try:
        mx._cuda.Graph(torch.device("cuda", 0), work).replay()
    finally:
        gc.set_threshold(*thresholds)
    assert gc.isenabled()


def wide(layers=4):
    x = mx.sym.var("data")
    for _ in range(layers):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, num_hidden=64))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=CLASSES), name="softmax")


def test_the_graphs_of_all_shapes_and_modules_keep_to_one_budget(simulated):
    runtime.set_memory(free := 8_000_000)
    before, graphed = sum(pool.size for pool in memory.pools_on(0)), []
    modules = [ready(wide(), (500, 6), context=mx.gpu()) for _ in range(2)]
    for module in modules:
        for rows in range(500, 508):
            step = batch(*samples(rows))
            graphed.append(is_graphed(train(module, [step] * 3)))
            module.predict([step] * 3)
    assert graphed[0] and not graphed[-1]
    assert "MB, and graphs have" in modes(module)[0].reason
    assert free / 4 < sum(pool.size for pool in memory.pools_on(0)) - before < free * 0.4


def test_the_budget_is_of_free_memory_and_counts_the_precision(simulated):
    def is_captured(**options):
        gc.collect()
        module = ready(wide(), (2000, 6), context=mx.gpu(), **options)
        return is_graphed(train(module, [batch(*samples(2000))] * 3))

    runtime.set_memory(20_000_000)
    assert is_captured()
    taken = torch.empty(14_000_000, dtype=torch.uint8, device="cuda")
    assert not is_captured()
    assert is_captured(precision="bfloat16")
    del taken


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=1),
        lambda scores, label: F.nll_loss(scores.log_softmax(1), label.long().view(-1)),
        lambda scores, label: -scores.log_softmax(1).gather(1, label[:, None]).mean(),
    ],
    ids=["plain", "smoothed", "nll", "gathered"],
)
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_a_bad_label_never_reaches_the_kernel_of_a_users_loss(loss, where):
    data, label = (torch.from_numpy(array) for array in samples(8))
    module = mx.mod.Module(nn.Linear(6, CLASSES), loss=loss, context=mx.gpu())
    module.fit([(data, label.long())] * 4, num_epoch=1)
    for bad in (CLASSES, -2):
        with pytest.raises(LabelError, match=f"'softmax_label' on gpu.0. holds the label {bad}"):
            module.forward_backward((data, torch.full((8,), bad, device=where)))
            module.get_params()
    with pytest.raises(LabelError):
        module.score([(data, torch.full((8,), CLASSES, device=where))], "acc")
    assert module.predict(data).shape == (8, CLASSES)
