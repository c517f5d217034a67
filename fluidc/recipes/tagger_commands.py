"""`fluidc predict` and `fluidc evaluate` with a tagger."""

import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from fluidc.recipes import tagged_text
from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.columns import (
    METADATA,
    Layout,
    data_lines,
    is_table,
    layout_of,
    most,
    read_rows,
)
from fluidc.recipes.evaluation import score_table
from fluidc.recipes.tagger import Tagger, check_lengths
from fluidc.recipes.text import arriving_lines, read_lines, source_name

FORMATS = ("text", "table", "pairs")
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
_PUNCTUATION = frozenset(".,:;!?\"'。")
_CONLLU_ROW = re.compile(r"[0-9][-.0-9]*(\t[^\t]*){9}")


def predict(
    model: Tagger,
    path: str,
    format: str = "",
    split: str = "",
    column: str = "",
    word_column: str = "",
    encoding: str | None = None,
) -> None:
    groups = arriving_lines(path, encoding, tagged_text.LONGEST_LINE)
    lines: list[str] = []
    for group in groups:
        lines += group
        if any(map(str.strip, group)):
            break
    if not format and (column or word_column):
        format = "table"
    # Text is tagged as it arrives, so its first lines must decide.
    if not format and (split or _format_of(lines, model) == "text"):
        format = "text"
    if format != "text":
        lines += itertools.chain.from_iterable(groups)
        format = format or _format_of(lines, model)
    if split and format != "text":
        raise ValueError(f"--split is for text, not for --format {format}")
    if (column or word_column) and format != "table":
        raise ValueError(f"--column and --word-column are for a table, not for --format {format}")
    if format == "text":
        for group in itertools.chain([lines], groups):
            _print_tags(model, path, filter(None, (model.split(line, split) for line in group)))
    elif format == "pairs":
        pairs = tagged_text.read_pairs(path, lines, tagged_text.pair_mark(lines) or "/")
        _print_tags(model, path, tagged_text.words_of(pairs, 0)[0])
    else:
        _predict_table(model, path, lines, column, word_column)


def _format_of(lines: Sequence[str], model: Tagger) -> str:
    """A file in a training format shows itself by its markup, or by its tags."""
    rows, tags = data_lines(lines), {*model.vocabulary["tags"], "_"}
    first = next((line for line in lines if line.strip()), "")
    has_markup = bool(METADATA.match(first)) or first.startswith("-DOCSTART-")
    if (
        has_markup
        and all(len(row.split()) == 1 for row in rows)
        and not tagged_text.pair_mark(lines)
    ):
        return "table"
    if not rows:
        return "text"
    if mark := tagged_text.pair_mark(lines):
        endings = [item.rpartition(mark)[2] for row in rows for item in row.split()]
        if _are_tags(endings, tags):
            return "pairs"
    if _CONLLU_ROW.fullmatch(rows[0]) or _is_word_list(lines, model):
        return "table"
    layout = layout_of(lines)
    if not is_table(lines, layout):
        return "text"
    has_tabs = most(["\t" in row.strip() for row in rows])
    if first.startswith("-DOCSTART-") or (has_markup and has_tabs):
        return "table"
    if (layout.is_conllu and has_markup) or (layout.names and (has_tabs or layout.is_csv)):
        return "table"
    if layout.counters and has_tabs and len(rows) > 1:
        return "table"
    if len(rows) == 1 and not has_tabs and (layout.width > 2 or len(rows[0].split()[-1]) == 1):
        return "text"
    table = [fields for row in rows if (fields := layout.fields(row))]
    for position, values in enumerate(zip(*table, strict=True)):
        # Sentences begin with `I`, `A` or `O`.
        may_be_words = position == 0 and not has_tabs and all(len(v) == 1 for v in values)
        if _are_tags(values, tags) and not may_be_words:
            return "table"
    return "text"


def _are_tags(values: Sequence[str], known: set[str]) -> bool:
    """Whether most are the model's tags, or all mark typed chunks."""
    if marks_chunks([*set(values)]) and any(len(value) > 2 for value in values):
        return True
    # A full stop may be a tag, but it also ends the lines of a text.
    are_marks = most([value in _PUNCTUATION for value in values])
    return most([value in known for value in values]) and not are_marks


def _is_word_list(lines: Sequence[str], model: Tagger) -> bool:
    """Whether these are sentences with a word on each line, and blank lines between."""
    rows = data_lines(lines)
    if any(len(model.split(row)) > 1 for row in rows):
        return False
    blocks = itertools.groupby(lines, lambda line: bool(line.strip()))
    lengths = [len(list(block)) for is_filled, block in blocks if is_filled]
    return len(lengths) > 1 and most([length > 1 for length in lengths])


def _print_tags(model: Tagger, path: str, source: Iterable[list[str]]) -> None:
    check_lengths(source_name(path), sentences := list(source))
    for words, tags in zip(sentences, model.tag(sentences), strict=True):
        rows = (f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
        sys.stdout.write("".join(rows) + "\n")
    sys.stdout.flush()


def _predict_table(
    model: Tagger, path: str, lines: list[str], column: str, word_column: str
) -> None:
    layout = layout_of(lines)
    if not is_table(lines, layout):
        layout = Layout("\t", 1)
    choice = word_column or _training_word_column(model, layout)
    word_at = tagged_text.word_position(path, layout, choice)
    groups = read_rows(path, lines, layout)
    if groups:
        tagged_text.check_words(path, layout, groups, word_at, is_chosen=bool(choice))
    sentences, _ = tagged_text.words_of(groups, word_at)
    words = list(itertools.chain(*sentences))
    if choice and not word_column and words and _are_tags(words, {*model.vocabulary["tags"]}):
        raise ValueError(
            f"{source_name(path)}: column {word_at + 1} had the words in training, but here it "
            "has tags; give --word-column"
        )
    if not layout.is_conllu or layout.is_csv:
        if column:
            raise ValueError(f"{source_name(path)}: --column is for CoNLL-U, which this is not")
        _print_tags(model, path, sentences)
        return
    check_lengths(source_name(path), sentences)
    if groups:
        column = column or _conllu_column(model, layout)
        tag_at = tagged_text.tag_position(path, layout, groups, column, word_at)
        for rows, tags in zip(groups, model.tag(sentences), strict=True):
            for (number, fields), tag in zip(rows, tags, strict=True):
                fields[tag_at] = tag
                lines[number - 1] = "\t".join(fields)
    sys.stdout.writelines(f"{line}\n" for line in lines)


def _training_word_column(model: Tagger, layout: Layout) -> str:
    """The --word-column of training, if it can mean the same in this file."""
    choice: str = model.settings["word_column"]
    if choice in layout.names:
        return choice
    is_alike = bool(layout.names) == bool(model.vocabulary["column"])
    return choice if is_alike and choice.isdecimal() and int(choice) <= layout.width else ""


def _conllu_column(model: Tagger, layout: Layout) -> str:
    are_universal = set(model.vocabulary["tags"]) <= set(_UPOS.split())
    usual = "upos" if are_universal else "xpos"
    names = [*model.vocabulary["column"], model.settings["column"], usual]
    return next((name for name in names if name in layout.names), "")


def evaluate(
    model: Tagger,
    path: str,
    column: str | None = None,
    word_column: str | None = None,
    encoding: str | None = None,
) -> None:
    lines = read_lines(path, encoding, tagged_text.LONGEST_LINE)
    try:
        file = tagged_text.parse_tagged(
            path,
            lines,
            model.settings["column"] if column is None else column,
            model.settings["word_column"] if word_column is None else word_column,
        )
    except tagged_text.NoSuchColumn:
        # The file need not be laid out like the training data.
        file = tagged_text.parse_tagged(path, lines, column or "", word_column or "")
    sentences = [sentence.words for sentence in file.sentences]
    check_lengths(source_name(path), sentences)
    labels = [sentence.tags for sentence in file.sentences]
    known = set(model.vocabulary["tags"])
    present = [tag for tag in itertools.chain(*labels) if tag != model.settings["missing"]]
    if known.isdisjoint(present):
        raise ValueError(
            f"{source_name(path)}: the tagger knows none of its tags ({file.description}); "
            "choose them with --column and --word-column"
        )
    guesses, labels = model.where_tagged(model.tag(sentences), labels)
    agreements = list(map(str.__eq__, itertools.chain(*labels), itertools.chain(*guesses)))
    print(f"{source_name(path)}: {file.description}")
    if unknown := [tag for tag in present if tag not in known]:
        examples = ", ".join(list(dict.fromkeys(unknown))[:5])
        print(f"{len(unknown):,} words have tags that the tagger never learnt, such as {examples}")
    print(f"accuracy {sum(agreements) / len(agreements):.4f} on {len(agreements):,} words")
    print(score_table(guesses, labels, marks_chunks(model.vocabulary["tags"])))
