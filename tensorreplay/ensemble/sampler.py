"""The sampler that decides which members fill a batch."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict

from tensorreplay.arena import Part, RandomStream
from tensorreplay.arena.locks import Held
from tensorreplay.buffers.options import Int
from tensorreplay.buffers.watching import RECENT
from tensorreplay.checks import positive_int
from tensorreplay.ensemble import mixes
from tensorreplay.ensemble.options import Schedule, Shares
from tensorreplay.ensemble.parts import StorageEnsemble, members_of, select
from tensorreplay.ensemble.weights import EQUAL, Label, Sources, Weights
from tensorreplay.samplers import Sampler
from tensorreplay.samplers.base import DrawTraits, Mass
from tensorreplay.storages import Storage
from tensorreplay.storages.labels import WEIGHT


def _of_members(name: str) -> property:
    def having(self: SamplerEnsemble) -> list[Sampler]:
        found = [sampler for sampler in self.member_samplers if hasattr(sampler, name)]
        if not found:
            raise AttributeError(f"no member of the ensemble has {name!r}")
        return found

    def read(self: SamplerEnsemble) -> float:
        return getattr(having(self)[0], name)

    def write(self: SamplerEnsemble, value: float) -> None:
        for sampler in having(self):
            setattr(sampler, name, value)

    doc = f"The first prioritized member's `{name}`. Setting it sets that of all."
    return property(read, write, doc=doc)


class SamplerEnsemble(Sampler):
    """The samplers of an ensemble's members, and how it mixes them.

    `ReplayBufferEnsemble` explains the arguments.

    >>> SamplerEnsemble(RandomSampler(), RandomSampler(), p=[1, 3]).p
    tensor([0.2500, 0.7500])
    """

    alpha, beta = _of_members("alpha"), _of_members("beta")
    _caches = ("_sources", "recent")
    _sources: Sources | None = None
    _renamed: ClassVar[dict[str, str]] = {
        "_weights": "member_weights",
        "_mix": "mixer",
        "_labels": "member_labels",
    }

    def __init__(
        self,
        *samplers: Sampler,
        p: Shares | None = None,
        sample_from_all: bool = False,
        num_buffer_sampled: Int | None = None,
        mix: str = "parts",
        temperature: float = 1.0,
        schedule: Schedule | None = None,
        on_short: str = "raise",
        min_rows: Int = 1,
        comparable_weights: bool | str | None = None,
        names: Sequence[str | None] | None = None,
    ) -> None:
        self._samplers: tuple[Sampler, ...] = members_of(Sampler, samplers)
        if mix not in mixes.MIXES:
            raise ValueError(f"mix must be one of {list(mixes.MIXES)}, got {mix!r}")
        if on_short not in ("raise", "skip"):
            raise ValueError(f"on_short must be 'raise' or 'skip', got {on_short!r}")
        if mix != "parts" and (sample_from_all or num_buffer_sampled is not None):
            raise ValueError(f"mix={mix!r} takes no sample_from_all or num_buffer_sampled")
        if comparable_weights not in (None, False, True, "union"):
            raise ValueError(
                f"comparable_weights must be True, False or 'union', got {comparable_weights!r}"
            )
        if mix == "priority" and comparable_weights is False:
            raise ValueError("with mix='priority', weights are always comparable")
        if p is not None and schedule is not None:
            raise ValueError("give p or a schedule, not both")
        self.mix, self.sample_from_all, self.on_short = mix, sample_from_all, on_short
        self.min_rows = positive_int("min_rows", min_rows)
        self.comparable_weights = (
            mix in ("exact", "priority") if comparable_weights is None else comparable_weights
        )
        self.num_buffer_sampled = num_buffer_sampled
        self.member_labels: list[Label] = checked_labels(names, len(samplers))
        self.member_weights, self.mixer = Weights(len(samplers)), mixes.MIXES[mix](len(samplers))
        self.mixer.admit(self._samplers, self.member_labels)
        self.p, self.temperature = p, temperature
        if schedule is not None:
            self.set_schedule(schedule)
        self.note_settings()

    def note_settings(self) -> None:
        """Take the weights as they are now for those that the program gave."""
        p = self.member_weights.described(self.member_labels)
        self._given_settings = {"p": p, "temperature": self.temperature}

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "p":
            self.member_weights.follow_description(value, self.member_labels)
        else:
            self.temperature = value

    def take_weights(self, other: SamplerEnsemble, places: Sequence[int]) -> None:
        """Begin with the weights that another has for its members at `places`."""
        self.member_weights.take(other.member_weights, places)
        if self.member_labels == other.member_labels:
            self._given_settings = other._given_settings
        else:
            self.note_settings()

    def for_evaluation(self, stream: RandomStream, p: Any = None) -> SamplerEnsemble:
        """An epoch becomes shares by size. With `p`, the members have those weights."""
        settings = self.arguments()
        if self.mix == "epoch" or (p is not None and self.mix == "priority"):
            settings["mix"], p = "exact", "size" if p is None else p
        if p is not None and self.sample_from_all:
            settings["sample_from_all"] = False
        twin = SamplerEnsemble(
            *(each.for_evaluation(stream) for each in self._samplers), **settings
        )
        twin.random_stream, twin.member_labels = stream, self.member_labels
        if twin.mix == self.mix and p is None:
            twin.mixer = type(self.mixer)(len(self))
        twin.mixer.rounds_by = stream
        if p is None:
            twin.member_weights.take(self.member_weights, range(len(self)))
        else:
            twin.p = p
        return twin

    def _parts(self) -> dict[str, Part]:
        members = {str(number): sampler for number, sampler in enumerate(self._samplers)}
        return {**super()._parts(), "weights": self.member_weights, "mix": self.mixer, **members}

    def use_storage(self, storage: Storage) -> None:
        self._source = storage

    @property
    def member_samplers(self) -> tuple[Sampler, ...]:
        """The members' samplers, in order."""
        return self._samplers

    @functools.cached_property
    def recent(self) -> collections.deque[tuple[list[int], list[int]]]:
        """The members' ids and numbers of rows in each of this process's latest batches."""
        return collections.deque(maxlen=RECENT)

    @property
    def draw_traits(self) -> DrawTraits:
        return DrawTraits(epochs=self.mix == "epoch", shuffles=self.mix == "epoch")

    @property
    def requires_shared_state(self) -> bool:  # type: ignore[override]
        """Whether a draw changes what later ones give: in a member, in the mix or in a schedule."""
        own = self.mix != "parts" or self.member_weights.scheduled
        return own or any(sampler.requires_shared_state for sampler in self._samplers)

    @property
    def draws_by_priority(self) -> bool:
        return self.mix == "priority"

    def priority_mass(self, storage: Storage, length: int | None = None) -> Mass | None:
        if not self.draws_by_priority:
            return None
        masses = [mass for mass in self.sources_over(storage).masses() if mass.total]
        if not masses:
            return Mass()
        totals, leasts, rows, betas, _ = zip(*masses, strict=True)
        lightest = min(mass.lightest or mass.least for mass in masses)
        return Mass(sum(totals), min(leasts), sum(rows), betas[0], lightest)

    def _saved_state(self) -> dict[str, Any]:
        return {"names": self.arguments()["names"]}

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that are not state."""
        return {
            "sample_from_all": self.sample_from_all,
            "num_buffer_sampled": self._part_count,
            "mix": self.mix,
            "on_short": self.on_short,
            "min_rows": self.min_rows,
            "comparable_weights": self.comparable_weights,
            "names": [label if isinstance(label, str) else None for label in self.member_labels],
        }

    def reseat(self, samplers: Sequence[Sampler], labels: Sequence[Label]) -> None:
        """Be made of these samplers from now on."""
        self._samplers, self.member_labels, self._sources = tuple(samplers), list(labels), None
        self._arguments = (self._samplers, self.arguments())

    @property
    def num_buffer_sampled(self) -> int:
        """How many parts a stacked batch has: by default, as many as there are members."""
        return self._part_count or len(self._samplers)

    @num_buffer_sampled.setter
    def num_buffer_sampled(self, value: Int | None) -> None:
        if self.sample_from_all and value not in (None, len(self)):
            raise ValueError(
                f"sample_from_all takes all {len(self)} members, but num_buffer_sampled is {value}"
            )
        follows = value is None or self.sample_from_all
        self._part_count = None if follows else positive_int("num_buffer_sampled", value)

    @property
    def p(self) -> Any:
        """Each member's share now, or None for equal ones, or the name of the rule they follow."""
        with self._locked():
            weights = self.member_weights
            if weights.kind == EQUAL or weights.rule:
                return weights.rule
            return torch.tensor(weights.shares(), dtype=torch.float32)

    @p.setter
    def p(self, value: Shares | None) -> None:
        if value is not None:
            self.refuse_weights("p")
        with self._locked():
            self.member_weights.set(value, self.member_labels)

    @property
    def temperature(self) -> float:
        """Shares go by weight ** (1 / temperature), so a higher one evens them out."""
        return self.member_weights.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if value != 1:
            self.refuse_weights("temperature")
        with self._locked():
            self.member_weights.temperature = value

    def set_schedule(self, schedule: Schedule) -> None:
        """Follow (step, weights) pairs, in a line from each to the next. A step is one batch."""
        self.refuse_weights("schedule")
        with self._locked():
            self.member_weights.schedule(schedule, self.member_labels)

    @property
    def schedule_step(self) -> int:
        """The batches drawn since the schedule began. Set it to move along the schedule."""
        return self.member_weights.step

    @schedule_step.setter
    def schedule_step(self, value: int) -> None:
        if operator.index(value) < 0:
            raise ValueError(f"schedule_step must not be negative, got {value}")
        with self._locked():
            self.member_weights.step = int(value)

    def refuse_weights(self, name: str) -> None:
        """Refuse the argument `name` if the mix takes no weights."""
        if self.sample_from_all:
            raise RuntimeError(f"{name} cannot be given along with sample_from_all=True")
        if not self.mixer.weighted:
            raise ValueError(
                f"mix={self.mix!r} sets the members' shares itself, and takes no {name}"
            )

    @property
    def ran_out(self) -> bool:
        return self.mixer.ran_out

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self.mixer.ran_out = value

    def _empty(self) -> None:
        self.mixer.restart()
        for sampler in self._samplers:
            sampler._empty()

    def sources_over(self, storage: Storage) -> Sources:
        """Return the members' samplers paired with the storages in `storage`."""
        sources = self._sources
        if sources is None or sources.storages is not storage.member_storages:
            if not isinstance(storage, StorageEnsemble):
                raise TypeError(f"expected a StorageEnsemble, got {type(storage).__name__}")
            sources = self._sources = Sources(self, storage)
        return sources

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, Any]:
        """Return TensorDicts of the drawn `index` and `buffer_ids`, and of the samplers' info."""
        sources = self.sources_over(storage)
        with storage.mutex, Held(sources.storages):
            plan = self.mixer.plan(sources, batch_size, nested=False)
            sources.require(plan.places, plan.counts)
            drawn = [
                (sources.storages[place].grid.index_of(plan.picks[part]), {})
                if plan.picks
                else self._samplers[place].sample(sources.storages[place], count)
                for part, (place, count) in enumerate(zip(plan.places, plan.counts, strict=True))
            ]
            self.mixer.commit(sources, plan)
        rows = [torch.stack(index, -1) if isinstance(index, tuple) else index for index, _ in drawn]
        infos, ids = [TensorDict(info) for _, info in drawn], torch.tensor(plan.places)
        for info, scale in zip(infos, plan.scales or (), strict=False):
            if WEIGHT in info:
                info[WEIGHT] = info[WEIGHT] * scale
        if self.mix == "parts":
            index = TensorDict(index=torch.stack(rows), buffer_ids=ids, batch_size=[len(rows)])
            return index, TensorDict.maybe_dense_stack(infos)
        ids = ids.repeat_interleave(torch.tensor(list(map(len, rows))))
        shared = [key for key in infos[0].keys(True, True) if all(key in info for info in infos)]
        joined = {key: torch.cat([info[key] for info in infos]) for key in shared}
        index = TensorDict(index=torch.cat(rows), buffer_ids=ids, batch_size=ids.shape)
        return index, TensorDict(joined, batch_size=ids.shape)

    def can_sample(self, storage: Storage, batch_size: int) -> bool:
        sources = self.sources_over(storage)
        return self.mixer.can_fill(sources, batch_size, nested=False)

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        return int(np.sum(self.sources_over(storage).sampleable(batch_size)))

    def __len__(self) -> int:
        return len(self._samplers)

    def __getitem__(self, index: Any) -> Any:
        chosen = select(index, len(self))
        if isinstance(chosen, int):
            return self._samplers[chosen]
        if chosen is None:
            return self
        subset = SamplerEnsemble(*(self._samplers[i] for i in chosen), **self.arguments_for(chosen))
        subset.take_weights(self, chosen)
        return subset

    def arguments_for(self, chosen: list[int]) -> dict[str, Any]:
        """Return the settings for an ensemble of the `chosen` members."""
        settings = self.arguments()
        names = [settings["names"][place] for place in chosen]
        settings["names"] = names if len(set(chosen)) == len(chosen) else None
        if self.mix == "parts" and not self.sample_from_all:
            settings["num_buffer_sampled"] = self.num_buffer_sampled
        return settings

    def __repr__(self) -> str:
        shown = [f"{len(self)} members", f"mix={self.mix!r}"]
        if self.mixer.weighted:
            shown.append("sample_from_all=True" if self.sample_from_all else f"p={self.p!r}")
        if self.mix == "parts":
            shown.append(f"num_buffer_sampled={self.num_buffer_sampled}")
        return f"{type(self).__name__}({', '.join(shown)})"


def checked_labels(names: Sequence[str | None] | None, count: int) -> list[Label]:
    """Return each member's name, or its number if it has none."""
    if names is None:
        return list(range(count))
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"expected {count} names, one for each member, got {names!r}")
    seen = set()
    for name in names:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, got {name!r}")
        if name is not None and name in seen:
            raise ValueError(f"two members are named {name!r}")
        seen.add(name)
    return [number if name is None else name for number, name in enumerate(names)]
