"""A feature's Parquet column as an array: numbers, text, or images."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np

from tensorreplay.datasets.lerobot.folder import Folder, library
from tensorreplay.storages.video.decoding import resized

if TYPE_CHECKING:
    import pyarrow

_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")


def as_array(column: pyarrow.Array) -> np.ndarray:
    """Return numbers or text, with a dimension for each level of lists."""
    types, shape = library("pyarrow").types, [len(column)]
    while True:
        column = getattr(column, "storage", column)  # Hugging Face's Array2D and the like.
        if column.null_count:
            raise ValueError("it has null values")
        if types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if not hasattr(column, "value_lengths"):
            break
        lengths = np.unique(column.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise ValueError(f"its lists have from {lengths[0]} to {lengths[-1]} values")
        shape.append(int(lengths.sum()))
        column = column.flatten()
    kinds = ("boolean", "integer", "floating", "string", "large_string")
    if not any(getattr(types, f"is_{kind}")(column.type) for kind in kinds):
        raise ValueError(f"it holds {column.type}, which is neither numbers nor text")
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)


def as_images(column: pyarrow.Array, folder: Folder, size: tuple[int, int] | None) -> np.ndarray:
    """Decode images, which are the bytes or the names of files, as [N, C, H, W]."""
    images, opener = [], library("PIL.Image")
    for entry in column:
        held = entry.as_py() or {}
        if not (held.get("bytes") or held.get("path")):
            raise ValueError("it has null values")
        source = io.BytesIO(held["bytes"]) if held.get("bytes") else folder.file(held["path"])
        with opener.open(source, formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(image.convert("RGB") if image.mode in ("P", "1") else image)
        images.append(resized(pixels, size or pixels.shape[:2]))
    if len({(image.shape, image.dtype) for image in images}) > 1:
        raise ValueError("its images differ in size or kind")
    return np.ascontiguousarray(np.stack(images))
