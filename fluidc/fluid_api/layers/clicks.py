"""Layers for the sparse and the counted features of click-through models."""

from collections.abc import Mapping
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit, refuse_ignored
from fluidc.fluid_api.layers.creation import constant
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.params.initializer import ConstantInitializer
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.nn.normalization import channel_axis

__all__ = ["continuous_value_model", "data_norm", "filter_by_instag", "hash", "shard_index"]

_USUAL_DECAY = 0.9999999
# For each input of `data_norm`: its name, its key in `param_attr`, and its usual first value.
_SCALE_AND_SHIFT = {"scale_w": ("scale_w", "scale_w", 1.0), "bias": ("bias", "bias", 0.0)}
_SUMMARIES = {
    "BatchSize": ("batch_size", "batch_size", 1e4),
    "BatchSum": ("batch_sum", "batch_sum", 0.0),
    "BatchSquareSum": ("batch_square_sum", "batch_square", 1e4),
}


def data_norm(
    input: Variable,
    act: str | None = None,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    slot_dim: int = -1,
    sync_stats: bool = False,
    summary_decay_rate: float = _USUAL_DECAY,
    enable_scale_and_shift: bool = False,
) -> Variable:
    """`act((x - sum / size) * sqrt(size / square_sum))` for each column, from stored statistics.

    The three are the `[C]` parameters `<name>.batch_size`, `<name>.batch_sum` and
    `<name>.batch_square_sum`. As in Fluid, their "gradients" are the batch's own count, sum and
    squared deviations, which the optimizer applies like any others.

    Args:
        input: `[N, C]` floats.
        act: The name of an activation to apply to the result, such as `"relu"`.
        epsilon: Added to each squared deviation in the "gradient"; it is not in the equation.
        param_attr: A dict of first values, with the keys `batch_size` (by default 1e4), `batch_sum`
            (0), `batch_square` (1e4), `scale_w` (1) and `bias` (0). Anything else is refused.
        data_layout: `"NCHW"` or `"NHWC"`, which are the same for two axes.
        in_place: Whether `input` is overwritten with the values before `act`.
        name: The prefix of the parameters. It defaults to `dn`, so unnamed layers share them.
        moving_mean_name, moving_variance_name: Hints without effect: there are no such variables.
        summary_decay_rate: Any but the default is refused, since Fluid applies it only on GPUs.
        do_model_average_for_mean_and_var: Whether `ModelAverage` includes the three statistics.
        slot_dim: If positive, the columns form slots of this many, and a slot gives zeros if its
            first column is 0. It must divide `C`.
        sync_stats: True is refused, since it needs GPUs.
        enable_scale_and_shift: Before `act`, multiply by the learnt `<name>.scale_w` and add
            `<name>.bias`, both `[C]`.

    Returns:
        `[N, C]`, with the input's LoD.
    """
    layer, shape = Layer("data_norm", name), check_variable(input, "input", "data_norm").shape
    if sync_stats:
        raise UnsupportedError("data_norm: sync_stats=True needs GPUs")
    is_dict = isinstance(param_attr, Mapping)
    if summary_decay_rate != _USUAL_DECAY:
        refuse_ignored("data_norm: summary_decay_rate needs GPUs; leave it out")
    if param_attr is not None and not is_dict:
        refuse_ignored(f"data_norm: param_attr must be a dict of numbers, but is {param_attr!r}")
    inputs, channels = {"X": input}, shape[channel_axis(len(shape), data_layout)]
    parameters = (_SCALE_AND_SHIFT if enable_scale_and_shift else {}) | _SUMMARIES
    for slot, (suffix, key, usual) in parameters.items():
        attr = ParamAttr(
            f"{name or 'dn'}.{suffix}",
            ConstantInitializer(float(param_attr.get(key, usual) if is_dict else usual)),
            do_model_average=do_model_average_for_mean_and_var or slot not in _SUMMARIES,
        )
        inputs[slot] = layer.parameter(attr, [channels], input.dtype)
    attrs = {
        "epsilon": float(epsilon),
        "slot_dim": integer(slot_dim, "slot_dim", "data_norm"),
        "enable_scale_and_shift": bool(enable_scale_and_shift),
    }
    # Under the name of an input that has `stop_gradient`, the result would train nothing.
    target = input if in_place and not input.stop_gradient else None
    out = layer.op("data_norm", inputs, attrs, {"Y": target})
    if in_place and target is None:
        layer.op("assign", {"X": out}, outputs={"Out": input})
    return layer.activation(out, act)


def continuous_value_model(input: Variable, cvm: Variable, use_cvm: bool = True) -> Variable:
    """Rewrite the first two columns, the shows `s` and the clicks `c`, or else drop them.

    They become `log(s + 1)` and `log(c + 1) - log(s + 1)`. The other columns pass unchanged.

    Args:
        input: `[N, D]` floats, with `D >= 2`.
        cvm: `[N, 2]` of the same dtype, or a row for each sequence if `input` has a LoD. It does
            not enter the result; as in Fluid, it is the "gradient" of the first two columns.
        use_cvm: True rewrites the two columns, and false drops them.

    Returns:
        `[N, D]` or `[N, D - 2]`, with the input's LoD.
    """
    return emit("cvm", {"X": input, "CVM": cvm}, use_cvm=bool(use_cvm))


def filter_by_instag(
    ins: Variable, ins_tag: Variable, filter_tag: Variable, is_lod: bool, out_val_if_empty: int = 0
) -> list[Variable]:
    """The instances of `ins` that have a tag in `filter_tag`.

    Args:
        ins: `[N, D]`.
        ins_tag: Integers `[T, 1]`, with a sequence of tags for each instance. Without a LoD, each
            instance has one tag.
        filter_tag: A vector of the tags to keep.
        is_lod: Whether an instance is a sequence of `ins`, and not a row.
        out_val_if_empty: The integer that fills the result if nothing is kept.

    Returns:
        A list of the kept rows, `[M, D]` with a sequence for each instance, and a float32 weight of
        1 for each instance, `[kept, 1]`. If none is kept, they are one row of `out_val_if_empty`
        and a weight of 0.
    """
    kind, inputs = "filter_by_instag", {"Ins": ins, "Ins_tag": ins_tag, "Filter_tag": filter_tag}
    filler = integer(out_val_if_empty, "out_val_if_empty", kind)
    return list(emit(kind, inputs, is_lod=bool(is_lod), out_val_if_empty=filler))


def hash(input: Variable, hash_size: int, num_hash: int = 1, name: str | None = None) -> Variable:
    """`out[i, j, 0] = XXH64(input[i], seed=j) % hash_size`: ids for whole rows of integers.

    Args:
        input: `[N, D]` int32 or int64. A row's bytes are hashed, so the dtype changes the result.
        hash_size: The number of buckets.
        num_hash: The number of hashes of each row.

    Returns:
        `[N, num_hash, 1]`, with the input's dtype and LoD.
    """
    attrs = {
        "num_hash": integer(num_hash, "num_hash", "hash"),
        "mod_by": integer(hash_size, "hash_size", "hash"),
    }
    return constant(Layer("hash", name), "hash", {"X": input}, attrs)


def shard_index(
    input: Variable, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Variable:
    """`input % size` where `input // size == shard_id`, and `ignore_value` elsewhere.

    That is each id's place in its shard, which holds `size = ceil(index_num / nshards)` consecutive
    ids.

    Args:
        input: Integers of any shape. An id outside `[0, index_num)` is an error.
        index_num: The number of ids in all shards together.
        nshards: The number of shards.
        shard_id: The shard to keep, in `[0, nshards)`.
        ignore_value: What the ids of the other shards become.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.
    """
    given = {
        "index_num": index_num,
        "nshards": nshards,
        "shard_id": shard_id,
        "ignore_value": ignore_value,
    }
    attrs = {name: integer(value, name, "shard_index") for name, value in given.items()}
    return constant(Layer("shard_index"), "shard_index", {"X": input}, attrs)
