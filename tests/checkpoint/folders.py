"""Look into a checkpoint's folder, and tamper with it."""

import json

import xxhash


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def sign(folder, manifest):
    """Write a manifest with a right checksum, as a forger would."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(rest, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": checksum}))


def record_of(manifest, path):
    return next(record for record in manifest["parts"] if record["path"] == path)


def saved_files(folder):
    return sorted(path for path in folder.iterdir() if path.name != ".lock")


def sizes(folder):
    return {path.name: path.stat().st_size for path in saved_files(folder)}


def bytes_written(save, folder):
    """Call `save(folder)`, and count the bytes in the files that it adds."""
    before = sizes(folder) if folder.exists() else {}
    save(folder)
    return sum(size for name, size in sizes(folder).items() if name not in before)


def named_files(folder):
    manifest = manifest_of(folder)
    files = {file["name"] for array in manifest["arrays"].values() for file in array["files"]}
    return files | {"manifest.json", manifest["blocks"]["name"]}
