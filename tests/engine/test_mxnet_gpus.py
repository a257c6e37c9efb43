"""MXNet's streams and PyTorch's know nothing of each other, so the host has to order their work."""

import numpy as np
import pytest
import torch

import modtrain as mx
from modtrain import _distributed
from modtrain.batch.clone import clone_batch
from modtrain.ndarray.interop import mxnet_view, to_mxnet
from tests.models import CLASSES, batch, convnet, ready, samples, train

SHAPE = (8, 3, 8, 8)
STEP = batch(*samples(8, SHAPE[1:]))


def touch_all(module):
    """Queue MXNet's writes to all that a script can reach, as one that clips or prunes does."""
    execs = module._exec_group.execs
    for arrays in [each for e in execs for each in (e.arg_dict, e.grad_dict, e.aux_dict)]:
        for array in arrays.values():
            if array is not None:
                array *= 0.5


class Twins(_distributed.ProcessGroup):
    size = 2

    def all_gather_object(self, value):
        return [value, value]


def join_workers(module, monkeypatch):
    monkeypatch.setattr(_distributed, "_group", Twins())
    module.init_optimizer("dist_sync", force_init=True)


def average(module, _):
    with module.averaged():
        touch_all(module)


CALLS = {
    "forward": lambda module, _: module.forward(STEP),
    "backward": lambda module, _: module.backward(),
    "skip the batch": lambda module, _: module._exec_group.sit_out(),
    "update": lambda module, _: module.update(),
    "get_params": lambda module, _: module.get_params(),
    "init_params": lambda module, _: module.init_params(force_init=True),
    "the group's set_params": lambda module, _: module._exec_group.set_params(
        {"fc_bias": np.ones(CLASSES)}, {}
    ),
    "averaged": average,
    "join workers": join_workers,
    "get_states": lambda module, _: module.get_states(),
    "set_states": lambda module, _: module.set_states(value=1),
    "a checkpoint": lambda module, _: module._exec_group.state_dict(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_waits_for_what_a_script_has_queued_on_live_arrays(
    simulated, mxnet, call, monkeypatch
):
    symbol, states = convnet(mxnet, batch_norm=True), None
    if "states" in call:
        symbol, states = symbol(data=mxnet.sym.var("data") + mxnet.sym.var("state")), ["state"]
    module = ready(symbol, SHAPE, context=[mx.gpu(0), mx.gpu(1)], state_names=states)
    module.init_optimizer(force_init=True, ema=0.5)
    # PyTorch clears the gradients of a device that has no rows.
    train(module, [STEP]).forward(
        [STEP, batch(*samples(0, SHAPE[1:]))] if call == "backward" else STEP
    )
    touch_all(module)
    CALLS[call](module, monkeypatch)
    assert not simulated.faults


def test_live_arrays_and_copies_hold_what_pytorch_had_queued(simulated, mxnet):
    module = train(ready(convnet(mxnet), SHAPE, context=mx.gpu()), [STEP])
    (module._exec_group.param_arrays[0][0] + 1).wait_to_read()
    source = torch.arange(3.0, device="cuda")
    copy = to_mxnet(source)
    source.zero_()
    assert copy.asnumpy().tolist() == [0, 1, 2] and not simulated.faults


def test_backward_waits_for_what_pytorch_does_to_the_gradients(simulated, mxnet):
    module = ready(convnet(), SHAPE, context=mx.gpu(), engine="mxnet", bind={"grad_req": "add"})
    module.forward(STEP)
    module._exec_group.grad_arrays[0][0][:] = 0
    module.backward()
    assert not simulated.faults


def test_mxnets_iterators_may_refill_a_batch_on_a_gpu_at_once(simulated, mxnet):
    buffer = mxnet_view(torch.empty(SHAPE, device="cuda"))
    module = ready(convnet(), SHAPE, context=mx.gpu())
    for value in range(3):
        mxnet.nd.full(SHAPE, value, out=buffer)
        module.forward(mx.io.DataBatch([buffer], STEP.label))
    assert not simulated.faults


def test_batch_norms_statistics_are_there_when_backward_returns(simulated, mxnet):
    module = ready(convnet(batch_norm=True), SHAPE, context=mx.gpu(), engine="mxnet")
    ((means,), _) = module._exec_group.aux_arrays
    module.forward_backward(STEP)
    assert means.asnumpy().any() and not simulated.faults


def late_ones(mxnet, out):
    """Have MXNet's scheduler write ones to `out`, after work that takes it a while."""
    slow = mxnet.nd.zeros((600, 600))
    for _ in range(10):
        slow = mxnet.nd.dot(slow, slow)
    mxnet.nd.elemwise_add(slow[0, : len(out)], mxnet.nd.ones(len(out)), out=out)


def test_our_waitall_covers_what_mxnets_scheduler_has_yet_to_start(mxnet):
    tensor = torch.zeros(3)
    late_ones(mxnet, mxnet_view(tensor))
    mx.nd.waitall()
    assert tensor.tolist() == [1, 1, 1]


def test_a_prefetched_batch_is_copied_before_its_source_writes_behind_mxnets_scheduler(mxnet):
    tensor = torch.zeros(3)
    late_ones(mxnet, view := mxnet_view(tensor))
    kept = clone_batch(view)
    tensor.fill_(2)
    mxnet.nd.waitall()
    assert kept.asnumpy().tolist() == [1, 1, 1] and tensor.tolist() == [2, 2, 2]
