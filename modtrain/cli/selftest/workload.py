"""A small convnet in each framework, generated images for it, and how two runs are compared.

The network is smooth, with no ReLU or maximum, so that rounding does not grow from step to step.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ... import initializer, metric, random, recordio
from ... import symbol as _symbol
from ..._optional import import_dali
from ...context import Context
from ...dali import DALIClassificationIterator
from ...io import NDArrayIter
from ...module import Module

sym: Any = _symbol  # Its operators are made as it is imported.

# A prime number of samples, so that every split is uneven and every epoch ends in a short batch.
SAMPLES, BATCH, EPOCHS = 587, 96, 2
_SIDE, _FILTERS, _CLASSES = 16, 16, 8
_MEAN, _STD = 128.0, 64.0


class Trained(NamedTuple):
    change: np.ndarray
    """Of all weights, since they were initialized."""
    loss: float
    """As `score` gives it afterwards."""
    was_captured: bool
    """Whether some step ran as CUDA graphs."""

    def difference(self, expected: "Trained") -> float:
        """The larger of the two relative errors. Weights that never moved give 1."""
        moved = np.linalg.norm(self.change - expected.change) / np.linalg.norm(expected.change)
        return float(np.max([moved, abs(self.loss / expected.loss - 1)]))


def train(module: Module, batches: Any, kvstore: Any = "local") -> Trained:
    random.seed(0)
    module.bind(batches.provide_data, batches.provide_label)
    module.init_params(initializer.Xavier())
    before = _weights(module)
    fitted, scored = metric.Accuracy(), metric.CrossEntropy()
    captured = []
    module.fit(
        batches,
        eval_metric=fitted,
        num_epoch=EPOCHS,
        optimizer_params={"learning_rate": 0.05, "momentum": 0.5, "wd": 1e-4},
        batch_end_callback=lambda _: captured.append(module.execution_mode.name == "cuda_graph"),
        kvstore=kvstore,
    )
    ((_, loss),) = module.score(batches, scored, across_workers=True)
    if {fitted.num_inst, scored.num_inst} != {SAMPLES}:
        raise RuntimeError(
            f"of {SAMPLES} samples, fit counted {fitted.num_inst} and score {scored.num_inst}"
        )
    return Trained(_weights(module) - before, loss, any(captured))


def _weights(module: Module) -> np.ndarray:
    weights, _ = module.get_params()
    return np.concatenate([weights[name].asnumpy().ravel() for name in sorted(weights)])


# Models


def symbol(*, batch_norm: bool = False) -> Any:
    net = sym.var("data")
    for layer in range(2):
        shape = {"kernel": (3, 3), "pad": (1, 1), "num_filter": _FILTERS}
        net = sym.Convolution(net, **shape, no_bias=batch_norm, name=f"conv{layer}")
        if batch_norm:
            net = sym.BatchNorm(net, fix_gamma=False, momentum=0.5, name=f"norm{layer}")
        net = sym.Pooling(sym.tanh(net), kernel=(2, 2), stride=(2, 2), pool_type="avg")
    net = sym.FullyConnected(net, num_hidden=_CLASSES, name="dense")
    return sym.SoftmaxOutput(net, name="softmax")


def torch_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, _FILTERS, 3, padding=1, bias=False),
        nn.BatchNorm2d(_FILTERS),
        nn.Tanh(),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(_FILTERS * (_SIDE // 4) ** 2, _CLASSES),
    )


def flax_model() -> Any:
    from flax import linen

    def flatten(x: Any) -> Any:
        return x.reshape(len(x), -1)

    # It takes an image for one row of pixels, whose channels are the columns.
    first, last = linen.Conv(_FILTERS, (1, 3)), linen.Dense(_CLASSES)
    return linen.Sequential([first, linen.tanh, flatten, last])


# Data


def arrays(rows: int = BATCH, part: int = 0, parts: int = 1) -> NDArrayIter:
    """The parts of one step make up a lone process's batch of `rows * parts`."""
    images, labels = _samples()
    data = (images[:, None].astype(np.float32) - _MEAN) / _STD
    own = np.arange(SAMPLES) // rows % parts == part
    return NDArrayIter(data[own], labels[own], rows)


@contextmanager
def jpeg_records() -> Iterator[tuple[str, str]]:
    """The paths of a `.rec` and its `.idx`. They are grey, as decoders differ more over colour."""
    with tempfile.TemporaryDirectory() as folder:
        rec, idx = f"{folder}/images.rec", f"{folder}/images.idx"
        with recordio.MXIndexedRecordIO(idx, rec, "w") as writer:
            for key, (image, label) in enumerate(zip(*_samples(), strict=True)):
                header = recordio.IRHeader(0, float(label), key, 0)
                writer.write_idx(key, recordio.pack_img(header, image))
        yield rec, idx


def dali_lists(records: tuple[str, str], contexts: Sequence[Context]) -> Any:
    """One pipeline for each context, which decodes on that device."""
    dali = import_dali()

    def pipeline(shard: int, context: Context) -> Any:
        gpu = context.device_id if context.device_type == "gpu" else None
        with (made := dali.Pipeline(BATCH // len(contexts), num_threads=1, device_id=gpu)):
            encoded, labels = dali.fn.readers.mxnet(
                path=records[0],
                index_path=records[1],
                shard_id=shard,
                num_shards=len(contexts),
                pad_last_batch=True,
                name="Reader",
            )
            decoder = "cpu" if gpu is None else "mixed"
            images = dali.fn.decoders.image(encoded, device=decoder, output_type=dali.types.GRAY)
            made.set_outputs(dali.fn.crop_mirror_normalize(images, mean=_MEAN, std=_STD), labels)
        return made

    pipelines = [pipeline(shard, context) for shard, context in enumerate(contexts)]
    return DALIClassificationIterator(pipelines, reader_name="Reader")


def _samples() -> tuple[np.ndarray, np.ndarray]:
    """A pattern for each class, under noise."""
    generator = np.random.default_rng(0)
    labels = generator.integers(_CLASSES, size=SAMPLES)
    patterns = generator.normal(size=(_CLASSES, _SIDE, _SIDE))
    images = 0.5 * patterns[labels] + generator.normal(size=(SAMPLES, _SIDE, _SIDE))
    return (images * _STD + _MEAN).clip(0, 255).astype(np.uint8), labels
