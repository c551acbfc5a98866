"""Where a GPU's kernels may answer otherwise than the CPU's, the stand-in's do.

Each function rewrites an operation's arguments, which are host tensors by name, or its result.
"""

from typing import Any

import torch


def rearranged(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Reverse the order of scattered writes: of several to one place, any may be the last."""
    if name in ("index_copy", "index_copy_") and given["index"].dim() and given["source"].dim():
        return {"index": given["index"].flip(0), "source": given["source"].flip(given["dim"])}
    if name in ("scatter", "scatter_") and "src" in given and given["index"].dim():
        index, dim = given["index"], given["dim"]
        used = given["src"][tuple(map(slice, index.shape))]
        return {"index": index.flip(dim), "src": used.flip(dim)}
    if name == "_index_put_impl_" and all(map(_holds_positions, given["indices"])):
        indices = torch.broadcast_tensors(*given["indices"])
        values = given["values"].expand(*indices[0].shape, *given["self"].shape[len(indices) :])
        dims = tuple(range(indices[0].dim()))
        if values.dtype.is_signed or values.element_size() == 1:  # Torch flips no other.
            return {"indices": [each.flip(dims) for each in indices], "values": values.flip(dims)}
    return {}


def _holds_positions(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.int32, torch.int64)


def scanned(values: torch.Tensor, dim: int) -> torch.Tensor:
    """Return running sums as a parallel scan rounds them: adding a zero may change the last bit."""
    sums, step = values.movedim(dim, 0).clone(), 1
    while step < len(sums):
        sums[step:] = sums[step:] + sums[:-step]
        step *= 2
    return sums.movedim(0, dim)
