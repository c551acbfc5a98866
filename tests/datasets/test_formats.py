"""Corners of HDF5 and .npz, in which an import agrees with h5py and NumPy or refuses."""

import traceback
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pytest

import tensorreplay as tr
from tensorreplay import DatasetError, DatasetWarning, import_dataset
from tests.datasets.tables import expected, found, table, write

pytestmark = pytest.mark.filterwarnings("error::tensorreplay.DatasetWarning")
VALUES = np.arange(1.0, 14.0)


def refused_unless_excluded(source, cause):
    with pytest.raises(DatasetError, match=rf"{cause}.*exclude=\['extra"):
        import_dataset(source)
    assert found(import_dataset(source, exclude="extra")) == expected()


def virtual(file, name, *sources, rows=13):
    """Lay (file, array, slice) triples in the same places of a new virtual dataset."""
    layout = h5py.VirtualLayout((rows,), "f8")
    for path, inner, part in sources:
        layout[part] = h5py.VirtualSource(path, inner, (rows,))[part]
    file.create_virtual_dataset(name, layout)


@pytest.fixture
def path(tmp_path):
    """A sound file, with one beside it for links to lead to."""
    with h5py.File(tmp_path / "100%.h5", "w") as file:
        file.update({"whole": VALUES, "short": VALUES[:9]})
        virtual(file, "hollow", ("gone.h5", "whole", np.s_[:]))
    return write(tmp_path, "hdf5", table())


@pytest.mark.parametrize("size", [512, 1 << 16])
def test_a_user_block(tmp_path, size):
    with h5py.File(tmp_path / "a", "w", userblock_size=size) as file:
        file.update(table())
    with (tmp_path / "a").open("r+b") as file:
        file.write(b"PK, who recorded this")
    assert found(import_dataset(tmp_path / "a")) == expected()


@pytest.mark.parametrize("name", ["100%%.h5", "/moved/from/100%%.h5", "."])
def test_a_virtual_dataset_with_its_sources(path, name):
    with h5py.File(path, "a") as file:
        file["whole"] = VALUES
        parts = (np.s_[::2], np.s_[1:6], [7, 8, 9, 11])
        virtual(file, "extra", *((name, "whole", part) for part in parts))
    with h5py.File(path) as file:
        assert import_dataset(path)["extra"].tolist() == file["extra"][:].tolist() == list(VALUES)


@pytest.mark.parametrize("name", ["100%%.h5", "part%b.h5"])
def test_a_virtual_dataset_that_grows_with_its_sources(path, name):
    for number, value in enumerate(VALUES):
        with h5py.File(path.with_name(f"part{number}.h5"), "w") as file:
            file["whole"] = [value]
    endless = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    endless.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (1,), (1,))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    source = h5py.h5s.create_simple((1,)) if "%b" in name else endless
    plist.set_virtual(endless, name.encode(), b"whole", source)
    with h5py.File(path, "a") as file:
        h5py.h5d.create(file.id, b"extra", h5py.h5t.NATIVE_DOUBLE, endless, plist)
    assert import_dataset(path)["extra"].tolist() == list(VALUES)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (("gone.h5", "whole", np.s_[:]), "gone.h5, which is missing"),
        (("100%%.h5", "gone", np.s_[:]), "'gone' in 100%.h5, which is missing"),
        (("100%%.h5", "short", np.s_[:]), "too short"),
        (("100%%.h5", "hollow", np.s_[:]), "gone.h5, which is missing"),
        (("100%%.h5", "whole", np.s_[:12]), "unmapped"),
    ],
)
def test_a_virtual_dataset_with_gaps(path, source, cause):
    with h5py.File(path, "a") as file:
        virtual(file, "extra", source, source)
    refused_unless_excluded(path, cause)
    with h5py.File(path) as file:
        refused_unless_excluded(dict(file), cause)


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        (h5py.ExternalLink("gone.h5", "whole"), "link to whole in gone.h5"),
        (h5py.ExternalLink("100%.h5", "hollow"), "gone.h5, which is missing"),
        (h5py.SoftLink("/gone"), "link to /gone"),
        (h5py.SoftLink("/extra"), "extra"),
        (h5py.SoftLink("/"), "nested deeper"),
    ],
)
def test_links_that_lead_to_no_values(path, link, cause):
    with h5py.File(path, "a") as file:
        file["extra"] = link
    refused_unless_excluded(path, cause)


def test_values_in_raw_files(path):
    first, second = path.with_name("first"), path.with_name("second")
    first.touch(), second.touch()
    with h5py.File(path, "a") as file:
        pieces = [(first, 8, 40), (second, 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("extra", data=VALUES, external=pieces)
    assert import_dataset(path)["extra"].tolist() == list(VALUES)
    second.write_bytes(second.read_bytes()[:-8])
    refused_unless_excluded(path, "second, which is missing or cut short")


@pytest.mark.parametrize(
    "extra",
    [
        np.ma.masked_greater(VALUES, 12),
        list(np.ma.masked_greater(VALUES[:, None], 12)),
        np.ma.array(np.zeros(13, "f4,i4"), mask=[(0, 1)] * 13),
        pa.array([None, *range(12)]),
    ],
)
def test_masked_values(extra):
    refused_unless_excluded(table() | {"extra": extra}, "masked or null")
    unmasked = table() | {"extra": np.ma.masked_greater(VALUES, 99)}
    assert import_dataset(unmasked)["extra"].tolist() == list(VALUES)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_the_header(tmp_path, version):
    names = ["é", "a\\u03b8"] + ["θ\\", "🦾"] * (version == (3, 0))
    path, extra = write(tmp_path, "npz", table()), np.ones(13, [(name, "f4") for name in names])
    with zipfile.ZipFile(path, "a") as archive, archive.open("extra.npy", "w") as file:
        np.lib.format.write_array(file, extra, version)
    with np.load(path) as arrays:
        assert set(import_dataset(path)["extra"].keys()) == set(arrays["extra"].dtype.names)


def test_a_damaged_member(tmp_path):
    path = write(tmp_path, "npz", table())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("extra.npy", b"\x93NUMPY\x09\x00")
    refused_unless_excluded(path, "unknown version")


@pytest.mark.parametrize("chunks", [True, None])
def test_a_small_file_that_declares_terabytes(tmp_path, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in table():
            file.create_dataset(name, (2**39,), "f4", chunks=chunks)
    with pytest.raises(DatasetError, match="more than fit in RAM"):
        import_dataset(tmp_path / "a.h5", tr.ReplayBuffer(storage=tr.LazyTensorStorage(9)))


def test_arrays_that_ram_cannot_hold_are_not_scanned():
    arrays = {name: np.broadcast_to(np.float32(0), 2**39) for name in table()}
    with pytest.raises(tr.CapacityError, match="LazyMemmapStorage"):
        import_dataset(arrays)


def test_names_reach_a_terminal_escaped(tmp_path):
    name = "\x1b[2J\u202e\x9b"
    (tmp_path / name).write_bytes(b"PK")
    shown = [repr(import_dataset(table() | {name: VALUES}))]
    for source in ({name: VALUES}, tmp_path / name, tmp_path / name / "absent"):
        with pytest.raises((DatasetError, FileNotFoundError)) as caught:
            import_dataset(source)
        shown.append("".join(traceback.format_exception(caught.value)))
    with pytest.warns(DatasetWarning) as warned:
        import_dataset(table() | {name: VALUES[:2]})
    for text in (*shown, str(warned[0].message)):
        assert r"\x1b[2J" in text and text.replace("\n", "").isprintable()
