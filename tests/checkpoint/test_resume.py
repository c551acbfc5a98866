"""Every kind of buffer goes on, bit for bit, by every route."""

import copy
import io
import pickle

import pytest
import torch

import tensorreplay
from tensorreplay import checkpoint
from tests.checkpoint.curated import CURATED
from tests.checkpoint.kinds import KINDS, LATER

ALL = KINDS | CURATED | LATER
every_kind = pytest.mark.parametrize("kind", ALL.values(), ids=ALL)


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_kind
def test_the_same_batches_follow(kind, tmp_path):
    rb = kind.used()
    held, state = kind.held(rb), rb.state_dict()
    saving = rb.dumps(tmp_path, background=True)
    batches, after = kind.play(rb, 5, 8), kind.held(rb)
    saving.result()
    fresh = kind.make()
    fresh.load_state_dict(through_torch(state))
    rb.loads(tmp_path)
    for resumed in (rb, fresh, tensorreplay.load(tmp_path, **kind.code)):
        torch.rand(3)  # What else draws random numbers does not matter.
        assert kind.held(resumed) == held
        assert kind.play(resumed, 5, 8) == batches
        assert kind.held(resumed) == after
        for _, part in resumed._walk():
            if hasattr(part, "catch_up"):
                part.check()
    assert checkpoint.contents(tmp_path).storages


@every_kind
@pytest.mark.parametrize("rounds", [0, 1], ids=["empty", "partly full"])
def test_an_early_checkpoint_replaces_later_state(kind, rounds, tmp_path):
    rb = kind.used(rounds)
    rb.dumps(tmp_path)
    batches = kind.play(rb, rounds, 4)
    rb.loads(tmp_path)
    assert kind.play(rb, rounds, 4) == batches
    held = kind.held(rb)
    rb.load_state_dict(rb.state_dict())
    assert kind.held(rb) == held
    assert kind.play(tensorreplay.load(tmp_path, **kind.code), rounds, 4) == batches


@every_kind
def test_copies_are_exact_and_apart(kind):
    rb = kind.used()
    held, results = kind.held(rb), []
    for each in (rb, copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))):
        assert kind.held(each) == held
        torch.manual_seed(1)
        results.append(kind.play(each, 5, 7))
    assert results[0] == results[1] == results[2]


@every_kind
def test_other_ways_to_open(kind, tmp_path):
    rb = kind.used()
    rb.dumps(tmp_path)
    mapped = tensorreplay.load(tmp_path, mmap=True, **kind.code)
    assert kind.held(mapped) == kind.held(rb)
    if isinstance(rb, tensorreplay.RolloutStateBuffer):
        return  # Its draws are writes, and it has its own way to another size.
    for max_size in (12, 40):
        resized = tensorreplay.load(tmp_path, max_size=max_size, **kind.code)
        assert len(kind.play(resized, 5, 7)) == 2
        for _, part in resized._walk():
            if hasattr(part, "catch_up"):
                part.check()


def test_every_public_part_has_a_recipe():
    covered = set()
    for kind in ALL.values():
        covered.update(base for _, part in kind.make()._walk() for base in type(part).__mro__)
    public = (getattr(tensorreplay, name) for name in tensorreplay.__all__)
    parts = {each for each in public if isinstance(each, type) and hasattr(each, "_walk")}
    assert parts <= covered
