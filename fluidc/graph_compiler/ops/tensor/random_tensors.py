"""Operators that draw random tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.checked import sampled
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import by_samples, sized_like_batch
from fluidc.graph_compiler.ops.registry import Reach, Spec, operator
from fluidc.graph_compiler.ops.tensor.constants import (
    FLOAT32,
    SHAPE_SLOTS,
    batch_size_like_spec,
    requested_shape,
    requested_spec,
    with_batch_size,
)
from fluidc.graph_compiler.ops.values import Array, Shape, describe
from fluidc.runtime.keys import generator, key_for, uniform

INT64 = VarType.INT64.value


def _drawn_dtype(dtype: int) -> Any:
    """NumPy draws in float32 and float64 only."""
    wanted = as_numpy_dtype(dtype)
    if wanted.kind != "f":
        raise ValueError(f"dtype must be a floating-point type, but is {wanted}")
    return np.promote_types(wanted, np.float32)


def _stretched(draws: Array, scale: float, shift: float, dtype: int) -> Array:
    draws *= scale
    draws += shift
    return draws.astype(as_numpy_dtype(dtype), copy=False)


@operator("uniform_random", SHAPE_SLOTS, infer=requested_spec)
def uniform_random(
    shape_tensor: Array | None,
    shape_tensor_list: list[Array],
    entropy: int,
    *,
    shape: Sequence[int] = (),
    dtype: int = FLOAT32,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1.0,
) -> Array:
    if not min <= max:
        raise ValueError(f"max must not be below min, but they are {max} and {min}")
    sizes = requested_shape(shape_tensor, shape_tensor_list, shape)
    draws = generator(entropy, seed).random(sizes, _drawn_dtype(dtype))
    out = _stretched(draws, max - min, min, dtype)
    if diag_num > 0:
        if diag_step < 0 or (diag_num - 1) * (diag_step + 1) >= out.size:
            raise ValueError(
                f"{describe(out)} has no diagonal of {diag_num} elements, {diag_step + 1} apart"
            )
        out.reshape(-1)[:: diag_step + 1][:diag_num] = diag_val
    return out


@operator("gaussian_random", SHAPE_SLOTS, infer=requested_spec)
def gaussian_random(
    shape_tensor: Array | None,
    shape_tensor_list: list[Array],
    entropy: int,
    *,
    shape: Sequence[int] = (),
    dtype: int = FLOAT32,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
) -> Array:
    sizes = requested_shape(shape_tensor, shape_tensor_list, shape)
    draws = generator(entropy, seed).standard_normal(sizes, _drawn_dtype(dtype))
    return _stretched(draws, std, mean, dtype)


@operator("truncated_gaussian_random", SHAPE_SLOTS, infer=requested_spec)
def truncated_gaussian_random(
    shape_tensor: Array | None,
    shape_tensor_list: list[Array],
    entropy: int,
    *,
    shape: Sequence[int] = (),
    dtype: int = FLOAT32,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
) -> Array:
    """A value more than two deviations from the mean is drawn again."""
    source, sizes = (
        generator(entropy, seed),
        requested_shape(shape_tensor, shape_tensor_list, shape),
    )
    draws = source.standard_normal(sizes, _drawn_dtype(dtype))
    flat = draws.reshape(-1)
    outside = np.flatnonzero(np.abs(flat) > 2)
    while len(outside):
        flat[outside] = source.standard_normal(len(outside), flat.dtype)
        outside = outside[np.abs(flat[outside]) > 2]
    return _stretched(draws, std, mean, dtype)


@operator(
    "uniform_random_batch_size_like", "Input", infer=batch_size_like_spec, axes=sized_like_batch
)
def uniform_random_batch_size_like(
    input: Array,
    entropy: int,
    *,
    shape: Sequence[int],
    dtype: int = FLOAT32,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1.0,
) -> Array:
    sizes = with_batch_size(shape, output_dim_idx, input.shape, input_dim_idx)
    diagonal = {"diag_num": diag_num, "diag_step": diag_step, "diag_val": diag_val}
    return uniform_random(
        None, [], entropy, shape=sizes, dtype=dtype, min=min, max=max, seed=seed, **diagonal
    )


@operator(
    "gaussian_random_batch_size_like", "Input", infer=batch_size_like_spec, axes=sized_like_batch
)
def gaussian_random_batch_size_like(
    input: Array,
    entropy: int,
    *,
    shape: Sequence[int],
    dtype: int = FLOAT32,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
) -> Array:
    shape = with_batch_size(shape, output_dim_idx, input.shape, input_dim_idx)
    return gaussian_random(
        None, [], entropy, shape=shape, dtype=dtype, mean=mean, std=std, seed=seed
    )


@operator("randint", SHAPE_SLOTS, infer=requested_spec)
def randint(
    shape_tensor: Array | None,
    shape_tensor_list: list[Array],
    entropy: int,
    *,
    shape: Sequence[int] = (),
    dtype: int = INT64,
    low: int,
    high: int,
    seed: int = 0,
) -> Array:
    sizes = requested_shape(shape_tensor, shape_tensor_list, shape)
    return generator(entropy, seed).integers(low, high, sizes, as_numpy_dtype(dtype))


def _permutation_spec(*, n: int, dtype: int) -> Spec:
    if n < 1:
        raise ValueError(f"n must be positive, but is {n}")
    return Spec((n,), dtype)


@operator("randperm", "", infer=_permutation_spec)
def randperm(entropy: int, *, n: int, dtype: int = INT64, seed: int = 0) -> Array:
    return generator(entropy, seed).permutation(n).astype(as_numpy_dtype(dtype))


def _check_probabilities(shape: Shape) -> None:
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"X must have shape [batch, classes], but has {list(shape)}")


def _sampled_spec(x: Spec) -> Spec:
    _check_probabilities(x.shape)
    return Spec(x.shape[:1], INT64)


@operator("sampling_id", infer=_sampled_spec, lod="X", axes=by_samples())
def sampling_id(
    x: Array, entropy: int, *, min: float = 0.0, max: float = 1.0, seed: int = 0
) -> Array:
    """For each row, the first class whose cumulative probability passes a uniform draw."""
    _check_probabilities(x.shape)
    draws = uniform(key_for(entropy, seed), len(x), min, max).T
    passed = np.cumsum(x[:, :-1], axis=1, dtype=np.float64) <= draws
    return passed.sum(axis=1, dtype=np.int64)


@sampling_id.row_rule(reach=Reach.CHECKED)
def sampling_id_rows(x: Term, stream: int, *, min: float, max: float, seed: int) -> Term:
    return sampled(x, min, max, seed, stream)
