"""The simulator finds the mistakes that it is there for, and passes the same programs put right."""

import gc

import pytest
import torch

import modtrain as mx
from tests.models import batch, mlp, ready, samples
from tests.simulated_gpus import runtime


def test_a_call_on_two_devices_fails_even_if_its_error_is_caught(simulated):
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    for other in (second, torch.ones(2)):
        with simulated.expecting("mixed devices"), pytest.raises(RuntimeError):
            first + other
    assert (first + second.to("cuda:0") + torch.tensor(1)).tolist() == [3, 3]


def test_a_read_on_another_stream_needs_a_wait(simulated):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with simulated.expecting("a race with the write"), torch.cuda.stream(side):
        values.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    torch.cuda.synchronize()


def test_two_streams_may_write_two_halves(simulated):
    values, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    values[:2].fill_(1)
    with torch.cuda.stream(side):
        values[2:].fill_(2)
    torch.cuda.synchronize()
    assert values.tolist() == [1, 1, 2, 2]


def test_memory_may_not_be_freed_under_another_stream(simulated):
    def read_and_drop(records):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            values = torch.ones(4, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        values.sum()
        if records:
            values.record_stream(torch.cuda.current_stream())

    with simulated.expecting("freed under"):
        read_and_drop(records=False)
    read_and_drop(records=True)


def test_pinned_memory_may_not_change_under_its_upload_nor_be_read_before_its_download(simulated):
    pinned = torch.zeros(4).pin_memory()
    view = pinned.numpy()
    with simulated.expecting("pinned memory changed"):
        on_gpu = pinned.to("cuda", non_blocking=True)
        view[0] = 1
        torch.cuda.synchronize()
    with simulated.expecting("a race with the write"):
        on_gpu.to("cpu", non_blocking=True).tolist()


def test_a_capture_computes_nothing_and_a_replay_reads_the_same_memory(simulated):
    source, total = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += (doubled := 2 * source)
    assert total.tolist() == [0, 0]
    with simulated.expecting("before any replay"):
        doubled.tolist()
    for value in (1, 10):
        source.fill_(value)
        graph.replay()
    assert (doubled.tolist(), total.tolist()) == ([20, 20], [22, 22])
    del source
    with simulated.expecting("memory that has been freed"), pytest.raises(RuntimeError):
        graph.replay()


@pytest.mark.parametrize("mistake", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_a_capture_cannot_wait(simulated, mistake):
    value, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with simulated.expecting("is capturing"), pytest.raises(RuntimeError), torch.cuda.graph(graph):
        mistake(value)


def test_a_wait_within_a_step_is_a_fault_and_the_scripts_own_is_not(simulated, monkeypatch):
    module = ready(mlp(), (8, 6), context=mx.gpu())
    module.forward(batch(*samples(8)))
    module.get_outputs()[0].asnumpy()
    monkeypatch.setattr(module._engine, "wait", torch.cuda.synchronize)
    with simulated.expecting("an unplanned wait"):
        module.backward()


def test_a_bad_index_and_a_product_of_integers_are_faults(simulated):
    numbers = torch.ones(2, 2, dtype=torch.int64, device="cuda")
    with simulated.expecting("device-side assert"), pytest.raises(RuntimeError):
        numbers.gather(0, numbers + 1)
    with simulated.expecting("not implemented on CUDA"), pytest.raises(RuntimeError):
        numbers @ numbers


def test_a_gpu_has_only_so_much_memory_and_a_graph_keeps_its_peak(simulated):
    runtime.set_memory(free=4000)
    free = torch.cuda.mem_get_info()[0]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(free + 1, dtype=torch.uint8, device="cuda")
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(500, device="cuda")
    assert torch.cuda.mem_get_info()[0] == free - 2000
    del graph
    assert torch.cuda.mem_get_info()[0] == free
