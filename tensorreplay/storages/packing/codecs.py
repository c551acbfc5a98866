"""The lossless codecs of frames. Each ignores the padding that follows what it wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

_LENGTH_BYTES = 4


class Codec(NamedTuple):
    """Functions for frames of one size. They may not be called from two threads at once."""

    compress: Callable[[memoryview], bytes]
    decompress: Callable[[memoryview], bytes]


def most_compressed_bytes(frame_bytes: int) -> int:
    """Return a bound on what any codec makes of a frame."""
    return frame_bytes + frame_bytes // 255 + 64


def _zstd(frame_bytes: int) -> Codec:
    import zstandard

    decompress = functools.partial(zstandard.ZstdDecompressor().decompress, allow_extra_data=True)
    return Codec(zstandard.ZstdCompressor().compress, decompress)


def _lz4(frame_bytes: int) -> Codec:
    from lz4 import block

    def compress(frame: memoryview) -> bytes:
        data: bytes = block.compress(frame, store_size=False)
        return len(data).to_bytes(_LENGTH_BYTES, "little") + data

    def decompress(data: memoryview) -> bytes:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        frame: bytes = block.decompress(data[_LENGTH_BYTES:end], frame_bytes)
        return frame

    return Codec(compress, decompress)


CODECS = {"zstd": _zstd, "lz4": _lz4}
DEFAULT_CODEC = "zstd"
