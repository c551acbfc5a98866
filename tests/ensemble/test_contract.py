"""What a dense batch holds where members are unlike: stand-ins, padding, refusals and views."""

import copy
import itertools
import warnings

import pytest
import torch

import tensorreplay as tr
from tensorreplay import NStep, ReplayBufferEnsemble, SchemaError, dense_batch
from tests.ensemble.members import by_serial, ids_of, member, stepping, transitions
from tests.helpers import assert_priorities, buffer, prioritized, rows

pytestmark = pytest.mark.filterwarnings("error:The batch is padded")

MIXES = {
    "parts": {"sample_from_all": True},
    "exact": {"mix": "exact"},
    "priority": {"mix": "priority"},
    "epoch": {"mix": "epoch"},
}
every_mix = pytest.mark.parametrize("mix", MIXES)


def joined(mix, *members, **options):
    options = {"dense": mix == "parts", **MIXES[mix], **options}
    return ReplayBufferEnsemble(*members, **options)


def maker(mix):
    return prioritized if mix == "priority" else buffer


def two_steps():
    return [NStep(2, gamma=0.5)]


def holding(**columns):
    """One member for each value, which has it under that key; or with None, lacks the key."""
    ((key, values),) = columns.items()
    found = [buffer(1) for _ in values]
    for position, (rb, value) in enumerate(zip(found, values, strict=True)):
        leaves = {} if value is None else {key: torch.as_tensor(value)[None]}
        rb.extend(rows(100 * position, 100 * position + 1, **leaves))
    return found


# Stand-ins.


@every_mix
@pytest.mark.parametrize("nested", [None, 0, 1])
def test_a_member_without_n_step_gives_single_steps(mix, nested):
    members = [stepping(0, make=maker(mix)), stepping(1, make=maker(mix), views=two_steps())]
    if nested is not None:
        members[nested] = joined(mix, members[nested])
    sample = joined(mix, *members, dense="strict").sample(200)
    assert sample["discount"].shape == sample["next", "reward"].shape
    assert by_serial(sample, "discount") == {0: 0.5, 1: 0.5, 2: 0, 100: 0.25, 101: 0, 102: 0}
    assert list(by_serial(sample, "steps_to_next_obs").values()) == [1, 1, 1, 2, 2, 1]
    assert list(by_serial(sample, ("next", "reward")).values()) == [1, 1, 1, 1.5, 1.5, 1]


def test_they_are_there_when_the_member_with_the_view_is_not_drawn_and_follow_its_gamma():
    (view,) = views = two_steps()
    rb = joined("exact", stepping(0), buffer(views=views), on_short="skip")
    assert by_serial(rb.sample(60), "discount") == {0: 0.5, 1: 0.5, 2: 0}
    view.gamma = 0.25
    assert by_serial(rb.sample(60), "discount") == {0: 0.25, 1: 0.25, 2: 0}


@pytest.mark.parametrize("depth", [1, 2])
def test_they_are_there_when_the_view_is_in_a_nested_member_that_is_not_drawn(depth):
    inner = stepping(1, views=two_steps())
    for _ in range(depth):
        inner = joined("exact", inner)
    rb = joined("exact", stepping(0), inner, p=[1, 0])
    assert by_serial(rb.sample(60), "discount") == {0: 0.5, 1: 0.5, 2: 0}
    outer = joined("exact", rb, stepping(2, views=two_steps()), dense="strict")
    assert by_serial(outer.sample(120)[:60], "discount") == {0: 0.5, 1: 0.5, 2: 0}
    inner.append_transform(lambda batch: batch.exclude("discount"))
    assert "discount" not in rb.sample(2)


def test_a_truncated_step_bootstraps():
    cut = buffer()
    cut.extend(transitions(0, [2], flags=("done", "truncated")))
    rb = joined("exact", cut, stepping(1, flags=("done", "truncated"), views=two_steps()), p=[1, 0])
    assert by_serial(rb.sample(40), "discount") == {0: 0.5, 1: 0.5}


def test_a_discount_is_not_read_from_the_flags_that_stand_in_for_a_slice_samplers():
    options = {"flags": ("done",), "sampler": tr.SliceSampler(slice_len=2), "views": two_steps()}
    sample = joined("exact", stepping(0, flags=("done",)), stepping(1, **options)).sample(120)
    assert by_serial(sample[:60], "discount") == {0: 0.5, 1: 0.5, 2: 0}


def test_slices_give_a_discount_only_if_terminations_are_stored():
    def drawn(*flags):
        sliced = stepping(0, flags=flags, sampler=tr.SliceSampler(slice_len=2))
        return joined("exact", sliced, stepping(1, flags=flags, views=two_steps())).sample(120)

    assert by_serial(drawn("done", "terminated")[:60], "discount") == {0: 0.5, 1: 0.5, 2: 0}
    with pytest.raises(SchemaError, match=r"member 0 lacks key 'discount'.*terminated"):
        drawn("done")


def test_rows_without_end_flags_have_no_discount_unless_it_is_filled():
    members = stepping(0, flags=()), stepping(1, views=two_steps())
    with pytest.raises(SchemaError, match=r"member 'old' lacks key 'discount'.*NStep.*fill="):
        joined("exact", *members, names=["old", "new"], dense=True).sample(2)
    sample = joined("exact", *members, dense=True, fill={"discount": 0.75}).sample(2)
    assert (sample["discount"][0].item(), sample["steps_to_next_obs"][0].item()) == (0.75, 1)
    assert "discount" not in joined("exact", *members, dense="intersection").sample(2)


@pytest.mark.parametrize("p", [[1, 1], [1, 0]], ids=str)
def test_a_fill_replaces_a_stand_in_whoever_is_drawn(p):
    members = stepping(0), stepping(1, views=two_steps())
    sample = joined("exact", *members, p=p, fill={"discount": 0.75}).sample(4)
    assert sample["discount"][:2].tolist() == [[0.75], [0.75]]


def test_members_that_disagree_on_gamma_leave_a_third_without_a_discount():
    members = stepping(0, views=two_steps()), stepping(1, views=[NStep(2, gamma=0.25)])
    assert joined("exact", *members).sample(2)["discount"].shape == (2, 1)
    with pytest.raises(SchemaError, match="member 2 lacks key 'discount'"):
        joined("exact", *members, stepping(2)).sample(3)


def test_a_discount_that_a_transform_drops_is_not_padded():
    members = stepping(0, views=two_steps()), stepping(1, views=two_steps())
    dropping = [None, lambda batch: batch.exclude("discount")]
    with pytest.raises(SchemaError, match=r"member 1 lacks key 'discount'.*its transforms"):
        joined("exact", *members, transforms=dropping, dense=True).sample(2)


def test_rows_beside_sequences_are_real_and_their_priorities_find_them():
    plain = stepping(0, [1], prioritized, eps=0.0)
    sequences = stepping(1, [2], prioritized, sample_unit=tr.Sequence(4))
    rb = joined("exact", plain, sequences, dense="strict")
    sample = rb.sample(4)
    own = sample[ids_of(sample) == 0]
    assert own["validity_mask"].all()
    assert own["learning_mask"].all()
    assert not sample["validity_mask"].all()
    assert (own["anchor_index"].tolist(), own["step_in_sequence"].tolist()) == ([-1, -1], [0, 0])
    rb.update_priority(sample, torch.full(sample.shape, 7.0))
    assert_priorities(plain, [7])


def test_rows_beside_padded_slices_are_real_and_end_no_slice():
    sampler = tr.SliceSampler(slice_len=4, strict_length=False, pad_output=True)
    sample = joined("exact", stepping(0), stepping(1, sampler=sampler), dense="strict").sample(8)
    assert sample["collector", "mask"].flatten().tolist() == [True] * 7 + [False]
    assert not sample["next", "truncated"][:4].any()


def test_rows_beside_fresh_ones_are_not_new_and_weigh_1():
    mixing = stepping(1, sampler=tr.MixInSampler(replay_ratio=0.0))
    options = {"dense": "strict", "comparable_weights": False}
    sample = joined("exact", stepping(0), mixing, stepping(2, make=prioritized), **options).sample(
        6
    )
    assert sample["is_new"].tolist() == [False, False, True, True, False, False]
    assert sample["priority_weight"].tolist() == [1] * 6


class Bonus(tr.View):
    added_keys = ("bonus",)

    def apply(self, batch, index, info, storage):
        return batch.set("bonus", torch.full(batch.shape, 3.0))


class DeclaredBonus(Bonus):
    @property
    def stand_ins(self):
        return {"bonus": -1}


def test_a_users_view_declares_its_stand_in_or_is_refused():
    declared = joined("exact", member(0), member(1, views=[DeclaredBonus()]), dense="strict")
    sample = declared.sample(2)
    assert (sample["bonus"].tolist(), sample["present", "bonus"].tolist()) == ([-1, 3], [0, 1])
    assert "bonus" not in declared.split(sample)[0]
    members = member(0), member(1, views=[Bonus()])
    with pytest.raises(SchemaError, match="member 0 lacks key 'bonus', which another's Bonus adds"):
        joined("exact", *members, dense=True).sample(2)
    assert joined("exact", *members, fill={"bonus": 5}).sample(2)["bonus"].tolist() == [5, 3]


def test_parts_that_stay_apart_get_nothing_and_dense_batch_invents_no_discount():
    rb = ReplayBufferEnsemble(stepping(0), stepping(1, views=two_steps()), sample_from_all=True)
    assert "discount" not in rb.sample_parts(2)[0]
    with pytest.raises(SchemaError, match="part 0 has no 'discount'"):
        dense_batch(rb.sample(2))
    batch = dense_batch(rb.sample(2), "strict", fill={"discount": 0.5})
    assert (batch["discount"][0].item(), batch["steps_to_next_obs"][0].item()) == (0.5, 1)


# Padding.


@every_mix
@pytest.mark.parametrize(
    ("extra", "message"),
    [({}, "'online' lacks key 'state'"), ({"state": (2,)}, r"'online' has key 'state' of shape")],
)
def test_strict_names_the_member_and_the_key(mix, extra, message):
    members = member(0, 5, maker(mix), {"state": (3,)}), member(1, 5, maker(mix), extra)
    with pytest.raises(SchemaError, match=message):
        joined(mix, *members, names=["offline", "online"], dense="strict").sample(100)


def test_strict_refuses_before_the_unlike_member_is_first_drawn():
    rb = joined("exact", *holding(x=[1.0, None]), p=[1, 0], dense="strict")
    with pytest.raises(SchemaError, match="member 1 lacks key 'x'"):
        rb.sample(2)


def test_strict_judges_rows_after_their_transforms():
    members = member(0, extra={"state": (3,)}), member(1, extra={"observation": (3,)})
    renames = [lambda batch: batch.rename_key_("state", "observation"), None]
    assert "present" not in joined("exact", *members, transforms=renames, dense="strict").sample(2)


@pytest.mark.parametrize("dense", [False, True, "strict"])
def test_fill_pads_missing_keys_and_short_shapes(dense):
    members = holding(x=[[1.0, 2.0], [3.0], None])
    sample = joined("exact", *members, fill={"x": -1}, dense=dense).sample(3)
    assert sample["x"].tolist() == [[1, 2], [3, -1], [-1, -1]]
    assert sample["present", "x"].tolist() == [[1, 1], [1, 0], [0, 0]]


def test_a_fill_may_be_a_row_or_cover_a_branch():
    rb = joined("exact", *holding(x=[[1, 2], None]), fill={"x": [7, 8]})
    assert rb.sample(2)["x"].tolist() == [[1, 2], [7, 8]]
    members = member(0), member(1, extra={"goal": ()})
    nest = [None, lambda batch: batch.rename_key_("goal", ("task", "goal"))]
    sample = joined("exact", *members, transforms=nest, fill={"task": torch.nan}).sample(2)
    assert sample["task", "goal"].isnan().tolist() == [True, False]


def test_a_fill_for_text():
    told, silent = buffer(), member(1)
    told.extend(rows(0, 1).set_non_tensor("task", "lift"))
    assert joined("exact", told, silent, fill={"task": ""}).sample(2)["task"] == ["lift", ""]


@pytest.mark.parametrize("fill", [-1, 0.5, 256, torch.nan, [1, 2, 3], "text"], ids=str)
def test_a_fill_that_the_key_cannot_hold_is_refused(fill):
    members = holding(x=[torch.ones(2, dtype=torch.uint8), None])
    with pytest.raises(SchemaError, match=r"key 'x' is torch\.uint8 .* cannot hold the fill"):
        joined("exact", *members, fill={"x": fill}).sample(2)


def test_a_fill_needs_a_dense_batch_and_keys():
    with pytest.raises(ValueError, match="dense=True"):
        ReplayBufferEnsemble(member(0), fill={"x": 1})
    with pytest.raises(TypeError, match="fill must be a dict"):
        ReplayBufferEnsemble(member(0), mix="exact", fill=1)


@pytest.mark.parametrize("mix", ["exact", "priority", "epoch"])
@pytest.mark.parametrize("nested", [False, True])
def test_padding_that_was_not_asked_for_warns_once_at_the_users_line(mix, nested):
    members = [member(at, 5, maker(mix), {key: (3,)}) for at, key in enumerate(["state", "pos"])]
    rb = joined(mix, *members, names=["offline", "online"])
    rb = joined("exact", rb) if nested else rb
    with pytest.warns(UserWarning, match="'online' lacks key 'state'.*'offline' lacks") as heard:
        rb.sample(100)
    assert [warning.filename for warning in heard] == [__file__]
    members[0].append_transform(lambda batch: batch)
    rb.sample(100)
    rb.evaluation_sample(100)


def test_only_the_keys_without_a_fill_warn():
    members = member(0, extra={"a": (), "b": ()}), member(1)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        joined("exact", *members, fill={"a": 0}).sample(2)
    assert [("'a'" in str(w.message), "'b'" in str(w.message)) for w in heard] == [(False, True)]
    joined("exact", *members, dense=True).sample(2)


def test_copies_and_smaller_ensembles_keep_the_contract():
    rb = joined("exact", *holding(x=[1, None, None]), fill={"x": 9}, dense="strict")
    for other in (copy.deepcopy(rb), rb[:2], rb.subset(lambda rows: rows["serial"] >= 0)):
        assert other.sample(6)["x"][-1] == 9


# Dtypes.

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float64, torch.complex64),
]


def test_every_pair_of_dtypes_promotes():
    members = holding(x=[torch.ones(2).to(dtype) for dtype in DTYPES])
    for pair in itertools.combinations(members, 2):
        assert joined("exact", *pair, dense="strict").sample(2)["x"].tolist() == [[1, 1]] * 2


@pytest.mark.parametrize(
    "values",
    [
        (torch.tensor(2**63, dtype=torch.uint64), torch.tensor(1)),
        (torch.tensor(2**24 + 1), torch.tensor(1.0)),
        (torch.tensor(70_000, dtype=torch.int32), torch.tensor(1.0, dtype=torch.float16)),
    ],
    ids=["uint64", "float32", "float16"],
)
def test_a_promotion_that_would_change_a_value_is_refused_by_name(values):
    with pytest.raises(SchemaError, match=r"key 'x' is torch\.\w+ and torch\.\w+ .* do not fit"):
        joined("exact", *holding(x=values)).sample(2)


# Views.


@every_mix
@pytest.mark.parametrize("nested", [False, True])
def test_an_ensembles_views_apply_to_every_member_and_only_within_it(mix, nested):
    first, second = (stepping(at, make=maker(mix)) for at in range(2))
    inner = joined(mix, second) if nested else second
    rb = joined(mix, first, inner, views=two_steps())
    for sample in (rb.sample(200), rb.evaluation_sample(200)):
        assert by_serial(sample, "discount") == {0: 0.25, 1: 0, 2: 0, 100: 0.25, 101: 0, 102: 0}
        assert "present" not in sample
    assert all("discount" not in each.sample(2) for each in (first, inner))
    assert "discount" not in rb.sample(2, include_info=False)


def test_they_apply_to_a_member_that_joins_later_and_to_smaller_ensembles():
    rb = joined("exact", stepping(0, [2]), views=two_steps())
    rb.add_member(stepping(1, [2]))
    assert by_serial(rb.sample(80), ("next", "reward")) == {0: 1.5, 1: 1, 100: 1.5, 101: 1}
    assert by_serial(rb[1:].sample(40), ("next", "reward")) == {100: 1.5, 101: 1}


def test_a_view_that_a_member_cannot_take_names_it():
    with pytest.raises(ValueError, match=r"takes one NStep.*member 1"):
        joined("exact", stepping(0), stepping(1, views=two_steps()), views=two_steps())
    rb = joined("exact", stepping(0), views=two_steps())
    with pytest.raises(ValueError, match="member 'late'"):
        rb.add_member(stepping(1, views=two_steps()), name="late")
    assert len(rb.sample(2)) == 2
    assert len(rb) == 1


def test_the_priorities_of_an_ensembles_sequences_go_to_their_anchors():
    members = [stepping(at, [3], prioritized, eps=0.0) for at in range(2)]
    rb = joined("exact", *members, sample_unit=tr.Sequence(2))
    sample = rb.sample(80)
    rb.update_priority(sample, 2.0 + sample["anchor_index"] + 10 * ids_of(sample))
    assert_priorities(members[0], [2, 3, 4])
    assert_priorities(members[1], [12, 13, 14])


def test_offline_to_online_takes_the_same_options():
    rb = tr.OfflineToOnlineReplayBuffer(
        stepping(0, [2]), online_capacity=8, views=two_steps(), dense="strict", fill={"new": -1}
    )
    rb.extend(transitions(1, [2]).set("new", torch.ones(2)))
    sample = rb.sample(80)
    assert by_serial(sample, ("next", "reward")) == {0: 1.5, 1: 1, 100: 1.5, 101: 1}
    assert by_serial(sample, "new") == {0: -1, 1: -1, 100: 1, 101: 1}
