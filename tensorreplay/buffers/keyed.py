"""The reads of `sample(keys=...)`: what must be copied for them, and what the caller gets."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tensorreplay.buffers.parts import BufferParts
from tensorreplay.buffers.prefetch import Claim
from tensorreplay.buffers.reads import Reads, Sample
from tensorreplay.checks import is_overridden
from tensorreplay.indexes.boundaries import MissingKeyError
from tensorreplay.schema import Path, as_key, as_path, show_key
from tensorreplay.storages.labels import END_NAMES, RESERVED
from tensorreplay.storages.picking import Keys, Picker, choice_of, chosen, paths_in, stored_paths
from tensorreplay.views.base import is_silent, needs_of
from tensorreplay.views.names import overlaps


def metadata_of(parts: BufferParts) -> set[Path]:
    """Return the keys that describe a draw, and so stay in every sample."""
    sampler = parts.sampler
    keys = [*(RESERVED if parts.labelled else ()), *parts.added_keys, *sampler.stand_ins]
    keys += [key for view in parts.views for key in view.stand_ins]
    if sampler.draw_traits.slices and parts.labelled:
        if (truncated := getattr(sampler, "truncated_key", None)) is not None:
            keys += [(*as_path(truncated)[:-1], name) for name in END_NAMES] + [truncated]
        keys += filter(None, [getattr(sampler, "init_key", None)])
    return set(map(as_path, keys))


def unasked_flags(parts: BufferParts, keys: Keys) -> set[Path]:
    """Return the padding flags of the windows that have nothing of `keys`."""
    flags = (pair for view in parts.views for pair in view.flags_of_keys().items())
    return {flag for path, flag in flags if not any(overlaps(path, key) for key in keys)}


def makes_keys(parts: BufferParts) -> bool:
    """Tell whether a user's code gets the batch, and so may read or add any key."""
    users = parts.transforms.reads or parts.collate_fn or is_overridden(parts.storage, "get")
    return bool(users) or any(map(is_silent, parts.views))


def picking(parts: BufferParts, keys: Iterable[Path]) -> BufferParts:
    """Return parts that copy only `keys` and what the views need, where that is known."""
    needs = None if makes_keys(parts) else needs_of(parts.views)
    if needs is None:
        return parts
    return parts._replace(picker=Picker(parts.storage, {*keys, *needs}))


class KeyedReads(Reads):
    """Checks the keys before a draw, and takes out of the batch what else had to be read."""

    def __init__(
        self,
        reads: Reads,
        keys: Keys,
        kept: set[Path],
        sources: Sequence[BufferParts],
        *,
        exact: bool,
        made: bool,
    ) -> None:
        """`kept` stays beside `keys`. With `exact`, the batches of `reads` hold nothing else.

        The rows of `sources` must have the keys. With `made`, it is enough that the batch has.
        """
        self.parts, self._reads, self._sources = reads.parts, reads, sources
        self._kept, self._unchecked = kept | keys, set(keys - kept)
        self._exact, self._made = exact, made

    def check(self) -> None:
        """Refuse a key that no stored row has. Keys that were found once are not sought again."""
        if self._unchecked and not self._made:
            missing, stored = set(self._unchecked), dict[Path, None]()
            self._strike_stored(missing, stored)
            if missing and stored:
                raise _unknown(missing, "stored keys are", stored)
            self._unchecked = missing

    def _strike_stored(self, missing: set[Path], seen: dict[Path, None]) -> None:
        for storage in (parts.storage for parts in self._sources if missing):
            with storage.mutex:
                _strike(missing, stored_paths(storage), seen)

    def sample(self, size: int, counted: bool = True) -> Sample:
        self.check()
        drawn = self._reads.sample(size, counted)
        return drawn if self._exact else self.trimmed(drawn)

    def claim(self, size: int, ahead: bool) -> Claim:
        self.check()
        claim = self._reads.claim(size, ahead)
        return claim if self._exact else claim._replace(finish=lambda: self.trimmed(claim.finish()))

    def sample_into(self, out: Any, size: int) -> Sample | None:
        self.check()
        return self._reads.sample_into(out, size) if self._exact else None

    def trimmed(self, drawn: Sample) -> Sample:
        """Return a sample with only the keys that were asked for, and its metadata."""
        batch, info = drawn
        if self._made:
            missing, found = set(self._unchecked), dict[Path, None]()
            for rows in batch if isinstance(batch, list) else [batch]:
                _strike(missing, paths_in(rows), found)
            self._strike_stored(missing, {})  # A member that was not drawn may have them.
            if missing:
                raise _unknown(missing, "batch has the keys", found)
        attached = self.parts.labelled or self.parts.storage.member_storages
        said = map(as_path, paths_in(info)) if attached else ()
        choice = choice_of({*self._kept, *filter(None, said)})
        if isinstance(batch, list):
            return [chosen(rows, choice) for rows in batch], info
        return chosen(batch, choice), info

    def rows_in(self, info: Any) -> int:
        return self._reads.rows_in(info)


def _strike(missing: set[Path], paths: Iterable[Path], seen: dict[Path, None]) -> None:
    """Take out of `missing` each key that is one of `paths` or a branch above one."""
    for path in paths:
        seen[path] = None
        missing.difference_update(path[:length] for length in range(1, len(path) + 1))
        if not missing:
            return


def _unknown(missing: set[Path], whose: str, found: Iterable[Path]) -> KeyError:
    names = ", ".join(sorted(map(show_key, missing)))
    return MissingKeyError(f"there is no {names}. The {whose} {[as_key(p) for p in found if p]}")
