"""Two workers train a block as one process does."""

import pytest

import modtrain as mx
from modtrain import horovod as hvd
from modtrain.errors import WorkerError
from tests.distributed.gluon_jobs import SETTINGS, network, train
from tests.distributed.launching import torchrun
from tests.oracle import assert_alike


@pytest.mark.once
def test_each_way_of_summing_gives_the_weights_of_one_process(tmp_path):
    trainer = mx.gluon.Trainer((net := network(0)).collect_params(), "sgd", SETTINGS)
    expected = train(net, lambda: trainer.step(12))
    for rank, found in enumerate(torchrun("everything", tmp_path, of="gluon_jobs")):
        assert found.pop("collectives") == [
            [2, rank, 2, 1],
            [[1.5, 10], [3, 20]],
            [1, 2, 10],
            [2, 10],
            [1, [0, 1], [rank + 1, 10]],
        ]
        assert_alike(
            found,
            dict.fromkeys(
                ["DistributedTrainer", "DistributedOptimizer", "dist_sync", "fit"], expected
            ),
        )


def test_a_script_alone_is_the_only_worker_unless_another_launcher_started_it(monkeypatch):
    with pytest.raises(ValueError, match=r"call hvd.init\(\)"):
        hvd.rank()
    hvd.init()
    assert (hvd.rank(), hvd.size(), float(hvd.allreduce(mx.nd.array([3])))) == (0, 1, 3)
    hvd.shutdown()
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(WorkerError, match="only under torchrun"):
        hvd.init()
