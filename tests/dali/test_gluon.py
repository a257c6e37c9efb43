"""The iterator for Gluon's loops."""

import numpy as np

from modtrain.dali import DALIGluonIterator, LastBatchPolicy
from tests import gpus
from tests.dali.sources import pipeline, readers
from tests.oracle import assert_alike, plain
from tests.records import write_records


def test_each_device_gets_a_shard_and_each_sample_comes_once(dali, tmp_path):
    batches = DALIGluonIterator(readers(write_records(tmp_path, 9), 2, 4), reader_name="Reader")
    for _ in range(2):
        steps = list(batches)
        assert [[len(images) for images, _ in step] for step in steps] in (
            [[4, 4], [0, 1]],
            [[4, 4], [1, 0]],
        )
        assert sorted(
            np.concatenate([labels for step in steps for _, labels in step])[:, 0]
        ) == list(range(9))
    assert [images._tensor.device for images, _ in steps[0]] == [gpus.device(0), gpus.device(1)]


def test_batches_are_those_of_dalis_own_iterator(dali, mxnet, tmp_path):
    from nvidia.dali.plugin import mxnet as plugin

    def epoch(kind, policy):
        pipes = readers(records, 2, 4, on_cpu=True)
        return [plain(step) for step in kind(pipes, reader_name="Reader", last_batch_policy=policy)]

    records = write_records(tmp_path, 12)
    for name in ("FILL", "PARTIAL", "DROP"):
        expected = epoch(plugin.DALIGluonIterator, plugin.LastBatchPolicy[name])
        assert_alike(epoch(DALIGluonIterator, LastBatchPolicy[name]), expected, 0)


def test_a_sparse_output_is_a_list_of_samples(dali):
    boxes = [np.full((count, 4), count, np.float32) for count in (1, 3)]
    source = [(np.eye(2, dtype=np.float32), boxes)]
    pipe = pipeline(lambda fn: fn.external_source(source, num_outputs=2), 2)
    tags = [DALIGluonIterator.DENSE_TAG, DALIGluonIterator.SPARSE_TAG]
    assert_alike(
        plain(next(DALIGluonIterator(pipe, output_types=tags))), [[source[0][0], boxes]], 0
    )
