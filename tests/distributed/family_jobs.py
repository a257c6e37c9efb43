"""What two workers run under torchrun: `family_jobs.py FOLDER`. Each leaves `FOLDER/RANK.pkl`."""

import pickle
import sys
from pathlib import Path

import modtrain as mx
from tests import sequences
from tests.models import SGD, batch, samples, weights
from tests.module.test_sequential_module import bound, chain

# Each worker's buckets. Length 1 lacks a parameter, and worker 1 runs out first.
LENGTHS = [(3, 1, 2, 4), (1, 5)]
OPTIONS = {"optimizer_params": SGD, "clip_norm": 0.3, "num_epoch": 2}


def bucket_batches(rank):
    return [sequences.bucket_batch(*sequences.sentences(n, seed=rank)) for n in LENGTHS[rank]]


def chain_samples(rank):
    return [samples(4, seed=10 * rank + step) for step in range(3 - rank)]


def by_hand(store):
    out = mx.nd.zeros(2)
    store.init("w", mx.nd.full(2, 10 + store.rank))
    store.set_optimizer(mx.optimizer.SGD(learning_rate=0.5))
    store.pushpull("w", [mx.nd.full(2, 1 + store.rank)] * 2, out)
    store.init(["a", "b"], [out, out])
    store._barrier()
    try:
        store.push("ab"[store.rank], out)
    except mx.errors.WorkerError as error:
        return out.asnumpy().tolist(), str(error)


if __name__ == "__main__":
    store = mx.kv.create("dist_sync", timeout=120)
    buckets = sequences.bucketed(optimizer=None)
    buckets.fit(sequences.Sentences(bucket_batches(store.rank)), kvstore=store, **OPTIONS)
    chained = bound(chain(python_loss=True), rows=4, optimizer=None)
    chained.fit([batch(*each) for each in chain_samples(store.rank)], kvstore=store, **OPTIONS)
    found = weights(buckets), weights(chained), by_hand(store)
    Path(sys.argv[1], f"{store.rank}.pkl").write_bytes(pickle.dumps(found))
