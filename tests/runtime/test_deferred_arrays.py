"""Random chains of views, copies, arithmetic, sums and products on Deferred arrays, against NumPy.

One traced function meets inputs of other sizes and strides in each call.
"""

import math
import random
import sys

import numpy as np
import pytest

from fluidc.runtime import arrays, lines, products
from fluidc.runtime.traced import TracedFunction


def as_matrix(x):
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def along(axis, part):
    return (slice(None),) * axis + (part,)


def transposed(chance, x, is_traced):
    return x.transpose(chance.sample(range(x.ndim), x.ndim))


def sliced(chance, x, is_traced):
    start, stop = (chance.choice([None, None, 0, 1, 2, -1, -3]) for _ in range(2))
    return x[along(chance.randrange(x.ndim), slice(start, stop, chance.choice([1, 1, 2, -1, -2])))]


def merged(chance, x, is_traced):
    axis = chance.randrange(x.ndim)
    return x.reshape((*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def stretched(chance, x, is_traced):
    axis = chance.randrange(x.ndim + 1)
    shape = (*x.shape[:axis], chance.choice([1, 3]), *x.shape[axis:])
    return arrays.broadcast_to(x[along(axis, None)], shape) if x.ndim < 4 else x


def copied(chance, x, is_traced):
    dtype = chance.choice(["float64", "float32", "int64", "int32"])
    return x.astype(dtype).astype(chance.choice(["float64", "float32"]))


def joined(chance, x, is_traced):
    join = arrays.concatenate if is_traced else np.concatenate
    axis = chance.randrange(x.ndim)
    return join([x[along(axis, slice(1, None))], -x], axis)


def overwritten(chance, x, is_traced):
    """The readers before a write, and those after it, each see their own values."""
    out, part = x.copy(), along(chance.randrange(x.ndim), slice(None, None, 2))
    before = out + 1
    out[part] = x[part] * 2
    return out - before * 3


def combined(chance, x, is_traced):
    function = chance.choice([np.add, np.subtract, np.multiply, np.maximum, np.less])
    other = chance.choice([2, x[along(chance.randrange(x.ndim), slice(None, None, -1))]])
    return function(x, other).astype(x.dtype)


def centred(chance, x, is_traced):
    axis = chance.randrange(x.ndim)
    blocks = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    sums = lines.sum_middle(x.reshape(blocks)) if is_traced else x.sum(axis)
    return x - sums.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def multiplied(chance, x, is_traced):
    matrix = as_matrix(x)[:9, :9]
    a, b = chance.choice([(matrix, matrix.T), (matrix.T, matrix)])
    return products.product(a, b) if is_traced else a @ b


VIEWS = [transposed, sliced, merged, stretched]
ARITHMETIC = [copied, joined, overwritten, combined, centred, multiplied]


def chain(seed, x, is_traced):
    """Every value is a small whole number, so the order of a sum changes nothing."""
    chance, values = random.Random(seed), [x]
    for _ in range(8):
        step = chance.choice(chance.choice([VIEWS, ARITHMETIC]))
        value = step(chance, chance.choice(values[-2:]), is_traced)
        values.append(value if step in VIEWS else value % 7)
    return chance.sample(values[:-1], 2) + values[-1:]


def random_input(rng, dtype):
    shape, order = rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 7, 18], 3), rng.permutation(3)
    if rng.random() < 0.4:
        return rng.integers(7, size=shape).astype(dtype)
    steps = rng.choice([1, 1, 2, -1], 3)
    stored = rng.integers(7, size=(shape * abs(steps))[order]).astype(dtype)
    return stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


def check_chain(seed):
    rng = np.random.default_rng(seed)
    function = TracedFunction(lambda values, lods: chain(seed, values[0], is_traced=True))
    dtype = rng.choice(["float32", "float64"])
    for _ in range(6):
        x = random_input(rng, dtype)
        original = x.copy()
        for found, expected in zip(function.call([x]), chain(seed, x, False), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True, err_msg=f"seed {seed}")
        np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_chains(thread_count, first):
    for seed in range(first, first + 10):
        check_chain(seed + 1000 * thread_count)


def test_other_sizes_and_strides_need_no_new_trace(compilations):
    def twice_the_column_sums(values, lods):
        return lines.sum_middle((values[0][1:] * 2)[None])[0]

    function, whole = TracedFunction(twice_the_column_sums), np.arange(600.0).reshape(20, 30)
    for x in (whole[::2, ::3], whole[:7, 1::2], whole[::-1, :9], whole):
        np.testing.assert_array_equal(function.call([x]), 2 * x[1:].sum(0))
    assert len(compilations) == 1


if __name__ == "__main__":
    for each in range(*map(int, sys.argv[1:])):
        check_chain(each)
