"""Matching pairs of texts. A pair's grid, `[channels, rows, columns]`, is one flat sequence."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import by_samples
from fluidc.graph_compiler.ops.nn.sliding import Slide, Slides
from fluidc.graph_compiler.ops.nn.unfolding import patch_rows, summed_patches
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import lengths_of
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Lod, innermost_offsets, offsets_of, row_offsets
from fluidc.runtime import products

_FLAT = Spec((-1, 1), lod_level=1)


def _spans(offsets: Array) -> list[slice]:
    return [slice(*ends) for ends in pairwise(offsets.tolist())]


def _paired_lengths(first: Array, second: Array) -> tuple[Array, Array]:
    if len(first) != len(second):
        raise ValueError(f"cannot pair {len(first) - 1} sequences with {len(second) - 1}")
    return lengths_of(first), lengths_of(second)


def _flat_grids(channels: int, heights: Array, widths: Array, like: Array) -> tuple[Array, Lod]:
    offsets = offsets_of(channels * heights * widths)
    return np.zeros((offsets[-1], 1), like.dtype), (offsets,)


def _grids(flat: Array, channels: int, heights: Array, widths: Array) -> list[Array]:
    """Views, if `flat` is contiguous."""
    offsets = offsets_of(channels * heights * widths)
    if channels < 1 or flat.size != offsets[-1]:
        raise ValueError(
            f"{channels} channels of these rows and columns are {offsets[-1]} numbers, "
            f"but the input has {flat.size}"
        )
    values = flat.reshape(-1)
    sizes = zip(_spans(offsets), heights, widths, strict=True)
    return [values[span].reshape(channels, height, width) for span, height, width in sizes]


def _grid_sizes(row_lod: Lod, column_lod: Lod) -> tuple[Array, Array]:
    return _paired_lengths(innermost_offsets(row_lod, "row"), innermost_offsets(column_lod, "col"))


@operator(
    "match_matrix_tensor",
    "X Y W",
    "Out Out.lod Tmp",
    infer=lambda: (_FLAT, Spec((-1, 1))),
    axes=by_samples("X Y"),
)
def match_matrix_tensor(
    x: Array, x_lod: Lod, y: Array, y_lod: Lod, w: Array, *, dim_t: int = 1
) -> tuple[Array, Lod, Array]:
    check_floats(x, y, w)
    check_shape("x", x.shape, (-1, len(w)))
    check_shape("y", y.shape, (-1, w.shape[-1]))
    check_shape("the weight", w.shape, (-1, dim_t, -1))
    left, right = row_offsets(x_lod, len(x), "x"), row_offsets(y_lod, len(y), "y")
    lengths = _paired_lengths(left, right)
    projected = products.product(x, w.reshape(len(w), -1))
    out, lod = _flat_grids(dim_t, *lengths, x)
    for grid, own, other in zip(
        _grids(out, dim_t, *lengths), _spans(left), _spans(right), strict=True
    ):
        if grid.size:
            scores = products.product(projected[own].reshape(-1, y.shape[1]), y[other].T)
            grid[...] = scores.reshape(-1, dim_t, grid.shape[2]).swapaxes(0, 1)
    return out, lod, projected.reshape(-1, 1)


@match_matrix_tensor.gradient("X Y W")
def match_matrix_tensor_grad(
    x: Array, x_lod: Lod, y: Array, y_lod: Lod, w: Array, tmp: Array, d_out: Array, *, dim_t: int
) -> tuple[Array, Array, Array]:
    left, right, matrix = x_lod[-1], y_lod[-1], w.reshape(len(w), -1)
    projected = tmp.reshape(len(x), matrix.shape[1])
    d_projected, d_y = np.zeros(projected.shape, x.dtype), np.zeros(y.shape, y.dtype)
    d_grids = _grids(d_out, dim_t, *_paired_lengths(left, right))
    for d_grid, own, other in zip(d_grids, _spans(left), _spans(right), strict=True):
        if d_grid.size:
            d_scores = d_grid.swapaxes(0, 1).reshape(-1, d_grid.shape[2])
            d_projected[own] = products.product(d_scores, y[other]).reshape(-1, matrix.shape[1])
            d_y[other] = products.product(d_scores.T, projected[own].reshape(-1, y.shape[1]))
    d_w = products.product(x.T, d_projected).reshape(w.shape)
    return products.product(d_projected, matrix.T), d_y, d_w


def _centred(size: int, window: int, stride: int) -> Slide:
    return Slide(size, window, stride, 1, window // 2, -(-size // stride))


# For each pair whose grid is not empty: its position, how the window moved, and the patches.
_Patches = list[tuple[int, Slides, Array]]


@operator(
    "var_conv_2d",
    "X ROW COLUMN W",
    "Out Out.lod saved",
    infer=lambda: _FLAT,
    axes=by_samples("X ROW COLUMN"),
    spare="Col",
)
def var_conv_2d(
    x: Array,
    row_lod: Lod,
    column_lod: Lod,
    w: Array,
    *,
    inputchannel: int = 1,
    outputchannel: int = 1,
    strideh: int = 1,
    stridew: int = 1,
    kernelh: int = 1,
    kernelw: int = 1,
) -> tuple[Array, Lod, _Patches]:
    check_floats(x, w)
    if min(strideh, stridew, kernelh, kernelw) < 1:
        raise ValueError("filter_size and stride must be positive")
    check_shape("the filter", w.shape, (outputchannel, inputchannel * kernelh * kernelw))
    heights, widths = _grid_sizes(row_lod, column_lod)
    out, lod = _flat_grids(outputchannel, -(-heights // strideh), -(-widths // stridew), x)
    spans, saved = _spans(lod[0]), []
    for pair, grid in enumerate(_grids(x, inputchannel, heights, widths)):
        if grid.size:
            _, height, width = grid.shape
            slides = _centred(height, kernelh, strideh), _centred(width, kernelw, stridew)
            patches = patch_rows(grid.transpose(1, 2, 0)[None], slides)
            out[spans[pair], 0] = products.product(patches, w.T).T.ravel()
            saved.append((pair, slides, patches))
    return out, lod, saved


@var_conv_2d.gradient("X W")
def var_conv_2d_grad(
    x: Array,
    row_lod: Lod,
    column_lod: Lod,
    w: Array,
    out_lod: Lod,
    saved: _Patches,
    d_out: Array,
    *,
    inputchannel: int,
) -> tuple[Array, Array]:
    d_x, d_w = np.zeros(x.shape, x.dtype), np.zeros(w.shape, w.dtype)
    d_grids = _grids(d_x, inputchannel, *_grid_sizes(row_lod, column_lod))
    spans = _spans(out_lod[0])
    for pair, slides, patches in saved:
        d_grid = d_out[spans[pair]].reshape(len(w), -1)
        d_w += products.product(d_grid, patches)
        d_image = summed_patches(products.product(d_grid.T, w), 1, slides)
        d_grids[pair][...] = d_image[0].transpose(2, 0, 1)
    return d_x, d_w


def _topk_width(topks: Sequence[int], channel_num: int) -> int:
    if min([channel_num, *topks]) < 1 or not topks:
        raise ValueError(
            f"topks and channel_num must be positive, but are {list(topks)} and {channel_num}"
        )
    return channel_num * len(topks)


def _topk_spec(*, topks: Sequence[int], channel_num: int) -> Spec:
    return Spec((-1, _topk_width(topks, channel_num)), lod_level=1)


def _with_pooled(
    flat: Array, pooled: Array, row_lod: Lod, column_lod: Lod, channels: int
) -> Iterator[tuple[Array, Array]]:
    """Views of each pair's grid and of its pooled rows, both as `[rows, channels, ...]`."""
    grids = _grids(flat, channels, *_grid_sizes(row_lod, column_lod))
    for grid, span in zip(grids, _spans(row_lod[-1]), strict=True):
        if grid.size:
            yield grid.swapaxes(0, 1), pooled[span].reshape(grid.shape[1], channels, -1)


@operator(
    "sequence_topk_avg_pooling",
    "X ROW COLUMN",
    "Out Out.lod saved",
    infer=_topk_spec,
    axes=by_samples("X ROW COLUMN"),
    spare="pos",
)
def sequence_topk_avg_pooling(
    x: Array, row_lod: Lod, column_lod: Lod, *, topks: Sequence[int], channel_num: int
) -> tuple[Array, Lod, list[Array]]:
    """Saves the columns of each row's largest values."""
    check_floats(x)
    offsets, saved = innermost_offsets(row_lod, "row"), []
    out = np.zeros((offsets[-1], _topk_width(topks, channel_num)), x.dtype)
    for grid, means in _with_pooled(x, out, row_lod, column_lod, channel_num):
        best = np.argsort(-grid, kind="stable")[..., : max(topks)].copy()
        sums = np.take_along_axis(grid, best, -1).cumsum(-1)
        means[...] = sums[..., np.minimum(topks, grid.shape[2]) - 1] / topks
        saved.append(best)
    return out, (offsets,), saved


@sequence_topk_avg_pooling.gradient("X")
def sequence_topk_avg_pooling_grad(
    x: Array,
    row_lod: Lod,
    column_lod: Lod,
    saved: list[Array],
    d_out: Array,
    *,
    topks: Sequence[int],
    channel_num: int,
) -> Array:
    d_x = np.zeros(x.shape, x.dtype)
    pairs = _with_pooled(d_x, d_out, row_lod, column_lod, channel_num)
    for best, (d_grid, d_means) in zip(saved, pairs, strict=True):
        d_best = np.zeros(best.shape, x.dtype)
        for position, k in enumerate(topks):
            d_best[..., :k] += d_means[..., position, None] / k
        np.put_along_axis(d_grid, best, d_best, -1)
    return d_x
