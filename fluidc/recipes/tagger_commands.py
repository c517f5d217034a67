"""`fluidc predict` and `fluidc evaluate` with a tagger."""

import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from fluidc.recipes import tagged_text
from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.evaluation import score_table, scores_by_type, unknown_tags
from fluidc.recipes.tables.cells import is_csv
from fluidc.recipes.tables.layouts import METADATA, data_lines, layout_of, most
from fluidc.recipes.tables.options import TableOptions, given_options
from fluidc.recipes.tables.pairs import pair_mark
from fluidc.recipes.tables.table import Table
from fluidc.recipes.tagger import Tagger, check_lengths
from fluidc.recipes.text import arriving_lines, print_json, read_lines, source_name

FORMATS = ("text", "table", "pairs")
_UPOS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X"
_PUNCTUATION = frozenset(".,:;!?\"'。")
_CONLLU_ROW = re.compile(r"[0-9][-.0-9]*(\t[^\t]*){9}")


def predict(
    model: Tagger,
    path: str,
    format: str = "",
    split: str = "",
    encoding: str | None = None,
    json: bool = False,
    **table_options: Any,
) -> None:
    groups = arriving_lines(path, encoding, tagged_text.LONGEST_LINE)
    lines: list[str] = []
    for group in groups:
        lines += group
        if any(map(str.strip, group)):
            break
    if not format and table_options:
        format = "table"
    # Text is tagged as it arrives, so its first lines must decide.
    if not format and (split or _format_of(lines, model) == "text"):
        format = "text"
    if format != "text":
        lines += itertools.chain.from_iterable(groups)
        format = format or _format_of(lines, model)
    if split and format != "text":
        raise ValueError(f"--split is for text, not for --format {format}")
    if table_options and format != "table":
        option = next(iter(table_options)).replace("_", "-")
        raise ValueError(f"--{option} is for a table, not for --format {format}")
    if format == "text":
        for group in itertools.chain([lines], groups):
            sentences = [model.splitter.split(line, split) for line in group]
            _print_tags(model, path, filter(None, sentences), json)
    elif format == "pairs":
        table = tagged_text.read_table(path, lines, TableOptions(), mark=pair_mark(lines) or "/")
        _print_tags(model, path, tagged_text.words_of(table)[0], json)
    else:
        _predict_table(model, _table(model, path, lines, table_options), table_options, json)


def _table(model: Tagger, path: str, lines: list[str], given: dict[str, Any]) -> Table:
    trained, columns = given_options(model.settings), model.vocabulary["columns"]
    return tagged_text.read_table(
        path, lines, tagged_text.options_for(lines, given, trained, columns)
    )


def _format_of(lines: Sequence[str], model: Tagger) -> str:
    """A file in a training format shows itself by its markup, or by its tags."""
    rows, tags = data_lines(lines), {*model.vocabulary["tags"], "_"}
    first = next((line for line in lines if line.strip()), "")
    has_markup = bool(METADATA.match(first)) or first.startswith("-DOCSTART-")
    if has_markup and all(len(row.split()) == 1 for row in rows) and not pair_mark(lines):
        return "table"
    if not rows:
        return "text"
    if mark := pair_mark(lines):
        endings = [item.rpartition(mark)[2] for row in rows for item in row.split()]
        if _are_tags(endings, tags):
            return "pairs"
    if _CONLLU_ROW.fullmatch(rows[0]) or _is_word_list(lines, model):
        return "table"
    if (layout := layout_of(lines, TableOptions())).width == 1:
        return "text"
    has_tabs = most(["\t" in row.strip() for row in rows])
    if first.startswith("-DOCSTART-") or (has_markup and has_tabs):
        return "table"
    if (layout.is_conllu and has_markup) or (
        layout.names and (has_tabs or is_csv(layout.separator))
    ):
        return "table"
    if has_tabs and len(rows) > 1 and all(row.split()[0].isdecimal() for row in rows):
        return "table"
    if len(rows) == 1 and not has_tabs and (layout.width > 2 or len(rows[0].split()[-1]) == 1):
        return "text"
    table = [layout.cells(row) for row in rows if layout.fits(row)]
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
    if any(len(model.splitter.pieces(row)) > 1 for row in rows):
        return False
    blocks = itertools.groupby(lines, lambda line: bool(line.strip()))
    lengths = [len(list(block)) for is_filled, block in blocks if is_filled]
    return len(lengths) > 1 and most([length > 1 for length in lengths])


def _print_tags(model: Tagger, path: str, source: Iterable[list[str]], json: bool) -> None:
    check_lengths(source_name(path), sentences := list(source))
    if json:
        for result in model.tag_in_full(sentences):
            print_json(result._asdict() | {"entities": [e._asdict() for e in result.entities]})
    else:
        for words, tags in zip(sentences, model.tag(sentences), strict=True):
            rows = (f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
            sys.stdout.write("".join(rows) + "\n")
    sys.stdout.flush()


def _predict_table(model: Tagger, table: Table, given: dict[str, Any], json: bool) -> None:
    sentences, _ = tagged_text.words_of(table)
    words = list(itertools.chain(*sentences))
    is_inherited = table.options.word_column and "word_column" not in given
    if is_inherited and words and _are_tags(words, {*model.vocabulary["tags"]}):
        problem = f"{table.describe(table.word_at)} had the words in training, but here it has tags"
        raise table.refusal(problem, "word-column")
    if json or not table.layout.is_conllu or is_csv(table.layout.separator):
        if "column" in given:
            raise ValueError("--column is for CoNLL-U that is printed back, which this is not")
        _print_tags(model, table.path, sentences, json)
        return
    check_lengths(source_name(table.path), sentences)
    lines = list(table.lines)
    if sentences:
        tag_at = tagged_text.tag_position(
            table, given.get("column") or _conllu_column(model, table)
        )
        tags = itertools.chain.from_iterable(model.tag(sentences))
        for (number, cells), tag in zip(table.rows(), tags, strict=True):
            lines[number - 1] = "\t".join([*cells[:tag_at], tag, *cells[tag_at + 1 :]])
    sys.stdout.writelines(f"{line}\n" for line in lines)


def _conllu_column(model: Tagger, table: Table) -> str:
    are_universal = set(model.vocabulary["tags"]) <= set(_UPOS.split())
    usual = "upos" if are_universal else "xpos"
    names = [*model.vocabulary["column"], model.settings["column"], usual]
    return next((name for name in names if name in table.layout.names), "")


def evaluate(
    model: Tagger, path: str, encoding: str | None = None, json: bool = False, **table_options: Any
) -> None:
    table = _table(model, path, read_lines(path, encoding, tagged_text.LONGEST_LINE), table_options)
    file = tagged_text.tagged_file(table)
    sentences = [sentence.words for sentence in file.sentences]
    check_lengths(source_name(path), sentences)
    guesses, labels = model.where_tagged(model.tag(sentences), [s.tags for s in file.sentences])
    known, present = set(model.vocabulary["tags"]), list(itertools.chain(*labels))
    if known.isdisjoint(present):
        problem = f"the tagger knows none of its tags ({file.description})"
        raise table.refusal(problem, "column", "word-column")
    accuracy = sum(map(str.__eq__, present, itertools.chain(*guesses))) / len(present)
    by_entity = model.settings["entities"]
    rows = scores_by_type(model.scored(guesses), model.scored(labels), by_entity)
    remarks = sys.stderr if json else sys.stdout
    print(f"{source_name(path)}: {file.description}", file=remarks)
    if unknown := unknown_tags(present, known):
        print(unknown, file=remarks)
    if json:
        totals = {"accuracy": accuracy, "words": len(present), "entities": by_entity}
        print_json(totals | {"all": rows[-1][1], "types": dict(rows[:-1])})
    else:
        print(f"accuracy {accuracy:.4f} on {len(present):,} words")
        print(score_table(rows))
