"""Loops over the steps of sequences: `rnn`, StaticRNN and DynamicRNN build one operator."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fluidc.graph.defaults import default_main_program
from fluidc.graph.dtypes import as_var_type
from fluidc.graph.program import Block
from fluidc.graph.variable import Variable
from fluidc.layers import utils
from fluidc.layers.builder import Layer, check_variable, current_block
from fluidc.layers.creation import fill_constant_batch_size_like
from fluidc.layers.unnamed import calling_cell

__all__ = ["DynamicRNN", "StaticRNN", "rnn"]


class Recurrence:
    """Collects a step's inputs, states and outputs, and appends the `recurrence` operator."""

    def __init__(self, kind: str, layout: str, name: str | None = None) -> None:
        self.layer, self.kind, self.layout = Layer(kind.lower(), name), kind, layout
        self.time_axis = {"batch_major": 1, "time_major": 0}.get(layout)
        self.attrs: dict[str, Any] = {}
        self.lengths: Variable | None = None
        # Each maps a variable of the step to the outer one that it comes from.
        self.inputs: dict[Variable, Variable] = {}
        self.states: dict[Variable, Variable] = {}
        self.statics: dict[Variable, Variable] = {}
        self.updates: dict[Variable, Variable] = {}
        self.step_outputs: list[Variable] = []
        self.block: Block | None = None
        self.results: tuple[list[Variable], list[Variable]] | None = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self.block is not None or self.results is not None:
            raise ValueError(f"{self.kind}: the step can be defined only once")
        with default_main_program().in_block() as block:
            self.block = block
            try:
                yield
            finally:
                self.block = None
        self.results = self._append(block)

    def check_inside(self, method: str) -> Block:
        if self.block is None:
            raise ValueError(f"{self.kind}: {method} must be called inside the step's `with` block")
        return self.block

    def outside(self, method: str) -> contextlib.AbstractContextManager[Block]:
        """Build before the loop."""
        program = default_main_program()
        return program.in_block(program.blocks[self.check_inside(method).parent_idx])

    def _like(self, outer: Variable, shape: Sequence[int], lod_level: int) -> Variable:
        return self.layer.variable(shape=shape, dtype=outer.dtype, lod_level=lod_level)

    def _check_outer(self, x: Any, argument: str, method: str) -> Variable:
        block = self.check_inside(method)
        if check_variable(x, argument, f"{self.kind}.{method}").block is block:
            raise ValueError(f"{self.kind}.{method}: '{x.name}' must be made before the step")
        return x

    def add_input(self, x: Variable) -> Variable:
        self._check_outer(x, "x", "step_input")
        if self.time_axis is None:
            inner = max(x.lod_level - 1 - self.attrs.get("level", 0), 0)
            step = self._like(x, (-1, *x.shape[1:]), inner)
        elif len(x.shape) <= self.time_axis:
            raise ValueError(f"{self.kind}: an input needs a time axis, but is {x}")
        else:
            shape = x.shape[: self.time_axis] + x.shape[self.time_axis + 1 :]
            step = self._like(x, shape or (1,), 0)
        self.inputs[step] = x
        self._length()
        return step

    def add_state(self, initial: Variable) -> Variable:
        self._check_outer(initial, "init", "memory")
        shape = (-1, *initial.shape[1:]) if self.time_axis is None else initial.shape
        state = self._like(initial, shape, initial.lod_level)
        self.states[state] = initial
        return state

    def add_static(self, x: Variable) -> Variable:
        self._check_outer(x, "x", "static_input")
        static = self._like(x, (-1, *x.shape[1:]), x.lod_level)
        self.statics[static] = x
        return static

    def update(self, state: Variable, new: Variable) -> None:
        self.check_inside("update_memory")
        if check_variable(state, "the memory", "update_memory") not in self.states:
            raise ValueError(f"{self.kind}: '{state.name}' is not a memory of this loop")
        self.updates[state] = check_variable(new, "the new state", self.kind)

    def add_outputs(self, outputs: Sequence[Variable]) -> None:
        self.check_inside("output")
        self.step_outputs += [check_variable(o, "an output", self.kind) for o in outputs]

    def outputs(self) -> Variable | list[Variable]:
        if self.results is None:
            raise ValueError(f"{self.kind}: its outputs exist only after the step's `with` block")
        outputs = self.results[0]
        if not outputs:
            raise ValueError(f"{self.kind}: the step has no output")
        return outputs[0] if len(outputs) == 1 else outputs

    def _length(self) -> int:
        if self.time_axis is None:
            return -1
        known = {x.shape[self.time_axis] for x in self.inputs.values()} - {-1}
        if len(known) > 1:
            raise ValueError(f"{self.kind}: the inputs have {sorted(known)} steps, which differ")
        return known.pop() if known else -1

    def _stacked(self, step: Variable) -> Variable:
        if self.time_axis is None:
            levels = step.lod_level + 1 + self.attrs.get("level", 0)
            return self._like(step, (-1, *step.shape[1:]), levels)
        axis = self.time_axis
        return self._like(step, (*step.shape[:axis], self._length(), *step.shape[axis:]), 0)

    def _append(self, block: Block) -> tuple[list[Variable], list[Variable]]:
        if not self.inputs:
            raise ValueError(f"{self.kind}: the step needs at least one step_input")
        if stale := [state.name for state in self.states if state not in self.updates]:
            raise ValueError(f"{self.kind}: update_memory was never called for {stale}")
        new_states = [self.updates[state] for state in self.states]
        outputs = list(map(self._stacked, self.step_outputs))
        finals = [self._like(s, s.shape, 0) for s in new_states if self.layout != "sequences"]
        reads, writes = block.outer_names()
        reads += [v.name for v in self.step_outputs + new_states if v.block is not block]
        names = {
            "step_inputs": self.inputs,
            "old_states": self.states,
            "static_inputs": self.statics,
            "step_outputs": self.step_outputs,
            "new_states": new_states,
        }
        current_block().append_op(
            "recurrence",
            {
                "Inputs": list(self.inputs.values()),
                "InitialStates": list(self.states.values()),
                "StaticInputs": list(self.statics.values()),
                "Lengths": self.lengths,
                "Parameters": list(dict.fromkeys(reads)),
            },
            {"Outputs": outputs, "FinalStates": finals, "Overwritten": writes},
            {
                **{key: [v.name for v in variables] for key, variables in names.items()},
                **self.attrs,
                "sub_block": block,
                "layout": self.layout,
                "layer": self.kind,
            },
        )
        return outputs, finals


def rnn(
    cell: Any,
    inputs: Any,
    initial_states: Any = None,
    sequence_length: Variable | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Run `output_t, states = cell.call(input_t, states, **kwargs)` over every step.

    Inputs and outputs are `[batch, time, ...]`, or `[time, batch, ...]` with `time_major`; states
    are `[batch, ...]`. All three may be nested lists, tuples or dicts. Past its `sequence_length`
    a row keeps its states, and its outputs are one step from those states on the padding.
    Returns `(outputs, final_states)`.
    """
    if not callable(getattr(cell, "call", None)):
        raise TypeError(f"rnn: cell must be an RNNCell, but is a {type(cell).__name__}")
    loop = Recurrence("rnn", "time_major" if time_major else "batch_major")
    loop.attrs["reverse"] = bool(is_reverse)
    if sequence_length is not None:
        loop.lengths = check_variable(sequence_length, "sequence_length", "rnn")
    for x in utils.flatten(inputs):
        if len(check_variable(x, "inputs", "rnn").shape) < 2:
            raise ValueError(f"rnn: inputs need a batch axis and a time axis, but one is {x}")
    if initial_states is None:
        initial_states = cell.get_initial_states(
            batch_ref=inputs, batch_dim_idx=int(bool(time_major))
        )
    with calling_cell(cell):
        return unroll(loop, cell.call, inputs, initial_states, kwargs)


def unroll(loop: Recurrence, call: Any, inputs: Any, initial: Any, kwargs: Any) -> tuple[Any, Any]:
    for state in utils.flatten(initial):
        check_variable(state, "initial_states", loop.kind).stop_gradient = False
    with loop.step():
        step = utils.map_structure(loop.add_input, inputs)
        states = utils.map_structure(loop.add_state, initial)
        old, expected = utils.flatten(states), utils.outline(states)
        result = call(step, states, **kwargs)
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise TypeError(f"{loop.kind}: the cell must return (outputs, new_states)")
        outputs, new_states = result
        if utils.outline(new_states) != expected:
            raise ValueError(
                f"{loop.kind}: the cell took states nested as {expected}, "
                f"but returned {utils.outline(new_states)}"
            )
        for state, new in zip(old, utils.flatten(new_states), strict=True):
            loop.update(state, new)
        loop.add_outputs(utils.flatten(outputs))
    assert loop.results is not None
    stacked, finals = loop.results
    return utils.pack_sequence_as(outputs, stacked), utils.pack_sequence_as(new_states, finals)


class StaticRNN:
    """A step, written inside `with rnn.step():`, that runs along axis 0 of its inputs.

    Calling the object afterwards gives the outputs, `[time, ...]`.
    """

    def __init__(self, name: str | None = None) -> None:
        self._loop = Recurrence("StaticRNN", "time_major", name)

    def step(self) -> contextlib.AbstractContextManager[None]:
        return self._loop.step()

    def step_input(self, x: Variable) -> Variable:
        """`x[t]`."""
        return self._loop.add_input(x)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """A state that starts as `init`, or as `init_value` in `shape` with `batch_ref`'s batch.

        If `batch_ref` is a step input, `ref_batch_dim_idx` counts the axes of the whole input.
        """
        if init is None:
            with self._loop.outside("memory"):
                if shape is None or batch_ref is None:
                    raise ValueError("StaticRNN.memory needs init, or both shape and batch_ref")
                whole = self._loop.inputs.get(batch_ref, batch_ref)
                init = fill_constant_batch_size_like(
                    whole, shape, whole.dtype, init_value, ref_batch_dim_idx, init_batch_dim_idx
                )
        return self._loop.add_state(init)

    def update_memory(self, mem: Variable, var: Variable) -> None:
        """`var` is `mem` in the next step. All memories change at once."""
        self._loop.update(mem, var)

    def step_output(self, o: Variable) -> None:
        self._loop.add_outputs([o])

    def output(self, *outputs: Variable) -> None:
        self._loop.add_outputs(outputs)

    def __call__(self) -> Variable | list[Variable]:
        return self._loop.outputs()


class DynamicRNN:
    """A step, written inside `with rnn.block():`, that runs along sequences (LoD).

    Each step sees one row per running sequence, longest sequence first. Calling the object
    afterwards gives the outputs, as sequences in their original order.
    """

    def __init__(self, name: str | None = None) -> None:
        self._loop = Recurrence("DynamicRNN", "sequences", name)
        self._loop.attrs["presorted"] = []

    def block(self) -> contextlib.AbstractContextManager[None]:
        return self._loop.step()

    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """The next item, at this LoD level, of each running sequence of `x`."""
        if self._loop.attrs.setdefault("level", level) != level or level < 0:
            raise ValueError(f"DynamicRNN.step_input: all inputs need one level, but got {level}")
        return self._loop.add_input(x)

    def _first_input(self, method: str) -> Variable:
        self._loop.check_inside(method)
        if not self._loop.inputs:
            raise ValueError(f"DynamicRNN: call step_input before {method}")
        return next(iter(self._loop.inputs.values()))

    def static_input(self, x: Variable) -> Variable:
        """The row, or the whole sequence, of `x` that belongs to each running sequence."""
        self._first_input("static_input")
        return self._loop.add_static(x)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool = False,
        dtype: Any = "float32",
    ) -> Variable:
        """A state that starts as `init`, or as `value` in `[sequences, *shape]`.

        Row i of `init` belongs to sequence i with `need_reorder`, else to the i-th longest.
        """
        if init is None:
            first = self._first_input("memory")
            if shape is None:
                raise ValueError("DynamicRNN.memory needs init or shape")
            attrs = {"shape": list(shape), "dtype": int(as_var_type(dtype)), "value": float(value)}
            with self._loop.outside("memory"):
                attrs["level"] = self._loop.attrs["level"]
                init = self._loop.layer.op("sequence_state", {"X": first}, attrs)
        elif not need_reorder:
            self._loop.attrs["presorted"].append(len(self._loop.states))
        return self._loop.add_state(init)

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """`new_mem` is `ex_mem` in the next step."""
        self._loop.update(ex_mem, new_mem)

    def output(self, *outputs: Variable) -> None:
        self._loop.add_outputs(outputs)

    def __call__(self) -> Variable | list[Variable]:
        return self._loop.outputs()
