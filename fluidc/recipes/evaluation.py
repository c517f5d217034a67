"""A tagger's precision, recall and F1, in training and for `fluidc evaluate`."""

from collections import Counter
from collections.abc import Sequence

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


def f1_score(guessed: int, true: int, matching: int) -> float:
    return 2 * matching / max(guessed + true, 1)


def score_table(guesses: Sequence[list[str]], labels: Sequence[list[str]], by_chunk: bool) -> str:
    """Precision, recall and F1 for each type of chunk, or else for each tag, and for them all."""
    guessed, true, matching = count_chunks(guesses, labels, by_chunk)
    rows = [(k or "chunk", guessed[k], true[k], matching[k]) for k in sorted(guessed | true)]
    rows.append(("all", guessed.total(), true.total(), matching.total()))
    width = max(len(name) for name, *_ in rows)
    lines = [f"{'':{width}}  precision  recall      F1    count"]
    for name, guess_count, true_count, right in rows:
        precision, recall = right / max(guess_count, 1), right / max(true_count, 1)
        f1 = f1_score(guess_count, true_count, right)
        lines.append(f"{name:{width}}  {precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {true_count:7}")
    return "\n".join(lines)
