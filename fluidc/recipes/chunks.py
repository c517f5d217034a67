"""The chunks that tags such as `B-PER` mark, in BIO, IOE, BIOES, BILOU, BMES and their like."""

import itertools
import re
from collections.abc import Sequence

# A chunk's first word, its end (exclusive) and its type.
Chunk = tuple[int, int, str]

_ROLE_FIRST = re.compile(r"([BIMESLUW])(?:[-_](.+))?")
_ROLE_LAST = re.compile(r"(.+)[-_]([BIMESLUW])")
_LOWER_CASE_ROLE = re.compile(r"([bimesluw])(?:[-_](.+))?")
# Some copies of the MSRA corpus have a zero.
_OUTSIDE = ("O", "o", "0")
_SYNONYMS = {"M": "I", "L": "E", "U": "S", "W": "S"}


def _parsed(tag: str) -> tuple[str, str] | None:
    """The role, one of BIOES, and the type."""
    if tag in _OUTSIDE:
        return "O", ""
    if match := _ROLE_FIRST.fullmatch(tag):
        role, kind = match[1], match[2] or ""
    elif match := _ROLE_LAST.fullmatch(tag):
        role, kind = match[2], match[1]
    elif match := _LOWER_CASE_ROLE.fullmatch(tag):
        role, kind = match[1].upper(), match[2] or ""
    else:
        return None
    return _SYNONYMS.get(role, role), kind


def _role_and_type(tag: str) -> tuple[str, str]:
    # Held-out data may have a tag of no scheme, which counts as a chunk of one word.
    return _parsed(tag) or ("S", tag)


def marks_chunks(tags: Sequence[str]) -> bool:
    return all(map(_parsed, tags)) and any(_role_and_type(tag)[0] in "BI" for tag in tags)


def chunks_of(tags: Sequence[str]) -> list[Chunk]:
    """As in the CoNLL evaluation, any tag but O may begin a chunk."""
    chunks: list[Chunk] = []
    open_type = None
    for place, (role, kind) in enumerate(map(_role_and_type, tags)):
        if role in "IE" and kind == open_type:
            chunks[-1] = (chunks[-1][0], place + 1, kind)
        elif role != "O":
            chunks.append((place, place + 1, kind))
        open_type = kind if role in "BI" else None
    return chunks


def all_chunks(sentences: Sequence[list[str]]) -> set[tuple[int, Chunk]]:
    return {(number, chunk) for number, tags in enumerate(sentences) for chunk in chunks_of(tags)}


def count_chunks(guesses: Sequence[list[str]], labels: Sequence[list[str]]) -> list[int]:
    """The guessed, true and matching chunks of these sentences."""
    guessed, true = all_chunks(guesses), all_chunks(labels)
    return [len(guessed), len(true), len(guessed & true)]


def illegal_transitions(tags: Sequence[str], sentences: Sequence[list[str]]) -> list[str]:
    """`before<TAB>after` for the pairs that the sentences' scheme forbids. An edge is empty."""
    parsed = {tag: _role_and_type(tag or "O") for tag in ["", *tags]}
    # Each chunk's roles, such as "BII".
    spellings = [
        "".join(_role_and_type(tag)[0] for tag in sentence[start:end])
        for sentence in sentences
        for start, end, _ in chunks_of(sentence)
    ]
    # The majority decides, so that a few slips in the data do not change the scheme. Long chunks
    # tell the most: a scheme may have S for one word, and yet no E.
    telling = [roles for roles in spellings if len(roles) > 1] or spellings
    marks_starts = 2 * sum(roles[0] in "BS" for roles in telling) > len(telling)
    marks_ends = 2 * sum(roles[-1] in "ES" for roles in telling) > len(telling)
    never_first = {"I", "E"} if marks_starts else set()
    never_last = {"B", "I"} if marks_ends else set()
    if "S" not in spellings:
        # Then B or E is also for a chunk of one word.
        alone = {"B", "E"}.intersection(spellings)
        never_first -= alone if marks_ends else set()
        never_last -= alone if marks_starts else set()

    def is_legal(before: str, after: str) -> bool:
        (role, kind), (next_role, next_kind) = parsed[before], parsed[after]
        if role in "BI" and next_role in "IE" and kind == next_kind:
            return True
        if next_role in never_first or role in never_last:
            return False
        # IOB1 and IOE1 mark only the border between two chunks of one type.
        is_border = "O" not in (role, next_role) and kind == next_kind
        return is_border or ((marks_starts or next_role != "B") and (marks_ends or role != "E"))

    pairs = itertools.product(parsed, repeat=2)
    return [f"{before}\t{after}" for before, after in pairs if not is_legal(before, after)]
