"""`fluidc predict` and `fluidc evaluate` with a tagger."""

import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from fluidc.recipes import tagged_text
from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.columns import TAG_NAME, WORD_NAME, Layout, data_lines, layout_of
from fluidc.recipes.evaluation import score_table
from fluidc.recipes.tagger import Tagger, check_lengths
from fluidc.recipes.text import arriving_lines, source_name

FORMATS = ("text", "table", "pairs")
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
_CONLLU_ROW = re.compile(r"[0-9][-.0-9]*(\t[^\t]*){9}")


def predict(
    model: Tagger,
    path: str,
    format: str = "",
    split: str = "",
    column: str = "",
    word_column: str = "",
) -> None:
    groups = arriving_lines(path, tagged_text.LONGEST_LINE)
    lines: list[str] = []
    for group in groups:
        lines += group
        if any(map(str.strip, group)):
            break
    if not format and (column or word_column):
        format = "table"
    elif not format and (split or _format_of(lines, model) == "text"):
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
        _print_tags(model, path, (sentence.words for sentence in pairs))
    else:
        _predict_table(model, path, lines, column, word_column)


def _format_of(lines: Sequence[str], model: Tagger) -> str:
    """A file in a training format shows itself by its markup, or by the model's own tags."""
    rows, tags = data_lines(lines), {*model.vocabulary["tags"], "_"}
    if not rows:
        return "table" if any(map(str.strip, lines)) and _has_markup(lines) else "text"
    if mark := tagged_text.pair_mark(lines):
        items = [item for row in rows for item in row.split()]
        if 2 * sum(item.rpartition(mark)[2] in tags for item in items) > len(items):
            return "pairs"
    layout = layout_of(lines)
    is_heading = any(map(WORD_NAME.fullmatch, layout.names)) and "\t" in "".join(rows)
    if is_heading and any(map(TAG_NAME.fullmatch, layout.names)):
        return "table"
    if _has_markup(lines) or _CONLLU_ROW.fullmatch(rows[0]):
        return "table"
    if len(rows) == 1 and "\t" not in rows[0] and layout.width > 2:
        return "text"
    table = [fields for row in rows if (fields := layout.fields(row))]
    for values in zip(*table, strict=True):
        if 2 * sum(value in tags for value in values) > len(rows):
            return "table"
    return "text"


def _has_markup(lines: Sequence[str]) -> bool:
    first = next(line for line in lines if line.strip())
    return bool(tagged_text.METADATA.match(first)) or first.startswith("-DOCSTART-")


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
    if layout.width == 2 and 2 * sum(map(bool, map(layout.fields, lines))) < len(data_lines(lines)):
        layout = Layout("", 1)
    if not layout.names:
        word_column = word_column or model.settings["word_column"]
    groups = tagged_text.read_rows(path, lines, layout)
    word_at = tagged_text.word_position(path, layout, word_column) if layout.width > 1 else 0
    sentences = [[row.fields[word_at] or tagged_text.BLANK_WORD for row in rows] for rows in groups]
    if not layout.is_conllu:
        if column:
            raise ValueError(f"{source_name(path)}: --column is for CoNLL-U, which this is not")
        _print_tags(model, path, sentences)
        return
    if not column:
        are_universal = set(model.vocabulary["tags"]) <= set(_UPOS.split())
        usual = "upos" if are_universal else "xpos"
        names = [*model.vocabulary["column"], model.settings["column"], usual]
        column = next((name for name in names if name in layout.names), "")
    tag_at = tagged_text.tag_position(path, layout, column, word_at)
    check_lengths(source_name(path), sentences)
    for rows, tags in zip(groups, model.tag(sentences), strict=True):
        for (number, fields), tag in zip(rows, tags, strict=True):
            fields[tag_at] = tag
            lines[number - 1] = "\t".join(fields)
    sys.stdout.writelines(f"{line}\n" for line in lines)


def evaluate(model: Tagger, path: str, column: str | None, word_column: str | None) -> None:
    file = tagged_text.read_tagged_file(
        path,
        model.settings["column"] if column is None else column,
        model.settings["word_column"] if word_column is None else word_column,
    )
    sentences = [sentence.words for sentence in file.sentences]
    check_lengths(source_name(path), sentences)
    labels = [sentence.tags for sentence in file.sentences]
    if set(model.vocabulary["tags"]).isdisjoint(itertools.chain(*labels)):
        raise ValueError(
            f"{source_name(path)}: the tagger knows none of its tags; choose them with --column"
        )
    guesses, labels = model.where_tagged(model.tag(sentences), labels)
    agreements = list(map(str.__eq__, itertools.chain(*labels), itertools.chain(*guesses)))
    print(f"{source_name(path)}: {file.description}")
    print(f"accuracy {sum(agreements) / max(len(agreements), 1):.4f} on {len(agreements):,} words")
    print(score_table(guesses, labels, marks_chunks(model.vocabulary["tags"])))
