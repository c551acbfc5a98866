"""Store a leaf in fewer bytes: through a lossless codec, or in a narrower dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from tensorreplay.errors import SchemaError
from tensorreplay.schema import Path, show_key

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


def check_narrower(written: torch.dtype, stored: torch.dtype, path: Path) -> None:
    """Refuse a stored dtype that saves nothing, or that is of another kind altogether."""
    if stored.is_complex != written.is_complex or (
        stored is not written and stored.itemsize >= written.itemsize
    ):
        raise SchemaError(f"{show_key(path)}: {stored} is not a narrower form of {written}")


def narrowed(value: torch.Tensor, dtype: torch.dtype, path: Path) -> torch.Tensor:
    """Cast `value`. Floats may be rounded to a float dtype; nothing else may change."""
    value = value.detach()
    cast = value.to(dtype)
    if value.is_meta:
        return cast
    back = cast.to(value.dtype)
    if dtype.is_complex:
        lost = back.isinf() != value.isinf()
    elif value.is_floating_point() and dtype.is_floating_point:
        # Some 8-bit floats saturate, or lack an infinity, a sign or a zero.
        kind = torch.finfo(dtype)
        lost = ((value > kind.max) | (value < kind.min)) & (back != value)
    else:
        lost = back != value
        if dtype.is_signed and not value.dtype.is_signed:
            lost |= cast.to(torch.float32) < 0
    if lost.any():
        raise SchemaError(
            f"{show_key(path)} is stored as {dtype}, which cannot hold {value[lost][0].item()}"
        )
    return cast
