"""What `fluidc evaluate` prints."""

from collections import Counter
from collections.abc import Sequence

from fluidc.recipes.chunks import all_chunks


def score_table(guesses: Sequence[list[str]], labels: Sequence[list[str]], by_chunk: bool) -> str:
    """Precision, recall and F1 for each type of chunk, or else for each tag, and for them all."""

    def items(sentences: Sequence[list[str]]) -> set[tuple[int, tuple[int, int, str]]]:
        if by_chunk:
            return all_chunks(sentences)
        return {
            (number, (place, place + 1, tag))
            for number, tags in enumerate(sentences)
            for place, tag in enumerate(tags)
        }

    found, wanted = items(guesses), items(labels)
    guessed, true, matching = (
        Counter(kind for _, (_, _, kind) in group) for group in (found, wanted, found & wanted)
    )
    rows = [(k or "chunk", guessed[k], true[k], matching[k]) for k in sorted(guessed | true)]
    rows.append(("all", guessed.total(), true.total(), matching.total()))
    width = max(len(name) for name, *_ in rows)
    lines = [f"{'':{width}}  precision  recall      F1    count"]
    for name, guess_count, true_count, right in rows:
        precision, recall = right / max(guess_count, 1), right / max(true_count, 1)
        f1 = 2 * right / max(guess_count + true_count, 1)
        lines.append(f"{name:{width}}  {precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {true_count:7}")
    return "\n".join(lines)
