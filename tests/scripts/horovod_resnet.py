"""A Gluon ResNet, trained by a `Module` from DALI under Horovod's calls.

Two devices share each batch: those of two workers, or both of one.
"""

import logging
import tempfile

import horovod.mxnet as hvd
import mxnet as mx
import numpy as np
from common import digits
from mxnet.gluon.model_zoo import vision
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.mxnet import DALIClassificationIterator

PER_DEVICE, SHARDS = 16, 2

hvd.init()
devices = [mx.cpu(index) for index in range(SHARDS // hvd.size())]
logging.getLogger().setLevel(logging.INFO if hvd.rank() == 0 else logging.ERROR)


def pack(prefix):
    writer = mx.recordio.MXIndexedRecordIO(prefix + ".idx", prefix + ".rec", "w")
    for key, (image, label) in enumerate(zip(*digits(256), strict=True)):
        header, pixels = (
            mx.recordio.IRHeader(0, float(label), key, 0),
            (image[0] * 255).astype("uint8"),
        )
        writer.write_idx(key, mx.recordio.pack_img(header, pixels, quality=3, img_fmt=".png"))
    writer.close()


@pipeline_def(batch_size=PER_DEVICE, num_threads=1, device_id=None)
def pipeline(prefix, shard):
    files = {"path": prefix + ".rec", "index_path": prefix + ".idx"}
    encoded, labels = fn.readers.mxnet(
        shard_id=shard, num_shards=SHARDS, stick_to_shard=True, name="Reader", **files
    )
    images = fn.decoders.image(encoded, output_type=types.RGB)
    return fn.crop_mirror_normalize(images, mean=[80] * 3, std=[96] * 3), labels


folder = tempfile.TemporaryDirectory()
pack(prefix := folder.name + "/train")
pipes = [pipeline(prefix, hvd.rank() + index) for index in range(len(devices))]
train_data = DALIClassificationIterator(pipes, reader_name="Reader")
batch_size = PER_DEVICE * train_data._num_gpus

net = vision.ResNetV1(vision.BasicBlockV1, [1, 1], [8, 8, 16], classes=10, thumbnail=True)
model = mx.mod.Module(
    mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax"), context=devices
)
model.bind(train_data.provide_data, train_data.provide_label)
mx.random.seed(1 + hvd.rank())
model.init_params(mx.init.Xavier(rnd_type="gaussian", factor_type="in", magnitude=2))
arg_params, aux_params = model.get_params()
hvd.broadcast_parameters(arg_params, root_rank=0)
hvd.broadcast_parameters(aux_params, root_rank=0)
model.set_params(arg_params, aux_params)

optimizer = mx.optimizer.create(
    "sgd", learning_rate=0.05, momentum=0.9, rescale_grad=1 / batch_size
)
model.init_optimizer(kvstore=None, optimizer=hvd.DistributedOptimizer(optimizer))

for epoch in range(4):
    metric = mx.metric.Accuracy()
    for batches in train_data:
        model.forward_backward(batches)
        model.update()
        model.update_metric(metric, [batch.label for batch in batches], pre_sliced=True)
    train_data.reset()
    accuracy = hvd.allreduce(mx.nd.array([metric.get()[1]]), average=True).asscalar()
    logging.info("Epoch %d: accuracy %f", epoch, accuracy)

arg_params, _ = model.get_params()
assert np.ptp(hvd.allgather(arg_params[net.output.weight.name][:1]).asnumpy(), axis=0).max() == 0
if hvd.rank() == 0:
    mx.nd.save("resnet.params", arg_params)
