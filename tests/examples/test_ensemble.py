import pytest
from matplotlib.image import imread

from tests.examples.running import run_example


@pytest.fixture(scope="module")
def figure(tmp_path_factory):
    return tmp_path_factory.mktemp("ensemble") / "batch.png"


@pytest.fixture(scope="module")
def output(figure):
    return run_example("ensemble.py", "--figure", figure).stdout


def test_unlike_members_come_as_a_lazy_stack(output):
    assert "Stored 1797 digits and 520 photo patches" in output
    assert (
        "As stored: LazyStackedTensorDict [2, 8]\n"
        "  member 0: ink [8, 8, 8], label [8]\n"
        "  member 1: corner [8, 2], rgb [8, 32, 32, 3]\n"
    ) in output


def test_transformed_members_come_as_a_dense_batch(output):
    assert (
        "Transformed: TensorDict [2, 8]\n"
        "  member 0: pixels [8, 3, 16, 16]\n"
        "  member 1: pixels [8, 3, 16, 16]\n"
    ) in output
    assert "Ready to train on: [16, 3, 16, 16], from 0.00 to 1.00" in output


def test_figure_shows_grey_digits_above_colour_patches(output, figure):
    image = imread(figure)
    digits, patches = image.reshape(2, -1, image.shape[-1])
    assert digits[:, 0].std() > 0.1
    assert (digits[:, 0] == digits[:, 2]).all()
    assert (patches[:, 0] != patches[:, 2]).mean() > 0.5
