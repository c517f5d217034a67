"""Programs, their blocks, and the operators in them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fluidc.errors import user_line
from fluidc.fluid_api.programs import name_scopes, serialization, unique_name
from fluidc.fluid_api.programs.dependencies import needed_operators
from fluidc.fluid_api.programs.pickling import State, Versioned
from fluidc.fluid_api.programs.variable import Parameter, Variable, normal_shape
from fluidc.graph_compiler.dtypes import as_var_type
from fluidc.graph_compiler.ops.control.gradients import backward
from fluidc.graph_compiler.ops.registry import OPERATORS, OpDef
from fluidc.graph_compiler.printing import format_call
from fluidc.graph_compiler.roles import Role as Role

Arguments = Mapping[str, "Variable | str | Sequence[Variable | str] | None"]
Initializer = Callable[[Variable, "Block"], object]

# The step count that a program's learning-rate schedules share.
SCHEDULE_COUNTER = "@LR_DECAY_COUNTER@"
# Compiling takes up to four of Python's 1,000 frames for each block around an operator.
MOST_NESTING = 200


def name_of(variable: Variable | str) -> str:
    if isinstance(variable, Variable):
        return variable.name
    if isinstance(variable, str):
        return variable
    raise TypeError(f"expected a Variable or its name, but got {type(variable).__name__}")


def as_list(given: Any) -> list[Any]:
    """For an argument that is one item, or a list or a tuple of them."""
    return list(given) if isinstance(given, list | tuple) else [given]


def _names(arguments: Arguments | None) -> dict[str, list[str]]:
    return {
        slot: [name_of(v) for v in as_list(given)]
        for slot, given in (arguments or {}).items()
        if given is not None
    }


class Operator(Versioned):
    """One step of a block. Slots hold variable names; `sub_block` is a block's index."""

    _STORED = ("block", "type", "inputs", "outputs", "attrs", "role", "origin")

    name_scope = name_scopes.ROOT

    def __init__(
        self,
        block: Block,
        type: str,
        inputs: Arguments | None = None,
        outputs: Arguments | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.block = block
        self.type = type
        self.inputs = _names(inputs)
        self.outputs = _names(outputs)
        self.attrs: dict[str, Any] = {
            key: value.idx if isinstance(value, Block) else value
            for key, value in (attrs or {}).items()
            if value is not None
        }
        self.role = block.program._role
        self.origin = user_line()
        if (path := name_scopes.current_path()) != name_scopes.ROOT:
            self.name_scope = path

    def input(self, name: str) -> list[str]:
        """The names of the variables in this input slot."""
        return list(self.inputs.get(name, ()))

    def output(self, name: str) -> list[str]:
        """The names of the variables in this output slot."""
        return list(self.outputs.get(name, ()))

    @property
    def definition(self) -> OpDef | None:
        """None for `feed` and `fetch`, and for a type that fluidc does not have."""
        return OPERATORS.get(self.type)

    @property
    def marks_feed_or_fetch(self) -> bool:
        """Whether it only names an input or a result of a saved model."""
        return self.type in ("feed", "fetch")

    @property
    def requests_gradients(self) -> bool:
        """Whether it is the operator that `append_backward` adds."""
        return self.definition is backward

    @property
    def is_update(self) -> bool:
        """Whether it is an optimizer's step on one parameter."""
        return self.role is Role.OPTIMIZE and "Param" in self.inputs

    @property
    def input_names(self) -> list[str]:
        """The input slots, such as `X` and `Y`."""
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        """The output slots, such as `Out`."""
        return list(self.outputs)

    @property
    def input_arg_names(self) -> list[str]:
        """The names of all variables that it reads."""
        return [name for names in self.inputs.values() for name in names]

    @property
    def output_arg_names(self) -> list[str]:
        """The names of all variables that it writes."""
        return [name for names in self.outputs.values() for name in names]

    @property
    def attr_names(self) -> list[str]:
        """The names of its attributes."""
        return list(self.attrs)

    def has_attr(self, name: str) -> bool:
        """Whether it has this attribute."""
        return name in self.attrs

    def attr(self, name: str) -> Any:
        """The value of this attribute."""
        return self.name_scope if name == "op_namescope" else self.attrs[name]

    def all_attrs(self) -> dict[str, Any]:
        """A dict of its attributes."""
        return dict(self.attrs)

    def __repr__(self) -> str:
        return format_call(self.type, self.inputs, self.output_arg_names, self.attrs)


class Block(Versioned):
    """Variables and a list of operators. A loop's or a branch's body is a block of its own."""

    _STORED = ("program", "idx", "parent_idx", "vars", "ops")

    def __init__(self, program: Program, idx: int, parent_idx: int) -> None:
        self.program = program
        self.idx = idx
        self.parent_idx = parent_idx
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []

    def has_var(self, name: str) -> bool:
        """Whether this block itself declares `name`."""
        return name in self.vars

    def var(self, name: str) -> Variable:
        """The variable that this block declares under `name`."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, but is a {type(name).__name__}")
        if name not in self.vars:
            raise ValueError(f"block {self.idx} has no variable '{name}'")
        return self.vars[name]

    def find_visible(self, name: str) -> Variable | None:
        """The variable `name` of this block or of one around it; None if there is none."""
        block = self
        while name not in block.vars and block.parent_idx >= 0:
            block = self.program.blocks[block.parent_idx]
        return block.vars.get(name)

    def visible_var(self, name: str) -> Variable:
        variable = self.find_visible(name)
        if variable is None:
            raise ValueError(f"the program has no variable '{name}'")
        return variable

    def outer_names(self) -> tuple[list[str], list[str]]:
        """The variables of enclosing blocks that this one reads, and those that it writes."""
        reads: list[str] = []
        writes: list[str] = []
        for op in self.ops:
            reads += op.input_arg_names
            writes += op.output_arg_names
            if "sub_block" in op.attrs:
                inner_reads, inner_writes = self.program.blocks[op.attrs["sub_block"]].outer_names()
                reads += inner_reads
                writes += inner_writes
        return (
            [name for name in dict.fromkeys(reads) if name not in self.vars],
            [name for name in dict.fromkeys(writes) if name not in self.vars],
        )

    def all_parameters(self) -> list[Parameter]:
        """The parameters that this block declares."""
        return [v for v in self.vars.values() if isinstance(v, Parameter)]

    def create_var(
        self, name: str | None = None, initializer: Initializer | None = None, **declaration: Any
    ) -> Variable:
        """Declare a variable; declaring it again in the same way gives the same variable.

        `initializer` appends to this block the operator that fills it.
        """
        name = name or unique_name.generate("_generated_var")
        if name in self.vars:
            self._redeclared(name, declaration.get("shape"), declaration.get("dtype"))
        else:
            self.vars[name] = Variable(self, name, **declaration)
            self.program.mark_changed()
        if initializer is not None:
            initializer(self.vars[name], self)
        return self.vars[name]

    def create_parameter(
        self,
        name: str | None = None,
        shape: Sequence[int] = (),
        dtype: Any = None,
        initializer: Initializer | None = None,
        **options: Any,
    ) -> Parameter:
        """Declare a parameter in the global block, or return the one that has this name.

        For a new one, `initializer` appends to this block the operator that fills it.
        """
        name = name or unique_name.generate("_generated_var")
        block = self.program.global_block()
        known = block._redeclared(name, shape, dtype) if name in block.vars else None
        if isinstance(known, Parameter):
            return known
        block.vars[name] = parameter = Parameter(block, name, shape, dtype, **options)
        self.program.mark_changed()
        if initializer is not None:
            initializer(parameter, self)
        return parameter

    def _redeclared(self, name: str, shape: Any, dtype: Any) -> Variable:
        known = self.vars[name]
        if shape is not None and normal_shape(shape) != known.shape:
            raise ValueError(
                f"'{name}' already has shape {list(known.shape)}, and cannot take {list(shape)}"
            )
        if dtype is not None and as_var_type(dtype) != known.dtype:
            raise ValueError(f"'{name}' already has dtype {known.dtype}, and cannot take {dtype}")
        return known

    def append_op(
        self,
        type: str,
        inputs: Arguments | None = None,
        outputs: Arguments | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Operator:
        """Add an operator as given. Layers also check it and infer its outputs' shapes."""
        return self.insert_op(len(self.ops), type, inputs, outputs, attrs)

    def insert_op(self, index: int, *arguments: Any, **named: Any) -> Operator:
        self.ops.insert(index, op := Operator(self, *arguments, **named))
        self.program.mark_changed()
        return op

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """The variables and the operators, one a line."""
        head = f"block {self.idx}" + (f" (in {self.parent_idx})" if self.idx else "")
        lines = [f"var {v.to_string(with_details=with_details)}" for v in self.vars.values()]
        return "\n  ".join([head + ":", *lines, *map(repr, self.ops)])

    def __repr__(self) -> str:
        return self.to_string()


class Program(Versioned):
    """A computation: block 0, and the blocks that its loops and branches run.

    A model has two. Layers append their operators to the main program, and what initializes their
    parameters to the startup program. `program_guard` chooses the pair, and `print` lists one.

    Example:
        >>> main, startup = fluid.Program(), fluid.Program()
        >>> with fluid.program_guard(main, startup):
        ...     out = layers.fc(fluid.data("x", [-1, 3]), 2, name="head")
        >>> [(parameter.name, parameter.shape) for parameter in main.all_parameters()]
        [('head.w_0', (3, 2)), ('head.b_0', (2,))]
    """

    _STORED = ("blocks", "current_block_idx", "_seed", "is_startup", "_role", "_attached")
    _TRANSIENT = ("_caches",)

    # Whether it is the startup program of a model, so that running it starts the random stream
    # afresh. A program from a file or an older pickle does not say.
    is_startup: bool | None = None
    # The `random_seed` that a new program has.
    first_seed: ClassVar[int] = 0
    # This and `_attached` belong to attachments.py.
    _caches: dict[object, Any] | None = None

    def __init__(self) -> None:
        self.blocks = [Block(self, 0, -1)]
        self.current_block_idx = 0
        self._seed = self.first_seed
        self.is_startup = False
        self._role = Role.FORWARD
        self._attached: Mapping[str, Any] = {}

    def mark_changed(self) -> None:
        """Drop all that was computed from the program as it was."""
        self._caches = None

    def _from_unversioned(self, attributes: dict[str, Any]) -> State:
        del attributes["_plans"]
        readers, rank = attributes.pop("_readers"), attributes.pop("_rank")
        attributes["_attached"] = {"loaders": readers, "rank": rank}
        return super()._from_unversioned(attributes)

    @property
    def random_seed(self) -> int:
        """The seed of the program's random operators; 0 draws a new one for each run."""
        return self._seed

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if not hasattr(seed, "__index__"):
            raise ValueError(f"random_seed must be an integer, but is {seed!r}")
        self._seed = int(seed)

    @property
    def num_blocks(self) -> int:
        """The number of blocks."""
        return len(self.blocks)

    def global_block(self) -> Block:
        """Block 0, which declares the inputs and the parameters."""
        return self.blocks[0]

    def block(self, index: int) -> Block:
        """The block with this index."""
        return self.blocks[index]

    def current_block(self) -> Block:
        """The block that layers append to now."""
        return self.blocks[self.current_block_idx]

    def append_block(self, parent_idx: int) -> Block:
        depth, outer = 0, parent_idx
        while outer >= 0:
            depth, outer = depth + 1, self.blocks[outer].parent_idx
        if depth > MOST_NESTING:
            raise ValueError(
                f"loops and branches nest {depth} deep, and the limit is {MOST_NESTING}. "
                "`case` and `switch_case` take any number of branches without nesting"
            )
        self.blocks.append(block := Block(self, len(self.blocks), parent_idx))
        return block

    def list_vars(self) -> Iterator[Variable]:
        """The variables of all blocks."""
        return (variable for block in self.blocks for variable in list(block.vars.values()))

    def all_parameters(self) -> list[Parameter]:
        """The parameters, frozen ones included."""
        return [parameter for block in self.blocks for parameter in block.all_parameters()]

    @contextlib.contextmanager
    def in_block(self, block: Block | None = None) -> Iterator[Block]:
        """Build in `block`, or else in a new child of the current block."""
        if block is None:
            block = self.append_block(self.current_block_idx)
        previous, self.current_block_idx = self.current_block_idx, block.idx
        try:
            yield block
        finally:
            self.current_block_idx = previous

    @contextlib.contextmanager
    def in_role(self, role: Role) -> Iterator[None]:
        previous, self._role = self._role, role
        try:
            yield
        finally:
            self._role = previous

    def clone(self, for_test: bool = False) -> Program:
        """An independent copy, which shares the parameters' values since it has their names.

        Args:
            for_test: Drop gradients and updates, and put operators such as `dropout` and
                `batch_norm` in inference mode.
        """
        twin = copy.copy(self)
        # As in Fluid, schedules count as training once the program has gradients.
        trains = any(op.role is Role.BACKWARD for block in self.blocks for op in block.ops)
        kept = {Role.FORWARD} if trains else {Role.FORWARD, Role.SCHEDULE}
        counting = self._schedule_counting() if for_test else set()
        twin.blocks = [Block(twin, block.idx, block.parent_idx) for block in self.blocks]
        for block, copied in zip(self.blocks, twin.blocks, strict=True):
            for name, variable in block.vars.items():
                copied.vars[name] = copy.copy(variable)
                copied.vars[name].block = copied
            for op in block.ops:
                if for_test and (op.role not in kept or op in counting):
                    continue
                copied.ops.append(op := copy.copy(op))
                op.block, op.attrs = copied, dict(op.attrs)
                op.inputs, op.outputs = _names(op.inputs), _names(op.outputs)
                if for_test and "is_test" in op.attrs:
                    op.attrs["is_test"] = True
        return twin

    def _schedule_counting(self) -> set[Operator]:
        """The operators that advance a step count on which a learning rate depends."""
        block = self.global_block()
        updates = [op for each in self.blocks for op in each.ops if op.is_update]
        rates = [name for op in updates for name in op.input("LearningRate")]
        return {
            op
            for op in needed_operators(block, [SCHEDULE_COUNTER, *rates])
            if op.type == "increment"
            and op.input("X") == op.output("Out")
            and block.var(op.input("X")[0]).persistable
        }

    @staticmethod
    def parse_from_string(binary_str: bytes) -> Program:
        """The program in the bytes of a model file, checked as `load_inference_model` does."""
        program = serialization.parse_into(Program(), binary_str)
        program.is_startup = None
        return program

    def serialize_to_string(self) -> bytes:
        """The program in the format of a model file."""
        return serialization.serialize_program(self)

    @property
    def desc(self) -> Program:
        """Fluid keeps `serialize_to_string` on a separate description; here that is the program."""
        return self

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """Each block's variables and operators, one a line."""
        return "\n".join(block.to_string(with_details=with_details) for block in self.blocks)

    def __repr__(self) -> str:
        return self.to_string()
