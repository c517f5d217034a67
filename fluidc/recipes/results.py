"""What a tagger gives for a sentence."""

from typing import NamedTuple


class Entity(NamedTuple):
    """A chunk of a sentence, such as a person's name.

    Attributes:
        type: What its tags call it, such as `PER`. It is empty for tags such as a bare `B`.
        start: The place of its first word, from 0.
        end: The place after its last word.
        words: The sentence's words from `start` up to `end`.
        confidence: The lowest confidence among its tags.
    """

    type: str
    start: int
    end: int
    words: list[str]
    confidence: float


class Tagged(NamedTuple):
    """A sentence with its tags.

    Attributes:
        words: The words, as they were given or cut.
        tags: A tag for each word.
        confidences: The probability of each tag. With a CRF, it is over all legal paths.
        entities: The chunks that the tags mark, in order. Other tags give none.
    """

    words: list[str]
    tags: list[str]
    confidences: list[float]
    entities: list[Entity]
