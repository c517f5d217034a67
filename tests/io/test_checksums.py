import io
import json

import pytest

from fluidc.fluid_api.io import checksums

ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_bytes_files_and_writers_agree():
    file = io.BytesIO(b"abc")
    file.read(2)
    assert checksums.checksum(b"abc") == checksums.checksum_of_file(file) == ABC
    assert file.read() == b"abc"
    assert checksums.checksum_of_writer(lambda file: (file.write(b"a"), file.write(b"bc"))) == ABC


def test_json_is_checked_by_its_contents():
    sealed = checksums.with_checksum({"rate": 0.1, "ids": {10: "é", 9: (1, 2)}})
    read = json.loads(json.dumps(sealed, indent=4, ensure_ascii=False))
    entries = {"rate": 0.1, "ids": {"10": "é", "9": [1, 2]}}
    assert checksums.verified_entries(dict(reversed(read.items()))) == entries
    for damaged in (read | {"rate": 0.2}, read | {"more": 1}, entries):
        with pytest.raises(ValueError, match="damaged"):
            checksums.verified_entries(damaged)
