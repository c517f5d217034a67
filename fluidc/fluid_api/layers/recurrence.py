"""Loops over the steps of sequences: `rnn`, StaticRNN and DynamicRNN build one operator."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fluidc.fluid_api.layers import utils
from fluidc.fluid_api.layers.builder import Layer, check_variable, current_block
from fluidc.fluid_api.layers.creation import fill_constant_batch_size_like
from fluidc.fluid_api.layers.sharing import sharing_weights
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.dependencies import needed_operators
from fluidc.fluid_api.programs.program import Block
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import as_var_type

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
    """Run `output_t, states = cell.call(input_t, states, **kwargs)` over a padded batch.

    Inputs, states and outputs may each be a nested list, tuple or dict of variables. Past its
    length a row keeps its states. Its outputs there are not zeros, but one step from those states
    on the padding, so mask them in a loss.

    Args:
        cell: An `RNNCell`.
        inputs: `[batch, time, ...]`.
        initial_states: `[batch, ...]`. By default the zeros of `cell.get_initial_states`. Their
            `stop_gradient` is cleared.
        sequence_length: `[batch]` integers. By default every row has all the steps.
        time_major: Inputs and outputs are `[time, batch, ...]` instead.
        is_reverse: Go from each row's last step to its first. Output t still belongs to input t.
        **kwargs: Passed to the cell, the same in every step.

    Returns:
        `(outputs, final_states)`, which are `[batch, time, ...]` and `[batch, ...]`.

    Example:
        >>> x, n = fluid.data("x", [-1, 5, 8]), fluid.data("n", [-1], "int64")
        >>> outputs, state = layers.rnn(layers.GRUCell(16), x, sequence_length=n)
        >>> out, h = run(outputs, state, x=np.ones((2, 5, 8), "float32"), n=np.array([5, 3]))
        >>> out.shape, h.shape
        ((2, 5, 16), (2, 16))
        >>> np.allclose(h[1], out[1, 2])
        True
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
    with sharing_weights(cell):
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
    """A loop along axis 0 of its inputs, whose step is written inside `with rnn.step():`.

    Calling the object afterwards gives the outputs, each `[time, ...]`: a list, unless there is
    only one. Despite the name, the number of steps may vary from run to run.

    Example:
        >>> x = fluid.data("x", [3, -1, 1])
        >>> rnn = layers.StaticRNN()
        >>> with rnn.step():
        ...     x_t = rnn.step_input(x)
        ...     total = rnn.memory(shape=[-1, 1], batch_ref=x_t)
        ...     new = total + x_t
        ...     rnn.update_memory(total, new)
        ...     rnn.output(new)
        >>> run(rnn(), x=np.float32([[[1]], [[2]], [[3]]])).ravel().tolist()
        [1.0, 3.0, 6.0]
    """

    def __init__(self, name: str | None = None) -> None:
        self._loop = Recurrence("StaticRNN", "time_major", name)

    def step(self) -> contextlib.AbstractContextManager[None]:
        """The `with` block that defines the step, once. The other methods are called inside it."""
        return self._loop.step()

    def step_input(self, x: Variable) -> Variable:
        """`x[t]`. A step needs at least one input.

        Args:
            x: `[time, ...]`, made before the step. All inputs have the same number of steps.
        """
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
        """A state, as it is before the step. Each needs an `update_memory`.

        Args:
            init: Its first value, made before the step. With it, the other arguments are unused.
            shape: Without `init`, the state's shape, batch axis included.
            batch_ref: Without `init`, the variable that gives the batch size and the dtype.
            init_value: The first value of every element.
            init_batch_dim_idx: The batch axis of `shape`.
            ref_batch_dim_idx: The batch axis of `batch_ref`. If that is a step input, this counts
                the axes of the whole input, time included.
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
        """Set a state for the next step. All memories change at once.

        Args:
            mem: A result of `memory`.
            var: Its next value.
        """
        self._loop.update(mem, var)

    def step_output(self, o: Variable) -> None:
        """Add one output.

        Args:
            o: A variable of the step, to be stacked along a new axis 0.
        """
        self._loop.add_outputs([o])

    def output(self, *outputs: Variable) -> None:
        """Add outputs.

        Args:
            *outputs: Variables of the step, each to be stacked along a new axis 0.
        """
        self._loop.add_outputs(outputs)

    def __call__(self) -> Variable | list[Variable]:
        return self._loop.outputs()


def _is_presorted(init: Variable) -> bool:
    """Whether the rows of a first state are taken to be in the order of the sequences' lengths."""
    if quirks.active.memory_is_not_reordered:
        return True
    sources = needed_operators(check_variable(init, "init", "DynamicRNN.memory").block, [init.name])
    return any(op.type == "reorder_lod_tensor_by_rank" for op in sources)


class DynamicRNN:
    """A loop along sequences (LoD), whose step is written inside `with rnn.block():`.

    Each step sees one row for each running sequence, longest first, so the batch shrinks as
    sequences end. Calling the object afterwards gives the outputs, as sequences in their original
    order: a list, unless there is only one.

    Example:
        >>> x = fluid.data("x", [-1, 1], lod_level=1)
        >>> rnn = layers.DynamicRNN()
        >>> with rnn.block():
        ...     x_t = rnn.step_input(x)
        ...     total = rnn.memory(shape=[1])
        ...     new = total + x_t
        ...     rnn.update_memory(total, new)
        ...     rnn.output(new)
        >>> rows = np.float32([[1], [2], [3], [4], [5]])
        >>> batch = fluid.create_lod_tensor(rows, [[2, 3]], fluid.CPUPlace())
        >>> run(rnn(), x=batch).ravel().tolist()
        [1.0, 3.0, 3.0, 7.0, 12.0]
    """

    def __init__(self, name: str | None = None) -> None:
        self._loop = Recurrence("DynamicRNN", "sequences", name)
        self._loop.attrs["presorted"] = []

    def block(self) -> contextlib.AbstractContextManager[None]:
        """The `with` block that defines the step, once. The other methods are called inside it."""
        return self._loop.step()

    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """The next item of each running sequence. A step needs at least one input.

        Args:
            x: `[N, ...]` with a LoD, made before the step. All inputs have the same lengths.
            level: The LoD level to step along, the same for all inputs. 0 is the outermost.

        Returns:
            `[running, ...]`, or if `x` has levels inside `level`, sequences with those levels.
        """
        if self._loop.attrs.setdefault("level", level) != level or level < 0:
            raise ValueError(f"DynamicRNN.step_input: all inputs need one level, but got {level}")
        return self._loop.add_input(x)

    def _first_input(self, method: str) -> Variable:
        self._loop.check_inside(method)
        if not self._loop.inputs:
            raise ValueError(f"DynamicRNN: call step_input before {method}")
        return next(iter(self._loop.inputs.values()))

    def static_input(self, x: Variable) -> Variable:
        """The part of `x` that belongs to each running sequence. Call `step_input` first.

        Args:
            x: A row for each sequence or, with a LoD, a whole sequence for each.
        """
        self._first_input("static_input")
        return self._loop.add_static(x)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool | None = None,
        dtype: Any = "float32",
    ) -> Variable:
        """A state, with a row for each running sequence. Each needs an `update_memory`.

        Args:
            init: Its first value, `[sequences, ...]`, made before the step.
            shape: Without `init`, the shape of one row. Call `step_input` first.
            value: Without `init`, the first value of every element.
            need_reorder: True if row i of `init` belongs to sequence i, and False if it belongs to
                the i-th longest. By default True, unless `init` comes from
                `reorder_lod_tensor_by_rank` or the `paddle` alias is on.
            dtype: Without `init`, the state's dtype.
        """
        if init is None:
            first = self._first_input("memory")
            if shape is None:
                raise ValueError("DynamicRNN.memory needs init or shape")
            attrs = {"shape": list(shape), "dtype": int(as_var_type(dtype)), "value": float(value)}
            with self._loop.outside("memory"):
                attrs["level"] = self._loop.attrs["level"]
                init = self._loop.layer.op("sequence_state", {"X": first}, attrs)
        elif _is_presorted(init) if need_reorder is None else not need_reorder:
            self._loop.attrs["presorted"].append(len(self._loop.states))
        return self._loop.add_state(init)

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """Set a state for the next step.

        Args:
            ex_mem: A result of `memory`.
            new_mem: Its next value.
        """
        self._loop.update(ex_mem, new_mem)

    def output(self, *outputs: Variable) -> None:
        """Add outputs.

        Args:
            *outputs: Variables of the step, with a row or a sequence for each running sequence.
        """
        self._loop.add_outputs(outputs)

    def __call__(self) -> Variable | list[Variable]:
        return self._loop.outputs()
