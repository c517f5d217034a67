"""Layers for the sparse and the counted features of click-through models."""

from collections.abc import Mapping
from typing import Any

from fluidc.errors import UnsupportedError, warn_once
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.creation import constant
from fluidc.layers.integers import integer
from fluidc.ops.nn.normalization import channel_axis
from fluidc.params.initializer import ConstantInitializer
from fluidc.params.param_attr import ParamAttr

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
    """`act((x - sum / size) * sqrt(size / square_sum))` for each column of `[N, C]`.

    The three are the parameters `<name>.batch_size` and so on, where `name` defaults to `dn`. As in
    Fluid, their "gradients" are the batch's own count, sum and squared deviations. `param_attr` is
    a dict of first values: `batch_size`, `batch_sum`, `batch_square`, `scale_w` and `bias`.
    With `slot_dim`, a slot of that many columns gives zeros if its first column is 0.
    """
    layer, shape = Layer("data_norm", name), check_variable(input, "input", "data_norm").shape
    if sync_stats:
        raise UnsupportedError("data_norm: sync_stats=True needs GPUs")
    is_dict = isinstance(param_attr, Mapping)
    if moving_mean_name or moving_variance_name or summary_decay_rate != _USUAL_DECAY:
        warn_once(
            "data_norm: as in Fluid on a CPU, moving_*_name and summary_decay_rate do nothing"
        )
    if param_attr is not None and not is_dict:
        warn_once("data_norm: as in Fluid, param_attr does nothing unless it is a dict of numbers")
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
    """Rewrite the first two columns of `[N, D]`, shows s and clicks c, or else drop them.

    They become `log(s + 1)` and `log(c + 1) - log(s + 1)`. As in Fluid, their "gradient" is `cvm`,
    `[N, 2]` or a row for each sequence.
    """
    return emit("cvm", {"X": input, "CVM": cvm}, use_cvm=bool(use_cvm))


def filter_by_instag(
    ins: Variable, ins_tag: Variable, filter_tag: Variable, is_lod: bool, out_val_if_empty: int = 0
) -> list[Variable]:
    """The rows of `ins`, or with `is_lod` its sequences, that have a tag in `filter_tag`.

    `ins_tag` has a sequence of tags for each. The second result is a weight of 1 for each one
    kept, `[kept, 1]`. If none is, they are one row of `out_val_if_empty` and a weight of 0.
    """
    kind, inputs = "filter_by_instag", {"Ins": ins, "Ins_tag": ins_tag, "Filter_tag": filter_tag}
    filler = integer(out_val_if_empty, "out_val_if_empty", kind)
    return list(emit(kind, inputs, is_lod=bool(is_lod), out_val_if_empty=filler))


def hash(input: Variable, hash_size: int, num_hash: int = 1, name: str | None = None) -> Variable:
    """`out[i, j, 0] = XXH64(input[i], seed=j) % hash_size`, for rows of integers `[N, D]`."""
    attrs = {
        "num_hash": integer(num_hash, "num_hash", "hash"),
        "mod_by": integer(hash_size, "hash_size", "hash"),
    }
    return constant(Layer("hash", name), "hash", {"X": input}, attrs)


def shard_index(
    input: Variable, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Variable:
    """Each id's place in the shard `shard_id`, or `ignore_value` if it lies in another.

    A shard holds `ceil(index_num / nshards)` consecutive ids.
    """
    given = {
        "index_num": index_num,
        "nshards": nshards,
        "shard_id": shard_id,
        "ignore_value": ignore_value,
    }
    attrs = {name: integer(value, name, "shard_index") for name, value in given.items()}
    return constant(Layer("shard_index"), "shard_index", {"X": input}, attrs)
