"""How an operator is declared.

    @operator("mul", inputs="X Y", outputs="Out", infer=product_shape, lod="X", axes=product_axes)
    def mul(x: Array, y: Array, *, x_num_col_dims: int = 1) -> Array: ...

    @mul.gradient("X Y")
    def mul_grad(x: Array, y: Array, d_out: Array, wanted: Wanted, *, x_num_col_dims: int): ...

    @mul.row_rule()
    def mul_rows(x: Term, y: Term, *, x_num_col_dims: int) -> Term: ...

An operator that is a formula of primitives needs only that: see `algebra/formulas.py` and
`algebra/rearrangements.py`.

Slots have Fluid's names. `Bias?` is optional, and arrives as None when absent; `X*` is a list;
`Shape#` holds sizes, bounds or axes.
Each function asks for what it needs by the names of its positional parameters, and the plan keeps
alive exactly that:

    x, out      a slot's value, by its name in snake case; `shape_` if an attribute has that name
    x_lod       its LoD; `x_shape` is its shape alone, for gradients
    d_out       an output's gradient; None if only another output has one
    saved       what the forward function returned for the pseudo-output `saved`
    training    whether a gradient will ask for `saved`
    wanted      for each differentiable slot, whether its gradient is used
    entropy     a 64-bit key; the same for one seed, run, loop step and operator
    dimensions  for a shape rule, what makes new named dimensions
    stream      for a row rule, the number that tells random operators apart
    body        a loop's or a region's compiled body; for its gradient, that body's reverse
    else_body   the same for the second side of an `if`
    recording   how that body is differentiated
    compiler    what runs it natively, if it is marked for that

Keyword-only parameters are attributes. The forward function's annotations and defaults declare
them; the other functions name the ones they use. A function returns one value per output, or per
differentiable slot. `outputs="Out Out.lod"` returns a computed LoD; `lod="X"` passes X's on.
Functions never write to their inputs, except those named by `in_place`, and may return views.
They report bad input with a short ValueError; the caller adds names, shapes and the user's line.
"""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from fluidc.graph_compiler.dtypes import VarType, as_var_type
from fluidc.graph_compiler.ops.axis_rules import AxesRule, AxisLink, Use, consistent
from fluidc.graph_compiler.ops.named_sizes import NamedSizes, UnnamedSizes, static_form
from fluidc.graph_compiler.ops.values import Shape
from fluidc.runtime.dimensions import Undecided

Function = Callable[..., Any]
Compiler = TypeVar("Compiler", bound=type)
Wanted = tuple[bool, ...]
REQUIRED = inspect.Parameter.empty
SAVED = "saved"


class Spec(NamedTuple):
    """What is known of a value before it is computed. None leaves a field to the defaults."""

    shape: Shape
    dtype: Any = None
    lod_level: int | None = None
    type: VarType = VarType.LOD_TENSOR


class Slot(NamedTuple):
    name: str
    optional: bool
    many: bool
    holds_sizes: bool = False


class Attribute(NamedTuple):
    annotation: Any
    default: Any


@cache
def parameter_name(slot: str) -> str:
    """`MaxLenTensor` -> `max_len_tensor`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", slot).lower()


@cache
def parameters_of(function: Function) -> tuple[tuple[str, ...], dict[str, Attribute]]:
    """The names of a function's positional parameters, and its attributes."""
    parameters = inspect.signature(function).parameters.values()
    return (
        tuple(p.name.rstrip("_") for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
        {
            p.name: Attribute(p.annotation, p.default)
            for p in parameters
            if p.kind is p.KEYWORD_ONLY
        },
    )


def call_by_name(function: Function, known: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """Call it with what it asks for."""
    names, attributes = parameters_of(function)
    return function(*(known[name] for name in names), **{key: attrs[key] for key in attributes})


def parse_slots(text: str) -> tuple[Slot, ...]:
    return tuple(
        Slot(word.rstrip("?*#"), "?" in word, "*" in word, "#" in word) for word in text.split()
    )


class Reach(enum.IntEnum):
    """The regions that a row rule serves. Each kind also takes the rules of those before it."""

    ANY = enum.auto()
    # A `While`, whose run can be given up when a check fails.
    CHECKED = enum.auto()


class Sparse(enum.Enum):
    """What is done with a sparse gradient that an operator reads."""

    MADE_DENSE = enum.auto()
    # The function takes it as it is, and each result is as sparse as its input in X.
    PASSED_IN = enum.auto()
    # The function gets the rows that there are, and its result has the same ones.
    ROWS_ONLY = enum.auto()


class RowRule(NamedTuple):
    function: Function
    # Whether it takes bools and integers too, and checks dtypes itself.
    any_dtype: bool
    # Whether it can be part of a map: its result has the first axes of its widest input.
    maps: bool
    reach: Reach


@dataclass(eq=False)
class OpDef:
    """Everything about one operator type."""

    type: str
    compute: Function
    inputs: tuple[Slot, ...]
    returns: tuple[Slot, ...]
    infer: Function | None = None
    lod: Mapping[str, str] = field(default_factory=dict)
    spare: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    effects: bool = False
    collective: bool = False
    composite: bool = False
    internal: bool = False
    native: bool = False
    reads_only_shapes: bool = False
    copies: bool = False
    reshapes: bool = False
    sparse: Sparse = Sparse.MADE_DENSE
    backward: Function | None = None
    differentiable: tuple[str, ...] = ()
    partial: tuple[str, ...] = ()
    rows: RowRule | None = None
    # Makes, of a node, what runs its body natively.
    compiler: Function | None = None
    # What it computes, as a function of primitives with a parameter for each input slot.
    formula: Function | None = None
    axes: AxesRule | None = None
    # Itself and those that it is `also_named`, which all share this list.
    spellings: list[OpDef] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.spellings.append(self)

    def __call__(self, *arguments: Any, **attrs: Any) -> Any:
        return self.compute(*arguments, **attrs)

    @cached_property
    def outputs(self) -> tuple[Slot, ...]:
        """The output slots that hold variables."""
        return tuple(s for s in self.returns if s.name != SAVED and not s.name.endswith(".lod"))

    @property
    def attributes(self) -> dict[str, Attribute]:
        return parameters_of(self.compute)[1]

    @property
    def is_random(self) -> bool:
        return "entropy" in parameters_of(self.compute)[0]

    @property
    def infer_is_known(self) -> bool:
        """Whether `infer_outputs` can tell what it makes."""
        has_lists = any(slot.many for slot in self.outputs)
        return self.infer is not None or bool(self.inputs and not has_lists and not self.in_place)

    @property
    def gradient_paths(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The input slots that get a gradient, and the output slots that it comes from."""
        outputs = tuple(slot.name for slot in self.outputs)
        if self.composite or "sub_block" in self.attributes:
            return tuple(slot.name for slot in self.inputs), outputs
        asked = parameters_of(self.backward)[0] if self.backward else ()
        return self.differentiable, tuple(s for s in outputs if "d_" + parameter_name(s) in asked)

    def gradient(self, slots: str, partial: str = "") -> Callable[[Function], Function]:
        """Declare the function that gives the gradients of these input slots.

        Those of the `partial` slots may be just the parts that were read: see `gradients.py`.
        """

        def declare(function: Function) -> Function:
            self.backward, self.differentiable = function, tuple(slots.split())
            self.partial = tuple(partial.split())
            return function

        return declare

    def row_rule(
        self, any_dtype: bool = False, maps: bool = False, reach: Reach = Reach.ANY
    ) -> Callable[[Function], Function]:
        """Declare the function that does the operator's work on Terms, for compiled regions.

        It raises NoCompiledForm where it cannot. So does giving it an input that it does not name.
        """

        def declare(function: Function) -> Function:
            self.rows = RowRule(function, any_dtype, maps, reach)
            return function

        return declare

    def compiled_by(self, compiler: Compiler) -> Compiler:
        """Declare the class that runs this operator's body natively."""
        self.compiler = compiler
        return compiler

    def lod_source(self, output: str) -> str | None:
        """The input slot whose LoD this output has, as long as the rows stay as they are."""
        if any(slot.name == output + ".lod" for slot in self.returns):
            return self.inputs[0].name
        return self.lod.get(output)

    def links(self, use: Use) -> list[AxisLink]:
        """What its `axes` rule says."""
        if self.axes is None:
            return []
        try:
            return consistent(self.axes(use), use)
        except (ValueError, IndexError, ZeroDivisionError):
            # The run will say what is wrong with the inputs.
            return []

    def also_named(self, type: str, spare: str = "") -> None:
        """Declare another spelling of this operator, with the rules that it has by now."""
        assert type not in OPERATORS, f"{type} is declared twice"
        OPERATORS[type] = replace(self, type=type, spare=tuple(spare.split()))

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The declared attributes: those given, in lower case, and defaults for the rest."""
        given = {key.lower(): value for key, value in attrs.items()}
        if "lambda" in given:
            given["lambda_"] = given["lambda"]
        complete = {key: given.get(key, default) for key, (_, default) in self.attributes.items()}
        for key, value in complete.items():
            if value is REQUIRED:
                raise ValueError(f"the attribute '{key}' is missing")
        return complete

    def by_name(self, inputs: Mapping[str, list[Any]]) -> dict[str, Any]:
        """For each input slot's parameter: its list, its one entry, or None."""
        found = {}
        for slot in self.inputs:
            given = inputs.get(slot.name, [])
            found[parameter_name(slot.name)] = given if slot.many else next(iter(given), None)
        return found

    def infer_outputs(
        self,
        inputs: Mapping[str, list[Any]],
        attrs: Mapping[str, Any],
        dimensions: NamedSizes | None = None,
    ) -> dict[str, list[Spec]]:
        """A full Spec for each output, from inputs with `shape`, `dtype` and `lod_level`.

        `infer` returns a Spec per output slot (a list of them for `Out*`). Without `infer`, and
        for fields that it leaves at None, outputs are like the first input. A size that is not
        known is -1, or else one of `dimensions`. A rule may return -1 in either case.
        """
        first = next((inputs[s.name][0] for s in self.inputs if inputs.get(s.name)), None)
        if self.infer is None:
            assert first is not None, f"{self.type} has no inputs, so it must declare `infer`"
            results = [Spec(first.shape)] * len(self.outputs)
        else:
            known = {**self.by_name(inputs), "dimensions": dimensions or UnnamedSizes()}
            try:
                result = call_by_name(self.infer, known, self.complete(attrs))
            except Undecided as error:
                if dimensions is not None:
                    raise
                raise ValueError(str(error)) from None
            results = [result] if len(self.outputs) == 1 else result

        def filled(spec: Spec, slot: str) -> Spec:
            sources = inputs.get(self.lod.get(slot, ""))
            level = sources[0].lod_level if sources else 0
            dtype = getattr(first, "dtype", VarType.FP32) if spec.dtype is None else spec.dtype
            level = level if spec.lod_level is None else spec.lod_level
            if dimensions is None:
                shape = static_form(spec.shape)
            else:
                shape = tuple(map(dimensions.as_size, spec.shape))
            return Spec(shape, as_var_type(dtype), level, spec.type)

        return {
            slot.name: [filled(s, slot.name) for s in (specs if slot.many else [specs])]  # type: ignore[arg-type]
            for slot, specs in zip(self.outputs, results, strict=True)
        }


OPERATORS: dict[str, OpDef] = {}


def operator(
    type: str,
    inputs: str = "X",
    outputs: str = "Out",
    *,
    infer: Function | None = None,
    lod: str | Mapping[str, str] = "",
    axes: AxesRule | None = None,
    spare: str = "",
    in_place: str = "",
    effects: bool = False,
    collective: bool = False,
    composite: bool = False,
    internal: bool = False,
    native: bool = False,
    reads_only_shapes: bool = False,
    copies: bool = False,
    reshapes: bool = False,
    sparse: Sparse = Sparse.MADE_DENSE,
) -> Callable[[Function], OpDef]:
    """Declare an operator.

    axes        which axes of its inputs it keeps apart: see `axis_rules.py`
    spare       outputs that Paddle insists on, such as XShape; declared, but never computed
    in_place    inputs that the function updates, in the order of the outputs that return them
    effects     it runs even if nothing uses its outputs
    collective  all ranks must run it at the same point, so it is never moved or computed ahead
    composite   the function takes a `build` object and symbolic inputs, and expands into other
                operators before anything runs; their gradients are its gradient
    internal    only passes make it, so a model file cannot name it
    native      its function and its gradient also work on Deferred arrays, and so become native
                tasks: see `runtime/arrays.py`. Where they raise NoCompiledForm, Python runs them
    reads_only_shapes  its result does not depend on the elements of its inputs
    copies      its result is its input X, whatever its attributes
    reshapes    it is one of Fluid's ways to give X another shape, with the elements in their order
    sparse      what is done with a sparse gradient that it reads
    """

    def declare(function: Function) -> OpDef:
        assert type not in OPERATORS, f"{type} is declared twice"
        definition = OpDef(type, function, parse_slots(inputs), parse_slots(outputs), infer)
        shared = {slot.name: lod for slot in definition.outputs} if isinstance(lod, str) else lod
        definition.lod = {output: source for output, source in shared.items() if source}
        definition.spare, definition.in_place = tuple(spare.split()), tuple(in_place.split())
        definition.effects, definition.composite = effects, composite
        definition.collective, definition.axes = collective, axes
        definition.internal, definition.native = internal, native
        definition.reads_only_shapes = reads_only_shapes
        definition.copies, definition.reshapes, definition.sparse = copies, reshapes, sparse
        OPERATORS[type] = definition
        return definition

    return declare
