"""The checkpoints that the first release wrote still open, and go on as they did."""

import json

import pytest
import torch

import tensorreplay
from tests.checkpoint.folders import manifest_of
from tests.checkpoint.kinds import KINDS
from tests.checkpoint.write_format1 import AS_STATE_DICT, FOLDER, PLAYED_TO, SAVED_AFTER


def rounded(value):
    """Importance weights may differ in their last bits from one processor to the next."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return pytest.approx(value, rel=1e-6) if isinstance(value, float) else value


def assert_goes_on(name, rb, kinds=KINDS, folder=FOLDER):
    kind, expected = kinds[name], json.loads((folder / name / "expected.json").read_text())
    assert kind.held(rb) == expected["held"]
    assert kind.play(rb, SAVED_AFTER, PLAYED_TO) == rounded(expected["batches"])


@pytest.mark.parametrize("name", KINDS)
def test_it_opens(name):
    assert manifest_of(FOLDER / name)["version"] == 1
    assert_goes_on(name, tensorreplay.load(FOLDER / name, **KINDS[name].code))
    rb = KINDS[name].make()
    rb.loads(FOLDER / name)
    assert_goes_on(name, rb)


def test_a_state_dict_opens():
    rb = KINDS[AS_STATE_DICT].make()
    rb.load_state_dict(torch.load(FOLDER / AS_STATE_DICT / "state_dict.pt", weights_only=True))
    assert_goes_on(AS_STATE_DICT, rb)


def test_patches_and_compact_columns_are_among_them():
    assert len(manifest_of(FOLDER / "wide")["arrays"]["storage:rows['wide']"]["files"]) == 2
    assert '"follows"' in json.dumps(manifest_of(FOLDER / "compact"))
