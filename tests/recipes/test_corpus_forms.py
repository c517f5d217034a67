"""Made-up sentences, laid out as public corpora and spreadsheets lay theirs out."""

import csv
import io

import pytest

from fluidc.recipes.tables.options import TableOptions
from fluidc.recipes.tagged_text import read_table, read_tagged, tagged_file

TEXT = [
    'Ada/NNP/B-PER Lee/NNP/I-PER said/VBD/O "/``/O no/UH/O ,/,/O twice/RB/O ././O',
    "#/SYM/O 1/CD/O is/VBZ/O Köln/NNP/B-LOC 's/POS/O best/JJS/O team/NN/O ;/:/O",
    "Zoë/NNP/B-PER left/VBD/O New/NNP/B-LOC York/NNP/I-LOC",
    "Dogs/NNS/O and/CC/O cats/NNS/O sleep/VBP/O in/IN/O Oslo/NNP/B-LOC ././O",
]
SENTENCES = [[item.split("/") for item in line.split()] for line in TEXT]
WORDS, POS, NER = ([[row[n] for row in rows] for rows in SENTENCES] for n in range(3))


def filled(form):
    """The form for each word, by sentence. `s`, `i` and `row` count sentences, words and rows."""
    row = 0
    for s, sentence in enumerate(SENTENCES, 1):
        lines = []
        for i, (word, pos, ner) in enumerate(sentence, 1):
            once = f"Sentence: {s}" if i == 1 else ""
            values = {"word": word, "pos": pos, "ner": ner, "once": once}
            lines.append(form.format(**values, s=s, i=i, row=row))
            row += 1
        yield lines


def table(form, before="", after="\n"):
    blocks = enumerate(filled(form + "\n"), 1)
    return "".join(before.format(s=s) + "".join(lines) + after for s, lines in blocks)


def sheet(heading, form, gaps=False, **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    if heading:
        writer.writerow(heading.split("|"))
    for lines in filled(form):
        writer.writerows(line.split("|") for line in lines)
        if gaps:
            writer.writerow([""] * len(form.split("|")))
    return text.getvalue()


def pairs(form, space=" "):
    return "".join(space.join(items) + "\n" for items in filled(form))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "data").write_bytes(content.encode())
        return str(tmp_path / "data")

    return save


GERMEVAL = table("{i}\t{word}\t{ner}\tO", "#\tsource {s}\t[2009]\n")
ONTONOTES = "#begin document (bc/01); part 000\n" + table(
    "bc/01  0  {i}  {word}  {pos}  *  -  -  -  Ada  *  -"
).replace("*  -\n", "*  (V*)  -\n", len(WORDS[0]))
CONLLU = "{i}|{word}|_|{ner}|{pos}|_|0|dep|_|_"
FORMS = {
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\n" + table("{word} {pos} I-NP {ner}"),
    "WNUT": table("{word}\t{ner}", after="\t\n"),
    "WikiANN": table("en:{word}\t{ner}"),
    "WikiNER": pairs("{word}|{pos}|{ner}"),
    "MultiCoNER": table("{word} _ _ {ner}", "# id 5239-{s}\tdomain=en\n"),
    "JNLPBA": table("{word}\t{ner}", "###MEDLINE:{s}\n\n"),
    "xSID": table("{i}\t{word}\tweather/find\t{ner}", "# text: sentence {s}\n"),
    "vertical": table("{word}\t{ner}", '<s id="{s}">\n', "</s>\n"),
    "Kaggle": sheet("Sentence #|Word|POS|Tag", "{once}|{word}|{pos}|{ner}"),
    "Kaggle, tabs": sheet("Sentence #|Word|Tag", "{once}|{word}|{ner}", delimiter="\t"),
    "sentence last": sheet("Word|Tag|Sentence #", "{word}|{ner}|{once}"),
    "reversed": sheet("Tag|POS|Word|Sentence #", "{ner}|{pos}|{word}|{once}"),
    "sentence and word numbers": table("{s}\t{i}\t{word}\t{ner}", after=""),
    "ids and a stray empty row": sheet("sentence|word|tag", "{s}|{word}|{ner}").replace(
        "1,Lee", "\n1,Lee"
    ),
    "MeCab": table("{word}\t{pos}\t*\t*\t{ner}").replace("CD\t*\t*", "CD"),
    "CoNLL-U Plus": "# global.columns = FORM UPOS\n" + table("{word}\t{ner}", "# newpar\n"),
    "ids last": "# global.columns = FORM UPOS ID\n" + table("{word}\t{ner}\t{i}", "du\t_\t1-2\n"),
    "empty columns": table("\t{word}\t\t{ner}\t"),
    "pandas": sheet("|sentence_id|words|labels", "{row}|{s}|{word}|{ner}"),
    "whole text too": sheet("text|token|label", "It is {s} .|{word}|{ner}", gaps=True),
    "notes": sheet("Word|Tag|Notes", "{word}|{ner}|", gaps=True, delimiter="\t"),
    "all quoted": sheet("Word|Tag", "{word}|{ner}", gaps=True, quoting=csv.QUOTE_ALL),
    "all quoted, tabs": sheet("", "{word}|{ner}", True, quoting=csv.QUOTE_ALL, delimiter="\t"),
    "Excel's text": table("{word}\t{ner}").replace('"', '""""').replace(",", '","'),
    "Excel's CoNLL-U": sheet("", CONLLU, gaps=True, delimiter="\t"),
    "R": '"word" "tag"\n' + table('"{i}" "{word}" "{ner}"').replace('"""', '"\\""'),
    "typed commas": table("{word},{ner}"),
    "doubled endings": sheet("sentence|word|tag", "{s}|{word}|{ner}").replace("\n", "\r\n"),
    "double-spaced": table("{word} {ner}").replace("\n", "\n\n"),
    "heading in capitals": "WORD\tBIO\n" + table("{word}\t{ner}"),
    "heading in part unknown": "word\tpos\tkind\n" + table("{word}\t{pos}\t{ner}"),
    "heading as a comment": "# tag\tword\n" + table("{ner}\t{word}"),
    "ideographic spaces": pairs("{word}/{ner}", "\u3000"),
    "hash marks": pairs("{word}#{ner}").replace("\n##", "\n ##"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_needs_no_option(saved, name):
    assert read_tagged(saved(FORMS[name])) == list(zip(WORDS, NER, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "Word\tPOS\n" + table("{word}\t{pos}"),
        table("{word},{pos}"),
        table("{i}\t{word}\t_\t{pos}\t{pos}\t_\t0\tROOT\t_\t_"),
        "\n\n\t" + pairs("{word}/{pos}").replace("\n", "\n\n\t"),
    ],
    ids=["a heading that is a tag too", "a comma tagged as one", "CoNLL-X", "Brown"],
)
def test_parts_of_speech(saved, content):
    assert read_tagged(saved(content)) == list(zip(WORDS, POS, strict=True))


DOUBTS = {
    "GermEval": (GERMEVAL, "column 3 has 'O', 'B-LOC'.*give --column", {"column": "3"}),
    "lemmas last": (table("{word}\t{ner}\t{word}"), "give --column", {"column": "2"}),
    "parts of speech last": (table("{word} {ner} {pos}"), "give --column", {"column": "-2"}),
    "MIT": (
        table("{ner}\t{word}"),
        "column 2 looks more like words.*--word-column",
        {"word_column": "2"},
    ),
    "HIPE": (
        "TOKEN\tNE-LIT\tSEG\tMISC\n" + table("{word}\t{ner}\t{pos}\t_", "# hipe:id = {s}\n"),
        r"column 2 \(ne-lit\) has 'O'.*--column",
        {"column": "ne-lit"},
    ),
    "unnamed ids": (
        table("{s}\t{word}\t{ner}", after=""),
        "--sentence-column 1",
        {"sentence_column": "1"},
    ),
    "ids last": (
        table("{word}\t{ner}\t{s}", after=""),
        "--sentence-column 3",
        {"sentence_column": "3"},
    ),
    "ids of another name": (
        sheet("doc|id|token|label", "d1|{s}|{word}|{ner}"),
        "--sentence-column 2",
        {"sentence_column": "doc,id"},
    ),
    "numbers that repeat": (
        table("{i}\t{word}\t{ner}", after="").replace("3\t", "2\t"),
        "--number-column 1",
        {"number_column": "1"},
    ),
    "numbers of paragraphs": (
        table("{s} {word} {ner}").replace("1 said", "7 said"),
        "--sentence-column none",
        {"sentence_column": "none"},
    ),
    "ids with letters": (
        table("s{s}\t{word}\t{ner}", after=""),
        "looks more like words.*--word-column",
        {"word_column": "2", "sentence_column": "1"},
    ),
    "numbers last": (table("{word} {ner} {i}"), "give --column", {"column": "2"}),
    "another separator": (table("{word}~{ner}"), "give --separator", {"separator": "~"}),
    "unknown heading": (
        "Palavra\tClasse\n" + table("{word}\t{ner}"),
        "--heading 1 if it is",
        {"heading": 1},
    ),
    "long title": (
        "".join(f"line {n} of the title\n" for n in range(12)) + table("{word} {ner}"),
        ":1: expected 2 columns.*--heading",
        {"heading": 12},
    ),
    "ragged": (
        table("{word} {pos} * {ner}").replace("CD *", "CD"),
        "expected 4 columns, but got 3.*--ragged",
        {"ragged": True, "column": "-1"},
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_an_option_settles_a_doubt(saved, name):
    content, message, options = DOUBTS[name]
    with pytest.raises(ValueError, match=message):
        read_tagged(saved(content))
    assert read_tagged(saved(content), **options) == list(zip(WORDS, NER, strict=True))


def test_ontonotes_has_a_column_for_each_predicate(saved):
    with pytest.raises(ValueError, match="--ragged"):
        read_tagged(saved(ONTONOTES), "5", "4")
    assert read_tagged(saved(ONTONOTES), "5", "4", ragged=True) == list(
        zip(WORDS, POS, strict=True)
    )


def test_two_separators_may_suit_a_file(saved):
    path = saved("a noun,common X\nb verb,plain Y\n")
    with pytest.raises(ValueError, match="could both separate columns; give --separator"):
        read_tagged(path)
    assert read_tagged(path, "3", separator="space") == [(["a", "b"], ["X", "Y"])]


def test_a_word_s_parts_may_share_its_number(saved):
    path = saved("1\t민수\tB\n1\t가\tO\n2\t가\tO\n2\t다\tO\n\n" * 3)
    assert read_tagged(path) == [(["민수", "가", "가", "다"], list("BOOO"))] * 3


def test_a_row_that_is_cut_short_gives_no_tag(saved):
    with pytest.raises(ValueError, match=":11: expected 4 columns, but got 3"):
        read_tagged(saved(table("{word}\t{pos}\t*\t{ner}").replace("CD\t*\tO", "CD\t*")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("\t{ner}"), "the words or the tags are missing"),
        (sheet("word|tag", "|{ner}"), r"column 1 \(word\) is empty"),
        (table("{i}\t\t{ner}"), "the words or the tags are missing"),
        (table("{i}\t_\t_\t{pos}\t_\t_\t0\tdep\t_\t_"), r"column 2 \(form\) is empty"),
        (table("{i}\t\t{word}\t{pos}\t_\t_\t0\tdep\t_\t_"), r"column 2 \(form\) is empty"),
        (
            table(CONLLU).replace("|", "\t").replace("\n2\t", "\n#REF!\t"),
            ":2: expected a word's number",
        ),
        ("text\tlabels\nAda saw Oslo\tB O B\nwe left it\tO O O\n", "has whole sentences"),
        ("text_a\tlabel\n我\2去\2了\tO\2O\2O\n他\2来\2了\tO\2O\2O\n", "has whole sentences"),
        ('{"tokens": ["a"], "tags": ["O"]}\n' * 3, "this is JSON"),
        (pairs("{word}") + "One more line\n", "expected CoNLL-U, a word and its tag on each line"),
        ("a/X b/Y c/X\nd/X e/Y f/g/\n", ":2: expected word/TAG"),
    ],
)
def test_what_has_no_tagged_words_is_refused(saved, content, message):
    with pytest.raises(ValueError, match=message):
        read_tagged(saved(content))


@pytest.mark.parametrize(
    ("content", "words", "tags"),
    [
        ("我0 O\n南0 B\n京1 I\n10 O\n", "我 南 京 1", "O B I O"),
        ("w0 O\nw1 B\nw2 I\n", "w0 w1 w2", "O B I"),
        ("19980101-01-001-001/m  [中央/n  电台/n]nt  [/w\n", "中央 电台 [", "n n w"),
        ("[中央/n 电台/n]/nt 说/v\n", "中央 电台 说", "n n v"),
        ("[sic]_X runs_S[dcl] [a_X\n", "[sic] runs [a", "X S[dcl] X"),
        ("1/2/CD $// //SYM a/DT\n", "1/2 $ / a", "CD / SYM DT"),
        ("a_1\tB_X\nb_2\tI_X\n", "a_1 b_2", "B_X I_X"),
        ("word,sent\ngood,+\nfine,+\nbad,-\n", "good fine bad", "+ + -"),
        ("label,word\n0,a\n0,b\n0,c\n1,d\n", "a b c d", "0 0 0 1"),
        ("A B-1\nA I-1\nC B-2\nC I-2\nA O\n", "A A C C A", "B-1 I-1 B-2 I-2 O"),
    ],
)
def test_markup_is_told_from_words_and_tags(saved, content, words, tags):
    assert read_tagged(saved(content)) == [(words.split(), tags.split())]


def test_what_was_left_out_is_said():
    def description(content):
        return tagged_file(read_table("data", content.splitlines(), TableOptions())).description

    assert "without the language" in description(FORMS["WikiANN"])
    assert "no break" in description(table("{word} {ner}", after=""))


def test_options_read_a_table_as_it_is(saved):
    path = saved("token\tner_tag\nen:a\tX\nen:b\tO\n")
    assert read_tagged(path) == [(["a", "b"], ["X", "O"])]
    assert read_tagged(path, "2", "1", heading=0)[0].words == ["token", "en:a", "en:b"]


@pytest.mark.parametrize(
    ("line", "words", "tags"),
    [
        ("Ada_B_PER Lee_I_PER left_O plan_B_O", "Ada Lee left plan_B", "B_PER I_PER O O"),
        ("plan_B_NN works_VBZ well_RB", "plan_B works well", "NN VBZ RB"),
    ],
)
def test_the_mark_may_be_inside_a_chunk_tag(tmp_path, line, words, tags):
    (tmp_path / "pairs").write_text(f"{line}\n" * 3)
    assert read_tagged(str(tmp_path / "pairs")) == [(words.split(), tags.split())] * 3
