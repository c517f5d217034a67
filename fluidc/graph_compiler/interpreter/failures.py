"""Saying which operator has failed, on which inputs, and where the user built it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fluidc.errors import EnforceNotMet, EOFException, NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ir.liveness import values_behind
from fluidc.graph_compiler.ops.registry import Function
from fluidc.graph_compiler.ops.values import SelectedRows, describe
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import example_of, frozen, is_static

_MOST_INPUTS_SHOWN, _MOST_FEEDS_SHOWN = 4, 3


class _Failure(NamedTuple):
    node: Node
    # What each of its inputs was; None for one that had no value.
    inputs: dict[Value, str | None]


def blame(error: Exception, node: Node, values: Mapping[Value, Any]) -> None:
    """Unless a node in this one's body has been blamed already."""
    if not hasattr(error, "fluidc_failure"):
        present = (value for value in node.reads if value in values and value is not NOTHING)
        inputs = {v: None if values[v] is None else describe(values[v]) for v in present}
        error.fluidc_failure = _Failure(node, inputs)  # type: ignore[attr-defined]


def raise_explained(error: Exception, graph: Graph, feeds: Collection[Value]) -> NoReturn:
    failure = vars(error).pop("fluidc_failure", None)
    if isinstance(error, MemoryError | EOFException | NoCompiledForm):
        raise error.with_traceback(None) from None
    if failure is None:
        raise error
    node, inputs = failure
    lines = [f"{node.label}: {error}"]
    unset = [value.name for value, description in inputs.items() if description is None]
    if unset and isinstance(error, AttributeError | TypeError):
        lines = [f"{node.label}: '{unset[0]}' has no value: no operator has written it yet"]
    for slot, values in node.inputs.items():
        for value in values[:_MOST_INPUTS_SHOWN]:
            if value in inputs and slot != "Captured":
                behind = _values_behind(value, graph)
                names = [f"'{feed.name}'" for feed in feeds if feed in behind][:_MOST_FEEDS_SHOWN]
                source = f", from feed {', '.join(names)}" if names else ""
                lines.append(
                    f"  {slot} = '{value.name}', {inputs[value] or describe(None)}{source}"
                )
    lines += [f"  {note}" for note in getattr(error, "__notes__", ())]
    if node.origin:
        lines.append(f"  built at {node.origin}")
    # An operator's own ValueError says it all; any other is worth its traceback.
    is_expected = type(error) in (ValueError, OverflowError) and not node.op.effects
    raise EnforceNotMet("\n".join(lines)) from (None if is_expected else error)


def _values_behind(value: Value, root: Graph) -> set[Value]:
    sources: dict[Value, list[Value]] = {}
    for graph in root.walk():
        for node in graph.nodes:
            sources.update(dict.fromkeys(node.writes, node.reads))
            if node.body and not node.is_gradient:
                for position, stepped in enumerate(node.inputs.get("Inputs", ())):
                    sources[node.body.params[position]] = [stepped]
    return values_behind([value], lambda each: sources.get(each, ()))


def check_arguments(params: Sequence[Value], values: Sequence[Any]) -> None:
    """Hold each to its param's type, if that is certain. A trace keeps this as its conditions."""
    named: dict[object, int] = {}
    for param, value in zip(params, values, strict=True):
        if not param.is_certain:
            continue
        assert param.shape is not None
        fits = arrays.is_tensor(value) and value.dtype == NUMPY_DTYPES[param.dtype]
        fits = fits and value.ndim == len(param.shape)
        for axis, size in enumerate(param.shape if fits else ()):
            expected = (
                size if is_static(size) else named.setdefault(frozen(size), value.shape[axis])
            )
            fits = fits and value.shape[axis] == expected
        if not fits:
            found = "no array"
            if arrays.is_tensor(value):
                found = f"{value.dtype}{list(map(example_of, value.shape))}"
            raise ValueError(f"expected the input {param}, but got {found}")


def checked_for_nan(function: Function) -> Function:
    def checked(*arguments: Any) -> Any:
        result = function(*arguments)
        _check_finite(result)
        return result

    return checked


def _check_finite(result: Any) -> None:
    if isinstance(result, np.ndarray) and result.dtype.kind == "f":
        if not np.isfinite(result).all():
            kind = "NaN" if np.isnan(result).any() else "Inf"
            found = np.isnan(result) if kind == "NaN" else np.isinf(result)
            place = np.argwhere(found)[0].tolist()
            raise ValueError(f"an output, {describe(result)}, contains {kind}, first at {place}")
    elif isinstance(result, SelectedRows) or type(result) in (list, tuple):
        for part in result:
            _check_finite(part)
