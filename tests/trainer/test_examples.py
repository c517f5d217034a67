"""The examples, on their real data."""

import csv
import importlib
import importlib.util
import re
from argparse import Namespace
from pathlib import Path

import pytest

import fluidc as fluid


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(fluid.Program, "first_seed", 0)


def example(name, *packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    return importlib.import_module(name)


def test_the_classifier_and_its_baseline_learn(tmp_path, capsys):
    classify, options = (
        example("classify", "sklearn", "movie_reviews"),
        ["--model", f"{tmp_path}/m"],
    )
    classify.main(["--epochs", "2", *options])
    out = capsys.readouterr().out
    scores = [float(score) for score in re.findall(r": ([\d.]+)%", out)]
    assert "on 853 held-out" in out and len(scores) == 2 and min(scores) > 68
    classify.main([*options, "--predict", "A warm, wonderful film.", "Dull, flat and too bad.", ""])
    assert capsys.readouterr().out.split()[:4:2] == ["1", "0"]
    with pytest.raises(SystemExit):
        classify.main(options)
    assert "--overwrite" in capsys.readouterr().err


def test_marks_stay_in_their_words():
    tokenize = example("classify", "sklearn").tokenize
    assert tokenize("किताबें अच्छी हैं।") == ["किताबें", "अच्छी", "हैं", "।"]
    assert tokenize("Cafe\u0301 o\u0323\u0300run") == ["café", "ọ\u0300run"]


def test_a_text_comes_once_however_it_is_typed(tmp_path):
    classify = example("classify", "sklearn")
    (path := tmp_path / "texts.csv").write_text(
        "TEXT,Label\nGood!,a\ngood !,a\n很好ok,b\n", "utf-8"
    )
    examples = classify.read_examples(
        Namespace(file=path, text="text", label="label", encoding="utf-8")
    )
    assert [classify.tokenize(text) for text, _ in examples] == [["good", "!"], ["很", "好", "ok"]]


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")]
)
@pytest.mark.parametrize("text", ['Zoë said "no",\nthen; left', "two\nlines", '"Up" is good'])
def test_a_table_reads_alike_however_it_was_saved(tmp_path, encoding, delimiter, text):
    with (path := tmp_path / "table").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [["My texts"], ["text", "label"], [text, "a"], ["", ""]]
        )
    assert example("tables").read_table(path, ["text"], encoding) == [{"text": text, "label": "a"}]


def test_quotes_between_tabs_may_be_plain_text(tmp_path):
    (path := tmp_path / "table").write_text('text\tlabel\n"Up" is good\ta\n"open\tb\n')
    assert [row["text"] for row in example("tables").read_table(path)] == ['"Up" is good', '"open']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\ncaf\xe9,a\n", "UTF-8"),
        (b"words,label\n", "expected a column 'text'"),
        (b"text,label,text\n", "'text' heads two columns"),
        (b"text,label\na,b,c\n", ":2: expected 2 cells"),
    ],
)
def test_a_bad_table_gets_its_cause_named(tmp_path, content, message):
    (path := tmp_path / "table").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("tables").read_table(path, ["text"])
