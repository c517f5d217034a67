"""Each case of the scaling sweep still runs. Nothing is timed here."""

import pytest
from scaling import CASES


@pytest.mark.parametrize("name", CASES)
def test_case_runs(name):
    prepare, _ = CASES[name]
    prepare(3)()
