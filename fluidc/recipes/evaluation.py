"""A tagger's precision, recall and F1, in training and for `fluidc evaluate`."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from fluidc.recipes.chunks import Chunk, chunks_in


def count_chunks(
    guesses: Sequence[list[str]], labels: Sequence[list[str]], by_chunk: bool
) -> list[Counter[str]]:
    """The guessed, true and matching chunks of each type. Unless `by_chunk`, each tag is one."""

    def numbered(sentences: Sequence[list[str]]) -> set[tuple[int, Chunk]]:
        if by_chunk:
            found = chunks_in(sentences)
        else:
            found = [[(i, i + 1, tag) for i, tag in enumerate(tags)] for tags in sentences]
        return {(number, chunk) for number, chunks in enumerate(found) for chunk in chunks}

    guessed, true = numbered(guesses), numbered(labels)
    groups = (guessed, true, guessed & true)
    return [Counter(kind for _, (_, _, kind) in group) for group in groups]


def unknown_tags(tags: Iterable[str], known: Container[str]) -> str:
    """A remark on the tags that are sure to count as errors, if there are any."""
    if not (unknown := [tag for tag in tags if tag not in known]):
        return ""
    examples = ", ".join(list(dict.fromkeys(unknown))[:5])
    return f"{len(unknown):,} words have tags that the tagger never learnt, such as {examples}"


def f1_score(guessed: int, true: int, matching: int) -> float:
    return 2 * matching / max(guessed + true, 1)


def scores_by_type(
    guesses: Sequence[list[str]], labels: Sequence[list[str]], by_chunk: bool
) -> list[tuple[str, dict[str, float]]]:
    """Precision, recall and F1 for each type of chunk, or else for each tag, and last for "all"."""
    guessed, true, matching = count_chunks(guesses, labels, by_chunk)
    rows = [(k or "chunk", guessed[k], true[k], matching[k]) for k in sorted(guessed | true)]
    rows.append(("all", guessed.total(), true.total(), matching.total()))
    return [(name, _scores(*counts)) for name, *counts in rows]


def _scores(guessed: int, true: int, matching: int) -> dict[str, float]:
    return {
        "precision": matching / max(guessed, 1),
        "recall": matching / max(true, 1),
        "f1": f1_score(guessed, true, matching),
        "count": true,
    }


def score_table(rows: list[tuple[str, dict[str, float]]]) -> str:
    width = max(len(name) for name, _ in rows)
    lines = [f"{'':{width}}  precision  recall      F1    count"]
    for name, scores in rows:
        figures = "{precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {count:7}".format(**scores)
        lines.append(f"{name:{width}}  {figures}")
    return "\n".join(lines)
