"""Every public name, member and argument of TorchRL's replay package is here, or has a reason."""

import importlib

import pytest
import torchrl.data

import tensorreplay
from tests.compat import parity
from tests.helpers import rows

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_gap_is_listed_with_its_reason():
    listed = {gap for pattern in parity.GAPS for gap in parity.matches(pattern)}
    assert not (unlisted := sorted(set(parity.differences()) - listed)), "\n".join(unlisted)


def test_no_listed_gap_has_been_closed():
    assert [pattern for pattern in parity.GAPS if not parity.matches(pattern)] == []


@pytest.mark.parametrize("call", parity.REFUSED)
def test_what_is_listed_as_refused_is(call):
    with pytest.raises(NotImplementedError):
        eval(call, {**vars(tensorreplay), "data": rows(0, 2)})


def test_the_docs_show_the_same_list():
    shown = parity.TABLES.search(parity.PAGE.read_text())[0]
    assert shown == parity.tables(), "run: python -m tests.compat.parity"


def test_the_comparison_notices_each_kind_of_difference():
    def expected(a, b=1, c=2, *, d=3, e=4): ...

    def actual(a, c=2, b=1, *, d=0, f): ...

    assert list(parity.compare_calls("g", expected, actual)) == [f"g({name})" for name in "bcdef"]
    assert list(parity.compare_calls("g", expected, expected)) == []
    lacking = set(
        parity.compare_classes("S", torchrl.data.SliceSampler, tensorreplay.RandomSampler)
    )
    assert {"S.slice_len", "S.output_layout"} < lacking


@pytest.mark.parametrize("path", list(parity.modules()))
def test_each_import_path_gives_the_same_classes(path):
    module = importlib.import_module("tensorreplay.replay_buffers" + path)
    assert all(
        getattr(module, name) is getattr(tensorreplay, name) for name in tensorreplay.__all__
    )


def test_any_other_name_of_torchrl_data_says_what_to_do():
    for name in set(torchrl.data.__all__) - set(tensorreplay.__all__):
        with pytest.raises(ImportError, match=r"torchrl\.data|RayReplayBuffer"):
            exec(f"from tensorreplay import {name}")
