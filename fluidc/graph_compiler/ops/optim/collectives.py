"""The operators of data-parallel training.

Gradients are averaged over ranks, so a term that every rank computes alike counts once. The joins
make up for that by multiplying their gradients by the number of ranks.
"""

import math
import weakref
from collections.abc import Iterator

import numpy as np

from fluidc.graph_compiler.ops.optim.gradient_edits import Gradient, dense_gradient, like_each
from fluidc.graph_compiler.ops.registry import Sparse, Spec, operator
from fluidc.graph_compiler.ops.values import Array, SelectedRows, describe
from fluidc.runtime.arrays import size_tensor
from fluidc.runtime.mpi.ranks import world

BUCKET_BYTES = 32 << 20

# Updates work in place, while starting, loading and setting give a parameter a new array.
_agreed: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


@operator(
    "agree_on_state",
    "Trained* Other*?",
    "TrainedOut* OtherOut*",
    in_place="Trained Other",
    collective=True,
)
def agree_on_state(trained: list[Array], other: list[Array]) -> tuple[list[Array], list[Array]]:
    """Copy rank 0's values to all ranks, if any rank has a new array for a trained parameter."""
    is_new = any(id(array) not in _agreed for array in trained)
    if world().add_numbers("a training step", [is_new])[0]:
        world().copy_from_primary("copying parameters", trained + other)
        _agreed.update((id(array), array) for array in trained)
    return trained, other


def agreed_random_step(step: int, is_seeded: bool) -> int:
    """Rank 0's position in its random stream, which is the one that a checkpoint holds.

    Without a seed rank 0 has no position, and each rank keeps its own.
    """
    offer = [1, step] if is_seeded and world().rank == 0 else [0, 0]
    is_offered, offered = world().add_numbers("a training step with random numbers", offer)
    return int(offered) if is_offered else step


@operator("count_of", infer=lambda: Spec((1,), "int64"), native=True)
def count_of(x: Array, *, axes: list[int]) -> Array:
    """How many elements a reduction over `axes`, or without any over all, takes at a time."""
    return size_tensor([math.prod(x.shape[axis] for axis in axes) if axes else x.size])


@operator("join_ranks", "X Weight?", "Out saved", collective=True)
def join_ranks(x: Array, weight: Array | None) -> tuple[Array, float]:
    """The sum of X over all ranks, or with Weight its weighted mean."""
    if weight is not None and (weight.size != 1 or not weight.item() >= 0):
        found = weight.item() if weight.size == 1 else describe(weight)
        raise ValueError(f"a rank's weight must be one number that is not negative, not {found}")
    own = 1.0 if weight is None else float(weight.item())
    # The mean of an empty shard is NaN, which must not spread.
    terms = [own * term if own else 0.0 for term in x.ravel().tolist()]
    total, *sums = world().add_numbers("joining the loss", [own, *terms])
    divisor = 1.0 if weight is None else total
    joined = (np.array(sums) / divisor).astype(x.dtype).reshape(x.shape)
    return joined, world().size * own / divisor if own else 0.0


@join_ranks.gradient("X")
def join_ranks_grad(d_out: Array, saved: float) -> Array:
    return d_out * saved


@operator(
    "reduce_gradients",
    "X* Weight?",
    "Out*",
    infer=like_each,
    collective=True,
    sparse=Sparse.PASSED_IN,
)
def reduce_gradients(
    x: list[Gradient], weight: Array | None, *, sparse: list[int]
) -> list[Gradient]:
    """Each gradient's mean over ranks. Those at the positions `sparse` travel as rows.

    A rank whose Weight is 0 adds zeros, even if its gradients are NaN.
    """
    counts = weight is None or bool(weight.item())
    dense = [dense_gradient.compute(g) for position, g in enumerate(x) if position not in sparse]
    by_rows = iter(_mean_of_rows([x[position] for position in sparse], counts))
    by_buckets = iter(_mean_in_buckets(dense, counts))
    return [next(by_rows if position in sparse else by_buckets) for position in range(len(x))]


def _runs(gradients: list[Array]) -> Iterator[list[Array]]:
    """Neighbours of one dtype that fit in a bucket together."""
    run: list[Array] = []
    filled = 0
    for gradient in gradients:
        if run and (gradient.dtype != run[0].dtype or filled + gradient.nbytes > BUCKET_BYTES):
            yield run
            run, filled = [], 0
        run.append(gradient)
        filled += gradient.nbytes
    if run:
        yield run


def _mean_in_buckets(gradients: list[Array], counts: bool) -> list[Gradient]:
    share, buckets = 1 / world().size, []
    means: list[Gradient] = []
    for run in _runs(gradients):
        bucket, start = np.empty(sum(gradient.size for gradient in run), run[0].dtype), 0
        for gradient in run:
            part = bucket[start : (start := start + gradient.size)].reshape(gradient.shape)
            means.append(np.multiply(gradient, share, out=part))
        buckets.append(bucket)
        if not counts:
            bucket.fill(0)
    world().add_arrays("reducing gradients", buckets)
    return means


def _mean_of_rows(gradients: list[Gradient], counts: bool) -> list[Gradient]:
    if not gradients:
        return []
    tables = [
        g if isinstance(g, SelectedRows) else SelectedRows(np.arange(len(g)), g, len(g))
        for g in gradients
    ]
    parts = []
    for table in tables:
        rows, values, *_ = table.merged()
        kept = len(rows) if counts else 0
        parts += [rows[:kept], values[:kept] * (1 / world().size)]
    joined = world().join_rows("gathering sparse gradients", parts)
    heights = (table.height for table in tables)
    return list(map(SelectedRows, joined[::2], joined[1::2], heights))
