"""The methods that save and load any part."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from tensorreplay import interrupts
from tensorreplay.arena import Part
from tensorreplay.checkpoint import members
from tensorreplay.checkpoint.capture import Capture, standing_still
from tensorreplay.checkpoint.checkpointers import (
    Hook,
    StorageCheckpointerBase,
    TensorStorageCheckpointer,
    checked_checkpointer,
    is_covered,
    require_columns,
)
from tensorreplay.checkpoint.encoding import Encoder, UnsavableError
from tensorreplay.checkpoint.errors import blaming
from tensorreplay.checkpoint.image import Image
from tensorreplay.checkpoint.journal import OWN
from tensorreplay.checkpoint.loading import Folders, listed, load_foreign, trusting
from tensorreplay.checkpoint.members import Which
from tensorreplay.checkpoint.reading import PathLike, opened
from tensorreplay.checkpoint.references import referable
from tensorreplay.checkpoint.restore import Wishes, restore
from tensorreplay.checkpoint.saving import save
from tensorreplay.checkpoint.settings import Keep


class _Alias:
    """Another name for a method, which follows a subclass's override and shows its signature."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, part: object, kind: type) -> object:
        return getattr(kind if part is None else part, self._name)


class Persistent(Part):
    """A part that users can save and load. `save` and `dump` are `dumps`, and `load` is `loads`."""

    def dumps(
        self,
        path: PathLike,
        *,
        background: bool = False,
        allow_pickle: bool = False,
        full: bool = False,
        self_contained: bool | None = None,
    ) -> Future[None] | Any:
        """Save to a folder, atomically. Saving there again writes only what has changed.

        With `background`, returns a `concurrent.futures.Future` at once, and saves the state as
        of this call. `allow_pickle` lets rows hold objects that only pickle can save. With
        `full`, every file is written anew.

        An ensemble's mapped members are saved as references to the folders that they map.
        `self_contained=True` copies their rows, and False refers to those of a lone buffer too.
        """
        with interrupts.deferred:
            if is_covered(self):
                return None
            return save(self, path, background, allow_pickle, full, self_contained)

    def loads(
        self,
        path: PathLike,
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        member: Which | None = None,
        strict: bool = True,
        datasets: Folders = (),
        keep_settings: Keep = None,
    ) -> None:
        """Take on the state saved in a folder. If that fails, nothing has changed.

        Into another capacity, the newest rows are loaded. `tensorreplay.load` explains the rest.

        Args:
            member: The one member of a saved ensemble to load, by name or place.
            strict: With False, an ensemble may have other members than the saved one had, and a
                side of a split other fractions or another seed.
            keep_settings: Keeps the settings, such as `p`, `alpha` or `gamma`, that were given
                otherwise than when the saved run began; or those of these names. By default the
                saved ones are restored, with a warning.
        """
        wishes = Wishes(strict=strict, datasets=listed(datasets), keep=keep_settings)
        if not is_covered(self) and (member is not None or load_foreign(path, self) is None):
            with interrupts.deferred, opened(path) as image:
                _load(self, image, types, allow_pickle, member, wishes)

    if TYPE_CHECKING:
        save = dumps
        dump = dumps
        load = loads
    else:
        save, dump, load = _Alias("dumps"), _Alias("dumps"), _Alias("loads")

    def state_dict(
        self, *, allow_pickle: bool = False, self_contained: bool | None = None
    ) -> dict[str, Any]:
        """Return a snapshot that `torch.load(weights_only=True)` accepts."""
        if is_covered(self):
            return {}
        with interrupts.deferred, standing_still(self) as parts:
            return (
                Capture(parts, allow_pickle, referable(parts, self_contained, None))
                .image()
                .to_state_dict()
            )

    def load_state_dict(
        self,
        state_dict: Mapping[str, Any],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        member: Which | None = None,
        strict: bool = True,
        datasets: Folders = (),
        keep_settings: Keep = None,
    ) -> None:
        """Take on a `state_dict`, as `loads` does a folder. If that fails, nothing has changed."""
        if not is_covered(self):
            wishes = Wishes(strict=strict, datasets=listed(datasets), keep=keep_settings)
            _load(self, Image.from_state_dict(state_dict), types, allow_pickle, member, wishes)


class PersistentStorage(Persistent):
    """A storage as checkpoints see it, with its checkpointer and hooks."""

    _part_kind = "storage"
    _default_checkpointer: type[StorageCheckpointerBase] = TensorStorageCheckpointer

    @property
    def keeps_rows_as(self) -> str:
        """The way in which it keeps its rows. Storages of one way have the same arrays."""
        return OWN

    def check_rows(self) -> None:
        """Raise if rows name values that are not theirs. Unlike decoding, this reads none."""

    def shed_removed(self) -> None:
        """Let go of the removed rows' ragged values, before the rows move to another storage."""

    def decode_rows(self) -> None:
        """Decode whatever is stored encoded, and raise if that cannot be done."""

    def _slot_owner(self) -> Self:
        return self

    @property
    def checkpointer(self) -> StorageCheckpointerBase:
        """What holds this storage's save and load hooks."""
        if "_checkpointer" not in vars(self):
            self.checkpointer = None
        return self._checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: StorageCheckpointerBase | None) -> None:
        given = self._default_checkpointer() if checkpointer is None else checkpointer
        self._checkpointer = checked_checkpointer(given)

    def register_save_hook(self, hook: Hook) -> None:
        """Have `dumps` save `hook(rows, path=folder)` in place of the stored rows."""
        require_columns(self)
        self.checkpointer.register_save_hook(hook)

    def register_load_hook(self, hook: Hook) -> None:
        """Have `loads` take the rows from `hook(saved, out=None)`."""
        require_columns(self)
        self.checkpointer.register_load_hook(hook)


def _load(
    root: Part,
    image: Image,
    types: Iterable[type],
    allow_pickle: bool,
    member: Which | None,
    wishes: Wishes,
) -> None:
    if member is not None:
        steps = members.steps_of(member)
        with blaming(image.origin):
            wishes = wishes._replace(top=members.find(image, steps))
            root = members.counterpart(root, steps, image, wishes.top)
    for _, part in root._walk():
        with contextlib.suppress(UnsavableError):
            Encoder()(part._arena.notes.get("layout"))  # The types of its rows become known.
    restore(root, image, trusting(types, allow_pickle, True), wishes)
