"""Write the format-2 checkpoints that every later release has to open.

    python -m tests.checkpoint.write_format2

As with format 1, only kinds that have no checkpoint yet are written.
"""

from tests.checkpoint import write_format1
from tests.checkpoint.curated import CURATED
from tests.checkpoint.folders import manifest_of, sign

FOLDER = write_format1.FOLDER.with_name("format2")
AS_STATE_DICT = "side"


def as_from_another_machine(folder):
    """Leave only a reference's relative folder to lead to its dataset."""
    manifest = manifest_of(folder)
    references = [record["reference"] for record in manifest["parts"] if "reference" in record]
    for reference in references:
        reference["folder"] = "/nowhere/demos"
    if references:
        sign(folder, manifest)


if __name__ == "__main__":
    write_format1.main(2, CURATED, AS_STATE_DICT, as_from_another_machine)
