"""Transforms on the way in and on the way out."""

import pytest
import torch
from tensordict import TensorDict

from tensorreplay import LazyTensorStorage, ReplayBuffer
from tests.helpers import (
    assert_priorities,
    buffer,
    every_storage,
    numbered,
    prioritized,
    row,
    rows,
    serials,
)


@pytest.fixture(scope="module")
def transforms():
    return pytest.importorskip("torchrl.envs.transforms")


def double(td):
    return numbered(td["serial"] * 2)


def plus_one(td):
    return numbered(td["serial"] + 1)


@every_storage
def test_a_callable_runs_on_reads_only(kind):
    rb = buffer(fill=4, kind=kind, transform=lambda td: td.update(double(td)))
    sample = rb.sample(8)
    assert serials(sample) == (2 * sample["index"]).tolist()
    assert serials(rb[3]) == serials(rb[3]) == 6
    assert serials(rb[1:3]) == [2, 4]
    assert [serials(rb.storage[i]) for i in range(4)] == [0, 1, 2, 3]


@every_storage
def test_an_inverted_callable_runs_on_every_write_only(kind):
    rb = buffer(kind=kind)
    assert rb.append_transform(lambda td: td.update(double(td)), invert=True) is rb
    data = rows(1, 4)
    rb.extend(data)
    rb.add(row(4))
    rb[0] = row(10)
    assert serials(rb) == [20, 4, 6, 8]
    assert serials(data) == [1, 2, 3]


def test_reads_run_first_to_last():
    rb = buffer(fill=3).append_transform(double).append_transform(plus_one)
    assert serials(rb) == [1, 3, 5]
    rb.insert_transform(0, plus_one)
    assert serials(rb) == [3, 5, 7]


def test_writes_run_last_to_first():
    rb = buffer().append_transform(double, invert=True).append_transform(plus_one, invert=True)
    rb.extend(rows(0, 3))
    assert serials(rb) == [2, 4, 6]


def test_a_write_transform_may_change_the_row_count():
    rb = prioritized().append_transform(lambda td: td[td["serial"] % 2 == 0], invert=True)
    assert rb.extend(rows(0, 5)).tolist() == [0, 1, 2]
    assert serials(rb) == [0, 2, 4]
    assert rb.write_count == 3


def test_a_write_transform_may_hold_everything_back():
    rb = buffer(fill=2).append_transform(lambda td: None, invert=True)
    assert rb.extend(rows(2, 4)).numel() == 0
    rb.add(row(4))
    assert serials(rb) == [0, 1]
    assert rb.write_count == 2


def test_a_write_transform_may_supply_the_priority():
    rb = prioritized().append_transform(lambda td: td.set("td_error", td["obs"][:, 0]), invert=True)
    rb.extend(rows(2, 5))
    assert_priorities(rb, [2, 3, 4])


def test_a_failing_write_transform_changes_nothing():
    rb = buffer(fill=2).append_transform(lambda td: td["absent"], invert=True)
    with pytest.raises(KeyError):
        rb.extend(rows(2, 4))
    assert serials(rb) == [0, 1]


def test_a_transform_sees_the_index_but_not_the_weights():
    seen = []
    rb = prioritized(fill=4, transform=lambda td: seen.append(td.clone()) or td)
    sample = rb.sample(5)
    rb[2]
    assert torch.equal(seen[0]["index"], sample["index"])
    assert seen[0].get("priority_weight", None) is None
    assert seen[1]["index"] == 2


def test_metadata_is_attached_after_the_transforms():
    sample = prioritized(fill=4, transform=lambda td: td.select("serial")).sample(5)
    assert torch.equal(sample["index"], sample["serial"])
    assert sample["priority_weight"].tolist() == [1] * 5


def test_metadata_follows_a_transform_that_reshapes():
    rb = prioritized(fill=4, transform=lambda td: td.reshape(-1, 4))
    sample = rb.sample(64)
    assert sample.batch_size == (16, 4)
    assert sample["priority_weight"].shape == sample["index_generation"].shape == (16, 4)
    assert serials(sample) == sample["index"].tolist()
    rb.update_priority(sample, sample["serial"] + 2.0)
    assert_priorities(rb, [2, 3, 4, 5])


def test_a_transform_that_drops_rows_keeps_their_own_indices():
    sample = buffer(fill=8, transform=lambda td: td[td["serial"] > 3]).sample(32)
    assert set(serials(sample)) == {4, 5, 6, 7}
    assert serials(sample) == sample["index"].tolist()


def test_a_transform_of_bare_tensors():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), transform=lambda x: x * 2)
    rb.extend(torch.arange(3))
    sample, info = rb.sample(5, return_info=True)
    assert torch.equal(sample, 2 * info["index"])
    assert rb[2] == 4


def test_modules_are_put_in_eval_mode():
    first, second = torch.nn.Dropout(1.0), torch.nn.Dropout(1.0)
    rb = ReplayBuffer(storage=LazyTensorStorage(4), transform=first).append_transform(second)
    rb.extend(torch.ones(3))
    assert rb.sample(2).tolist() == [1, 1]


def test_torchrl_transforms_read(transforms):
    norm = transforms.ObservationNorm(loc=1.0, scale=2.0, in_keys=["obs"])
    rb = buffer(fill=4, transform=transforms.Compose(norm))
    rb.append_transform(transforms.RenameTransform(["obs"], ["scaled"]))
    sample = rb.sample(5)
    assert sample["scaled"][:, 0].tolist() == (2 * sample["serial"] + 1).tolist()
    assert rb[3]["scaled"].tolist() == [7, 7, 7]
    assert serials(rb.storage[:]) == [0, 1, 2, 3]
    assert not norm.training


def test_torchrl_transforms_write(transforms):
    rb = buffer(transform=transforms.ExcludeTransform("obs", inverse=True))
    data = rows(0, 3)
    rb.extend(data)
    assert rb.storage[:].get("obs", None) is None
    assert serials(data) == [0, 1, 2]


def test_a_torchrl_transform_inverted(transforms):
    rb = buffer().append_transform(transforms.RewardScaling(0, 10, in_keys=["r"]), invert=True)
    rb.extend(rows(0, 2, r=torch.ones(2)))
    assert rb.storage[:]["r"].tolist() == rb.sample(2)["r"].tolist() == [10, 10]


def test_torchrl_images(transforms):
    rb = buffer(transform=transforms.ToTensorImage(in_keys=["pixels"]))
    rb.extend(TensorDict(pixels=torch.full((2, 4, 5, 3), 255, dtype=torch.uint8), batch_size=2))
    assert torch.equal(rb.sample(6)["pixels"], torch.ones(6, 3, 4, 5))
    assert rb.storage[:]["pixels"].dtype == torch.uint8


def test_torchrl_multi_step_holds_rows_until_their_future_is_known(transforms):
    rb = buffer(16, transform=transforms.MultiStepTransform(n_steps=2, gamma=0.5))
    for start in range(6):
        data = rows(start, start + 1)
        data["next", "reward"] = torch.ones(1, 1)
        data["next", "done"] = torch.zeros(1, 1, dtype=torch.bool)
        rb.extend(data)
    assert rb["serial"].tolist() == [0, 1, 2, 3]
    assert rb["next", "reward"].flatten().tolist() == [1.5] * 4
