import json

import pytest

import modtrain as mx
from modtrain import profiler


def test_the_trace_and_the_table_hold_what_ran_while_it_was_on(tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "_session", profiler._Session())
    matrix, domain = mx.nd.ones((3, 3)), profiler.Domain("mine")
    profiler.set_config(profile_all=True, aggregate_stats=True, filename=tmp_path / "trace.json")
    mx.nd.dot(matrix, matrix)
    profiler.set_state("run")
    (task := domain.new_task("work")).start()
    mx.nd.dot(matrix, matrix)
    task.stop()
    profiler.pause()
    mx.nd.dot(matrix, matrix)
    profiler.resume()
    mx.nd.dot(matrix, matrix)
    counter = domain.new_counter("seen", 2)
    counter += 3
    counts = json.loads(profiler.dumps(format="json"))["Time"]["operator"]
    assert (counts["aten::mm"]["Count"], counts["mine::work"]["Count"]) == (2, 1)
    profiler.dump()

    names = [
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ]
    assert (names.count("aten::mm"), names.count("mine::seen = 5")) == (2, 1)
    table = profiler.dumps(reset=True, sort_by="count").splitlines()
    assert (
        (counts := [int(line[48:56]) for line in table[1:]]) == sorted(counts, reverse=True) != []
    )
    assert profiler.dumps().splitlines() == table[:1]
    with pytest.raises(TypeError, match="no setting 'file'"):
        profiler.set_config(file="x")
