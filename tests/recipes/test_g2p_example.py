import random
import re
import runpy
from pathlib import Path

import pytest

G2P = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "g2p.py"))
SOUNDS = {"a": "AE1", "o": "OW0", "b": "B", "t": "T", "x": "K S", "sh": "SH"}


def test_reading_removes_stress_comments_and_twins():
    lines = ["read R EH1 D", "read(2) R IY1 D # verb", "read(3) R IY0 D", ";;; note", "", "a. EY1"]
    assert G2P["read_lexicon"](lines) == {"read": [("R", "EH", "D"), ("R", "IY", "D")]}


def test_errors_count_against_the_nearest_pronunciation():
    lexicon = {"one": [tuple("AB"), tuple("AC")], "two": [tuple("KITTEN"), tuple("Q")]}
    rates = G2P["error_rates"]({"one": tuple("AC"), "two": tuple("SITTING")}, lexicon)
    assert rates == pytest.approx((1 / 2, 3 / 8))


def test_it_learns_a_made_up_language(tmp_path, capsys):
    chance = random.Random(0)
    words = [chance.choices(list(SOUNDS), k=chance.randint(2, 4)) for _ in range(800)]
    lines = (f"{''.join(word)} {' '.join(map(SOUNDS.get, word))}\n" for word in words)
    (path := tmp_path / "lexicon").write_text("".join(lines))
    G2P["main"](["--lexicon", str(path), "--hidden=64", "--batch-size=16", "--epochs=12"])
    assert float(re.search(r"word error rate ([\d.]+)%", capsys.readouterr().out)[1]) < 20
