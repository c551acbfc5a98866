"""The first checkpoints with marks, subsets and references still open, and go on as they did."""

import pytest
import torch

import tensorreplay
from tests.checkpoint.curated import CURATED, DATASET
from tests.checkpoint.folders import manifest_of, record_of
from tests.checkpoint.test_format1 import assert_goes_on
from tests.checkpoint.write_format2 import AS_STATE_DICT, FOLDER

pytestmark = pytest.mark.filterwarnings("error:The load restores")


@pytest.mark.parametrize("name", CURATED)
def test_it_opens(name):
    assert manifest_of(FOLDER / name)["version"] == 2
    tensorreplay.checkpoint.verify(FOLDER / name)
    rb = CURATED[name].make()
    rb.loads(FOLDER / name)
    for each in (rb, tensorreplay.load(FOLDER / name, **CURATED[name].code)):
        assert_goes_on(name, each, CURATED, FOLDER)


def test_a_state_dict_opens():
    rb = CURATED[AS_STATE_DICT].make()
    rb.load_state_dict(torch.load(FOLDER / AS_STATE_DICT / "state_dict.pt", weights_only=True))
    assert_goes_on(AS_STATE_DICT, rb, CURATED, FOLDER)


def test_a_split_finds_its_marks_on_a_dataset_that_is_found_by_its_relative_folder():
    record = record_of(manifest_of(FOLDER / "reference_side"), "member0/storage")
    assert record["reference"]["relative"] == "../../format1/prioritized"
    storage = tensorreplay.load(FOLDER / "reference_side")["demos"].storage
    assert storage.mapped_from == DATASET
    assert {f"mark {name}" for name in storage.journal.marks} <= record["arrays"].keys()


def test_they_hold_the_settings_that_the_run_began_with():
    sampler = tensorreplay.PrioritizedSampler(16, alpha=0.1, beta=0.5)
    with pytest.warns(UserWarning, match="alpha .* began as 0.7"):
        sampler.loads(FOLDER / "settings")
    assert sampler.alpha == 0.2
