"""Reads files a few rows at a time, so that every test crosses the seams between pieces."""

import pytest

from tensorreplay.datasets.tables import arrays


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, tmp_path):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 4)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
