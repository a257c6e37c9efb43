"""When a shape is compiled, and when it is captured."""

import pytest

from modtrain.engine.torch.runners.policy import Policy, Speedups


def steps_that_speed_up(policy, steps, in_a_row):
    found = {}
    for step in range(1, steps + 1):
        if speed_up := policy.count_step():
            found[step] = speed_up
        if step % in_a_row == 0:
            policy.interrupt()
    return found


@pytest.mark.parametrize(
    ("compile", "activations", "usual", "in_a_row", "step"),
    [
        (True, 100, True, 1, 1),
        (True, 100, False, 50, 3),
        (True, 100, False, 1, None),
        (False, 10**9, True, 50, None),
        ("auto", 10**9, True, 50, 200),
        ("auto", 10**9, False, 1, None),
        ("auto", 5 * 10**6, True, 50, None),
    ],
)
def test_shapes_and_step_counts_decide_when_to_compile(compile, activations, usual, in_a_row, step):
    policy = Policy(compile, False, activations, usual, kernels=False)
    found = steps_that_speed_up(policy, 500, in_a_row)
    assert found == ({step: Speedups(compiled=True)} if step else {})


CAPTURED, WITH_KERNELS = Speedups(captured=True), Speedups(captured=True, with_kernels=True)


@pytest.mark.parametrize(
    ("activations", "in_a_row", "expected"),
    [
        (10**4, 50, {3: CAPTURED}),
        (10**6, 50, {3: CAPTURED, 50: WITH_KERNELS}),
        (2 * 10**6, 50, {25: WITH_KERNELS}),
        (10**8, 50, {8: WITH_KERNELS}),
        (10**6, 1, {}),
    ],
)
def test_a_shape_is_captured_and_then_gets_kernels_unless_rare(activations, in_a_row, expected):
    policy = Policy("auto", False, activations, usual=False, kernels=True)
    assert steps_that_speed_up(policy, 500, in_a_row) == expected


def test_a_changed_model_is_captured_again_unless_it_keeps_changing():
    policy, resumed = (Policy("auto", False, 10**4, True, False) for _ in range(2))
    assert steps_that_speed_up(policy, 5, 99) == {3: CAPTURED}
    for steps, expected in ((30, {1: CAPTURED}), (5, {1: CAPTURED}), (200, {})):
        policy.invalidate()
        assert steps_that_speed_up(policy, steps, 99) == expected
    resumed.load_state_dict(*policy.state_dict())
    assert steps_that_speed_up(resumed, 50, 99) == {}
