"""Loops of GRU and LSTM cells over padded batches.

Each cell becomes one ONNX operator, and every other operator of the step is applied to all steps
at once. Inside, a value of the step is a Tensor of sequences, `[batch, time, ...]` in ONNX.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fluidc.graph.program import Operator
from fluidc.onnx.graph import END, Call, Graph, Tensor, require
from fluidc.onnx.patterns import Found, Term, Terms, find_cell, find_masking
from fluidc.ops import OPERATORS
from fluidc.ops.values import Array

LOOPS = ("recurrence", "recurrent")
_NOT_A_CELL = "its step is not made of GRUCell and LSTMCell"


class Loop:
    """Converts fluidc's `recurrence` or Paddle's `recurrent`; `results` maps its outputs."""

    def __init__(
        self,
        g: Graph,
        op: Operator,
        outer: Mapping[str, Tensor],
        convert: Callable[[Call], list[Tensor]],
    ) -> None:
        self.g, self.outer, self.convert = g, outer, convert
        self.terms = terms = Terms(op.block.program.blocks[op.attrs["sub_block"]])
        attrs, is_ours = OPERATORS[op.type].complete(op.attrs), op.type == "recurrence"
        if is_ours:
            require(attrs["layout"] != "sequences", "DynamicRNN has no counterpart there")
            require(not op.output("Overwritten"), "its step overwrites outer variables")
            sources, initial, outputs = (
                op.input("Inputs"),
                op.input("InitialStates"),
                op.output("Outputs"),
            )
            steps, old, new = attrs["step_inputs"], attrs["old_states"], attrs["new_states"]
            step_outputs = attrs["step_outputs"]
        else:
            sources, initial, outputs = (
                op.input("inputs"),
                op.input("initial_states"),
                op.output("outputs"),
            )
            steps, old, new, step_outputs = sources, attrs["ex_states"], attrs["states"], outputs
        self.sources = {terms[n]: outer[source] for n, source in zip(steps, sources, strict=True)}
        self.initial = {terms[n]: outer[source] for n, source in zip(old, initial, strict=True)}
        self.next = {terms[a]: terms[b] for a, b in zip(old, new, strict=True)}
        self.is_time_major = attrs.get("layout") != "batch_major"
        self.reverse, self.holds = attrs["reverse"], attrs.get("hold_outputs", False)
        # Paddle runs backwards by flipping the inputs, the mask included; that is undone here.
        self.is_flipped = False
        lengths = outer[op.input("Lengths")[0]] if op.input("Lengths") else self._unmask()
        first = self._batch_major(next(iter(self.sources.values())))
        self.batch_and_time = g.sizes(first, 0, 2)
        self.lengths = g.clamped_lengths(lengths, first) if lengths else ""
        self.values: dict[Term, Tensor] = {}
        self.finals: dict[Term, Tensor] = {}
        for term in self.next.values():
            self._run_cell_of(term)
        require(self.finals and set(self.finals) == set(self.initial), _NOT_A_CELL)
        pairs = zip(outputs, step_outputs, strict=True)
        self.results = {name: self._stacked(terms[step]) for name, step in pairs}
        finals = zip(op.output("FinalStates"), old, strict=False)
        self.results |= {name: self.finals[terms[state]] for name, state in finals}

    def _unmask(self) -> Tensor | None:
        """The lengths behind Paddle's mask."""
        found = {old: find_masking(new) for old, new in self.next.items()}
        if not any(found.values()):
            return None
        masks = {parts[2] if parts and parts[1] is old else None for old, parts in found.items()}
        mask = self.sources.get(masks.pop() or Term("")) if len(masks) == 1 else None
        if mask and (flip := _flip_of(mask)):
            mask, self.is_flipped, self.reverse = flip, True, not self.reverse
        swap = mask and mask.made_by("transpose2", "transpose")
        made = swap and list(swap.attrs["axis"]) == [1, 0] and swap().made_by("sequence_mask")
        require(made and self.is_time_major, "its mask does not come from sequence lengths")
        assert isinstance(made, Call)
        return made()

    def _unfrozen(self, term: Term) -> Term:
        masking = find_masking(term) if self.lengths else None
        return masking[0] if masking else term

    def _flipped(self, name: str) -> str:
        return self.g.slice(name, 0, -1, -END, -1) if self.is_flipped else name

    def _batch_major(self, x: Tensor) -> str:
        require(not x.lengths and x.rank >= 2, "its input is not a padded batch")
        original = _flip_of(x) if self.is_flipped else None
        name = original.name if original else self._flipped(x.name)
        return self.g.swap(name, x.rank) if self.is_time_major else name

    def _constant(self, term: Term) -> Array | None:
        if term.type == "fill_constant":
            return self._value(term).constant
        is_outer = not term.type and term not in self.sources and term not in self.initial
        return self.outer[term.name].constant if is_outer else None

    def _value(self, term: Term) -> Tensor:
        """A value of the step, at all steps."""
        if term not in self.values and term in map(self._unfrozen, self.next.values()):
            self._run_cell_of(term)
        if term not in self.values:
            self.values[term] = self._stateless(term)
        return self.values[term]

    def _stateless(self, term: Term) -> Tensor:
        require(term not in self.initial, _NOT_A_CELL)
        if x := self.sources.get(term):
            return self._steps(self._batch_major(x), replace(x, shape=x.shape[1:]))
        if not term.type:
            return self.outer[term.name]
        inputs = {slot: list(map(self._value, terms)) for slot, terms in term.inputs.items()}
        return self.convert(Call(term.type, inputs, term.attrs))[term.position]

    def _steps(self, name: str, like: Tensor) -> Tensor:
        # The lengths only mark it as sequences: the steps past them are computed too.
        return Tensor(name, like.shape, like.dtype, lengths="of a loop")

    def _run_cell_of(self, new: Term) -> None:
        found = find_cell(self._unfrozen(new), self._constant)
        if found is None or found.old[0] in self.finals:
            return
        updates = [
            self._unfrozen(self.next[old]) if old in self.next else None for old in found.old
        ]
        require(updates == found.new, _NOT_A_CELL)
        g, x, initial = self.g, self._value(found.x), [self.initial[old] for old in found.old]
        require(x.lengths, "a cell's input is the same at every step")
        starts = [state.name for state in initial]
        steps, ends = found.cell.run(g, x.name, self.lengths, starts, self.reverse)
        held = steps
        if self.lengths:
            # Backwards, the padding comes first, and the states wait at their initial values.
            frozen = starts if self.reverse else ends
            held = g.within(steps, 3, self.lengths, g.unsqueeze(frozen[0], [1]))
            past = self._step_from(found, x.name, frozen)
            steps = held if self.holds else g.within(steps, 3, self.lengths, past)
        for position, (old, state, end) in enumerate(zip(found.old, initial, ends, strict=True)):
            self.finals[old] = Tensor(end, state.shape, state.dtype)
            self.values[self.next[old]] = self._steps("" if position else held, state)
            self.values[found.new[position]] = self._steps("" if position else steps, state)

    def _step_from(self, found: Found, x: str, states: list[str]) -> str:
        """One step from `states` on each step of `x`: Fluid's output past a sequence's length."""
        g, size = self.g, len(found.cell.state_weight)
        shape = g.join(self.batch_and_time, [size])
        spread = [g("Flatten", g("Expand", g.unsqueeze(s, [1]), shape), axis=2) for s in states]
        steps, _ = found.cell.run(g, g.unsqueeze(g("Flatten", x, axis=2), [1]), "", spread, False)
        return g("Reshape", steps, shape)

    def _stacked(self, term: Term) -> Tensor:
        steps = self._value(term)
        require(steps.lengths, "an output is the same at every step")
        stacked = Tensor("", (-1, -1, *steps.shape[1:]), steps.dtype)
        if steps._name:
            name = self.g.swap(steps.name, steps.rank) if self.is_time_major else steps.name
            stacked._name = self._flipped(name)
        if self.is_time_major and self.reverse == self.is_flipped:
            is_frozen = not self.lengths or find_masking(term)
            old = next((old for old, new in self.next.items() if new is term and is_frozen), None)
            stacked.last_step = self.finals[old] if old else None
        return stacked


def _flip_of(x: Tensor) -> Tensor | None:
    flip = x.made_by("reverse")
    return flip() if flip and list(flip.attrs["axis"]) == [0] else None
