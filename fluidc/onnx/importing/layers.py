"""Products and convolutions with constant weights, which take in what follows them.

A factor or a term for each channel, as of a batch norm, is folded into the weight and the bias. An
activation is put right behind the bias, where the engine's passes fuse it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fluidc.onnx.importing.building import Tensor, dtype_of, rank
from fluidc.onnx.importing.views import along, broadcast, reshaped


class Layer(NamedTuple):
    # (weight, bias or None, activation or "") -> the result
    apply: Callable[[Tensor, Tensor, str], Tensor]
    weight: Tensor
    bias: Tensor
    # Of the channels, in the result and in the weight.
    axis: int
    weight_axis: int

    def result(self) -> Tensor:
        y = self.apply(self.weight, self.bias, "")
        if all(x is None or x.constant is not None for x in (self.weight, self.bias)):
            y.builder.layers[y] = self
        return y


def finished(y: Tensor, bias: Tensor, activation: str) -> Tensor:
    """For a result whose channels are last."""
    y = y if bias is None else y + bias
    return y.builder(activation, y) if activation else y


def affine(x: Tensor, weight: Tensor, bias: Tensor = None, activation: str = "") -> Tensor:
    product = x.builder("mul", x, weight, x_num_col_dims=rank(x) - 1)
    return finished(product, bias, activation)


def _layer_of(x: Tensor) -> Layer | None:
    return x.builder.layers.get(x) if x.builder.reads[x] <= 1 else None


def activated(x: Tensor, activation: str) -> Tensor:
    layer = _layer_of(x)
    if layer is None:
        return x.builder(activation, x)
    return layer.apply(layer.weight, layer.bias, activation)


def rearranged(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(x)`, a reshaping. If it keeps a layer's channels last, that takes in what follows."""
    layer, result = _layer_of(x), move(x)
    if layer and layer.axis == rank(x) - 1 and result.static_shape[-1:] == x.static_shape[-1:]:
        moved = layer._replace(
            apply=lambda *given: move(layer.apply(*given)), axis=rank(result) - 1
        )
        x.builder.layers[result] = moved
    return result


def folded(x: Tensor, factor: Tensor = None, term: Tensor = None) -> Tensor | None:
    """`x * factor + term`, if the layer that made `x` can do it."""
    layer = _layer_of(x)
    given = [each for each in (factor, term) if each is not None]
    if layer is None or not all(_is_by_channel(each, x, layer.axis) for each in given):
        return None
    weight, bias, channels = layer.weight, layer.bias, [x.shape[layer.axis]]
    if factor is not None:
        factor = reshaped(factor, [-1])
        weight = weight * along(factor, layer.weight_axis, rank(weight))
        bias = None if bias is None else bias * factor
    if term is not None:
        term = broadcast(reshaped(term, [-1]), channels)
        bias = term if bias is None else bias + term
    return layer._replace(weight=weight, bias=bias).result()


def _is_by_channel(operand: Tensor, x: Tensor, axis: int) -> bool:
    array = operand.constant
    if array is None or array.ndim > rank(x) or array.dtype != dtype_of(x):
        return False
    shape = (1,) * (rank(x) - array.ndim) + array.shape
    fits = array.size == 1 or array.size == shape[axis] == x.static_shape[axis]
    # A weight must not take in an infinity, as of a mask.
    return fits and bool((abs(array) < 1e30).all())
