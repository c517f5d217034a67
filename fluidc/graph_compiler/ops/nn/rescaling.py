"""Normalizations that are written in other operators."""

import math
from typing import Any

from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator

# Each iteration becomes operators of its own.
_MOST_ITERATIONS = 1000


def _instance_norm_spec(x: Spec) -> Spec:
    if len(x.shape) < 2 or x.shape[1] < 1:
        raise ValueError(f"the input must be [N, C, ...] with a known C, but is {list(x.shape)}")
    return Spec(x.shape)


@operator(
    "instance_norm",
    "X Scale? Bias?",
    "Y",
    infer=_instance_norm_spec,
    lod="X",
    axes=row_by_row(),
    spare="SavedMean SavedVariance",
    composite=True,
)
def instance_norm(build: Any, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return build("group_norm", x, scale, bias, groups=x.shape[1], epsilon=epsilon)


def _spectral_norm_spec(weight: Spec, *, dim: int, power_iters: int) -> Spec:
    checked_axis(dim, len(weight.shape))
    if not 0 <= power_iters <= _MOST_ITERATIONS:
        raise ValueError(f"power_iters must be from 0 to {_MOST_ITERATIONS}, but is {power_iters}")
    return Spec(weight.shape)


@operator("spectral_norm", "Weight U V", infer=_spectral_norm_spec, composite=True)
def spectral_norm(
    build: Any,
    weight: Any,
    u: Any,
    v: Any,
    *,
    dim: int = 0,
    power_iters: int = 1,
    eps: float = 1e-12,
) -> Any:
    def unit(vector: Any) -> Any:
        length = build("sqrt", build("reduce_sum", build("square", vector), reduce_all=True))
        return build("elementwise_div", vector, build("scale", length, bias=eps))

    rank = len(weight.shape)
    order = [dim % rank, *(axis for axis in range(rank) if axis != dim % rank)]
    sizes = [math.prod(u.shape), math.prod(v.shape)]
    matrix = build("reshape", build("transpose", weight, axis=order), shape=sizes)
    u, v = build("reshape", u, shape=[-1, 1]), build("reshape", v, shape=[-1, 1])
    # The singular vectors count as constants, and no gradient passes through this copy.
    fixed = build("private_copy", matrix)
    for _ in range(power_iters):
        v = unit(build("matmul", fixed, u, transpose_x=True))
        u = unit(build("matmul", fixed, v))
    sigma = build("matmul", u, build("matmul", matrix, v), transpose_x=True)
    return build("elementwise_div", weight, build("reshape", sigma, shape=[1]))
