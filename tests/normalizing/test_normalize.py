"""The view beside LeRobot's formulas, and its way back."""

import multiprocessing

import pytest
import torch
from tensordict import TensorDict

import tensorreplay as tr
from tests.normalizing.test_statistics import buffer_of


def by_formula(mode, values, rows):
    if mode == "mean_std":
        return (rows - values.mean(0)) / (values.std(0, correction=0) + 1e-8)
    low, high = values.quantile(torch.tensor([0.0, 1.0] if mode == "range" else [0.01, 0.99]), 0)
    return 2 * (rows - low) / torch.where(high == low, 1e-8, high - low) - 1


@pytest.mark.parametrize("mode", ["mean_std", "range", "quantiles"])
def test_windows_are_normalised_and_come_back(mode):
    values = torch.randn(100, 4) * torch.tensor([1, 30, 0, 1]) + 2
    plain = buffer_of(action=values, episode=[0] * 100)
    view = tr.Normalize({"action": mode}, tr.Statistics.of(plain), exempt={"action": [-1]})
    batch = plain.subset(slice(None), views=[tr.Windows({"action": range(3)}), view]).sample(16)
    rows = values[(batch["index"][:, None] + torch.arange(3)).clamp(max=99)]
    torch.testing.assert_close(batch["action"][..., :3], by_formula(mode, values, rows)[..., :3])
    assert torch.equal(batch["action"][..., 3], rows[..., 3])
    padded = torch.nn.functional.pad(batch["action"], (0, 28), value=5.0)
    torch.testing.assert_close(view.invert("action", padded), rows)
    assert view.invert("action", padded.to("meta", torch.bfloat16)).shape == rows.shape
    unseen = view.normalize("action", rows + 0.5)
    assert unseen[..., 2].abs().max() <= 1
    torch.testing.assert_close(view.invert("action", unseen), rows + 0.5)


def test_a_dataset_gives_its_own_statistics_which_are_saved(tmp_path):
    frames = torch.randint(256, (8, 3, 5, 5), dtype=torch.uint8)
    seen = TensorDict(top=frames, flag=torch.ones(8, dtype=torch.bool), batch_size=[8])
    view = tr.Normalize(["seen", "next.seen"])
    rb = buffer_of(views=[view], seen=seen, next=TensorDict(seen=seen, batch_size=[8]))
    rb.storage.about = {"stats": {"seen.top": {"mean": [[[0.5]]] * 3, "std": [[[0.25]]] * 3}}}
    assert rb.sample(2, keys=[("seen", "flag")])["seen", "flag"].dtype is torch.bool
    rb.sample(1)
    rb.dumps(tmp_path / "buffer")
    view.dumps(tmp_path / "view")
    for batch in (rb.sample(4), tr.load(tmp_path / "buffer").sample(4)):
        rows = frames[batch["index"]] / 255
        torch.testing.assert_close(batch["seen", "top"], (rows - 0.5) / 0.25)
        torch.testing.assert_close(batch["next", "seen", "top"], (rows - 0.5) / 0.25)
    back = tr.load(tmp_path / "view").invert(("seen", "top"), batch["seen", "top"])
    torch.testing.assert_close(back, rows)


def test_a_load_brings_back_running_statistics(tmp_path):
    stats = tr.Statistics().update({"x": torch.tensor([0.0, 2.0])})
    rb = buffer_of(views=[tr.Normalize(["x"], stats)], x=torch.tensor([3.0]))
    rb.dumps(tmp_path)
    stats.update({"x": torch.tensor([4.0, 6.0])})
    assert rb.sample(1)["x"].item() == 0
    rb.loads(tmp_path)
    assert rb.sample(1)["x"].item() == tr.load(tmp_path).sample(1)["x"].item() == 2


def feed(stats):
    for _ in range(50):
        stats.update({"x": torch.tensor([0.0, 2.0])})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_running_statistics_are_shared_with_their_buffer():
    stats = tr.Statistics()
    rb = buffer_of(views=[tr.Normalize(["x"], stats)], x=torch.tensor([3.0])).share()
    workers = [
        multiprocessing.get_context("fork").Process(target=feed, args=(stats,)) for _ in "ab"
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert rb.sample(1)["x"].item() == pytest.approx(2)
    assert stats["x"].rows == 200


@pytest.mark.parametrize(
    ("keys", "fields", "exempt", "message"),
    [
        (["y"], {"mean": [0, 0], "std": [1, 1]}, None, "finds no key 'y'"),
        (["x"], {"mean": [0] * 4, "std": [1] * 4}, None, r"statistics of \[4\] do not fit"),
        (["x"], {"mean": [0, 0], "std": [1, torch.nan]}, None, "mean and std of 'x'"),
        (["x"], {"mean": [0, 0], "std": [1, 1]}, {"x": [2]}, "no place 2"),
        (["x"], {"mean": [0, 0], "std": [1, 1]}, {"x": [False, True]}, "not a mask"),
        ({"x": "range"}, {"mean": [0, 0], "std": [1, 1]}, None, "min and max of 'x'"),
        ({"x": "quantiles"}, {"mean": [0, 0], "std": [1, 1]}, None, "lack the quantile 0.01"),
        ({"x": "minmax"}, {"mean": [0, 0]}, None, "must be one of"),
    ],
)
def test_refusals(keys, fields, exempt, message):
    with pytest.raises(
        (KeyError, ValueError, IndexError, TypeError, tr.SchemaError), match=message
    ):
        buffer_of(
            views=[tr.Normalize(keys, {"x": fields}, exempt=exempt)], x=torch.ones(4, 2)
        ).sample(4)


def test_a_view_that_would_undo_it_is_refused():
    with pytest.raises(ValueError, match="list Normalize after Windows"):
        buffer_of(views=[tr.Normalize(["x"]), tr.Windows({"x": [0]})], x=torch.ones(4))


def test_a_deviation_of_zero_for_values_that_vary_is_pointed_out():
    view = tr.Normalize(["x"], {"x": {"mean": [0.5], "std": [0], "min": [0], "max": [1]}})
    with pytest.warns(UserWarning, match="deviation of 0 where it varies"):
        assert view.normalize("x", torch.ones(1)) == 0.5
