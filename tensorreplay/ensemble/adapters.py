"""What one member declares, so that its rows pass for those of the others."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from tensorreplay.arena import Part
from tensorreplay.buffers.keyed import makes_keys
from tensorreplay.buffers.parts import BufferParts
from tensorreplay.checks import positive_int
from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, as_path
from tensorreplay.schema.private_api import get_entry, is_tensordict
from tensorreplay.storages.labels import RESERVED
from tensorreplay.storages.picking import Keys, listed_paths, paths_in
from tensorreplay.views import View
from tensorreplay.views.names import branch_of, by_name, dotted, nearest
from tensorreplay.views.normalize import Exempt, Given, Normalize, as_statistics, checked_exempt
from tensorreplay.views.statistics import channel_dim, looks_like_image
from tensorreplay.views.windows import Windows, pad_path

Size = Sequence[int]
_PAD = pad_path(("",))[0]


class Adapter(Part):
    """How one member's rows fit an ensemble's batch. It acts last, after any transforms.

    The ensemble's `Windows`, `Normalize`, `pad_to` and `fill` go by the new names.

    Args:
        rename: For some leaves or branches, a new key, or None to leave them out. Dots nest.
        statistics: What the ensemble's `Normalize` goes by for this member, under its stored names.
        exempt: This member's own in place of that view's, under the new names.
        image_size: (height, width) for all its images, or a dict of those under the new names.

    >>> arm = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    >>> _ = arm.extend(TensorDict(qpos=[[1.0, 2.0]], batch_size=[1]))
    >>> adapter = Adapter({"qpos": "observation.state"})
    >>> rb = ReplayBufferEnsemble(arm, adapters=[adapter], pad_to={"observation.state": 3})
    >>> rb.sample(1)["observation", "state"]
    tensor([[[1., 2., 0.]]])
    """

    _expendable = True

    def __init__(
        self,
        rename: Mapping[Any, Any] | None = None,
        *,
        statistics: Given | None = None,
        exempt: Exempt | None = None,
        image_size: Size | Mapping[Any, Size] | None = None,
    ) -> None:
        self.rename = {
            name: None if new is None else _new_path(name, new)
            for name, new in by_name("rename", rename).items()
        }
        self.statistics = None if statistics is None else as_statistics(statistics)
        self.exempt = checked_exempt(exempt)
        self.sizes: dict[str, tuple[int, int]] = {}
        self.size: tuple[int, int] | None = None
        if isinstance(image_size, Mapping):
            self.sizes = {name: _size(s) for name, s in by_name("image_size", image_size).items()}
        elif image_size is not None:
            self.size = _size(image_size)
        options = {"statistics": self.statistics, "exempt": self.exempt}
        self._arguments = (self.rename,), {**options, "image_size": self.size or self.sizes}

    def _parts(self) -> dict[str, Part]:
        return {} if self.statistics is None else {"statistics": self.statistics}

    def shared(self, path: Path) -> Path | None:
        """Return a key's new path, or None if it is left out. A window's flags follow it."""
        name = dotted(path)
        if name not in self.rename and (window := name.removesuffix(_PAD)) in self.rename:
            return (new := self.rename[window]) and pad_path(new)
        if (source := nearest(self.rename, path)) is None:
            return path
        return (new := self.rename[source]) and (*new, *path[len(branch_of(source, path)) :])

    def renamed(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Return the old path under each new one, or refuse two that would meet."""
        found: dict[Path, Path] = {}
        pairs = [(path, new) for path in paths if (new := self.shared(path))]
        for path, new in sorted(pairs, key=lambda pair: len(pair[1])):
            for other in filter(found.__contains__, (new[:end] for end in range(len(new) + 1))):
                raise SchemaError(
                    f"renaming brings both {dotted(found[other])!r} and {dotted(path)!r} to "
                    f"{dotted(other)!r}. Rename the other too, or leave it out with None."
                )
            found[new] = path
        return found

    def resized(self, path: Path, value: Any, dims: int) -> Any:
        """Return a leaf with `dims` leading dimensions in the declared size, if it is an image."""
        listed = nearest(self.sizes, path)
        if (size := self.size if listed is None else self.sizes[listed]) is None:
            return value
        row = value.shape[dims:] if isinstance(value, torch.Tensor) else ()
        if listed == dotted(path) and len(row) < 3:
            raise SchemaError(f"image_size names {listed!r}, which has no three dimensions")
        if listed != dotted(path) and not (row and looks_like_image(value.dtype, row)):
            return value
        images = value.movedim(channels := channel_dim(value.shape), -3)
        if images.shape[-2:] == size:
            return value
        native = value.dtype is torch.float64 or (value.dtype is torch.uint8 and value.is_cpu)
        flat = images.reshape(-1, *images.shape[-3:])
        made = torch.nn.functional.interpolate(
            flat if native else flat.float(), size, mode="bilinear", antialias=True
        )
        made = made if native or value.is_floating_point() else made.round_()
        made = made.to(value.dtype).reshape(*images.shape[:-2], *size)
        return made.movedim(-3, channels).contiguous()

    def __repr__(self) -> str:
        return f"Adapter({self.rename})"


class Fit:
    """An adapter, and the ensemble's views, as they apply to the keys that one member stores."""

    def __init__(self, adapter: Adapter | None, parts: BufferParts, views: Sequence[View]) -> None:
        """Without an adapter, only a `Normalize` has to be made the member's own."""
        self.adapts, self.adapter = adapter is not None, adapter or Adapter()
        with parts.storage.mutex:
            self.waiting = not len(parts.storage)
            """Whether it has no rows yet, so that its keys are unknown until the next plan."""
            stored = listed_paths(parts.storage)
        self.stored = self.adapter.renamed(stored)
        """The stored path under each new one."""
        self._made = makes_keys(parts) or bool(parts.views) or self.waiting
        self._unfound = [name for name in self.adapter.rename if not _names(name, stored)]
        self._aliases = {path: self.adapter.shared(path) or () for path in stored}
        self.flags: dict[Path, Path] = {}
        """The new path of the flags of each stored leaf that the ensemble gives a window."""
        self._branches: set[Path] = set()
        self.views = tuple(filter(None, map(self._own, views)))

    def check(self, transformed: bool) -> None:
        """Refuse a declaration that names no key, unless the member's code may yet make it."""
        if not (self._made or transformed):
            self._require(self._unfound, self._aliases, "rename")
            self._require(self.adapter.sizes, self.stored, "image_size")
            self._require(self.adapter.exempt, self.stored, "exempt")

    def _require(self, names: Iterable[str], paths: Iterable[Path], option: str) -> None:
        for name in names:
            if not _names(name, paths):
                raise SchemaError(
                    f"{option} names {name!r}, but the keys are {[*map(dotted, paths)]}"
                )

    def _own(self, view: View) -> View | None:
        if isinstance(view, Normalize):
            return view.for_member(self._aliases, self.adapter.statistics, self.adapter.exempt)
        if not (self.adapts and isinstance(view, Windows)):
            return view
        offsets, named = {}, by_name("offsets", view.offsets)
        for new, path in self.stored.items():
            if (name := nearest(named, new)) is not None:
                window = branch_of(name, new)
                offsets[path], self.flags[pad_path(path)] = named[name], pad_path(window)
                self._branches |= {window} - {new}
        return type(view)(offsets, **view._recipe()[1]) if offsets else None

    def shared(self, path: Path) -> Path | None:
        """Return the path in the ensemble's batch of any key of the member's, or None."""
        return self.flags.get(path) or self.adapter.shared(path)

    def path_of(self, key: Any) -> Path | None:
        """Return the new path that a user's key spells, if the member has such a leaf."""
        return next((path for path in self.stored if dotted(path) == dotted(key)), None)

    def wanted(self, keys: Keys) -> Keys:
        """Return what the member must read, for a batch with `keys`."""
        names = list(map(dotted, keys))
        found = {path for new, path in self.stored.items() if nearest(names, new)}
        found |= {key for key in keys if not _names(dotted(key), self._aliases)}
        for name in self._unfound:
            found |= {(name,), tuple(name.split("."))}
        return frozenset(found)

    def finish(self, part: Any) -> Any:
        """Return the member's rows with their new keys and sizes."""
        if not self.adapts:
            return part
        if not is_tensordict(part):
            raise TypeError(f"adapters and pad_to need TensorDicts, got a {type(part).__name__}")
        paths = [path for path in dict.fromkeys(paths_in(part)) if path[0] not in RESERVED]
        self._require(self._unfound, paths, "rename")
        moves = self.adapter.renamed(path for path in paths if path not in self.flags)
        moves |= {self.flags[path]: path for path in paths if path in self.flags}
        done = part.copy().unlock_()
        for path in (path for path in paths if moves.get(path) != path):
            del done[path]
            while (path := path[:-1]) and not list(done.get(path).keys()):
                del done[path]
        for new, path in moves.items():
            value = part.get(path)
            resized = self.adapter.resized(new, value, lead_of(part, path))
            if new != path or resized is not value:
                done.set(new, resized)
        for branch in self._branches:
            if (flags := done.get(pad_path(branch), None)) is not None:
                done.get(branch).batch_size = flags.shape
        return done


def lead_of(rows: TensorDictBase, path: Path) -> int:
    """Return how many dimensions of a leaf count rows, and the steps of its window."""
    holder = functools.reduce(get_entry, path[:-1], rows)
    flags = get_entry(holder, pad_path(path)[-1])
    return int(holder.ndim if flags is None else flags.ndim)


def _names(name: str, paths: Iterable[Path]) -> bool:
    return any(nearest([name], path) for path in paths)


def _new_path(name: str, new: Any) -> Path:
    path = tuple(new.split(".")) if isinstance(new, str) else as_path(new)
    if not path or not all(isinstance(part, str) and part for part in path):
        raise TypeError(f"rename needs a key or None for {name!r}, got {new!r}")
    if path[0] in (*RESERVED, "present") or name in RESERVED:
        raise ValueError(f"{name!r} cannot be renamed to {dotted(new)!r}: samples use that key")
    return path


def _size(given: Any) -> tuple[int, int]:
    if not isinstance(given, Sequence) or len(given) != 2:
        raise TypeError(f"an image_size is (height, width), got {given!r}")
    return positive_int("height", given[0]), positive_int("width", given[1])
