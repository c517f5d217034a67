"""`einsum` as products. PyTorch's own decomposition would merge the batch with other axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fluidc.errors import NoCompiledForm
from fluidc.torch.graphs.nodes import Node

# A tensor, and a letter for each of its axes.
Term = tuple[Node, str]
# Letters for the axes of an ellipsis, which no equation has.
_SPARE = "0123456789"


def einsum(equation: str, operands: Sequence[Node], shape: Sequence[int]) -> Node:
    left, has_arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_term(x, text) for x, text in zip(operands, left.split(","), strict=True)]
    if not has_arrow:
        once = [letter for letter in left if letter.isalpha() and left.count(letter) == 1]
        wanted = "..." + "".join(sorted(once))
    wanted = _spelled_out(wanted, len(shape))
    result, *others = terms
    while others:
        other = others.pop(0)
        result = _contracted(result, other, wanted + "".join(axes for _, axes in others))
    x = _arranged(_summed(result, wanted), wanted)
    return x.graph.reshaped(x, shape)


def _spelled_out(text: str, rank: int) -> str:
    count = rank - len(text.replace("...", ""))
    if count > len(_SPARE):
        raise NoCompiledForm("it has too many axes")
    return text.replace("...", _SPARE[len(_SPARE) - count :])


def _term(x: Node, text: str) -> Term:
    axes = _spelled_out(text, x.rank)
    if len(set(axes)) < len(axes):
        raise NoCompiledForm("it takes a diagonal")
    return x, axes


def _sizes(term: Term) -> dict[str, int]:
    return dict(zip(term[1], term[0].shape, strict=True))


def _arranged(term: Term, letters: str) -> Node:
    """With an axis for each of the letters, among which are all its own."""
    (x, axes), sizes = term, _sizes(term)
    x = x.graph.permuted(x, [axes.index(letter) for letter in letters if letter in axes])
    return x.graph.reshaped(x, [sizes.get(letter, 1) for letter in letters])


def _summed(term: Term, kept: str) -> Term:
    x, axes = term
    total = x.graph.reduced("sum", x, [i for i, letter in enumerate(axes) if letter not in kept])
    letters = "".join(letter for letter in axes if letter in kept)
    return x.graph.reshaped(total, [_sizes(term)[letter] for letter in letters]), letters


def _contracted(first: Term, second: Term, kept: str) -> Term:
    first, second = _summed(first, kept + second[1]), _summed(second, kept + first[1])
    if kept and kept[0] in second[1] and kept[0] not in first[1]:
        # The rows of a product come from its left factor.
        first, second = second, first
    left, right, graph = _sizes(first), _sizes(second), first[0].graph
    order = [letter for letter in dict.fromkeys(kept) if letter in left or letter in right]
    inner = "".join(letter for letter in left if letter not in kept)
    if not inner or any(left[letter] != right[letter] for letter in inner):
        letters = "".join(order) + inner
        return _summed((_arranged(first, letters) * _arranged(second, letters), letters), kept)
    shared = "".join(letter for letter in order if letter in left and letter in right)
    rows = "".join(letter for letter in order if letter not in right)
    columns = "".join(letter for letter in order if letter not in left)
    if shared and order[0] not in shared:
        # The first axis must stay in front: this is a weight for each head, say.
        shared, rows = rows[:1] + shared, rows[1:]
    x, y = _arranged(first, shared + rows + inner), _arranged(second, shared + inner + columns)
    heights, widths = [left[letter] for letter in rows], [right[letter] for letter in columns]
    y = graph.reshaped(y, (*y.shape[: len(shared)], -1, math.prod(widths)))
    leading = (*x.shape[: len(shared)], math.prod(heights)) if shared else heights
    product = graph.product(graph.reshaped(x, (*leading, y.shape[-2])), y)
    shape = (*product.shape[: len(shared)], *heights, *widths)
    return graph.reshaped(product, shape), shared + rows + columns
