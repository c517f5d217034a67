"""Tagged sentences from CoNLL-U, columns and word/TAG lines."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.columns import (
    CONLLU_COLUMNS,
    SAMPLED_LINES,
    SPACED_FIELD,
    TAG_NAME,
    WORD_NUMBER,
    Layout,
    Row,
    data_lines,
    layout_of,
    most,
    named_words,
    read_rows,
)
from fluidc.recipes.text import excerpt, line_error, read_lines, source_name

LONGEST_LINE = 1_000_000
BLANK_WORD = " "

_PAIR_MARKS = "/_|#\\"
_ENDS_IN_ROLE = re.compile(r".+_[BIESLUMW]")
_JSON = re.compile(r'\[?\s*\{\s*"[^"]+"\s*:')
# WikiANN puts the language before each word. Weibo NER numbers the characters of each word.
_AFTER_LANGUAGE = re.compile(r"(?:[a-z]{2,3}(?:-[a-z-]+)?|simple):(.+)")
_BEFORE_PLACE = re.compile(r"(.{1,4}?)[0-9]{1,3}")
# The People's Daily corpus numbers its lines, and brackets compounds: [word/tag word/tag]tag.
_LINE_ID = re.compile(r"[0-9]{8}-[0-9]{2}-[0-9]{3}-[0-9]{3}/m")
_COMPOUND_END = re.compile(r"(.+/\w+)\]/?\w+")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


class TaggedFile(NamedTuple):
    sentences: list[Sentence]
    # What was understood, for the user to check.
    description: str
    # The name of the tags' column, if it has one.
    column: str = ""


class NoSuchColumn(ValueError):
    """An option names a column that the file does not have."""


def read_tagged(path: str, column: str = "", word_column: str = "") -> list[Sentence]:
    """The file's sentences. A column is given by its number, from 1, or by its name."""
    return read_tagged_file(path, column, word_column).sentences


def read_tagged_file(
    path: str, column: str = "", word_column: str = "", encoding: str | None = None
) -> TaggedFile:
    return parse_tagged(path, read_lines(path, encoding, LONGEST_LINE), column, word_column)


def parse_tagged(path: str, lines: Sequence[str], column: str, word_column: str) -> TaggedFile:
    if _JSON.match("".join(data_lines(lines)[:3])):
        raise ValueError(
            f"{source_name(path)}: this is JSON; write a word and its tag on each line instead"
        )
    if mark := pair_mark(lines):
        if word_column not in ("", "1"):
            raise NoSuchColumn(f"{source_name(path)}: in word{mark}TAG lines the word comes first")
        layout, word_at = Layout("", _pair_width(lines, mark)), 0
        groups = read_pairs(path, lines, mark)
    else:
        layout = layout_of(lines)
        word_at = word_position(path, layout, word_column)
        groups = read_rows(path, lines, layout)
    if not groups:
        raise ValueError(f"{source_name(path)}: there are no tagged words")
    check_words(path, layout, groups, word_at, is_chosen=bool(word_column))
    tag_at = tag_position(path, layout, groups, column, word_at)
    for number, fields in itertools.chain(*groups):
        if not fields[tag_at].strip():
            problem = f"the word or its tag is empty in {excerpt(lines[number - 1])}"
            raise line_error(path, number, problem)
    word_lists, omitted = words_of(groups, word_at)
    sentences = [
        Sentence(words, [row.fields[tag_at].strip() for row in rows])
        for words, rows in zip(word_lists, groups, strict=True)
    ]
    form = "CoNLL-U" if layout.is_conllu else f"{layout.width} columns"
    if mark:
        form = "word" + f"{mark}TAG" * (layout.width - 1) + " pairs"
    facts = [form]
    if not mark or layout.width > 2:
        facts.append(f"words in {_column_text(layout, word_at)}{omitted}")
        facts.append(f"tags in {_column_text(layout, tag_at)}")
    if layout.preamble:
        facts.append(f"below the heading {excerpt(lines[layout.preamble - 1].strip())}")
    if layout.is_double_spaced:
        facts.append("double-spaced")
    if len(sentences) == 1:
        facts.append("with no break between sentences")
    return TaggedFile(sentences, ", ".join(facts), layout.names[tag_at] if layout.names else "")


def _column_text(layout: Layout, position: int) -> str:
    name = layout.names[position] if layout.names else ""
    return f"column {position + 1}" + (f" ({name})" if name else "")


def words_of(groups: list[list[Row]], word_at: int) -> tuple[list[list[str]], str]:
    """Each sentence's words, and a remark if a corpus's markup was taken off every one."""
    sentences = [[row.fields[word_at] or BLANK_WORD for row in rows] for rows in groups]
    distinct = set(itertools.chain(*sentences))
    is_chinese = most(["\u4e00" <= word[0] <= "\u9fff" for word in distinct])
    markups = [(_AFTER_LANGUAGE, " without the language before them")]
    if is_chinese:
        markups.append((_BEFORE_PLACE, " without the number after them"))
    for pattern, remark in markups:
        bare = {word: match[1] for word in distinct if (match := pattern.fullmatch(word))}
        if len(bare) == len(distinct) > 1:
            return [[bare[word] for word in words] for words in sentences], remark
    return sentences, ""


def word_position(path: str, layout: Layout, choice: str) -> int:
    """Where the words are. The layout no longer takes a chosen column for numbers or ids."""
    if choice:
        position = _chosen_position(path, layout, "--word-column", choice, 1)
        layout.counters = [place for place in layout.counters if place != position]
        layout.sentence_ids = [place for place in layout.sentence_ids if place != position]
        return position
    if (named := named_words(layout.names)) is not None:
        return named
    return len(layout.counters) + len(layout.sentence_ids)


def check_words(
    path: str, layout: Layout, groups: list[list[Row]], word_at: int, is_chosen: bool
) -> None:
    """Refuse a column of words that has none, or that was only guessed and looks wrong."""
    columns = sampled_columns(groups)
    words, subject = columns[word_at], f"{source_name(path)}: {_column_text(layout, word_at)}"
    if sum(word.strip() in ("", "_") for word in words) > 0.9 * len(words):
        raise ValueError(f"{subject} is empty, but should have the words; give --word-column")
    if is_chosen:
        return
    # LAC's tables join a sentence's characters with U+0002.
    if most([len(word.replace("\2", " ").split()) > 2 for word in words]):
        raise ValueError(
            f"{subject} has whole sentences, such as {excerpt(max(words, key=len))}; "
            "put each word on a line of its own, or give --word-column"
        )
    if named_words(layout.names) is not None:
        return
    distinct = set(words)
    for position, values in enumerate(map(set, columns)):
        if position == word_at or position in layout.sentence_ids:
            continue
        if all(map(WORD_NUMBER.fullmatch, values)) or marks_chunks([*values]):
            continue
        if len(values) > 2 * len(distinct) or ("O" in distinct and marks_chunks([*distinct])):
            raise ValueError(
                f"{source_name(path)}: column {position + 1} looks more like words than column "
                f"{word_at + 1}; the word must come first, or else give --word-column"
            )


def sampled_columns(groups: list[list[Row]]) -> list[tuple[str, ...]]:
    rows = itertools.islice(itertools.chain(*groups), 20 * SAMPLED_LINES)
    return list(zip(*(row.fields for row in rows), strict=True))


def tag_position(
    path: str, layout: Layout, groups: list[list[Row]], choice: str, word_at: int
) -> int:
    if choice:
        first = word_at + 2 if word_at + 1 < layout.width else 1
        position = _chosen_position(path, layout, "--column", choice, first)
    elif "upos" in layout.names:
        position = layout.names.index("upos")
    else:
        position = _likely_tags(path, layout, sampled_columns(groups), word_at)
    if position == word_at:
        raise ValueError(
            f"{source_name(path)}: column {position + 1} cannot hold both the words and the tags; "
            "give --word-column and --column"
        )
    return position


def _likely_tags(path: str, layout: Layout, columns: list[tuple[str, ...]], word_at: int) -> int:
    """A column that is named for tags, or else the last of all, unless that is doubtful."""
    taken = {word_at, *layout.counters, *layout.sentence_ids}
    free = [position for position in range(layout.width) if position not in taken]
    if not free:
        raise ValueError(
            f"{source_name(path)}: there are only numbers and one more column, so the words or "
            "the tags are missing; if the numbers are the words, give --word-column"
        )
    last = free[-1]
    chunked = [position for position in free if marks_chunks([*set(columns[position])])]
    named = [p for p in free if layout.names and TAG_NAME.fullmatch(layout.names[p])]
    if layout.width - 1 in named:
        return layout.width - 1
    if named:
        entities = [position for position in chunked if position in named or chunked == [last]]
        return (entities or named)[-1]
    if layout.is_ragged:
        is_doubtful = True
    elif layout.names or layout.counters:
        # Such tables often end in heads, nested entities or notes.
        is_doubtful = chunked != [last]
    else:
        pairs = zip(columns[word_at], columns[last], strict=True)
        # These would be lemmas.
        is_doubtful = most([word.lower() == value.lower() for word, value in pairs])
    if is_doubtful and len(free) > 1:
        choices = "; ".join(
            f"{_column_text(layout, position)} has {_examples(columns[position])}"
            for position in free[:12]
        )
        raise ValueError(f"{source_name(path)}: choose the tags with --column: {choices}")
    return last


def _examples(values: Sequence[str]) -> str:
    return ", ".join(excerpt(value) for value, _ in Counter(values).most_common(3))


def _chosen_position(path: str, layout: Layout, option: str, choice: str, first: int) -> int:
    if choice in layout.names:
        return layout.names.index(choice)
    if choice.isdecimal() and 1 <= int(choice) <= layout.width:
        return int(choice) - 1
    names = filter(None, layout.names[first - 1 :])
    choices = ", ".join([*names, f"a number from {first} to {layout.width}"])
    raise NoSuchColumn(
        f"{source_name(path)}: {option} is '{choice}', but this file takes {choices}"
    )


def pair_mark(lines: Sequence[str]) -> str:
    """What joins words to tags, if nearly everything in these lines is such a pair."""
    rows = data_lines(lines)
    items = [item for row in rows for item in row.split()]
    # The cells of a table may have the mark too.
    if most(["," in item[1:-1] or ";" in item[1:-1] for item in items]):
        return ""
    if len({len(row.split()) for row in rows}) == 1 and all("\t" in row.strip() for row in rows):
        return ""
    for mark in _PAIR_MARKS:
        if sum(mark in item[1:-1] for item in items) > 0.8 * len(items):
            return mark
    return ""


def _pair_width(lines: Sequence[str], mark: str) -> int:
    """2, or more if nearly every word has several tags, as in `word|POS|NER`."""
    counts = sorted(item[1:].count(mark) for row in data_lines(lines) for item in row.split())
    return 1 + max(counts[len(counts) // 20], 1) if len(counts) > 2 else 2


def read_pairs(path: str, lines: Sequence[str], mark: str) -> list[list[Row]]:
    """Each word with its tags, sentence by sentence."""
    width = _pair_width(lines, mark)
    # With one pair on each line, blank lines end the sentences.
    is_vertical = all(len(line.split()) == 1 for line in data_lines(lines))
    sentences: list[list[Row]] = [[]]
    for number, line in enumerate(lines, 1):
        if not is_vertical or not line.strip():
            sentences.append([])
        if line.startswith("# ") or not line.strip():
            continue
        for item in _without_compounds(_items(line, mark)):
            # The last character belongs to the tag, even if it is the mark.
            *fields, tag = item[:-1].rsplit(mark, width - 1)
            tag += item[-1]
            if len(fields) != width - 1 or (tag != mark and tag.endswith(mark)):
                expected = "word" + f"{mark}TAG" * (width - 1)
                raise line_error(path, number, f"expected {expected}, but got {excerpt(item)}")
            sentences[-1].append(Row(number, [*fields, tag]))
    if mark == "_" and width == 2:
        _move_roles_to_tags(list(itertools.chain(*sentences)))
    return [rows for rows in sentences if rows]


def _move_roles_to_tags(rows: list[Row]) -> None:
    """In `Ada_B_PER left_O`, the last mark is inside the tag."""
    in_chunks = [row.fields for row in rows if row.fields[1] != "O"]
    if all(_ENDS_IN_ROLE.fullmatch(word) for word, _ in in_chunks):
        for fields in in_chunks:
            word, _, role = fields[0].rpartition("_")
            fields[:] = word, f"{role}_{fields[1]}"


def _items(line: str, mark: str) -> list[str]:
    items: list[str] = []
    for field in SPACED_FIELD.findall(line):
        # A no-break or ideographic space may be between pairs, or inside a word.
        pieces = field.split()
        items += pieces if all(mark in piece for piece in pieces) else [field]
    return items[1:] if items and _LINE_ID.fullmatch(items[0]) else items


def _without_compounds(items: list[str]) -> list[str]:
    plain, opened = list(items), []
    for place, item in enumerate(items):
        if item.startswith("[") and not item.startswith("[/"):
            opened.append(place)
        if opened and (end := _COMPOUND_END.fullmatch(item)):
            plain[place] = end[1]
            start = opened.pop()
            plain[start] = plain[start][1:]
    return plain


def read_as_version_1(path: str, column: str, encoding: str | None = None) -> TaggedFile:
    """The sentences that a folder of version 1 was trained on, so that it can resume.

    That version took titles, most headings and some comments for words. This must never change,
    and checks little, since the folder's digest shows whether the result is the same.
    """
    metadata, quoted = re.compile(r"# ?[\w.]+( id)? = "), re.compile(r'"([^"]|"")+"')
    heading = re.compile(r"(words?|tokens?|form|text) (tags?|labels?|[ux]?pos|ner|chunk)", re.I)

    def splits(line: str) -> list[list[str]]:
        between_tabs = [field.strip(" ") for field in line.split("\t")]
        return [SPACED_FIELD.findall(line), between_tabs, line.split()]

    lines = [line.strip(" \t") for line in read_lines(path, encoding)]
    rows = [line for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    rows = rows[:1000]
    widths = Counter(n for row in rows for n in dict.fromkeys(map(len, splits(row))) if n > 1)
    width = widths.most_common(1)[0][0] if widths else 2
    numbered = sum(bool(WORD_NUMBER.fullmatch(row.split()[0])) for row in rows)
    is_conllu = width == len(CONLLU_COLUMNS) and 2 * numbered > len(rows)
    layout = Layout("", width, CONLLU_COLUMNS if is_conllu else ())
    tag_at = _chosen_position(path, layout, "--column", column or str(4 if is_conllu else width), 2)
    sentences = [Sentence([], [])]
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences.append(Sentence([], []))
            continue
        fields = next((split for split in splits(line) if len(split) == width), None)
        may_be_comment = not sentences[-1].words and (metadata.match(line) or fields is None)
        if line.startswith("#") and (is_conllu or may_be_comment):
            continue
        if fields is None:
            raise line_error(path, number, f"expected {width} columns in {excerpt(line)}")
        if is_conllu and not fields[0].isdecimal():
            continue
        if is_conllu and fields[0] == "1":
            sentences.append(Sentence([], []))
        if not is_conllu:
            quotes_all = all(map(quoted.fullmatch, fields))
            for place, field in enumerate(fields):
                if quotes_all or ('""' in field and quoted.fullmatch(field)):
                    fields[place] = field[1:-1].replace('""', '"')
            if number == 1 and heading.fullmatch(f"{fields[0]} {fields[-1]}"):
                continue
        sentences[-1].words.append(fields[int(is_conllu)])
        sentences[-1].tags.append(fields[tag_at].strip())
    if not (sentences := [sentence for sentence in sentences if sentence.words]):
        raise ValueError(f"{source_name(path)}: there are no tagged words")
    return TaggedFile(sentences, "read as when this folder was first trained")
