"""Attention and rotary positions, as PyTorch exports them from opset 23 on."""

import math
from typing import Literal

import numpy as np

from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.indexing import gather
from fluidc.onnx.importing.products import matmul, swapped
from fluidc.onnx.importing.reductions import extreme, softmax, widened
from fluidc.onnx.importing.sizes import cast, quotient, settled, size, sizes, static
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import END, along, joined, reshaped, sliced, transposed


def _by_head(x: Tensor, heads: int) -> Tensor:
    """`[batch, heads, time, width]`."""
    if rank(x) == 4:
        return x
    batch, time, width = sizes(x)
    return transposed(reshaped(x, [batch, time, heads, quotient(width, heads)]), [0, 2, 1, 3])


def _like(y: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_by_head`."""
    if rank(x) == 4:
        return y
    batch, heads, time, width = sizes(y)
    return reshaped(transposed(y, [0, 2, 1, 3]), [batch, time, heads * width])


def _shared(x: Tensor, heads: int) -> Tensor:
    """With each of its heads repeated for those of the queries that share it."""
    batch, own, *rest = sizes(x)
    copies = views.broadcast(views.unsqueezed(x, [2]), [batch, own, heads // static(own), *rest])
    return reshaped(copies, [batch, heads, *rest])


@converter("Attention")
def attention(
    build: Build,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    lengths: Tensor = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11] = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    q = widened(_by_head(query, q_num_heads))
    k, v = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    heads, earlier = static(size(q, 1)), 0
    if past_key is not None:
        k, v, earlier = joined([past_key, k], 2), joined([past_value, v], 2), size(past_key, 2)
    elif lengths is not None:
        earlier = along(lengths, 0, 4) - size(q, 2)
    factor = 1 / math.sqrt(static(size(q, 3))) if scale is None else scale
    products = matmul(build, q, swapped(_shared(widened(k), heads))) * factor
    capped = build("tanh", products / softcap) * softcap if softcap else products

    keys = views.positions(build, size(k, 2))
    ahead = keys - (views.unsqueezed(views.positions(build, size(q, 2)), [1]) + earlier)
    allowed = [] if lengths is None else [keys < along(lengths, 0, 4)]
    if is_causal or right_window_size >= 0:
        allowed.append(ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(ahead >= -left_window_size)
    zero, lowest = build.like(0, q), build.like(-np.inf, q)
    bias = None if mask is None else _bias_of(mask, size(k, 2), q)
    for condition in allowed:
        bias = build("select", condition, zero if bias is None else bias, lowest)
    scores = capped if bias is None else capped + bias
    weights = cast(
        softmax(cast(scores, np.float64) if softmax_precision == 11 else scores, 3), dtype_of(q)
    )
    if bias is not None:
        # A query that may see no key gives zeros.
        weights = build("select", extreme(bias, [rank(bias) - 1]) > lowest, weights, zero)
    y = _like(matmul(build, weights, cast(_shared(v, heads), dtype_of(q))), query)
    shown = [products, capped, scores, weights][qk_matmul_output_mode]
    return [cast(y, dtype_of(query)), k, v, cast(shown, dtype_of(query))]


def _bias_of(mask: Tensor, keys: Tensor, like: Tensor) -> Tensor:
    """The keys beyond a short mask are hidden."""
    build = mask.builder
    if dtype_of(mask).kind == "b":
        mask = build("select", mask, build.like(0, like), build.like(-np.inf, like))
    margins = [(0, 0)] * (rank(mask) - 1) + [(0, settled(keys - size(mask, -1)))]
    return views.padded(cast(mask, dtype_of(like)), margins, value=-np.inf)


@converter("RotaryEmbedding")
def rotary_embedding(
    build: Build,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    places: Tensor = None,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or static(size(heads, 3))
    cos, sin = (
        views.unsqueezed(table if places is None else gather(build, table, places), [1])
        for table in (cosines, sines)
    )
    halves = [(0, width // 2), (width // 2, width)]
    a, b = (
        sliced(heads, 3, *run)
        for run in ([(0, width, 2), (1, width, 2)] if interleaved else halves)
    )
    turned = views.stacked([a * cos - b * sin, a * sin + b * cos], 4 if interleaved else 3)
    turned = reshaped(turned, [*sizes(heads)[:3], width])
    return _like(joined([turned, sliced(heads, 3, width, END)], 3), x)
