"""The main job: real images, decoded on each GPU by its own pipeline, through CUDA graphs."""

import numpy as np
import pytest

import modtrain as mx
from tests.dali.sources import pipeline
from tests.models import assert_same_weights, batch, mlp, ready, samples, train

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

# Shards of 400, 400 and 401 leave the last batch to the third GPU; the others are short and uneven.
TRAIN, HELD_OUT, SHARD_BATCH = 1201, 401, 20


def lenet():
    """It averages, as LeCun's did. Rounding can tip a maximum, and two runs then drift apart."""
    net = mx.sym.var("data")
    for layer, filters in enumerate((20, 50)):
        net = mx.sym.Convolution(net, kernel=(5, 5), num_filter=filters, name=f"conv{layer}")
        net = mx.sym.Pooling(mx.sym.tanh(net), pool_type="avg", kernel=(2, 2), stride=(2, 2))
    net = mx.sym.tanh(mx.sym.FullyConnected(net, num_hidden=500, name="hidden"))
    net = mx.sym.FullyConnected(net, num_hidden=10, name="classes")
    return mx.sym.SoftmaxOutput(net, name="softmax")


def packed(folder, part, count, to):
    """The first images of Fashion-MNIST as records, whose labels are a class and a number."""
    files = {"image": f"{part}-images-idx3-ubyte.gz", "label": f"{part}-labels-idx1-ubyte.gz"}
    paths = {role: str(folder / name) for role, name in files.items()}
    whole = mx.io.MNISTIter(**paths, batch_size=count, shuffle=False).next()
    images = (whole.data[0].asnumpy()[:, 0] * 256).round().astype(np.uint8)
    rec, idx = (str(to / f"{part}.{ending}") for ending in ("rec", "idx"))
    with mx.recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
        for key, (image, label) in enumerate(zip(images, whole.label[0].asnumpy(), strict=True)):
            header = mx.recordio.IRHeader(0, [label, key], key, 0)
            writer.write_idx(key, mx.recordio.pack_img(header, image, 1, ".png"))
    return rec, idx


def lists(dali, records, contexts):
    def shard(place, context):
        on_gpu = context.device_type == "gpu"

        def graph(fn):
            encoded, labels = fn.readers.mxnet(
                path=records[0],
                index_path=records[1],
                shard_id=place,
                num_shards=len(contexts),
                pad_last_batch=True,
                random_shuffle=True,
                initial_fill=64,
                tensor_init_bytes=1024,
                seed=place + 1,
                name="Reader",
            )
            where = "mixed" if on_gpu else "cpu"
            images = fn.decoders.image(encoded, device=where, output_type=dali.types.GRAY)
            images = fn.crop_mirror_normalize(images, mean=[73.0], std=[90.0], output_layout="CHW")
            return images, labels[0].gpu() if on_gpu else labels[0], labels[1]

        return pipeline(graph, SHARD_BATCH, None, device_id=context.device_id if on_gpu else None)

    tags = [("data", "data"), ("softmax_label", "label"), ("number", "label")]
    pipelines = [shard(*each) for each in enumerate(contexts)]
    return mx.dali.DALIGenericIterator(pipelines, tags, reader_name="Reader")


@pytest.mark.gpu(count=3)
def test_lenet_on_three_gpus_reaches_the_cpus_weights_and_counts_each_sample_once(
    dali, fashion_mnist, tmp_path
):
    records = [
        packed(fashion_mnist, *each, tmp_path) for each in [("train", TRAIN), ("t10k", HELD_OUT)]
    ]

    def run(contexts):
        mx.random.seed(0)
        training, held_out = (lists(dali, each, contexts) for each in records)
        module = mx.mod.Module(lenet(), context=contexts)
        metric = mx.metric.Accuracy(label_names="softmax_label")
        numbers, rows, graphed = [], set(), []

        def note(param):
            shards = param.locals["data_batch"]
            numbers.extend(int(n) for shard in shards for n in shard.label[1].asnumpy())
            rows.add(tuple(len(shard.data[0]) for shard in shards))
            graphed.append(all(executor.is_graphed for executor in module._exec_group.execs))

        module.fit(
            training,
            eval_metric=metric,
            num_epoch=2,
            initializer=mx.init.Xavier(),
            optimizer_params={"learning_rate": 0.05, "momentum": 0.5, "wd": 1e-4},
            batch_end_callback=note,
        )
        assert sorted(numbers) == sorted([*range(TRAIN)] * 2)
        assert metric.num_inst == TRAIN and (0, 0, 1) in rows and (0, 1, 0) in rows
        ((_, accuracy),) = module.score(held_out, metric)
        assert metric.num_inst == len(module.predict(held_out)) == HELD_OUT
        return module, accuracy, sum(graphed)

    on_gpus, accuracy, graphed_steps = run([mx.gpu(i) for i in range(3)])
    on_cpus, expected, _ = run([mx.cpu(i) for i in range(3)])
    assert_same_weights(on_gpus, on_cpus)
    assert accuracy == pytest.approx(expected, abs=1.5 / HELD_OUT) and expected > 0.6
    assert graphed_steps == 2 * 20 - 2


@pytest.mark.gpu
def test_a_pipelines_raw_outputs_may_be_a_batch_though_its_next_run_refills_them(dali):
    steps = [samples(8, seed=seed) for seed in range(8)]

    def graph(fn):
        source = [(data, label[:, None]) for data, label in steps]
        return [node.gpu() for node in fn.external_source(source, num_outputs=2)]

    raw = pipeline(graph, 8, device_id=0)
    raw.build()
    found = train(ready(mlp(), (8, 6), context=mx.gpu()), (batch_of(raw.run()) for _ in steps))
    assert_same_weights(found, train(ready(mlp(), (8, 6)), [batch(*s) for s in steps]), 1e-4)


def batch_of(outputs):
    return mx.io.DataBatch([outputs[0].as_tensor()], [outputs[1].as_tensor()])
