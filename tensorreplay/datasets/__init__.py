"""Reading the data that other libraries wrote, and writing Minari datasets."""

from tensorreplay.datasets.errors import DatasetError, DatasetWarning
from tensorreplay.datasets.importing import import_dataset
from tensorreplay.datasets.minari_export import export_minari

__all__ = ["DatasetError", "DatasetWarning", "export_minari", "import_dataset"]
