"""Public names."""

from tensorreplay.checkpoint import FOREIGN_LOADERS
from tensorreplay.datasets.errors import DatasetError, DatasetWarning
from tensorreplay.datasets.importing import import_dataset
from tensorreplay.datasets.minari_export import export_minari
from tensorreplay.datasets.torchrl_import import load_foreign

FOREIGN_LOADERS.append(load_foreign)

__all__ = ["DatasetError", "DatasetWarning", "export_minari", "import_dataset"]
