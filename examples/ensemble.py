"""Draw one batch from two unlike image datasets.

    python examples/ensemble.py [--seed 0] [--figure batch.png]

Both datasets ship inside scikit-learn: handwritten digits (grey, 8x8, labelled) and
patches of its two sample photographs (colour, 32x32, with their position).
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits, load_sample_images
from tensordict import TensorDict, TensorDictBase
from torch.nn.functional import interpolate

from tensorreplay import LazyTensorStorage, ReplayBufferEnsemble, TensorDictReplayBuffer

PATCH = 32
SIDE = 16
BATCH_SIZE = 16


def digits() -> TensorDict:
    pixels, labels = load_digits(return_X_y=True)
    ink = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 8, 8)
    return TensorDict(ink=ink, label=torch.tensor(labels), batch_size=[len(ink)])


def photo_patches() -> TensorDict:
    patches = []
    for photo in map(torch.tensor, load_sample_images().images):
        for top in range(0, photo.shape[0] - PATCH + 1, PATCH):
            for left in range(0, photo.shape[1] - PATCH + 1, PATCH):
                rgb = photo[top : top + PATCH, left : left + PATCH]
                patches.append(TensorDict(rgb=rgb, corner=torch.tensor([top, left])))
    return TensorDict.stack(patches)


def enlarge_digits(batch: TensorDictBase) -> TensorDictBase:
    """Replace grey [8, 8] ink in 0..16 by `pixels`, [3, SIDE, SIDE] in 0..1."""
    grey = interpolate(batch["ink"].unsqueeze(1) / 16, size=SIDE)
    return batch.exclude("ink", "label").set("pixels", grey.repeat(1, 3, 1, 1))


def shrink_patches(batch: TensorDictBase) -> TensorDictBase:
    """Replace uint8 [PATCH, PATCH, 3] colour by `pixels`, [3, SIDE, SIDE] in 0..1."""
    pixels = interpolate(batch["rgb"].permute(0, 3, 1, 2) / 255, size=SIDE, mode="area")
    return batch.exclude("rgb", "corner").set("pixels", pixels)


def buffer_of(rows: TensorDict) -> TensorDictReplayBuffer:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(len(rows)))
    buffer.extend(rows)
    return buffer


def describe(title: str, batch: TensorDictBase) -> None:
    print(f"{title}: {type(batch).__name__} {list(batch.batch_size)}")
    for part in batch.unbind(0):
        member = int(part["index", "buffer_ids"][0])
        leaves = sorted(part.exclude("index").items())
        print(f"  member {member}:", ", ".join(f"{k} {list(v.shape)}" for k, v in leaves))


def save_figure(pixels: torch.Tensor, path: Path) -> None:
    """Save [member, row, channel, height, width] pixels with one line of images per member."""
    from matplotlib.image import imsave

    sheet = pixels.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    imsave(path, sheet.repeat_interleave(6, 0).repeat_interleave(6, 1).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw one batch from two unlike image datasets.")
    parser.add_argument("--seed", type=int, default=0, help="seeds the draws")
    parser.add_argument("--figure", type=Path, help="save the batch as an image (needs matplotlib)")
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    digit_buffer, patch_buffer = buffer_of(digits()), buffer_of(photo_patches())
    print(f"Stored {len(digit_buffer)} digits and {len(patch_buffer)} photo patches")
    ensemble = ReplayBufferEnsemble(
        digit_buffer, patch_buffer, sample_from_all=True, batch_size=BATCH_SIZE
    )

    # The members differ in keys and shapes, so their rows come side by side in a lazy stack.
    describe("As stored", ensemble.sample())

    # Each member's transform runs on its own rows. Once they agree, the batch is dense.
    digit_buffer.append_transform(enlarge_digits)
    patch_buffer.append_transform(shrink_patches)
    batch = ensemble.sample()
    describe("Transformed", batch)

    pixels = batch.reshape(-1)["pixels"]
    print(f"Ready to train on: {list(pixels.shape)}, from {pixels.min():.2f} to {pixels.max():.2f}")
    if args.figure:
        save_figure(batch["pixels"], args.figure)


if __name__ == "__main__":
    main()
