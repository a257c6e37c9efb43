"""How a batch gets to its GPUs, whoever owns its memory."""

import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import modtrain as mx
from modtrain.engine import transfer
from tests.models import assert_same_weights, batch, mlp, ready, samples, train
from tests.records import write_records

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")]

# Wide enough for a batch to take the path of large ones.
WIDE = (4096,)


def module_on(context, shape=WIDE):
    return ready(mlp(), (8, *shape), context=context)


def steps(count=10, shape=WIDE):
    return [samples(8, shape, seed) for seed in range(count)]


@pytest.fixture
def staged(monkeypatch):
    """The threads that have copied a large batch into pinned memory for a module."""
    threads, copy = [], np.copyto

    class Numpy:
        array_split = staticmethod(np.array_split)

        def copyto(*arguments):
            threads.append(threading.current_thread())
            copy(*arguments)

    monkeypatch.setattr(transfer, "np", Numpy)
    return threads


@pytest.mark.parametrize("pins", [False, True])
@pytest.mark.parametrize("shape", [(6,), WIDE])
def test_an_iterator_may_refill_its_buffers_at_once(shape, pins):
    buffers = [torch.empty(8, *shape, pin_memory=pins), torch.empty(8, pin_memory=pins)]

    class Refilled:
        def __iter__(self):
            for step in steps(shape=shape):
                yield [b.copy_(torch.tensor(a)) for b, a in zip(buffers, step, strict=True)]

    found, expected = module_on(mx.gpu(), shape), module_on(mx.cpu(), shape)
    history = found.fit(Refilled(), num_epoch=1)
    assert history == expected.fit(steps(shape=shape), num_epoch=1)
    assert_same_weights(found, expected, 1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.uint8, np.int64, np.float16])
def test_other_batches_are_staged_off_the_training_thread_in_any_type_and_layout(staged, dtype):
    given = [(np.asfortranarray(np.abs(3 * data).astype(dtype)), label) for data, label in steps(3)]
    assert_same_weights(train(module_on(mx.gpu()), given), train(module_on(mx.cpu()), given), 1e-4)
    assert bool(staged) == (dtype not in (np.uint8, np.float16))  # Those are small batches.
    assert threading.current_thread() not in staged


def arrays():
    return samples(43, WIDE)


SOURCES = {
    "DataLoader": lambda: DataLoader(
        TensorDataset(*map(torch.from_numpy, arrays())), 8, pin_memory=True
    ),
    "NDArrayIter": lambda: mx.io.NDArrayIter(*arrays(), 8),
    "ResizeIter": lambda: mx.io.ResizeIter(mx.io.NDArrayIter(*arrays(), 8), 9),
    "PrefetchingIter": lambda: mx.io.PrefetchingIter([steps(6)]),
    "PrefetchingIter of DataBatches": lambda: mx.io.PrefetchingIter(SOURCES["NDArrayIter"]()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_batch_that_its_source_has_let_go_of_is_not_copied_again(staged, source):
    found, expected = module_on(mx.gpu()), module_on(mx.cpu())
    found.fit(SOURCES[source](), num_epoch=3)
    # Batches that were made before the module was bound are not pinned.
    assert len(staged) <= 2
    expected.fit(SOURCES[source](), num_epoch=3)
    assert_same_weights(found, expected, 1e-4)


def test_the_image_loaders_threads_write_straight_into_pinned_memory(staged, tmp_path):
    rec = write_records(tmp_path, 4, (80, 80, 3))[0]

    def run(context):
        images = mx.io.ImageRecordIter(
            path_imgrec=rec, data_shape=(3, 80, 80), batch_size=4, scale=0.001, prefetch_buffer=1
        )
        module = ready(mlp(), (4, 3, 80, 80), context=context)
        module.fit(images, num_epoch=8)
        return module

    assert_same_weights(run(mx.gpu()), run(mx.cpu()), 1e-4)
    assert len(staged) <= 8


@pytest.mark.parametrize("writer", ["a callback", "an override"])
def test_a_batch_that_a_script_gets_to_see_is_copied_as_it_may_write_there(writer):
    def wipe(data_batch):
        data_batch[0].zero_()

    class Wiping(mx.mod.Module):
        def forward_backward(self, data_batch):
            super().forward_backward(data_batch)
            wipe(data_batch)

    found, expected, callbacks = module_on(mx.gpu()), module_on(mx.cpu()), []
    if writer == "an override":
        found.__class__ = Wiping
    else:
        callbacks.append(lambda param: wipe(param.locals["data_batch"]))
    found.fit(SOURCES["DataLoader"](), num_epoch=1, batch_end_callback=callbacks)
    expected.fit(SOURCES["DataLoader"](), num_epoch=1)
    assert_same_weights(found, expected, 1e-4)


class Foreign:
    """Another library's array: its memory is free again, on its own stream, once it is dropped."""

    def __init__(self, values, stream):
        with torch.cuda.stream(stream):
            self._tensor, self._stream = torch.tensor(values, device=stream.device), stream
        self.shape = values.shape

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            return self._tensor.__dlpack__(**options)


@pytest.mark.parametrize("borrow", [lambda a: a, torch.from_dlpack, mx.nd.from_dlpack])
def test_a_borrowed_batch_is_kept_until_its_copy_has_run_and_no_longer(borrow):
    module, metric, stream = module_on(mx.gpu(), (6,)), mx.metric.Accuracy(), torch.cuda.Stream()
    memories = []
    for step in steps(12, (6,)):
        arrays = [Foreign(array, stream) for array in step]
        memories.append(weakref.ref(arrays[0]._tensor.untyped_storage()))
        data, label = map(borrow, arrays)
        torch.cuda._sleep(10_000_000)
        train(module, [(data, label)]).update_metric(metric, [label])
    assert_same_weights(module, train(module_on(mx.cpu(), (6,)), steps(12, (6,))), 1e-4)
    assert memories[0]() is None


@pytest.mark.parametrize(
    "copy", [lambda a: mx.nd.array(a, mx.gpu()), lambda a: mx.nd.from_dlpack(a) * 1]
)
def test_a_copy_of_a_borrowed_array_is_safe_too(copy):
    stream = torch.cuda.Stream()
    copies = [copy(Foreign(np.full(4, n, "float32"), stream)) for n in range(3)]
    assert [copy.asnumpy().sum() for copy in copies] == [0, 4, 8]


@pytest.mark.gpu(count=3)
def test_all_shards_leave_the_first_gpu_before_its_pass_begins(simulated):
    contexts = [mx.gpu(i) for i in range(3)]
    module, passes = ready(mlp(), (9, 6), context=contexts, compile=False), []
    first = module._exec_group.execs[0]
    forward = first.forward
    first.forward = lambda is_train: (passes.append(simulated.launches.copy()), forward(is_train))
    step = [mx.nd.array(array, contexts[0]) for array in samples(9)]
    simulated.forget_work()
    module.forward(step)
    assert passes[0][0, "copy_"] == 2 * 3


def test_the_host_stays_within_a_few_steps_of_the_gpu(simulated):
    module, ends = module_on(mx.gpu(), (6,)), []
    for rows in [8, 7, 6, 5, 4, 3] * 2:
        train(module, [batch(*samples(rows))])
        ends.append(torch.cuda.current_stream().record_event())
    assert [end.query() for end in ends] == [True] * 8 + [False] * 4
