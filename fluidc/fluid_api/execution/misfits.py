"""Feeds that differ from what `layers.data` declares, and the operators that they would spoil.

Such a feed is no error in itself, and most operators either compute rightly with it or refuse it.
A few would give a wrong result instead: a broadcast of `[B]` against `[B, 1]`, and arithmetic that
cuts off the fraction of what was declared as floats. To find those, the shapes and dtypes are
inferred again from what is fed.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.execution.feeds import Feed
from fluidc.fluid_api.programs.dependencies import needed_operators, with_nested
from fluidc.fluid_api.programs.program import Block, Operator
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, as_var_type
from fluidc.graph_compiler.ops.math.elementwise import both_stretch, elementwise_div
from fluidc.graph_compiler.ops.math.reductions import mean, reduce_mean
from fluidc.graph_compiler.ops.math.scaling import clip, increment, scale
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.sizes import shapes_agree
from fluidc.graph_compiler.ops.values import Lod, describe

_DIVIDING = (mean, reduce_mean, elementwise_div)
# The attributes that each operator would round to an integer.
_NUMBERS = {scale: ("scale", "bias"), clip: ("min", "max"), increment: ("step",)}


class Misfits:
    """Checks each kind of feed that a plan is given once."""

    def __init__(self, block: Block, feeds: Sequence[Feed], results: Sequence[str]) -> None:
        self._block, self._feeds, self._results = block, [feed.name for feed in feeds], results
        self._unchecked = {
            feed.name: block.var(feed.name)
            for feed in feeds
            if not feed.is_checked and block.has_var(feed.name)
        }
        self._harmless: set[Hashable] = set()
        # Until a feed has differed, runs need no check.
        self.has_seen_one = False

    def converter(self, feed: Feed) -> Callable[[Any], tuple[Any, Lod]]:
        """`feed.convert`, through which every value goes that is not as declared."""
        if feed.name not in self._unchecked:
            return feed.convert
        variable = self._unchecked[feed.name]

        def convert(value: Any) -> tuple[Any, Lod]:
            array, lod = feed.convert(value)
            if _is_misfit(array, variable):
                self.has_seen_one = True
            return array, lod

        return convert

    def check(self, values: Sequence[Any]) -> None:
        """Raise if one of the values, which begin with the feeds', would spoil an operator."""
        fed = dict(zip(self._feeds, values[: len(self._feeds)], strict=True))
        misfits = {
            n: fed[n] for n, variable in self._unchecked.items() if _is_misfit(fed[n], variable)
        }
        if not misfits:
            return
        kind = tuple(
            (name, array.dtype, *(size == 1 for size in array.shape))
            for name, array in misfits.items()
        )
        if kind not in self._harmless:
            self._follow(misfits)
            self._harmless.add(kind)

    def _follow(self, misfits: Mapping[str, Any]) -> None:
        actual = {
            name: Spec(array.shape, as_var_type(array.dtype), self._block.var(name).lod_level)
            for name, array in misfits.items()
        }
        feed_behind = {name: name for name in misfits}
        for outer in needed_operators(self._block, self._results, self._feeds):
            for op in with_nested(outer):
                sources = [feed_behind[name] for name in op.input_arg_names if name in actual]
                if sources and (harm := _harm(op, actual)):
                    declared = self._block.var(sources[0])
                    raise EnforceNotMet(
                        f"{op.type}: {harm}, since feed '{declared.name}' is "
                        f"{describe(misfits[declared.name])}. Feed it as it is declared, {declared}"
                        + (f"\n  built at {op.origin}" if op.origin else "")
                    )
                results = _inferred(op, actual) if sources else {}
                for name in op.output_arg_names:
                    actual.pop(name, None)
                for name, spec in results.items():
                    actual[name], feed_behind[name] = spec, sources[0]


def _is_misfit(value: Any, variable: Variable) -> bool:
    if not variable.is_data or not isinstance(value, np.ndarray):
        return False
    is_cut_off = variable.dtype in FLOATS and value.dtype.kind != "f"
    return is_cut_off or not shapes_agree(value.shape, variable.shape)


def _specs(op: Operator, slot: str, actual: Mapping[str, Spec]) -> list[Any]:
    return [actual.get(name) or op.block.visible_var(name) for name in op.input(slot)]


def _inferred(op: Operator, actual: Mapping[str, Spec]) -> dict[str, Spec]:
    if "sub_block" in op.attrs or op.definition is None or op.requests_gradients:
        return {}
    inputs = {slot: _specs(op, slot, actual) for slot in op.inputs}
    # An operator that cannot take these inputs says so itself, when it runs.
    with contextlib.suppress(ValueError, TypeError, IndexError):
        specs = op.definition.infer_outputs(inputs, op.attrs)
        return {
            name: spec
            for slot in specs
            for name, spec in zip(op.output(slot), specs[slot], strict=False)
        }
    return {}


def _harm(op: Operator, actual: Mapping[str, Spec]) -> str | None:
    if op.definition is None or len(op.input("X")) != 1:
        return None
    (declared,), (x,) = _specs(op, "X", {}), _specs(op, "X", actual)
    if declared.dtype in FLOATS and x.dtype not in FLOATS:
        numbers = [op.attrs.get(key, 0) for key in _NUMBERS.get(op.definition, ())]
        if op.definition in _DIVIDING or any(np.isfinite(n) and n % 1 for n in numbers):
            return "it would compute in integers, and cut off the fraction"
    is_broadcast = "axis" in op.definition.attributes and len(op.input("Y")) == 1
    if is_broadcast:
        (declared_y,), (y,) = _specs(op, "Y", {}), _specs(op, "Y", actual)
        axis = op.attrs.get("axis", -1)
        x_sizes, y_sizes = (tuple(n for n in each.shape if n != 1) for each in (x, y))
        is_crossed = shapes_agree(x_sizes, y_sizes) and both_stretch(x.shape, y.shape, axis)
        if is_crossed and shapes_agree(declared.shape, declared_y.shape):
            return f"it would cross each row of {list(x.shape)} with all of {list(y.shape)}"
    return None
