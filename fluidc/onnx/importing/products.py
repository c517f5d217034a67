"""Matrix products."""

import string
from collections import Counter

import numpy as np

from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag, add, multiply
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.layers import Layer, affine
from fluidc.onnx.importing.model import Node
from fluidc.onnx.importing.reductions import total
from fluidc.onnx.importing.sizes import are_equal, cast, product, size, sizes
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import reshaped, squeezed, transposed, unsqueezed

# What the engine multiplies in. Integers are exact in it up to 2**53.
_WORKING_DTYPES = {"e": np.float32, "f": np.float32}


@converter("MatMul")
def matmul(build: Build, x: Tensor, y: Tensor) -> Tensor:
    dtype = dtype_of(x)
    if dtype != dtype_of(y) or not rank(x) or not rank(y):
        raise ValueError("the factors need one dtype, and at least one axis")
    if dtype.char not in "fd":
        working = _WORKING_DTYPES.get(dtype.char, np.float64)
        result = matmul(build, cast(x, working), cast(y, working))
        return cast(result if x.is_real else cast(result, np.int64), dtype)
    if rank(y) == 1:
        return squeezed(matmul(build, x, unsqueezed(y, [1])), [-1])
    if rank(x) == 1:
        return squeezed(matmul(build, unsqueezed(x, [0]), y), [-2])
    if rank(y) == 2 and y.constant is not None:
        return Layer(lambda *given: affine(x, *given), y, None, rank(x) - 1, 1).result()
    (x, flip_x), (y, flip_y) = _unflipped(x), _unflipped(y)
    return build("matmul", x, y, transpose_x=flip_x, transpose_y=flip_y)


def _unflipped(x: Tensor) -> tuple[Tensor, bool]:
    source, order = x.builder.untransposed(x)
    last = len(order) - 1
    return (source, True) if order == [*range(last - 1), last, last - 1] else (x, False)


def swapped(x: Tensor) -> Tensor:
    """With its last two axes exchanged."""
    return views.moved_axis(x, -1, -2)


@converter("Gemm")
def gemm(
    build: Build,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: Flag = 0,
    transb: Flag = 0,
) -> Tensor:
    if rank(b) != 2:
        raise ValueError("the second factor must be a matrix")
    if not a.is_real and (alpha, beta) != (int(alpha), int(beta)):
        raise ValueError("integers cannot be scaled by fractions")
    y = matmul(build, swapped(a) if transa and rank(a) > 1 else a, swapped(b) if transb else b)
    y = y if alpha == 1 else multiply(build, y, build.constant(alpha, dtype_of(y)))
    if c is None or beta == 0:
        return y
    return add(build, y, c if beta == 1 else c * build.constant(beta, dtype_of(c)))


def _repeats_an_axis(node: Node, opset: int) -> str:
    terms = node.attrs.get("equation", "").partition("->")[0].split(",")
    letters = [[letter for letter in term if letter.isalpha()] for term in terms]
    return "of a diagonal" if any(len(set(term)) < len(term) for term in letters) else ""


@converter("Einsum", _repeats_an_axis)
def einsum(build: Build, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    operands = [first, *others]
    names, wanted = _axis_names(equation, list(map(rank, operands)))
    x, own = first, names[0]
    for position, other in enumerate(others, 1):
        kept = set(wanted).union(*names[position + 1 :])
        x, own = _contracted(x, own, other, names[position], kept)
    x, own = _summed(x, own, set(wanted))
    return transposed(x, [own.index(name) for name in wanted])


def _axis_names(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """For each operand and for the result. Those under an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or set(left + right) - set(string.ascii_letters + ",."):
        raise ValueError(f"'{equation:.80}' is no equation for {len(ranks)} operands")

    def spelt_out(term: str, count: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        hidden = [str(number) for number in range(count if ellipsis else 0, 0, -1)]
        return [*before, *hidden, *after]

    counts = [
        count - len(term.replace("...", "")) for term, count in zip(terms, ranks, strict=True)
    ]
    names = list(map(spelt_out, terms, counts))
    if list(map(len, names)) != ranks:
        raise ValueError(f"'{equation:.80}' does not suit the ranks {ranks}")
    if not arrow:
        seen = Counter(letter for letter in left if letter.isalpha())
        right = "..." + "".join(sorted(letter for letter in seen if seen[letter] == 1))
    return names, spelt_out(right, max(counts))


def _summed(x: Tensor, names: list[str], kept: set[str]) -> tuple[Tensor, list[str]]:
    axes = [axis for axis, name in enumerate(names) if name not in kept]
    return squeezed(total(x, axes), axes), [name for name in names if name in kept]


def _contracted(
    x: Tensor, x_names: list[str], y: Tensor, y_names: list[str], kept: set[str]
) -> tuple[Tensor, list[str]]:
    # An axis of size 1 broadcasts, so it is as good as absent.
    x_own, y_own = (
        {name for name, length in zip(names, each.shape, strict=True) if not are_equal(length, 1)}
        for each, names in ((x, x_names), (y, y_names))
    )
    x, x_names = _summed(x, x_names, kept | x_own & y_own)
    y, y_names = _summed(y, y_names, kept | x_own & y_own)
    batch = [name for name in x_names if name in y_names and name in kept]
    inner = [name for name in x_names if name not in kept]
    rows = [name for name in x_names if name not in y_names]
    columns = [name for name in y_names if name not in x_names]

    def counts(each: Tensor, names: list[str], group: list[str]) -> list[Tensor]:
        return [size(each, names.index(name)) for name in group]

    def as_matrices(each: Tensor, names: list[str], first: list[str], second: list[str]) -> Tensor:
        ordered = transposed(each, [names.index(name) for name in batch + first + second])
        merged = [product(counts(each, names, group)) for group in (first, second)]
        return reshaped(ordered, counts(each, names, batch) + merged)

    a, b = as_matrices(x, x_names, rows, inner), as_matrices(y, y_names, inner, columns)
    result = matmul(x.builder, a, b)
    target = sizes(result)[:-2] + counts(x, x_names, rows) + counts(y, y_names, columns)
    return reshaped(result, target), batch + rows + columns
