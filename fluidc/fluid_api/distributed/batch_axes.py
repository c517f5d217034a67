"""What one operator does with the samples of a batch: keep them apart, or reduce over them.

`effect_on_batch` is the one question that `batch_flow` asks of an operator without a body. An
operator that has no rule here counts as mixing the samples, which is never wrong.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fluidc.fluid_api.programs.program import Operator
from fluidc.graph_compiler.dtypes import FLOATS
from fluidc.graph_compiler.ops import OPERATORS


class Reduced(NamedTuple):
    """A value whose results on the parts of a batch give its result on the whole."""

    # One of the values of REDUCTIONS.
    how: str
    # A mean is over these axes of the one variable in `counted`. Without axes, the variables in
    # `counted` hold its count, as their sum.
    counted: tuple[str, ...] = ()
    axes: tuple[int, ...] | None = None


# The output's batch axis, or the reduction that it is, or None if the samples are mixed.
Effect = int | Reduced | None

REDUCTIONS = {
    "mean": "mean",
    "reduce_mean": "mean",
    "reduce_sum": "sum",
    "reduce_prod": "product",
    "reduce_max": "maximum",
    "reduce_any": "maximum",
    "reduce_min": "minimum",
    "reduce_all": "minimum",
    "l1_norm": "sum",
    "squared_l2_norm": "sum",
}
RESHAPES = frozenset(
    f"{name}{version}"
    for name in ("reshape", "squeeze", "unsqueeze", "flatten")
    for version in ("", "2")
)


def effect_on_batch(op: Operator, output: str, axes: Mapping[str, int]) -> Effect:
    """`axes` has the batch axis of each input variable that holds rows of samples."""
    definition = OPERATORS[op.type]
    rule = _RULES.get(op.type)
    if rule is None and definition.rows is not None and definition.rows.maps:
        rule = _pointwise
    if rule is None or any(name in axes for slot in _WEIGHT_SLOTS for name in op.input(slot)):
        return None
    use = _Use(op, definition.complete(op.attrs), output, axes)
    effect = rule(use)
    if isinstance(effect, int) and use.result_shape:
        follows_batch = use.result_shape[effect : effect + 1] == (-1,)
        if use.shape[use.axis] < 0 and not follows_batch:
            return None
    return effect


def reduced_axes(reduction: Operator) -> list[int]:
    """The axes of its input that one of the REDUCTIONS removes."""
    rank = len(reduction.block.visible_var(reduction.input("X")[0]).shape)
    attrs = OPERATORS[reduction.type].complete(reduction.attrs)
    if attrs.get("reduce_all") or not attrs.get("dim"):
        return list(range(rank))
    return sorted({axis % rank for axis in attrs["dim"]})


class _Use:
    """One output of an operator. `source` is the first input that holds rows of samples."""

    def __init__(
        self, op: Operator, attrs: dict[str, Any], output: str, axes: Mapping[str, int]
    ) -> None:
        self.op, self.attrs, self.axes = op, attrs, axes
        self.source, self.axis = next(iter(axes.items()))
        self.shape, self.result_shape = self.shape_of(self.source), self.shape_of(output)
        self.slot = next(slot for slot, names in op.outputs.items() if output in names)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.op.block.visible_var(name).shape

    def axis_in(self, slot: str) -> int | None:
        names = self.op.input(slot)
        return self.axes.get(names[0]) if names else None


def _only(axes: set[int]) -> int | None:
    """Inputs whose batch axes differ pair each sample with every other."""
    return axes.pop() if len(axes) == 1 else None


def _pointwise(use: _Use) -> Effect:
    start, found = use.attrs.get("axis", -1), set()
    for name, axis in use.axes.items():
        missing = len(use.result_shape) - len(use.shape_of(name))
        if missing > 0:
            axis += missing if start == -1 else start
        found.add(axis)
    return _only(found)


def _same_axis(use: _Use) -> Effect:
    return _only(set(use.axes.values()))


def _first_axis(use: _Use) -> Effect:
    return 0 if _same_axis(use) == 0 else None


def _along(use: _Use, worked: list[int]) -> Effect:
    """For an operator that works along these axes, and may remove them."""
    rank = len(use.shape)
    worked = [axis % rank for axis in worked]
    if _same_axis(use) is None or use.axis in worked or use.op.input("AxisTensor"):
        return None
    if len(use.result_shape) >= rank:
        return use.axis
    removed = use.attrs.get("decrease_axis", worked)
    return use.axis - sum(axis % rank < use.axis for axis in removed)


def _along_attribute(name: str) -> Callable[[_Use], Effect]:
    def rule(use: _Use) -> Effect:
        value = use.attrs[name]
        return _along(use, [value] if isinstance(value, int) else list(value))

    return rule


def _reduction(use: _Use) -> Effect:
    how, axes = REDUCTIONS[use.op.type], reduced_axes(use.op)
    if use.axis not in axes:
        return _along(use, axes)
    if how != "mean":
        return Reduced(how)
    # A mean of integers is rounded.
    is_float = use.op.block.visible_var(use.source).dtype in FLOATS
    return Reduced(how, (use.source,), tuple(axes)) if is_float else None


def _reshaped(use: _Use) -> Effect:
    before = use.shape[: use.axis]
    unknown = [axis for axis, size in enumerate(use.result_shape) if size < 0]
    if len(unknown) > use.shape.count(-1) and is_time_major(use.op):
        # The rows may be steps of all samples in turn, so either new axis may be the batch.
        return None
    if -1 in before:
        return unknown[min(before.count(-1), len(unknown) - 1)] if unknown else None
    for axis, size in enumerate(use.result_shape):
        if size < 0 or math.prod(use.result_shape[: axis + 1]) > math.prod(before):
            return axis
    return 0


def is_time_major(op: Operator) -> bool:
    """Whether the program of `op` has a loop whose inputs have time first."""
    operators = (other for block in op.block.program.blocks for other in block.ops)
    return any(o.attrs.get("layout") == "time_major" or o.type == "cudnn_lstm" for o in operators)


def _stacked(use: _Use) -> Effect:
    if _same_axis(use) is None:
        return None
    new_axis = use.attrs["axis"] % (len(use.shape) + 1)
    return use.axis + 1 if new_axis <= use.axis else use.axis


def _matmul(use: _Use) -> Effect:
    found, rank = set(), len(use.result_shape)
    for slot, free_axis in (("X", -2), ("Y", -1)):
        if (axis := use.axis_in(slot)) is None:
            continue
        from_end = axis - len(use.shape_of(use.op.input(slot)[0]))
        if from_end >= -2:
            if use.attrs.get(f"transpose_{slot.lower()}"):
                from_end = -3 - from_end
            if from_end != free_axis or len(use.shape) < 2:
                return None
        found.add(rank + from_end)
    ranks = [len(use.shape_of(name)) for name in use.op.input_arg_names]
    if 1 in ranks:
        # A vector loses its axis in the product.
        return 0 if use.axis_in("X") == 0 and use.axis_in("Y") is None else None
    return _only(found)


def _mul(use: _Use) -> Effect:
    is_row_axis = use.axis_in("Y") is None and use.axis < use.attrs["x_num_col_dims"]
    return use.axis if is_row_axis else None


def _gathered(use: _Use) -> Effect:
    if use.axis_in("X") is None:
        return _first_axis(use)
    return _along(use, [0]) if use.axis_in("Index") is None else None


def _batch_norm(use: _Use) -> Effect:
    return _first_axis(use) if use.attrs["is_test"] or use.attrs["use_global_stats"] else None


def _batch_size_like(use: _Use) -> Effect:
    return use.attrs["output_dim_idx"] if use.attrs["input_dim_idx"] == use.axis else None


def _divergence(use: _Use) -> Effect:
    every_axis = tuple(range(len(use.shape)))
    reductions = {
        "sum": Reduced("sum"),
        "mean": Reduced("mean", (use.source,), every_axis),
        "batchmean": Reduced("mean", (use.source,), (0,)) if use.axis == 0 else None,
    }
    return reductions.get(use.attrs["reduction"], _same_axis(use))


def _accuracy(use: _Use) -> Effect:
    if use.slot != "Accuracy":
        return Reduced("sum")
    return Reduced("mean", (use.op.input("Label")[0],), (0,))


def _chunk_scores(use: _Use) -> Effect:
    """Each score is the correct chunks' share of some count, and so a mean over that count."""
    (guessed,), (true,) = use.op.output("NumInferChunks"), use.op.output("NumLabelChunks")
    counts = {"Precision": (guessed,), "Recall": (true,), "F1-Score": (guessed, true)}
    if _first_axis(use) is None:
        return None
    return Reduced("mean", counts[use.slot]) if use.slot in counts else Reduced("sum")


def _changed(sizes: list[int], unchanged: int) -> list[int]:
    return [axis for axis, size in enumerate(sizes) if size != unchanged]


def _expanded(use: _Use) -> Effect:
    times = use.attrs["expand_times"]
    return _along(use, _changed(times, 1)) if times else None


def _padded(use: _Use) -> Effect:
    return _along(use, [side // 2 for side in _changed(use.attrs["paddings"], 0)])


def _each(rule: Callable[[_Use], Effect], types: str) -> dict[str, Callable[[_Use], Effect]]:
    return dict.fromkeys(types.split(), rule)


# Every sample meets all that these slots hold.
_WEIGHT_SLOTS = ("W", "Weight", "ProjWeight", "Filter", "Scale", "Bias", "Transition", "FgNum")

_RULES: dict[str, Callable[[_Use], Effect]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(RESHAPES, _reshaped),
    **_each(
        _same_axis,
        """assign print fill_zeros_like fill_any_like expand_as lookup_table lookup_table_v2 one_hot
        one_hot_v2 write_to_array read_from_array select_input""",
    ),
    **_each(
        _first_axis,
        """smooth_l1_loss group_norm instance_norm data_norm prelu cvm hash shard_index multiplex
        index_sample partial_sum partial_concat bilinear_tensor_product add_position_encoding
        conv2d depthwise_conv2d conv2d_transpose depthwise_conv2d_transpose pool2d pad2d
        max_pool2d_with_index gru gru_unit lstm lstmp lstm_unit sequence_state
        sequence_pool sequence_softmax sequence_conv row_conv sequence_enumerate sequence_erase
        sequence_scatter sequence_mask sequence_concat sequence_slice sequence_expand
        sequence_expand_as sequence_pad sequence_unpad sequence_reshape sequence_reverse lod_reset
        match_matrix_tensor var_conv_2d sequence_topk_avg_pooling fused_embedding_seq_pool
        linear_chain_crf crf_decoding ctc_align nce hierarchical_sigmoid sample_logits sampling_id
        sigmoid_focal_loss teacher_student_sigmoid_loss center_loss""",
    ),
    **_each(
        _along_attribute("axis"),
        """softmax log_softmax softmax_with_cross_entropy cumsum norm maxout arg_max arg_min argsort
        concat split unstack reverse""",
    ),
    **_each(_along_attribute("axes"), "slice strided_slice"),
    **_each(_along_attribute("dims"), "flip roll"),
    **_each(
        lambda use: _along(use, [-1]),
        "top_k dot cos_sim cross_entropy cross_entropy2 bpr_loss label_smooth",
    ),
    **_each(
        _batch_size_like,
        """fill_constant_batch_size_like uniform_random_batch_size_like
        gaussian_random_batch_size_like""",
    ),
    "gather": _gathered,
    "gather_nd": lambda use: _first_axis(use) if use.axis_in("X") is None else None,
    **_each(lambda use: use.attrs["axis"].index(use.axis), "transpose transpose2"),
    **_each(_matmul, "matmul bmm"),
    "mul": _mul,
    "stack": _stacked,
    "expand": _expanded,
    "pad": _padded,
    "tril_triu": lambda use: _along(use, [-2, -1]),
    "layer_norm": lambda use: use.axis if use.axis < use.attrs["begin_norm_axis"] else None,
    "batch_norm": _batch_norm,
    "cudnn_lstm": lambda use: 1 if _same_axis(use) == 1 else None,
    # Its padded logits have time first.
    "warpctc": lambda use: (
        0 if use.axis_in("Logits") == len(use.op.input("LogitsLength")) else None
    ),
    "sigmoid_cross_entropy_with_logits": lambda use: (
        None if use.attrs["normalize"] else _same_axis(use)
    ),
    "kldiv_loss": _divergence,
    "accuracy": _accuracy,
    "chunk_eval": _chunk_scores,
    "edit_distance": lambda use: _first_axis(use) if use.slot == "Out" else Reduced("sum"),
    "size": lambda use: Reduced("sum"),
}
