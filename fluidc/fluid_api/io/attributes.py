"""Which of a model file's attributes our operators accept."""

import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.registry import OpDef


def _words(text: str) -> list[str]:
    return text.split()


# Paddle's bookkeeping and tuning: whatever their values, they cannot change a result. An entry
# `type.attribute` holds for that operator alone.
_HINTS = _words(
    """op_role op_role_var op_namescope op_callstack op_device is_test force_cpu use_cudnn
    use_mkldnn data_format x_data_format y_data_format workspace_size_mb exhaustive_search
    scale_x scale_y scale_in scale_in_eltwise scale_weights scale_out fuse_alpha fuse_beta
    fuse_brelu_threshold skip_eager_deletion_vars is_sparse is_distributed remote_prefetch
    grad_inplace trainer_id height_sections epmap table_names infer_flags numeric_stable_mode
    diag_step diag_val min_row_size_to_use_multithread @all_kernels_must_compute_runtime_shape@
    cast.in_dtype gather.overwrite cudnn_lstm.max_len data_norm.data_layout data_norm.sync_stats
    data_norm.summary_decay_rate shuffle_batch.startup_seed print.first_n print.message
    print.summarize print.print_tensor_name print.print_tensor_type print.print_tensor_shape
    print.print_tensor_lod print.print_phase print.is_forward"""
)
# Features that our operators lack, with the value that leaves each of them off.
_SWITCHED_OFF: dict[str, Any] = {
    **dict.fromkeys(
        _words(
            """force_fp32_output fuse_brelu fuse_relu fuse_relu_before_depthwise_conv
            fuse_residual_connection fuse_with_relu paddingtrainable trainable_statistics
            use_quantizer"""
        ),
        False,
    ),
    "curve": "ROC",
    "custom_neg_classes": [],
    "diag_num": 0,
    "dtype": -1,
    "fuse_activation": "",
    "fused_reshape_out": [],
    "fused_transpose_out": [],
    "head_number": 1,
    "in_dtype": -1,
    "out_dtype": -1,
    "uniq": True,
}


def _declared_kind(annotation: Any) -> type | None:
    """`int` for `int`, `list[int]` and `Sequence[int]`."""
    if typing.get_origin(annotation) in (list, Sequence):
        (annotation,) = typing.get_args(annotation)
    return annotation if annotation in (bool, int, float, str) else None


@cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    import pydantic

    config = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(annotation, config=config).validate_python


def _conforms(value: Any, annotation: Any) -> bool:
    # Paddle stores whatever Python gave it, so a flag may be 0 or 1.
    if annotation in (bool, float) and isinstance(value, int):
        return True
    try:
        _validator(annotation)(value)
    except ValueError:
        return False
    return True


@cache
def annotations_of(definition: OpDef) -> dict[str, Any]:
    """The type of each attribute, by its name in lower case. `layer` labels its errors."""
    hints = typing.get_type_hints(definition.compute)
    return {"layer": str, **{name.rstrip("_"): hints[name] for name in definition.attributes}}


def attribute_kind(op_type: str, name: str) -> type | None:
    """The type of an attribute or of its items, if the operator declares exactly one."""
    annotations = annotations_of(OPERATORS[op_type]) if op_type in OPERATORS else {}
    return _declared_kind(annotations.get(name.lower()))


def check_undeclared(definition: OpDef, attrs: Mapping[str, Any]) -> None:
    """Refuse an attribute that the operator does not take, unless it can make no difference."""
    declared = annotations_of(definition)
    for name, value in attrs.items():
        key = name.lower()
        is_off = key in _SWITCHED_OFF and value == _SWITCHED_OFF[key]
        is_hint = key in _HINTS or f"{definition.type}.{key}" in _HINTS
        if not (key in declared or is_off or is_hint):
            raise UnsupportedError(f"the attribute {name}={value!r:.60} is not supported")


def accepted_attributes(definition: OpDef, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a file's attributes that the operator takes, once their types are checked."""
    check_undeclared(definition, attrs)
    declared = annotations_of(definition)
    accepted = {name: value for name, value in attrs.items() if name.lower() in declared}
    for name, value in accepted.items():
        wanted = declared[name.lower()]
        if not _conforms(value, wanted):
            wanted = wanted.__name__ if isinstance(wanted, type) else wanted
            raise ValueError(f"the attribute '{name}' must be {wanted}, not {value!r:.60}")
    if "sub_block" in declared and "sub_block" not in accepted:
        raise ValueError("the attribute 'sub_block' is missing")
    definition.complete(accepted)
    return accepted
