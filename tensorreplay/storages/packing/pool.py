"""Frames of one size, counted by reference, in arrays that grow as far as they must."""

from __future__ import annotations

import numpy as np
import torch

from tensorreplay.arena import Arena, ArraySpec, Role
from tensorreplay.interrupts import poll
from tensorreplay.kernels import frame_kernels
from tensorreplay.storages.packing.codecs import CODECS, most_compressed_bytes

_LEAST_GROWTH = 1 << 20
_BLOCKS_PER_FRAME = 32
_LEAST_BLOCK = 64


class Pool:
    """Keeps each frame in one block, whose number is the frame's id. Frame 0 is all zeros.

    Blocks lie in segments, so growing copies no frame. Any free block serves any frame, so the
    pool is never much larger than the most that it had to hold at once.
    """

    def __init__(self, arena: Arena, name: str, frame_bytes: int, rows: int, depth: int) -> None:
        """`rows` is the storage's capacity, and `depth` the most frames that one row names."""
        self._arena, self._name, self.frame_bytes = arena, name, frame_bytes
        self._undoable = arena.is_shared
        """Whether a write may be taken back, and so must not reuse the frames that it frees."""
        self._width, most_blocks, self.expected = self._sizes(rows)
        self._least = min(max(1, _LEAST_GROWTH // self._width), rows * most_blocks // 8 + 8)
        # Twice the most that can be in use leaves room for growing in steps.
        self.id_dtype = torch.int32 if 2 * rows * depth * most_blocks < 2**31 - 64 else torch.int64
        self._bind()

    def _sizes(self, rows: int) -> tuple[int, int, int]:
        """Return a block's bytes, the most blocks in a frame, and the blocks usually needed."""
        return self.frame_bytes, 1, rows + rows // 32 + 8

    def _bind(self) -> None:
        arena, name = self._arena, self._name
        segments: list[np.ndarray] = []
        while f"{name}/blocks{len(segments)}" in arena:
            segments.append(arena.array(f"{name}/blocks{len(segments)}"))
        if any(segment.shape[1:] != (self._width,) for segment in segments):
            raise ValueError(f"the arrays of {name} do not fit the storage's rows")
        self._blocks = frame_kernels().Blocks(segments, self._width)
        self._size = int(self._blocks.starts[-1])
        self._counts, self._free = self._table("counts"), self._table("free")
        """References to each frame; and how many blocks are free, then those as a stack."""

    def _table(self, name: str) -> np.ndarray:
        name = f"{self._name}/{name}"
        return self._arena.array(name) if name in self._arena else np.zeros(1, np.int64)

    def _specs(self, size: int) -> dict[str, ArraySpec]:
        derived = ArraySpec((size,), self.id_dtype, Role.DERIVED)
        return {f"{self._name}/counts": derived, f"{self._name}/free": derived}

    def read(self, ids: list[np.ndarray]) -> list[np.ndarray]:
        """Return uint8[len(part), frame_bytes] for each flat part of `ids`."""
        return [self._blocks.read(part) for part in ids]

    def encode(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the blocks for `frames`, and where each frame's blocks end if that varies."""
        return frames, None

    def reserve(self, blocks: int, gained: np.ndarray, lost: np.ndarray) -> None:
        """Make sure that `store` will find `blocks` free. No frame changes."""
        missing = blocks - int(self._free[0])
        if missing > 0 and self._size and not self._undoable:
            missing -= len(self._blocks_of(self._recount(gained, lost)))
            self._recount(lost, gained)
        if missing > 0 or not self._size:
            self._grow(missing + (not self._size))

    def store(
        self,
        blocks: np.ndarray,
        ends: np.ndarray | None,
        uses: np.ndarray,
        gained: np.ndarray,
        lost: np.ndarray,
    ) -> np.ndarray:
        """Keep what `encode` returned, with `uses` references to each frame. Return the ids.

        Stored frames gain and lose references, and those that have none left are freed.
        """
        dead = self._recount(gained, lost)
        if len(dead) and not self._undoable:
            self._release(self._blocks_of(dead))
        top = int(self._free[0])
        self._free[0] = rest = top - len(blocks)
        taken = self._free[top:rest:-1].copy()
        self._blocks.write(taken, blocks)
        ids = self._chain(taken, ends)
        self._counts[ids] = uses
        if len(dead) and self._undoable:
            self._release(self._blocks_of(dead))
        return ids

    def allocate_tables(self) -> None:
        """Make the arrays that a checkpoint leaves out, for `reset` to fill."""
        specs = self._specs(self._size).items()
        derived = {name: spec for name, spec in specs if spec.role is Role.DERIVED}
        if self._size and any(self._arena.specs.get(n) != spec for n, spec in derived.items()):
            self._arena.allocate(derived)
            self._bind()

    def reset(self, ids: list[np.ndarray]) -> None:
        """Recompute which blocks are in use from `ids`, which are all the references there are."""
        if not self._size:
            return
        self._counts[:] = self._free[0] = 0
        for part in ids:
            np.add.at(self._counts, part.reshape(-1), self._counts.dtype.type(1))
        unused = np.ones(self._size, bool)
        unused[self._blocks_of(np.flatnonzero(self._counts[1:]) + 1)] = unused[0] = False
        self._release(np.flatnonzero(unused)[::-1])

    def decode_all(self) -> None:
        """Read every frame that is in use, and so raise if one cannot be."""
        ids, step = np.flatnonzero(self._counts), max(1, _LEAST_GROWTH // self.frame_bytes)
        for start in range(0, len(ids), step):
            poll()
            self.read([ids[start : start + step].astype(self._counts.dtype)])

    def _recount(self, gained: np.ndarray, lost: np.ndarray) -> np.ndarray:
        """Move the counts, and return the frames that this leaves unused."""
        counts, one = self._counts, self._counts.dtype.type(1)
        np.add.at(counts, gained, one)
        np.subtract.at(counts, lost, one)
        dead = lost[(counts[lost] == 0) & (lost != 0)]
        return np.unique(dead) if len(dead) > 1 else dead

    def _release(self, blocks: np.ndarray) -> None:
        top = int(self._free[0])
        self._free[top + 1 : top + 1 + len(blocks)] = blocks
        self._free[0] = top + len(blocks)

    def _grow(self, missing: int) -> None:
        size, step = self._size, max(self._least, self._size // 8)
        if size < self.expected:
            step = min(max(step, size // 2), self.expected - size)
        step = max(step, missing)
        tables = self._specs(size + step)
        segment = f"{self._name}/blocks{len(self._blocks.segments)}"
        blocks = ArraySpec((step, self._width), torch.uint8)
        self._arena.allocate({**tables, segment: blocks}, grow=True)
        self._bind()
        self._release(np.arange(size + step - 1, max(size, 1) - 1, -1))

    def _blocks_of(self, ids: np.ndarray) -> np.ndarray:
        return ids

    def _chain(self, blocks: np.ndarray, ends: np.ndarray | None) -> np.ndarray:
        return blocks


class CompressedPool(Pool):
    """Keeps each frame compressed, in a chain of small blocks. Its id is the first."""

    def __init__(
        self, arena: Arena, name: str, frame_bytes: int, rows: int, depth: int, codec: str
    ) -> None:
        self._compress, self._decompress = CODECS[codec](frame_bytes)
        super().__init__(arena, name, frame_bytes, rows, depth)

    def _sizes(self, rows: int) -> tuple[int, int, int]:
        width = max(_LEAST_BLOCK, self.frame_bytes // _BLOCKS_PER_FRAME)
        self._longest = -(-most_compressed_bytes(self.frame_bytes) // width)
        return width, self._longest, 0

    def _bind(self) -> None:
        super()._bind()
        self._links = self._table("links")
        """The block after each block of a frame, or 0."""

    def _specs(self, size: int) -> dict[str, ArraySpec]:
        return {**super()._specs(size), f"{self._name}/links": ArraySpec((size,), self.id_dtype)}

    def read(self, ids: list[np.ndarray]) -> list[np.ndarray]:
        wanted, places = np.unique(np.concatenate(ids), return_inverse=True)
        chains = self._chains(wanted)
        used = chains != 0
        data = self._blocks.read(chains[used]).reshape(-1).data
        frames = np.empty((len(wanted), self.frame_bytes), np.uint8)
        out, size, start = frames.reshape(-1).data, self.frame_bytes, 0
        for row, end in enumerate((used.sum(1).cumsum() * self._width).tolist()):
            frame = self._decompress(data[start:end]) if end > start else bytes(size)
            out[row * size : (row + 1) * size], start = frame, end
        cuts = np.cumsum([len(part) for part in ids[:-1]], dtype=np.int64)
        return [frames.take(part, 0) for part in np.split(places, cuts)]

    def encode(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        data, ends = bytearray(), []
        for frame in frames:
            poll()
            data += self._compress(frame.data)
            data += bytes(-len(data) % self._width)
            ends.append(len(data) // self._width)
        return np.frombuffer(data, np.uint8).reshape(-1, self._width), np.array(ends, np.int64)

    def _chains(self, ids: np.ndarray) -> np.ndarray:
        """Return each frame's blocks as a row, padded with zeros."""
        hops = [ids]
        while len(hops) < self._longest and (after := self._links[hops[-1]]).any():
            hops.append(after)
        return np.stack(hops, 1)

    def _blocks_of(self, ids: np.ndarray) -> np.ndarray:
        found = [ids]
        while len(found) < self._longest and len(found[-1]):
            after = self._links[found[-1]]
            found.append(after[after != 0])
        return np.concatenate(found)

    def _chain(self, blocks: np.ndarray, ends: np.ndarray | None) -> np.ndarray:
        assert ends is not None
        self._links[blocks[:-1]] = blocks[1:]
        self._links[blocks[ends - 1]] = 0
        return blocks[np.concatenate([[0], ends])[:-1]]
