"""What a buffer saves beyond its arenas: its transforms' state, and its prefetched batches."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from tensorreplay.buffers.access import Access, pinned
from tensorreplay.buffers.transforms import Inverted, Transforms
from tensorreplay.checkpoint import CheckpointError
from tensorreplay.storages import Storage


class Persistence(Access):
    """Part of `ReplayBuffer`."""

    _loaded_batches: Any = ()

    def register_save_hook(self, hook: Callable[..., Any]) -> None:
        """Have `dumps` save `hook(rows, path=folder)` in place of the stored rows."""
        self._storage.register_save_hook(hook)

    def register_load_hook(self, hook: Callable[..., Any]) -> None:
        """Have `loads` take the rows from `hook(saved, out=None)`."""
        self._storage.register_load_hook(hook)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Let the prefetch threads finish, as they need the locks that a save holds."""
        prefetcher = self._prefetcher
        with contextlib.nullcontext() if prefetcher is None else prefetcher._lock:
            for future, _ in () if prefetcher is None else prefetcher._queue:
                future.exception()
            yield

    def _recipe(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments that make this buffer as it is now, after any swaps."""
        args, kwargs = self._arguments[0], dict(self._arguments[1])
        for name in ("storage", "sampler", "writer"):
            if name in kwargs:
                kwargs[name] = getattr(self, f"_{name}")
        for name in ("transform", "transform_factory", "collate_fn", "checkpointer"):
            kwargs.pop(name, None)
        if self._collate_fn is not None:
            kwargs["collate_fn"] = self._collate_fn
        if self._transform:
            kwargs["transform"] = [_bare(step) for step in self._transform]
        return args, kwargs

    def _recipe_details(self) -> Any:
        return {"inverted": [isinstance(step, Inverted) for step in self._transform]}

    @classmethod
    def _remake(cls, args: list[Any], kwargs: dict[str, Any], details: Any) -> Self:
        """Undo `_recipe`. Transforms are given as one, or as a list of them in order."""
        given, inverted = kwargs.pop("transform", []), details["inverted"]
        given = list(given) if isinstance(given, (list, tuple, Transforms)) else [given]
        buffer = cls(*args, **kwargs)
        for transform in given:
            invert = inverted[len(buffer._transform) :][:1] == [True]
            buffer.append_transform(_bare(transform) if invert else transform, invert=invert)
        if len(buffer._transform) != len(inverted):
            raise CheckpointError(
                f"the buffer was saved with {len(inverted)} transform(s), and load got "
                f"{len(buffer._transform)}. Pass them all, in order, as transform=[...]."
            )
        return buffer

    def _saved_state(self) -> dict[str, Any] | None:
        transforms = {
            f"{number}.{place}": (type(step).__name__, state)
            for number, chain in enumerate(self._chains())
            for place, step in enumerate(map(_bare, chain))
            if hasattr(step, "state_dict") and (state := step.state_dict())
        }
        batches = self._prefetcher.ready() if self._prefetcher else []
        return {"transforms": transforms, "batches": batches} if transforms or batches else None

    def _chains(self) -> list[Transforms]:
        """Return the transforms whose state is this buffer's to save."""
        return [self._transform]

    def _load_state(self, state: Any, on_failure: Callable[[Callable[[], Any]], None]) -> None:
        steps = {
            f"{number}.{place}": _bare(step)
            for number, chain in enumerate(self._chains())
            for place, step in enumerate(chain)
        }
        for key, (kind, saved) in state["transforms"].items():
            step: Any = steps.get(key)
            if not hasattr(step, "load_state_dict"):
                raise CheckpointError(
                    f"the checkpoint holds the state of a {kind} transform, at position "
                    f"{key.partition('.')[2]}, which this buffer lacks"
                )
            on_failure(functools.partial(step.load_state_dict, copy.deepcopy(step.state_dict())))
            step.load_state_dict(saved)
        self._loaded_batches = [(batch, info) for batch, info in state["batches"]]
        on_failure(lambda: vars(self).pop("_loaded_batches"))

    def _after_load(self, exact: bool) -> None:
        self._rng = self._writer._rng = self._sampler._rng
        batches = vars(self).pop("_loaded_batches", ())
        self._queue_batches(batches if exact else ())

    def _queue_batches(self, batches: Any) -> None:
        if self._prefetcher is not None:
            storages = [part for _, part in self._walk() if isinstance(part, Storage)]
            batches = [pinned(batch) if self._pin_memory else batch for batch in batches]
            self._prefetcher.refill(batches, storages)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        prefetcher = vars(self).get("_prefetcher")
        if prefetcher:
            state["_loaded_batches"] = prefetcher.ready()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_loaded_batches" in vars(self):
            self._queue_batches(vars(self).pop("_loaded_batches"))


def _bare(step: Any) -> Any:
    return step.transform if isinstance(step, Inverted) else step
