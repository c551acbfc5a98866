"""What the release check refuses. The check itself builds and installs, so it runs on its own."""

import tarfile
import zipfile

import pytest

from scripts import check_release as release

PACKAGE = {"tensorreplay/__init__.py", "tensorreplay/py.typed"}
TRACKED = {*PACKAGE, *release.SDIST_MUST_HOLD}


def faults(folder, in_wheel, in_sdist):
    with zipfile.ZipFile(folder / "wheel", "w") as wheel:
        for name in (*in_wheel, "tensorreplay-1.dist-info/METADATA"):
            wheel.writestr(name, "")
    with tarfile.open(folder / "sdist", "w") as sdist:
        for name in (*in_sdist, "PKG-INFO"):
            sdist.addfile(tarfile.TarInfo(f"tensorreplay-1/{name}"))
    return release.faults_in_contents(folder / "wheel", folder / "sdist", TRACKED)


def test_missing_and_stray_files_are_named(tmp_path):
    assert faults(tmp_path, PACKAGE, TRACKED) == []
    in_wheel = {"tensorreplay/__init__.py", "tests/conftest.py"}
    assert faults(tmp_path, in_wheel, TRACKED ^ {"LICENSE", "docs/notes.tmp"}) == [
        "the wheel lacks tensorreplay/py.typed",
        "the wheel has a stray tests/conftest.py",
        "the sdist lacks LICENSE",
        "the sdist has a stray docs/notes.tmp",
    ]


def test_every_dependency_declares_its_lowest_version():
    assert {"torch", "tensordict"} <= set(
        release.lowest_versions((release.ROOT / "pyproject.toml").read_text())
    )
    assert release.lowest_versions('project.dependencies = ["a_b>=1.2,<2"]') == {"a_b": "1.2"}
    with pytest.raises(release.Failure, match="'a' declares no lowest"):
        release.lowest_versions('project.dependencies = ["a"]')


def test_the_quick_start_is_the_first_pycon_block():
    blocks = "```sh\nls\n```\n```pycon\n>>> 1\n1\n```\n```pycon\n>>> 2\n2\n```\n"
    assert release.quick_start(blocks) == ">>> 1\n1\n"
    with pytest.raises(release.Failure, match="no quick start"):
        release.quick_start("```sh\nls\n```\n")
