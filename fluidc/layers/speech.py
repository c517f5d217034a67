"""Connectionist temporal classification (CTC), and the edit distance that scores it."""

from collections.abc import Sequence

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, emit
from fluidc.layers.integers import integer, integer_list
from fluidc.layers.reductions import topk
from fluidc.layers.sequences import at_least, sequence_unpad
from fluidc.layers.shaping import squeeze

__all__ = ["ctc_greedy_decoder", "edit_distance", "warpctc"]


def _check_both_or_neither(
    layer: str, input_length: Variable | None, label_length: Variable | None
) -> None:
    if (input_length is None) != (label_length is None):
        raise ValueError(f"{layer}: a padded batch needs both input_length and label_length")


def warpctc(
    input: Variable,
    label: Variable,
    blank: int = 0,
    norm_by_times: bool = False,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> Variable:
    """The CTC loss `-log P(label | softmax(input))` of each sequence, `[B, 1]`.

    Logits `[N, classes]` and labels `[M, 1]` have a LoD; with lengths, they are padded to
    `[T, B, classes]` and `[B, L]`. A label too long for its frames costs nothing.
    `norm_by_times` divides the gradient, but not the loss, by the number of frames.
    """
    _check_both_or_neither("warpctc", input_length, label_length)
    lengths = {"LogitsLength": input_length, "LabelLength": label_length}
    return emit(
        "warpctc",
        {"Logits": input, "Label": label, **lengths},
        blank=at_least(0, blank, "blank", "warpctc"),
        norm_by_times=bool(norm_by_times),
    )


def ctc_greedy_decoder(
    input: Variable,
    blank: int,
    input_length: Variable | None = None,
    padding_value: int = 0,
    name: str | None = None,
) -> Variable | tuple[Variable, Variable]:
    """The best class of each frame, with repeats merged and then blanks dropped.

    `[N, classes]` gives `[M, 1]` with a LoD, or `[[-1]]` if nothing is left. With `input_length`,
    `[B, T, classes]` gives `[B, T]`, filled up with `padding_value`, and the lengths `[B, 1]`.
    """
    layer = Layer("ctc_greedy_decoder", name)
    attrs = {
        "blank": integer(blank, "blank", layer.kind),
        "merge_repeated": True,
        "padding_value": integer(padding_value, "padding_value", layer.kind),
    }
    _, best = topk(input, 1)
    if input_length is None:
        return layer.op("ctc_align", {"Input": best}, attrs)[0]
    best = squeeze(best, [2])
    return layer.op("ctc_align", {"Input": best, "InputLength": input_length}, attrs)


def edit_distance(
    input: Variable,
    label: Variable,
    normalized: bool = True,
    ignored_tokens: Sequence[int] | None = None,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> tuple[Variable, Variable]:
    """The Levenshtein distance of each pair of sequences, float32 `[B, 1]`, and the count B.

    Ids are `[N, 1]` with a LoD, or `[B, T]` with lengths. `ignored_tokens` are dropped first, and
    `normalized` divides by the length of the label.
    """
    layer = Layer("edit_distance")
    _check_both_or_neither(layer.kind, input_length, label_length)
    ignored = () if ignored_tokens is None else ignored_tokens
    if tokens := integer_list(ignored, "ignored_tokens", layer.kind):
        if input_length is not None and label_length is not None:
            input, label = sequence_unpad(input, input_length), sequence_unpad(label, label_length)
            input_length = label_length = None
        input = layer.op("sequence_erase", {"X": input}, {"tokens": tokens})
        label = layer.op("sequence_erase", {"X": label}, {"tokens": tokens})
    inputs = {"Hyps": input, "Refs": label, "HypsLength": input_length, "RefsLength": label_length}
    return layer.op("edit_distance", inputs, {"normalized": bool(normalized)})
