"""Real DALI pipelines, for tests. A sample's label is its id."""

import importlib
import warnings

import numpy as np

from modtrain._optional import import_dali, import_mxnet
from modtrain.ndarray.interop import as_tensor
from tests import gpus


def pipeline(graph, batch_size, place=0, **options):
    """A pipeline whose outputs are `graph(fn)`. The GPU run has them on the GPU at `place`."""
    dali, gpu = import_dali(), None if place is None else gpus.device(place).index
    options = {"num_threads": 1, "device_id": gpu, "seed": 1, **options}
    made = dali.Pipeline(batch_size=batch_size, **options)
    with made:
        made.set_outputs(*(node if gpu is None else node.gpu() for node in graph(dali.fn)))
    return made


def readers(records, shards, batch_size, *, options=None, on_cpu=False, **reader_options):
    """One pipeline per shard of a record file, giving (8, 8, 3) images and (1,) labels."""
    rec, idx = records

    def shard(shard_id):
        def graph(fn):
            settings = {"shard_id": shard_id, "num_shards": shards, "pad_last_batch": True}
            encoded, labels = fn.readers.mxnet(
                path=rec,
                index_path=idx,
                name="Reader",
                initial_fill=4,
                tensor_init_bytes=512,
                **{**settings, **reader_options},
            )
            return fn.decoders.image(encoded), labels

        return pipeline(graph, batch_size, None if on_cpu else shard_id, **(options or {}))

    return [shard(shard_id) for shard_id in range(shards)]


def arrays(ids):
    """A batch for an external source: each row of data holds its id twice."""
    labels = np.array(ids, np.int32)[:, None]
    return np.repeat(labels, 2, axis=1).astype(np.float32), labels


def external(batches, batch_size, **options):
    """A pipeline that gives these lists of ids, and then ends, epoch after epoch."""
    source = [arrays(batch) for batch in batches]
    return pipeline(
        lambda fn: fn.external_source(source, num_outputs=2, cycle="raise"), batch_size, **options
    )


def endless(batch_size):
    """A pipeline that counts up for ever, and the list of the batches it has been asked for."""
    asked = []

    def source():
        start = len(asked) * batch_size
        asked.append(start)
        if len(asked) > 1000:
            raise RuntimeError("an endless source is being read to its end")
        return arrays(range(start, start + batch_size))

    return pipeline(lambda fn: fn.external_source(source, num_outputs=2), batch_size), asked


def shard_ids(shard):
    """The ids in a DataBatch, less its padding, or in a dict of DALI's PyTorch plugin."""
    if isinstance(shard, dict):
        return shard["label"].flatten().int().tolist()
    labels = as_tensor(shard.label[0]).flatten().int().tolist()
    return labels[: len(labels) - shard.pad]


def ids(batches):
    """The ids in lists of shards, sorted."""
    return sorted(number for shards in batches for shard in shards for number in shard_ids(shard))


def plugin_iterator(framework, pipelines, **arguments):
    """The classification iterator of DALI's own "mxnet" or "pytorch" plugin."""
    if framework == "mxnet":
        import_mxnet()
    plugin = importlib.import_module(f"nvidia.dali.plugin.{framework}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Please set `reader_name`")
        return plugin.DALIClassificationIterator(pipelines, **arguments)
