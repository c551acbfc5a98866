"""One checkpoint per rank, and resuming with other sizes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorreplay.checkpoint import CheckpointError
from tensorreplay.checkpoint.encoding import Encoder
from tensorreplay.checkpoint.errors import blaming, require
from tensorreplay.checkpoint.image import Image
from tensorreplay.checkpoint.loading import trusting
from tensorreplay.checkpoint.reading import MANIFEST, PathLike, opened
from tensorreplay.checkpoint.restore import restore
from tensorreplay.rollouts.slots import CAP, COMMITS, STRANDED, Slots
from tensorreplay.rollouts.states import leaves_of

_COPIED_AT_ONCE = 256


class Resuming(Slots):
    """Part of `RolloutStateBuffer`."""

    def _bind(self) -> None:
        super()._bind()
        placement = self._arena.counters("placement", 2)
        placement[0], placement[1] = self.rank, self.world_size

    def _recipe(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = ("storage", "seed_fn", "dtype", "pin_memory")
        arguments = {name: getattr(self, f"_{name}") for name in names}
        arguments |= {"max_lead": self._curriculum, "refresh_every": self.refresh_every}
        return (), {**arguments, "seed": 0, "rank": self.rank, "world_size": self.world_size}

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._storage._lock:
            self._settle()
            yield

    def _check_loaded(self) -> None:
        require(
            self._ledger.size == len(self) and self._counts[CAP] > 0,
            "its pool has another size: make the pool that you want, and call its loads",
        )

    def _folder(self, path: PathLike) -> Path:
        return Path(path) if self.world_size == 1 else Path(path, f"rank{self.rank}")

    def dumps(self, path: PathLike, **options: Any) -> Any:
        """Save atomically in `path`, or with several ranks in `path/rank<r>`. No rank waits."""
        return super().dumps(self._folder(path), **options)

    def loads(
        self, path: PathLike, *, types: Iterable[type] = (), allow_pickle: bool = False
    ) -> None:
        """Resume from `dumps`, outstanding plans included.

        A pool of another size keeps the first slots, or tops them up. With another number of
        ranks, it keeps only its epoch and counts, and reseeds with a warning.
        """
        # A folder may have been used with one rank and with several. The later run counts.
        runs = []
        for folder in (Path(path), Path(path, "rank0")):
            if (folder / MANIFEST).exists():
                with opened(folder, verify=False) as image:
                    world_size = _values(image, "placement")[1]
                    commits = _values(image, "counts")[COMMITS]
                    runs.append((commits, world_size == self.world_size, folder))
        _, same_world, folder = max(runs, default=(0, True, Path(path)))
        with opened(self._folder(path) if same_world else folder) as image:
            self._resume(image, types, allow_pickle)

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Like `loads`, from this rank's `state_dict`."""
        self._resume(Image.from_state_dict(state_dict), types, allow_pickle)

    def _resume(self, image: Image, types: Iterable[type], allow_pickle: bool) -> None:
        trust, (rank, world_size) = trusting(types, allow_pickle, True), _values(image, "placement")
        if world_size == self.world_size and rank != self.rank:
            raise CheckpointError(f"{image.origin} is rank {rank}'s, and this is rank {self.rank}")
        with blaming(image.origin):
            record = image.parts[-1]
            size = image.parts[record["parts"]["storage"]]["max_size"]
            dtype = Encoder()(self._dtype)
            same_dtype = record.get("kwargs", {}).get("dtype", dtype) == dtype
        if (size, world_size, same_dtype) == (len(self), self.world_size, True):
            return restore(self, image, trust)
        saved = self._blank(size)
        restore(saved, image, trust._replace(on_cpu=True))
        with self._paused():
            if world_size == self.world_size:
                self._take_slots(saved, min(len(saved.storage), len(self)))
            else:
                warnings.warn(
                    f"The checkpoint is from {world_size} rank(s) and this run has "
                    f"{self.world_size}, so every slot is reseeded.",
                    stacklevel=3,
                )
                self._storage._empty()
                self._ledger.release(range(len(self)))
            self._counts[:] = saved._counts
            self._counts[STRANDED] = 1

    def _blank(self, size: int) -> Resuming:
        """Return a plain pool, to read a checkpoint into that does not fit this one."""
        raise NotImplementedError

    def _take_slots(self, saved: Resuming, count: int) -> None:
        pieces = []
        for slots in torch.arange(count).split(_COPIED_AT_ONCE) if count else ():
            states = saved._states.read(slots)
            pieces.append((slots.numpy(), self._states.checked(states, len(slots), "saved state")))
        self._ledger.check_strides(saved._ledger)
        self._storage._empty()
        if count:
            self._states.adopt_form(leaves_of(states))
        for numbers, leaves in pieces:
            self._states.write(numbers, leaves)
        lost = self._ledger.take_over(saved._ledger, count)
        self._dice.take_over(saved._dice)
        if lost:
            warnings.warn(
                f"{lost} outstanding plan(s) held slots past the first {count}, and are cancelled.",
                stacklevel=4,
            )


def _values(image: Image, name: str) -> list[int]:
    with blaming(image.origin):
        record = image.parts[-1]
        require("ledger" in record["parts"], "it is not of a RolloutStateBuffer")
        values = [int(value) for value in record["arrays"][name]["values"]]
        require(len(values) == {"placement": 2, "counts": 7}[name], f"{name} is damaged")
        return values
