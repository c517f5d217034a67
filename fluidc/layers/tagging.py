"""Tagging with a linear-chain CRF, and scoring the chunks that tags mark.

Inputs have a LoD, or are padded to `[B, T, ...]` and come with their lengths.
"""

from collections.abc import Sequence
from typing import Any

from fluidc.graph.defaults import default_main_program
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.integers import integer_list
from fluidc.layers.sequences import at_least

__all__ = ["chunk_eval", "crf_decoding", "linear_chain_crf"]


def linear_chain_crf(
    input: Variable, label: Variable, param_attr: Any = None, length: Variable | None = None
) -> Variable:
    """The cost `-log P(label | input)` of each sequence, `[B, 1]`, for `[N, tags]` emissions.

    A path scores its emissions plus weights from the `[tags + 2, tags]` parameter: row 0 for its
    first tag, row 1 for its last, and `[2 + i, j]` for each move from tag i to tag j.
    """
    layer = Layer("linear_chain_crf")
    tags = check_variable(input, "input", layer.kind).shape[-1]
    transition = layer.parameter(param_attr, [tags + 2, tags], input.dtype)
    inputs = {"Emission": input, "Transition": transition, "Label": label, "Length": length}
    return layer.op("linear_chain_crf", inputs)


def crf_decoding(
    input: Variable, param_attr: Any, label: Variable | None = None, length: Variable | None = None
) -> Variable:
    """The best path's int64 tags: `[N, 1]`, or `[B, T]` with zeros past each `length`.

    `param_attr` names the parameter of `linear_chain_crf`. With `label`, the result is 1 where
    the path agrees with it, and 0 elsewhere.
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
    """Precision, recall, F1, and the counts of inferred, labelled and correct chunks; each `[1]`.

    A tag is `chunk type * P + position`, where the P positions are B, I in the scheme "IOB";
    I, E in "IOE"; B, I, E, S in "IOBES"; and only one in "plain". `num_chunk_types * P` is O.
    """
    excluded = () if excluded_chunk_types is None else excluded_chunk_types
    return emit(
        "chunk_eval",
        {"Inference": input, "Label": label, "SeqLength": seq_length},
        chunk_scheme=chunk_scheme,
        num_chunk_types=at_least(1, num_chunk_types, "num_chunk_types", "chunk_eval"),
        excluded_chunk_types=integer_list(excluded, "excluded_chunk_types", "chunk_eval"),
    )
