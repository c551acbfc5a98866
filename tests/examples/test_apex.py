import pytest

from tests.examples.running import run_example
from tests.examples.test_dqn_cartpole import SUMMARY
from tests.remote.cluster import ray_folder


def test_actors_fill_a_shared_buffer_while_the_learner_trains():
    process = run_example("apex.py", "--steps", 1_200, exit_code=1)
    assert SUMMARY.search(process.stdout).groups()[:2] == ("Not solved", "1200")


def test_the_flag_moves_the_buffer_to_ray():
    pytest.importorskip("ray")
    with ray_folder():
        process = run_example("apex.py", "--ray", "--actors", 1, "--steps", 1_200, exit_code=1)
    assert SUMMARY.search(process.stdout).groups()[:2] == ("Not solved", "1200")
    assert "Started a local Ray" in process.stderr
