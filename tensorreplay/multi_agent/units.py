"""Cut steps into rows of a fixed length: sequences, episodes or fragments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from tensorreplay.arena.devices import held_as
from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, as_path, show_key
from tensorreplay.schema.flatten import flatten
from tensorreplay.schema.private_api import make_tensordict
from tensorreplay.storages.labels import NEXT, RESERVED
from tensorreplay.views.units import LEARNED, VALID

MASK = "mask"
LENGTH = "sequence_length"
UNITS = ("timesteps", "sequences", "episodes", "fragments")

Leaves = dict[Path, torch.Tensor]
"""Some steps or rows, along the first dimension of each leaf."""


class Unit(NamedTuple):
    """What one row of a `PolicyReplayBuffer` is."""

    kind: str
    length: int
    burn_in: int
    state_keys: tuple[Path, ...]
    zero_state: bool

    @classmethod
    def checked(
        cls, kind: str, length: Any, burn_in: Any, state_keys: Any, zero_state: bool
    ) -> Unit:
        """Return the unit that these arguments describe, or say why they describe none."""
        if kind not in UNITS:
            raise ValueError(f"unit must be one of {list(UNITS)}, got {kind!r}")
        if kind == "timesteps" and (length is not None or state_keys):
            raise ValueError("length and state_keys need a unit other than 'timesteps'")
        if kind != "timesteps" and length is None:
            raise ValueError(f"unit={kind!r} needs a length, to which its rows are padded")
        length = 1 if length is None else positive_int("length", length)
        if burn_in != 0:
            if kind != "sequences":
                raise ValueError("burn_in needs unit='sequences'")
            if positive_int("burn_in", burn_in) >= length:
                raise ValueError(f"burn_in ({burn_in}) must be below length ({length})")
        if zero_state and not state_keys:
            raise ValueError("zero_state needs state_keys")
        keys = [state_keys] if isinstance(state_keys, str) else state_keys
        return cls(kind, length, int(burn_in), tuple(map(as_path, keys)), bool(zero_state))

    @property
    def code(self) -> tuple[int, int, int]:
        """What shapes the rows, as a checkpoint records it. Timesteps are all zeros."""
        return UNITS.index(self.kind), self.length - 1, self.burn_in

    def is_due(self, unlearned: int, closed: bool) -> bool:
        """Tell whether that many steps make a row. `closed` says that no more will follow."""
        if self.kind == "sequences":
            return unlearned >= (1 if closed else self.length - self.burn_in)
        if unlearned > self.length:
            raise ValueError(
                f"{unlearned} steps do not fit in {self.kind} of length={self.length}. Raise the "
                "length, or use unit='sequences'. flush(drop=True) discards unfinished episodes."
            )
        return closed and unlearned > 0

    def cut(self, steps: Leaves, context: int, closed: bool) -> tuple[TensorDict, int]:
        """Return the rows of one episode's `steps`, and the first step that is in none of them.

        The first `context` steps have been learned before, and only serve as burn-in.
        """
        count, stride = step_count(steps), self.length - self.burn_in
        starts = torch.arange(context, count if closed else count - stride + 1, stride)
        places = starts[:, None] + torch.arange(-self.burn_in, stride)
        valid = (places >= 0) & (places < count)
        states = self._states(steps)
        rows = {
            path: _padded(leaf, places, valid)
            for path, leaf in steps.items()
            if _without_next(path) not in states
        }
        first = places[:, 0].clamp(min=0)
        for path, source in states.items():
            # Without the state that enters a step, take the one that left the step before.
            place = first if source == path else first - 1
            rows[path] = _padded(steps[source], place, (place >= 0) & (not self.zero_state))
        rows[VALID,] = valid
        rows[LEARNED,] = valid & (places >= starts[:, None])
        rows[LENGTH,] = (count - places[:, 0]).clamp(max=self.length)
        return nest(rows, len(starts)), min(count, context + len(starts) * stride)

    def is_state(self, path: Path) -> bool:
        """Tell whether a row holds only the first step's value of this leaf."""
        return any(_without_next(path)[-len(key) :] == key for key in self.state_keys)

    def _states(self, steps: Leaves) -> dict[Path, Path]:
        """Return where each recurrent state goes, and the leaf that it comes from."""
        found: dict[Path, Path] = {}
        for key in self.state_keys:
            paths = [path for path in steps if _without_next(path)[-len(key) :] == key]
            if not paths:
                raise KeyError(f"the state {show_key(key)} is missing from the steps")
            for path in map(_without_next, paths):
                after = next(each for each in paths if _without_next(each) == path)
                if path not in steps and self.kind == "fragments" and not self.zero_state:
                    raise KeyError(
                        f"a fragment needs the state that enters it, under {show_key(path)}"
                    )
                found[path] = path if path in steps else after
        return found


def _without_next(path: Path) -> Path:
    return tuple(key for key in path if key != NEXT)


def _padded(leaf: torch.Tensor, places: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    rows = leaf[places.clamp(0, len(leaf) - 1)]
    rows[~valid] = 0
    return rows


def step_count(steps: Leaves) -> int:
    """Return the size of the first dimension."""
    return next(iter(steps.values())).shape[0]


def leaves_of(data: TensorDictBase) -> Leaves:
    """Return the tensors of some steps by path."""
    leaves = flatten(data, 0, RESERVED)[1]
    for path, leaf in leaves.items():
        if not isinstance(leaf, torch.Tensor):
            raise SchemaError(f"{show_key(path)} is not a tensor, so it cannot be padded")
        if path in ((VALID,), (LEARNED,), (LENGTH,)):
            raise SchemaError(f"steps cannot hold the {show_key(path)}, which the buffer sets")
    return leaves


def nest(leaves: Leaves, rows: int) -> TensorDict:
    """Return leaves as a TensorDict that has the batch size [rows] at every depth."""
    source: dict[str, Any] = {}
    below: dict[str, Leaves] = {}
    for path, leaf in leaves.items():
        if len(path) == 1:
            source[path[0]] = leaf
        else:
            below.setdefault(path[0], {})[path[1:]] = leaf
    source.update({key: nest(inner, rows) for key, inner in below.items()})
    return make_tensordict(source, torch.Size([rows]), None)


def owner(path: Path) -> Any:
    """Return the top-level entry, such as an agent, that a leaf of a joint step belongs to."""
    return path[1] if path[0] == NEXT and len(path) > 1 else path[0]


def check_alike(steps: Leaves, others: Leaves) -> None:
    """Refuse steps that cannot be joined. An agent that one side has no mask for is absent."""
    for path in steps.keys() ^ others.keys():
        lacking, holding = (others, steps) if path in steps else (steps, others)
        if (owner(path), MASK) in lacking or (owner(path), MASK) not in holding:
            raise SchemaError(f"{show_key(path)} is in some steps, and missing from others")
    for path in steps.keys() & others.keys():
        old, new = steps[path], others[path]
        if old.shape[1:] != new.shape[1:]:
            raise SchemaError(
                f"{show_key(path)}: expected shape {list(old.shape[1:])}, got {list(new.shape[1:])}"
            )
        if not torch.can_cast(new.dtype, old.dtype):
            raise SchemaError(f"{show_key(path)}: expected {old.dtype}, got {new.dtype}")


def concatenate(chunks: list[Leaves]) -> Leaves:
    """Join steps that have passed `check_alike`, on one device, with zeros for absent agents."""
    if len(chunks) == 1:
        return chunks[0]
    known = {path: leaf for chunk in reversed(chunks) for path, leaf in chunk.items()}
    return {
        path: torch.cat(
            [
                chunk[path].to(like.device, held_as(chunk[path].dtype, like.device))
                if path in chunk
                else like.new_zeros(step_count(chunk), *like.shape[1:])
                for chunk in chunks
            ]
        )
        for path, like in known.items()
    }
