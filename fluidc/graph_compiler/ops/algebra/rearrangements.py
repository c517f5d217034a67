"""Declaring an operator that only moves elements, from the primitives in `moves.py`.

    @rearrangement("flip", lod="X")
    def flip(x: Tensor, *, axis: int) -> Tensor:
        return part(x, axis, x.shape[axis] - 1, x.shape[axis], -1)

That is its computation and its native tasks, its shape rule, its `axes` rule, its gradient, its
rule for compiled rows and its ONNX form. It takes any dtype. Its gradient keeps nothing of the
moved tensors but their shapes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.following import following
from fluidc.graph_compiler.ops.algebra.formulas import ask_for, attributes_of
from fluidc.graph_compiler.ops.algebra.tape import Taped, TapeSweep
from fluidc.graph_compiler.ops.algebra.typed import Typed, typed_inputs
from fluidc.graph_compiler.ops.named_sizes import UnnamedSizes, static_form
from fluidc.graph_compiler.ops.registry import (
    Function,
    OpDef,
    Reach,
    Slot,
    Spec,
    call_by_name,
    operator,
    parameter_name,
    parse_slots,
)
from fluidc.runtime.dimensions import Undecided

_NO_SEQUENCES = np.zeros(1, np.int64)


def rearrangement(
    type: str,
    inputs: str = "X",
    output: str = "Out",
    *,
    moved: str = "X",
    partial: bool = False,
    lod: str | Function = "",
    undecided: Function | None = None,
    reach: Reach | None = Reach.ANY,
    **declaration: Any,
) -> Callable[[Function], OpDef]:
    """The function takes a tensor, or a list of them, for each of `inputs`.

    moved      the slot whose elements it moves, and which gets a gradient
    partial    that gradient holds only what was read
    lod        the slot whose LoD the result has; or a function that gives the LoD. That asks by
               name for inputs, for their LoDs, for `out` and for attributes
    undecided  a shape rule for when the formula depends on an axis that only a run can tell
    reach      the compiled regions that it serves, if any
    """
    slots, (result,) = parse_slots(inputs), parse_slots(output)
    names = [parameter_name(slot.name) for slot in slots]
    lod_names = [parameter_name(moved) + "_lod"] if callable(lod) else []

    def declare(function: Function) -> OpDef:
        def compute_with_lod(*arguments: Any, **attrs: Any) -> Any:
            assert callable(lod)
            out = function(*arguments[:-1], **attrs)
            known = dict(zip(names + lod_names, arguments, strict=True), out=out)
            found = call_by_name(lod, known, attrs)
            return out, [found] * len(out) if result.many else found

        def infer(*arguments: Any, **attrs: Any) -> Any:
            *specs, dimensions = arguments
            given = dict(zip(names, specs, strict=True))
            operands = typed_inputs(slots, specs, dimensions)
            try:
                out = function(*operands, **attrs)
            except (Undecided, ValueError, IndexError) as error:
                if isinstance(error, Undecided) and undecided is not None:
                    return call_by_name(undecided, given, attrs)
                tensors = (x for spec in specs if spec is not None for x in _listed(spec))
                has_unknown_shape = any(not x.shape for x in tensors)
                if isinstance(dimensions, UnnamedSizes) and has_unknown_shape and not result.many:
                    return Spec(())
                raise
            level = _lod_level(lod, slots, operands, given, moved, out, attrs)
            made = [Spec(each.shape, each.dtype, level) for each in _listed(out)]
            return made if result.many else made[0]

        attributes = attributes_of(function)
        ask_for(compute_with_lod, names + lod_names, attributes, function)
        ask_for(infer, [*names, "dimensions"], attributes)
        if callable(lod):
            outputs = f"{output} {result.name}.lod{'*' * result.many}"
            declared = operator(type, inputs, outputs, infer=infer, native=True, **declaration)
            definition = declared(compute_with_lod)
        else:
            definition = operator(
                type, inputs, output, infer=infer, lod=lod, native=True, **declaration
            )(function)
        definition.formula = function
        definition.axes = definition.axes or following(function, slots)
        gradient = _gradient(function, slots, result, moved, partial)
        definition.gradient(moved, partial=moved if partial else "")(gradient)
        if reach is not None:
            definition.row_rule(any_dtype=True, reach=reach)(function)
        return definition

    return declare


def _listed(tensors: Any) -> list[Any]:
    return tensors if isinstance(tensors, list) else [tensors]


def _lod_level(
    lod: str | Function,
    slots: Sequence[Slot],
    operands: Sequence[Any],
    given: Mapping[str, Any],
    moved: str,
    out: Any,
    attrs: Mapping[str, Any],
) -> int | None:
    """As in Fluid, two numbers of rows that are both unknown count as the same."""
    if not callable(lod):
        return None
    known = {parameter_name(slot.name): x for slot, x in zip(slots, operands, strict=True)}
    name = parameter_name(moved)
    lods = [(_NO_SEQUENCES,) * (spec.lod_level or 0) for spec in _listed(given[name])]
    known[name + "_lod"] = lods if isinstance(given[name], list) else lods[0]
    for key, tensors in ((name, known[name]), ("out", out)):
        plain = [Typed(static_form(x.shape), x.dtype) for x in _listed(tensors)]
        known[key] = plain if isinstance(tensors, list) else plain[0]
    return len(call_by_name(lod, known, attrs))


def _gradient(
    function: Function, slots: Sequence[Slot], result: Slot, moved: str, partial: bool
) -> Function:
    """The formula runs again on tensors that have only shapes, and its tape is read backwards."""
    position = [slot.name for slot in slots].index(moved)
    is_list = slots[position].many

    def gradient(*arguments: Any, **attrs: Any) -> Any:
        *operands, d_out = arguments
        seeds = _listed(d_out)
        dtype = next(seed.dtype for seed in seeds if seed is not None)
        shapes = operands[position] if is_list else [operands[position]]
        sources = [Taped(Typed(shape, dtype)) for shape in shapes]
        operands[position] = sources if is_list else sources[0]
        results = _listed(function(*operands, **attrs))
        sweep = TapeSweep(results, sources)
        for value, seed in zip(results, seeds, strict=True):
            if seed is not None:
                sweep.seed(value, seed)
        sweep.run()
        found = list(map(sweep.total_in_parts if partial else sweep.total, sources))
        return found if is_list else found[0]

    asked = [parameter_name(slot.name) for slot in slots]
    asked[position] += "_shape"
    ask_for(gradient, [*asked, "d_" + parameter_name(result.name)], attributes_of(function))
    return gradient
