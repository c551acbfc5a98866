"""Small programs in the styles of TorchRL's users give the same results with either library."""

import collections
import copy
import importlib
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, tensorclass
from tensordict.nn import TensorDictModule
from torch.utils.data import DataLoader
from torchrl.envs import transforms as T

from tests.helpers import buffer, numbered, prioritized, row, rows

PROGRAMS = {}
Step = collections.namedtuple("Step", "state reward")


@tensorclass
class Sample:
    images: torch.Tensor
    label: torch.Tensor


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def plain(value):
    if is_tensor_collection(value):
        value = value if isinstance(value, TensorDictBase) else value.to_tensordict()
        return tuple(value.shape), plain(dict(value.exclude("index_generation").items()))
    if isinstance(value, torch.Tensor):
        return value.dtype, value.double().round(decimals=4).tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key != "index_generation"}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return round(value, 4) if isinstance(value, float) else value


def in_order(lib):
    return lib.SamplerWithoutReplacement(shuffle=False)


def below(lib, path):
    return importlib.import_module(f"{lib.__name__}.replay_buffers.{path}")


@program
def python_objects_in_a_list(lib):
    rb = lib.ReplayBuffer(storage=lib.ListStorage(3), collate_fn=lambda x: x, sampler=in_order(lib))
    yield rb.add("a string"), rb.add({"a": None}), rb.extend([1.5, (2, 3)])
    yield len(rb), rb[0], rb[1:], rb.sample(2), list(rb.storage), rb._storage._storage


@program
def gym_style_tuples(lib):
    rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(5), sampler=in_order(lib), batch_size=2)
    for number in range(3):
        rb.add((torch.full((2,), float(number)), torch.tensor(number), torch.tensor(number == 2)))
    state, action, done = rb.sample()
    yield state, action, done, rb[1]


@program
def named_tuples_with_a_collate_fn(lib):
    rb = lib.ReplayBuffer(
        storage=lib.ListStorage(5),
        sampler=in_order(lib),
        collate_fn=lambda steps: Step(*map(torch.stack, zip(*steps, strict=True))),
    )
    rb.extend([Step(torch.ones(2) * number, torch.tensor(0.5)) for number in range(3)])
    yield rb.sample(3).state


@program
def the_default_buffer(lib):
    rb = lib.ReplayBuffer(sampler=in_order(lib))
    yield rb.extend(torch.arange(5)), rb.sample(3), rb[4]
    rb = lib.TensorDictReplayBuffer(sampler=in_order(lib))
    yield rb.extend(rows(0, 3)), rb.sample(2), rb._storage.max_size


@program
def numpy_and_python_leaves(lib):
    rb = buffer(lib=lib, sampler=in_order(lib))
    for number in range(2):
        rb.add(TensorDict({"obs": np.ones(2, np.float32), "r": 0.5, "a": number, "d": False}, []))
    yield rb.sample(2), rb[np.array([1, 0])]


@program
def a_dataset_of_tensorclasses(lib):
    data = Sample(images=torch.ones(6, 2, 2).byte(), label=torch.arange(6), batch_size=[6])
    rb = lib.ReplayBuffer(
        storage=lib.TensorStorage(data), sampler=in_order(lib), batch_size=4, prefetch=2
    )
    rb.append_transform(lambda batch: Sample(batch.images / 2, batch.label, batch_size=batch.shape))
    yield [[(type(batch).__name__, batch) for batch in rb] for _ in range(2)]


@program
def ppo_epochs(lib):
    rb = below(lib, "replay_buffers").ReplayBuffer(
        storage=below(lib, "storages.tensor").LazyTensorStorage(max_size=6, device="cpu"),
        sampler=below(lib, "samplers").SamplerWithoutReplacement(),
    )
    for _ in range(2):
        rb.extend(numbered(torch.arange(6).reshape(2, 3)).reshape(-1).cpu())
        yield sorted(torch.cat([rb.sample(2)["serial"] for _ in range(3)]).tolist())


@program
def an_off_policy_loop_on_disk(lib):
    rb = buffer(4, lib=lib, kind="LazyMemmapStorage", batch_size=3, prefetch=3, pin_memory=False)
    rb.append_transform(lambda batch: batch.to("cpu", non_blocking=True))
    rb.extend(rows(5, 6))
    yield rb.sample().clone(), rb.sample(), rb.write_count, str(rb.storage.device)


@program
def whole_trajectories_as_rows(lib):
    rb = prioritized(4, lib=lib, batch_size=2, reduction="mean")
    rb.extend(numbered(torch.arange(3)[None]))
    sample = rb.sample()
    yield sample
    rb.update_tensordict_priority(sample.set("td_error", torch.tensor([[1.0, 2.0, 6.0]] * 2)))
    yield rb._sampler._sum_tree[0]


@program
def logging_priorities(lib):
    rb = lib.PrioritizedReplayBuffer(alpha=0.5, beta=0.4, storage=lib.LazyTensorStorage(8))
    yield rb._sampler._max_priority
    rb.update_priority(rb.extend(torch.arange(3)), torch.tensor([4.0, 9.0, 0.25]))
    sampler, tree = rb._sampler, rb._sampler._sum_tree
    yield tree.query(0, len(rb)), sampler._min_tree.query(0, len(rb)), tree[torch.arange(4)]
    yield tree.scan_lower_bound(np.array([0.5, 2.5, 5.25], np.float32)).tolist()
    yield float(sampler._max_priority[0]), float(sampler.default_priority), sampler._max_capacity
    sampler._beta = 1.0
    yield rb.sample(500, return_info=True)[1]["priority_weight"].unique(), sampler.beta


@program
def annealing(lib):
    rb, scheduler = prioritized(fill=2, lib=lib, alpha=0.5, beta=0.4), below(lib, "scheduler")
    schedule = scheduler.SchedulerList(
        [
            scheduler.LinearScheduler(rb.sampler, "beta", 1.0, 3),
            scheduler.StepScheduler(rb.sampler, "alpha", 0.5, 2, min_value=0.2),
        ]
    )
    for _ in range(5):
        schedule.step()
        yield float(rb.sampler.alpha), float(rb.sampler._beta)


@program
def reaching_into_the_storage(lib):
    rb = buffer(4, fill=3, lib=lib)
    storage = rb._storage
    yield storage._storage["obs"][: len(rb)], storage._storage.shape, storage._len, storage.shape
    yield rb._writer._cursor, storage._last_cursor_index, storage._is_full, storage.initialized
    yield storage._last_cursor[-1]
    storage._storage["obs"][0] += 1
    storage[:]["next", "obs"].mul_(2)
    yield (
        rb[:],
        storage["serial"],
        storage.get(("next", "obs")),
        storage[1:]["serial"],
        2 in storage,
    )
    yield rb._batch_size, rb._prefetch_cap, rb._initialized, len(rb._transform), storage.ndim


@program
def restoring_by_hand(lib):
    old, rb = buffer(4, fill=3, lib=lib), buffer(4, fill=1, lib=lib)
    rb._storage._storage.update_(old._storage._storage)
    rb._storage._len, rb._writer._cursor = len(old), old._writer._cursor
    yield rb.add(row(7)), rb["serial"]
    rb._storage._len = rb._writer._cursor = 2
    yield rb.add(row(8)), rb["serial"], set(rb.sample(60)["serial"].tolist())


@program
def assigning_private_parts(lib):
    rb = buffer(lib=lib)
    rb.extend(rows(0, 4, episode=torch.zeros(4)))
    rb._sampler, rb._batch_size = lib.SliceSampler(slice_len=4, traj_key="episode"), 4
    yield rb.sample()
    rb._transform = T.Compose(T.ExcludeTransform("obs"))
    rb._collate_fn = lambda batch: batch.exclude("next")
    rb._sampler = in_order(lib)
    yield rb.sample()


@program
def editing_transforms(lib):
    double = TensorDictModule(lambda x: 2 * x, ["obs"], ["twice"])
    rb = buffer(fill=2, lib=lib, transform=T.Compose(T.ExcludeTransform("next")))
    rb.append_transform(double).insert_transform(0, T.DoubleToFloat([("next", "obs")]))
    yield rb[:], len(rb.transform), type(rb.transform[1]).__name__
    yield rb.transform.train()[2].training, rb.transform.eval()[2].training
    rb.transform.pop(1)
    yield rb[:]
    rb.transform[0] = T.RenameTransform(["serial"], ["number"])
    del rb.transform[-1]
    yield rb[:]


@program
def the_old_flag_for_metadata(lib):
    rb = prioritized(fill=1, lib=lib)
    yield rb.sample(2, include_info=True), rb.sample(2, include_info=False)
    yield rb.sample(2, True, False)


@program
def a_sampler_used_directly(lib):
    storage, sampler = lib.LazyTensorStorage(8), lib.PrioritizedSampler(8, 1.0, 1.0)
    storage.set(range(3), rows(0, 3))
    sampler.mark_update(torch.arange(3), storage=storage)
    sampler.update_priority(torch.arange(3), torch.tensor([0.0, 0.0, 2.0]), storage=storage)
    index = sampler.sample(storage, 2)[0]
    yield storage.get(index), len(storage), in_order(lib).sample(storage, 2)[0]


@program
def a_recency_sampler(lib):
    class Recent(below(lib, "samplers.base").Sampler):
        def sample(self, storage, batch_size):
            return torch.arange(len(storage))[-batch_size:], {"age": torch.arange(batch_size)}

        _empty = dumps = loads = state_dict = load_state_dict = lambda self, *args: None

    yield buffer(fill=4, lib=lib, sampler=Recent()).sample(2)


@program
def a_prioritized_subclass_on_the_trees(lib):
    class Stratified(lib.PrioritizedSampler):
        def sample(self, storage, batch_size):
            total = self._sum_tree.query(0, len(storage))
            masses = (torch.arange(batch_size) + 0.5) * total / batch_size
            index = torch.as_tensor(self._sum_tree.scan_lower_bound(masses))
            least = self._min_tree.query(0, len(storage))
            return index, {"priority_weight": (self._sum_tree[index] / least) ** -self._beta}

    rb = buffer(lib=lib, sampler=Stratified(8, 1.0, 0.5))
    rb.extend(rows(0, 3, td_error=torch.tensor([1.0, 4.0, 3.0])))
    yield rb.sample(4)


@program
def a_buffer_subclass_with_its_own_draw(lib):
    class Newest(lib.TensorDictReplayBuffer):
        def __init__(self, size):
            super().__init__(storage=lib.LazyTensorStorage(size), batch_size=2)
            self.added = 0

        def add(self, data):
            self.added += 1
            return super().add(data)

        def _sample(self, batch_size):
            with self._replay_lock:
                index = torch.arange(len(self) - batch_size, len(self))
                data = self._collate_fn(self._storage.get(index))
            return data, {"index": index, "rank": index * 2}

    rb = Newest(4)
    yield [rb.add(row(number)) for number in range(3)], rb.sample(), rb.added


@program
def a_storage_subclass(lib):
    class Halved(lib.LazyTensorStorage):
        def set(self, cursor, data, **options):
            super().set(cursor, data.clone().set("obs", data["obs"].half()), **options)

        def get(self, index):
            data = super().get(index)
            return data.copy().set("obs", data["obs"].float())

    rb = lib.TensorDictReplayBuffer(storage=Halved(3), sampler=in_order(lib))
    yield rb.extend(rows(0, 2)), rb.extend(rows(2, 4)), rb.sample(3)
    yield rb.storage._storage["obs"].dtype


@program
def saving_in_every_way(lib):
    rb = prioritized(4, fill=3, lib=lib, batch_size=2)
    fresh = prioritized(4, lib=lib, batch_size=2)
    fresh.load_state_dict(copy.deepcopy(rb.state_dict()))
    for other in (fresh, copy.deepcopy(rb), pickle.loads(pickle.dumps(rb))):
        yield other.add(row(9)), other["serial"], other.sample().shape


@program
def parts_made_late(lib):
    rb = lib.TensorDictReplayBuffer(
        storage=lambda: lib.LazyTensorStorage(4),
        sampler=lambda: in_order(lib),
        transform_factory=lambda: T.ExcludeTransform("next"),
        service_backend=None,
    )
    yield rb.initialized, rb.extend(rows(0, 2)), rb.sample(2), rb.initialized


@program
def a_language_model_queue(lib):
    rb = lib.ReplayBuffer(storage=lib.LazyStackStorage(4), sampler=in_order(lib), batch_size=2)
    rb.extend([TensorDict(text=text, tokens=torch.arange(len(text))) for text in ("ab", "cde")])
    batch = rb.sample()
    yield batch["text"], batch.get("tokens", as_list=True), type(batch).__name__
    rb.empty(empty_write_count=False)
    yield len(rb), rb.write_count, bool(rb)


@program
def several_environments(lib):
    rb = lib.TensorDictReplayBuffer(
        storage=lib.LazyTensorStorage(12, ndim=2), sampler=lib.SliceSampler(num_slices=1)
    )
    data = numbered(torch.arange(4)[None], episode=torch.zeros(1, 4)).refine_names(None, "time")
    yield rb.extend(data), len(rb), rb.storage.shape, rb.sample(4), rb[:].shape, rb[:, -1]["serial"]


@program
def the_best_episodes(lib):
    rb = buffer(2, lib=lib, writer=lib.TensorDictMaxValueWriter(rank_key="serial"))
    yield [rb.add(row(number)) for number in (3, 1, 0, 5)], rb["serial"]


@program
def a_data_loader(lib):
    rb = buffer(fill=4, lib=lib, sampler=in_order(lib), batch_size=2)
    yield list(DataLoader(rb.as_dataset(), batch_size=None, collate_fn=lib.tensordict_collate))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_both_libraries_agree(name):
    def run(library):
        return [plain(seen) for seen in PROGRAMS[name](importlib.import_module(library))]

    expected = run("torchrl.data")
    assert run("tensorreplay") == expected
