"""A multi-agent buffer takes steps from the host and from a device in turn."""

import pytest

from tests.machine import placing
from tests.machine.world import Step, play


@pytest.mark.parametrize("float64", [True, False])
def test_steps_from_both_sides_join_in_one_sequence(accelerator, float64):
    steps = [Step("fill", 34), *(Step("add", seed) for seed in range(8)), Step("sample")]
    with placing.using(accelerator, float64=float64):
        play("independent on_device(plain, sequence_rows)", steps)
