"""Tagging with a linear-chain CRF, and scoring the chunks that tags mark.

Inputs have a LoD, or are padded to `[B, T, ...]` and come with their lengths.
"""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer_list
from fluidc.fluid_api.layers.sequences import at_least
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["chunk_eval", "crf_decoding", "linear_chain_crf"]


def linear_chain_crf(
    input: Variable, label: Variable, param_attr: Any = None, length: Variable | None = None
) -> Variable:
    """The cost `-log P(label | input)` of each sequence under a linear-chain CRF.

    A path scores its emissions plus weights from the parameter: row 0 for its first tag, row 1 for
    its last, and `[2 + i, j]` for each move from tag i to tag j. `P` is the softmax of that score
    over all paths.

    Args:
        input: Emission scores for K tags: `[N, K]` with a LoD, or with `length`, `[B, T, K]`.
        label: Integer tags: `[N, 1]`, or with `length`, `[B, T]` or `[B, T, 1]`.
        param_attr: For the weights, `[K + 2, K]`. Name them, so that `crf_decoding` finds them.
        length: `[B]` or `[B, 1]` integers, for a padded batch.

    Returns:
        `[B, 1]`.

    Example:
        >>> scores, tags = layers.zeros([1, 3, 2], "float32"), layers.zeros([1, 3], "int64")
        >>> weights = fluid.ParamAttr("crf", fluid.initializer.Constant(0))
        >>> cost = layers.linear_chain_crf(scores, tags, weights, layers.assign(np.array([3])))
        >>> np.exp(run(cost)).round().tolist()  # one of 2 ** 3 equally likely paths
        [[8.0]]
    """
    layer = Layer("linear_chain_crf")
    tags = check_variable(input, "input", layer.kind).shape[-1]
    transition = layer.parameter(param_attr, [tags + 2, tags], input.dtype)
    inputs = {"Emission": input, "Transition": transition, "Label": label, "Length": length}
    return layer.op("linear_chain_crf", inputs)


def crf_decoding(
    input: Variable, param_attr: Any, label: Variable | None = None, length: Variable | None = None
) -> Variable:
    """The tags of each sequence's best path under a linear-chain CRF, by Viterbi's algorithm.

    Args:
        input: Emission scores for K tags: `[N, K]` with a LoD, or with `length`, `[B, T, K]`.
        param_attr: The name of the `[K + 2, K]` parameter of `linear_chain_crf`, or a ParamAttr
            with that name. The program must already have it.
        label: True tags, as for `linear_chain_crf`. With them, the result is 1 where the path
            agrees and 0 elsewhere.
        length: `[B]` or `[B, 1]` integers, for a padded batch.

    Returns:
        int64 `[N, 1]` with the input's LoD, or `[B, T]` with zeros past each `length`.

    Example:
        >>> weights = fluid.ParamAttr("crf", fluid.initializer.Constant(0))
        >>> _ = layers.create_parameter([4, 2], "float32", attr=weights)
        >>> x, n = fluid.data("x", [-1, -1, 2]), fluid.data("n", [-1], "int64")
        >>> path = layers.crf_decoding(x, weights, length=n)
        >>> run(path, x=np.float32([[[0, 1], [1, 0], [0, 1]]]), n=np.array([3])).tolist()
        [[1, 0, 1]]
    """
    name = param_attr if isinstance(param_attr, str) else getattr(param_attr, "name", None)
    block = default_main_program().global_block()
    if name is None or not block.has_var(name):
        raise ValueError(
            f"crf_decoding: there is no parameter named {name!r}. Give it the ParamAttr(name=...) "
            "of linear_chain_crf, or make the parameter with create_parameter"
        )
    inputs = {"Emission": input, "Transition": block.var(name), "Label": label, "Length": length}
    return emit("crf_decoding", inputs)


def chunk_eval(
    input: Variable,
    label: Variable,
    chunk_scheme: str,
    num_chunk_types: int,
    excluded_chunk_types: Sequence[int] | None = None,
    seq_length: Variable | None = None,
) -> tuple[Variable, ...]:
    """Score the chunks, such as named entities, that a batch's tags mark.

    A tag is `chunk type * P + position`, for the P positions of the scheme, and
    `num_chunk_types * P` is O. A chunk is correct if its start, end and type all are.

    Args:
        input, label: Predicted and true integer tags: `[N, 1]` with a LoD, or with `seq_length`,
            `[B, T]`.
        chunk_scheme: `"IOB"` has the positions B, I; `"IOE"` has I, E; `"IOBES"` has B, I, E, S;
            and `"plain"` has only one.
        num_chunk_types: The number of types, without O.
        excluded_chunk_types: Types whose chunks are not counted.
        seq_length: `[B]` integers, for a padded batch.

    Returns:
        Precision, recall and F1 as float32, and the counts of inferred, labelled and correct chunks
        as int64. Each is `[1]`, and covers this batch alone.
    """
    excluded = () if excluded_chunk_types is None else excluded_chunk_types
    return emit(
        "chunk_eval",
        {"Inference": input, "Label": label, "SeqLength": seq_length},
        chunk_scheme=chunk_scheme,
        num_chunk_types=at_least(1, num_chunk_types, "num_chunk_types", "chunk_eval"),
        excluded_chunk_types=integer_list(excluded, "excluded_chunk_types", "chunk_eval"),
    )
