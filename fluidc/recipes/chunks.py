"""The chunks that tags such as `B-PER` mark, in BIO, IOE, BIOES, BILOU, BMES and their like."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.sequence.tagging import chunk_ends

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


def chunks_in(sentences: Sequence[Sequence[str]]) -> list[list[Chunk]]:
    """Each sentence's chunks, as `layers.chunk_eval` finds them: any tag but O may begin one."""
    parsed = {tag: _role_and_type(tag) for tag in set(itertools.chain(*sentences))}
    kinds = sorted({kind for _, kind in parsed.values()})
    # As the scheme IOBES numbers them.
    first = {kind: 4 * number for number, kind in enumerate(kinds)}
    numbers = {
        tag: 4 * len(kinds) if role == "O" else first[kind] + "BIES".index(role)
        for tag, (role, kind) in parsed.items()
    }
    tags = np.array([numbers[tag] for sentence in sentences for tag in sentence], np.int64)
    offsets = [0, *itertools.accumulate(map(len, sentences))]
    found = chunk_ends(tags, np.array(offsets), "IOBES", len(kinds))
    ends, types = (array.tolist() for array in found)
    return [
        [(i - start, ends[i] - start, kinds[types[i]]) for i in range(start, stop) if ends[i]]
        for start, stop in itertools.pairwise(offsets)
    ]


def illegal_transitions(tags: Sequence[str], sentences: Sequence[list[str]]) -> list[str]:
    """`before<TAB>after` for the pairs that the sentences' scheme forbids. An edge is empty."""
    parsed = {tag: _role_and_type(tag or "O") for tag in ["", *tags]}
    # Each chunk's roles, such as "BII".
    spellings = [
        "".join(_role_and_type(tag)[0] for tag in sentence[start:end])
        for sentence, chunks in zip(sentences, chunks_in(sentences), strict=True)
        for start, end, _ in chunks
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
