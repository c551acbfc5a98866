"""The Numba back end, for CPU tensors."""

from tensorreplay.kernels.contract import Backend
from tensorreplay.kernels.cpu.draws import shuffled, uniform
from tensorreplay.kernels.cpu.rows import RowMover, generations, mark_run
from tensorreplay.kernels.cpu.tree import PriorityTree

BACKEND = Backend(RowMover, PriorityTree, uniform, shuffled, mark_run, generations)
