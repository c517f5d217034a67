"""Mapping ids to buckets and to shards."""

import numpy as np

from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.axis_rules import element_wise, row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_shape
from fluidc.graph_compiler.ops.values import Array, Shape, describe

# The constants of the XXH64 hash. Trained tables depend on its exact values.
_P1, _P2, _P3, _P4, _P5 = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)


def _rotated(x: Array, bits: int) -> Array:
    return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))


def _round(state: Array | int, word: Array) -> Array:
    return _rotated(state + word * _P2, 31) * _P1


def _xxh64(rows: Array, seeds: Array) -> Array:
    """The hash of each row's bytes under each seed: `[rows, seeds]`. Rows are 32-bit words."""
    halves = rows.T.astype(np.uint64)[:, :, None]
    words = halves[:-1:2] | (halves[1::2] << np.uint64(32))
    striped = len(words) - len(words) % 4
    if striped:
        lanes = [seeds + _P1 + _P2, seeds + _P2, seeds, seeds - _P1]
        for position in range(striped):
            lanes[position % 4] = _round(lanes[position % 4], words[position])
        state = np.add.reduce(list(map(_rotated, lanes, (1, 7, 12, 18))))
        for lane in lanes:
            state = (state ^ _round(0, lane)) * _P1 + _P4
    else:
        state = np.tile(seeds + _P5, (len(rows), 1))
    state = state + np.uint64(4 * len(halves))
    for word in words[striped:]:
        state = _rotated(state ^ _round(0, word), 27) * _P1 + _P4
    if len(halves) % 2:
        state = _rotated(state ^ (halves[-1] * _P1), 23) * _P2 + _P3
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))


def _hashed_shape(x: Shape, num_hash: int, mod_by: int) -> Shape:
    check_shape("the ids", x, (-1, -1))
    if min(num_hash, mod_by) < 1:
        raise ValueError(f"num_hash and hash_size must be positive, but are {num_hash}, {mod_by}")
    return x[0], num_hash, 1


def _hash_spec(x: Spec, *, num_hash: int, mod_by: int) -> Spec:
    return Spec(_hashed_shape(x.shape, num_hash, mod_by))


@operator("hash", infer=_hash_spec, lod="X", axes=row_by_row())
def hash_rows(x: Array, *, num_hash: int = 1, mod_by: int = 100000) -> Array:
    shape = _hashed_shape(x.shape, num_hash, mod_by)
    if x.dtype not in (np.int32, np.int64):
        raise ValueError(f"the ids must be int32 or int64, but are {describe(x)}")
    hashes = _xxh64(np.ascontiguousarray(x).view(np.uint32), np.arange(num_hash, dtype=np.uint64))
    return (hashes % np.uint64(mod_by)).astype(x.dtype).reshape(shape)


def _shard_size(index_num: int, nshards: int, shard_id: int) -> int:
    if index_num < 1 or not 0 <= shard_id < nshards:
        raise ValueError(
            f"index_num must be positive and shard_id in [0, {nshards}), "
            f"but they are {index_num} and {shard_id}"
        )
    return -(-index_num // nshards)


def _shard_spec(x: Spec, *, index_num: int, nshards: int, shard_id: int) -> Spec:
    _shard_size(index_num, nshards, shard_id)
    return Spec(x.shape)


@operator("shard_index", infer=_shard_spec, lod="X", axes=element_wise())
def shard_index(
    x: Array, *, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Array:
    size = _shard_size(index_num, nshards, shard_id)
    shard, place = np.divmod(checked_indices(x, index_num, "id"), size)
    return np.where(shard == shard_id, place, ignore_value).astype(x.dtype)
