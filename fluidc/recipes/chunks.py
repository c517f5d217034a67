"""The chunks that tags such as `B-PER` mark, in BIO, IOE, BIOES, BILOU, BMES and their like."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence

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


def marks_chunks(tags: Collection[str]) -> bool:
    """Whether all are of a scheme, and some can make a chunk of several words."""
    return all(map(_parsed, tags)) and any(_role_and_type(tag)[0] in "BI" for tag in tags)


def has_roles(tags: Collection[str]) -> bool:
    """Whether these distinct tags are of a scheme, but perhaps for some slips."""
    named = [tag for tag in tags if tag not in _OUTSIDE]
    roles = list(filter(None, map(_parsed, named)))
    has_types = any(kind for _, kind in roles)
    is_usual = 2 * len(roles) > len(named) and (has_types or any(r in "BI" for r, _ in roles))
    return is_usual or (has_types and "O" in tags)


def mark_entities(counts: Counter[str]) -> bool:
    """Whether tags with these counts mark entities. If that is doubtful, it raises ValueError."""
    if has_roles(counts):
        if strays := [tag for tag in counts if not _parsed(tag)]:
            example = max(set(counts) - {*strays, *_OUTSIDE}, key=lambda tag: (counts[tag], tag))
            raise ValueError(
                f"tags such as {example!r} mark entities, but {strays[0][:60]!r} has no such "
                "prefix. Mend it, or give --entities to count it as an entity of one word, or "
                "--no-entities"
            )
        return True
    commonest = counts.most_common(1)[0][0]
    if commonest in _OUTSIDE and not all(map(str.isdecimal, counts)):
        return True
    if "O" in counts:
        raise ValueError(
            "the tag 'O' may mean that a word is in no entity, but it is not the commonest; give "
            "--entities or --no-entities"
        )
    return False


def with_roles(sentences: Sequence[list[str]]) -> list[list[str]]:
    """For tags without prefixes, of which each run is an entity."""
    return [[tag if tag in _OUTSIDE else f"I-{tag}" for tag in tags] for tags in sentences]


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
