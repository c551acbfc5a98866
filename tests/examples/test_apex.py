import pytest

from tests.examples.running import run_example
from tests.examples.test_dqn_cartpole import SUMMARY
from tests.remote.cluster import ray_folder


def run_briefly(*arguments):
    """The processes race, so even this few steps are sometimes enough to solve the task."""
    process = run_example("apex.py", *arguments, "--steps", 1_200, exit_code=None)
    summary = SUMMARY.search(process.stdout)
    assert summary, process.stderr
    verdict, steps = summary.groups()[:2]
    assert process.returncode == (verdict != "Solved")
    assert steps == "1200" or verdict == "Solved"
    return process


def test_actors_fill_a_shared_buffer_while_the_learner_trains():
    assert "Ray" not in run_briefly().stderr


@pytest.mark.slow
def test_the_flag_moves_the_buffer_to_ray():
    pytest.importorskip("ray")
    with ray_folder():
        process = run_briefly("--ray", "--actors", 1)
    assert "Started a local Ray" in process.stderr
