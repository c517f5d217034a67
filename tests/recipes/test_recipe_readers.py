import gzip
import io
import os
import sys

import pytest

from fluidc.recipes import text
from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.evaluation import count_chunks
from fluidc.recipes.tagged_text import Sentence, read_tagged

COLUMNS = 'Zoë\tPER\n#\tSYM\n"\tPUNCT\n\n#\tSYM\n北京\tLOC\n\n'
CONLLU = """# sent_id = 1
# text = Zoë#"
1-2\tZoë#\t_\t_\t_\t_\t_\t_\t_\t_
1\tZoë\t_\tPER\tx\t_\t0\troot\t_\t_
2\t#\t_\tSYM\ty\t_\t1\tdep\t_\t_
2.1\tgone\t_\tVERB\t_\t_\t_\t_\t_\t_
3\t"\t_\tPUNCT\tz\t_\t1\tdep\t_\t_

# a comment of exactly ten fields looks like this
1\t#\t_\tSYM\ty\t_\t0\troot\t_\t_
2\t北京\t_\tLOC\tx\t_\t1\tdep\t_\t_

"""
SENTENCES = [
    Sentence(["Zoë", "#", '"'], ["PER", "SYM", "PUNCT"]),
    Sentence(["#", "北京"], ["SYM", "LOC"]),
]
SAVED_FORMS = {
    "plain": str.encode,
    "mark": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "gzip": lambda s: gzip.compress(s.encode("utf-8-sig")),
}
TYPED_FORMS = {
    "spaces": lambda s: s.replace("\t", "  "),
    "no-break spaces": lambda s: s.replace("\t", "\xa0"),
    "trailing blanks": lambda s: s.replace("\n", " \t\n"),
    "repeated blank lines": lambda s: "\n" + s.replace("\n\n", "\n\n\n"),
    "no final line break": str.rstrip,
    "docstart": lambda s: "-DOCSTART- -X- -X- O\n\n" + s,
    "metadata": lambda s: "# newdoc id = 7\n" + s,
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "data.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_lines_are_the_same_however_they_were_saved(saved, form):
    assert text.read_lines(saved(SAVED_FORMS[form]("Zoë 🙂\n\nb\nc"))) == ["Zoë 🙂", "", "b", "c"]


@pytest.mark.parametrize(
    ("encoding", "word"), [("utf-16", "🙂"), ("gbk", "北京"), ("latin-1", "Zoë")]
)
def test_another_encoding_must_be_named(saved, encoding, word):
    path = saved(f"{word}\r\nb".encode(encoding))
    assert text.read_lines(path, encoding) == [word, "b"]
    with pytest.raises(ValueError, match=r":1: this is not UTF-8 .* --encoding utf-16"):
        text.read_lines(path)


def test_files_may_be_joined_with_their_marks(saved):
    assert text.read_lines(saved("\ufeffa\n\ufeffb")) == ["a", "b"]


def test_the_lines_of_a_file_arrive_together(saved):
    assert list(text.arriving_lines(saved("a\nb\nc"))) == [["a", "b", "c"]]


def test_a_line_from_a_pipe_does_not_wait_for_the_next(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb") as source:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source))
        groups = text.arriving_lines("-")
        with open(writing, "wb", buffering=0) as sink:
            sink.write(b"a\nb")
            assert next(groups) == ["a"]
            sink.write(b"c\nd\n")
        assert list(groups) == [["bc", "d"]]
        assert not source.closed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nZo\xeb b\n", r"data.txt:2: this is not UTF-8 text"),
        pytest.param(b"ab\r\n" * 30000 + b"\xeb\n", "data.txt:30001: this is not UTF-8", id="far"),
        (b"a\nb\n\xc3", "data.txt:3: this is not UTF-8"),
        ("ab".encode("utf-16-le"), "data.txt:1: this is not UTF-8"),
        (gzip.compress(b"abc" * 100, mtime=0)[:-10], "gzip data is damaged"),
    ],
)
def test_what_is_not_text_is_refused(saved, content, message):
    with pytest.raises(ValueError, match=message):
        text.read_lines(saved(content))


@pytest.mark.parametrize("content", [COLUMNS, CONLLU], ids=["columns", "conllu"])
@pytest.mark.parametrize("form", [*SAVED_FORMS, *TYPED_FORMS])
def test_sentences_are_the_same_in_every_form(saved, content, form):
    assert read_tagged(saved({**SAVED_FORMS, **TYPED_FORMS}[form](content))) == SENTENCES


@pytest.mark.parametrize(
    "content",
    [
        "Word\tTag\n" + COLUMNS,
        COLUMNS.replace('"', '""""'),
        COLUMNS.replace("Zoë\tPER", '"Zoë"\t"PER"'),
        COLUMNS.replace("\t", " _ _ "),
        CONLLU.replace("\n\n", "\n"),
        "My corpus\n\n" + COLUMNS,
        "My corpus, 2nd edition\ntoken\tner_tag\n" + COLUMNS,
        COLUMNS.replace('"', '""""').replace("\t", ";").replace("\n\n", "\n;\n"),
        'Zoë/PER #/SYM "/PUNCT\n#/SYM 北京/LOC\n',
        'Zoë_PER\n#_SYM\n"_PUNCT\n\n#_SYM\n北京_LOC\n',
        '0 Zoë PER\n1 # SYM\n2 " PUNCT\n0 # SYM\n1 北京 LOC\n',
        '7 Zoë PER\n8 # SYM\n9 " PUNCT\n\n10 # SYM\n11 北京 LOC\n',
        'Sentence #,Tag,Word\nS 1,PER,Zoë\n,SYM,#\n,PUNCT,""""\nS 2,SYM,#\n,LOC,北京\n',
        '# global.columns = UPOS FORM\nPER Zoë\nSYM #\nPUNCT "\n\nSYM #\nLOC 北京\n',
    ],
)
def test_spreadsheets_extra_columns_and_lost_breaks(saved, content):
    assert read_tagged(saved(content)) == SENTENCES


@pytest.mark.parametrize("content", [COLUMNS, CONLLU], ids=["columns", "conllu"])
def test_a_word_between_tabs_may_have_a_space(saved, content):
    assert read_tagged(saved(content.replace("北京", "New York")))[1].words == ["#", "New York"]


@pytest.mark.parametrize("row", [" \tO", "\tO", "  O"])
def test_a_word_may_be_blank(saved, row):
    assert read_tagged(saved(f"a\tO\n{row}\nb\tB\n")) == [(["a", " ", "b"], ["O", "O", "B"])]


def test_the_column_can_be_chosen(saved):
    path = saved(CONLLU)
    assert read_tagged(path, "xpos")[0].tags == read_tagged(path, "5")[0].tags == ["x", "y", "z"]
    with pytest.raises(ValueError, match="a number from 1 to 2"):
        read_tagged(saved(COLUMNS), "xpos")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COLUMNS.replace("北京\tLOC", "北京"), ":6: expected 2 columns"),
        (COLUMNS.replace("Zoë\tPER", "Zoë\tx\tPER"), ":1: expected 2 columns"),
        (COLUMNS.replace("\n\n#\tSYM", "\n\n#"), ":5: expected 2 columns"),
        (CONLLU.replace("\tPUNCT\tz", "\tPUNCT"), ":7: expected 10 columns"),
        (CONLLU.replace("\tPUNCT\t", "\t\t"), ":7: the word or its tag is empty"),
        (CONLLU.replace("\n3\t", "\nx\t"), ":7: expected a word's number"),
        ("a/X b/Y c/X\nd/X e/Y f\n", ":2: expected word/TAG"),
        ("O we\nB-X Ada\n", ": column 2 looks more like words.*--word-column"),
        pytest.param("a" * 1_000_001, ":1: a line may have 1,000,000", id="long"),
        ("\n\n", ": there are no tagged words"),
    ],
)
def test_a_malformed_line_is_named(saved, content, message):
    with pytest.raises(ValueError, match="data.txt" + message):
        read_tagged(saved(content))


def test_chunks():
    tags = ["B-X", "I-X", "B-X", "I-Y", "O", "I-X", "E-X", "I-X", "S-X"]
    spans = {(0, 2, "X"), (2, 3, "X"), (3, 4, "Y"), (5, 7, "X"), (7, 8, "X"), (8, 9, "X")}
    assert [kinds.total() for kinds in count_chunks([tags], [tags], True)] == [6, 6, 6]
    for start, end, kind in spans:
        alone = ["O"] * start + [f"I-{kind}"] * (end - start) + ["O"] * (len(tags) - end)
        assert [kinds.total() for kinds in count_chunks([alone], [tags], True)] == [1, 6, 1]
    assert [
        kinds.total()
        for kinds in count_chunks([["B"], ["I", "L", "U"]], [["S"], ["B", "I", "I"]], True)
    ] == [3, 2, 1]
    assert [kinds.total() for kinds in count_chunks([["O", "O"]], [["MISC", "MISC"]], True)] == [
        0,
        2,
        0,
    ]
    assert [kinds.total() for kinds in count_chunks([], [], True)] == [0, 0, 0]
    assert marks_chunks(tags) and marks_chunks(["B", "I", "O"])
    assert not marks_chunks(["INTJ", "O"])
