"""Connectionist temporal classification (CTC), and the edit distance that scores it."""

from collections.abc import Sequence

from fluidc.fluid_api.layers.builder import Layer, emit
from fluidc.fluid_api.layers.integers import integer, integer_list
from fluidc.fluid_api.layers.reductions import topk
from fluidc.fluid_api.layers.sequences import at_least, sequence_unpad
from fluidc.fluid_api.layers.shaping import squeeze
from fluidc.fluid_api.programs.variable import Variable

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
    """The CTC loss of each sequence, `-log P(label | softmax(input))`.

    It takes logits, where PyTorch's `ctc_loss` takes log-probabilities. A label too long for its
    frames costs nothing.

    Args:
        input: Logits with the blank among their C classes: `[N, C]` with a LoD, or with lengths,
            time-major `[T, B, C]`.
        label: Integer classes: `[M, 1]` with a LoD, or with lengths, `[B, L]`.
        blank: The class of the blank.
        norm_by_times: Divide the gradient, but not the loss, by the sequence's number of frames.
        input_length, label_length: `[B]` integers for a padded batch. Give both or neither.

    Returns:
        `[B, 1]`.

    Example:
        >>> logits = layers.zeros([2, 1, 2], "float32")  # two frames, each a blank or a 1
        >>> label, one = layers.ones([1, 1], "int32"), layers.ones([1], "int64")
        >>> cost = layers.warpctc(logits, label, input_length=one * 2, label_length=one)
        >>> np.exp(-run(cost)).round(2).tolist()  # three of the four paths spell the label
        [[0.75]]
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

    Args:
        input: Logits or probabilities: `[N, C]` with a LoD, or with `input_length`, `[B, T, C]`.
            Unlike in `warpctc`, the batch comes first.
        blank: The class of the blank.
        input_length: `[B]` or `[B, 1]` integers, for a padded batch.
        padding_value: What fills up a padded result.

    Returns:
        int64 `[M, 1]` with a LoD, or `[[-1]]` if nothing is left in the whole batch. With
        `input_length`, int64 `[B, T]` and the lengths, `[B, 1]`.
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
    """The Levenshtein distance of each pair of sequences.

    Args:
        input, label: Integer ids of B sequences each: `[N, 1]` with a LoD, or with lengths,
            `[B, T]`.
        normalized: Divide by the length of the label. An empty label is then refused.
        ignored_tokens: Ids to drop from both sides first.
        input_length, label_length: `[B]` integers for a padded batch. Give both or neither.

    Returns:
        The distances, float32 `[B, 1]`, and the count B, int64 `[1]`.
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
