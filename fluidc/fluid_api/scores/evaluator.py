"""Measures whose totals the program itself keeps, from one `reset` to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import Layer, current_block
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.defaults import program_guard
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.values import Array

__all__ = ["ChunkEvaluator", "EditDistance", "Evaluator"]


def _declared_in(program: Program, states: Sequence[Variable]) -> list[Variable]:
    block = program.global_block()
    return [
        block.create_var(state.name, shape=state.shape, dtype=state.dtype, persistable=True)
        for state in states
    ]


class Evaluator:
    """`states` are the totals, and `metrics` the variables that describe a single batch."""

    def __init__(self, name: str) -> None:
        if current_block().idx:
            raise ValueError(f"{type(self).__name__} cannot be built inside a loop or a branch")
        self.states: list[Variable] = []
        self.metrics: list[Variable] = []
        self._name = Layer(name).name

    def reset(self, executor: Any, reset_program: Program | None = None) -> None:
        """Set the totals to 0, by adding to `reset_program` or a new program and running it."""
        program = Program() if reset_program is None else reset_program
        with program_guard(program), unique_name.guard():
            for state in _declared_in(program, self.states):
                layers.fill_constant(state.shape, state.dtype, 0, out=state)
        executor.run(program)

    def eval(self, executor: Any, eval_program: Program | None = None) -> tuple[Array, ...]:
        """The measure over all runs since `reset`."""
        raise NotImplementedError

    def _create_state(self, suffix: str, dtype: Any, shape: Sequence[int]) -> Variable:
        state = state_variable(f"{unique_name.generate(self._name)}_{suffix}", shape, dtype)
        self.states.append(state)
        return state

    def _total_of(self, suffix: str, amount: Variable) -> Variable:
        total = self._create_state(suffix, amount.dtype, [1])
        return layers.sums([total, amount], total)

    def _totals(self, executor: Any, eval_program: Program | None) -> list[Array]:
        program = Program() if eval_program is None else eval_program
        return executor.run(program, fetch_list=_declared_in(program, self.states))


class ChunkEvaluator(Evaluator):
    """The precision, recall and F1 of chunks. The arguments are those of `layers.chunk_eval`."""

    def __init__(
        self,
        input: Variable,
        label: Variable,
        chunk_scheme: str,
        num_chunk_types: int,
        excluded_chunk_types: Sequence[int] | None = None,
    ) -> None:
        super().__init__("chunk_eval")
        *scores, found, wanted, right = layers.chunk_eval(
            input, label, chunk_scheme, num_chunk_types, excluded_chunk_types
        )
        self.num_infer_chunks = self._total_of("num_infer_chunks", found)
        self.num_label_chunks = self._total_of("num_label_chunks", wanted)
        self.num_correct_chunks = self._total_of("num_correct_chunks", right)
        self.metrics += scores

    def eval(self, executor: Any, eval_program: Program | None = None) -> tuple[Array, ...]:
        found, wanted, right = self._totals(executor, eval_program)
        shares = (right, found), (right, wanted), (2 * right, found + wanted)
        return tuple((part / np.maximum(whole, 1)).astype(np.float32) for part, whole in shares)


class EditDistance(Evaluator):
    """The mean normalized edit distance of sequences, and the share of them that have an error."""

    def __init__(
        self, input: Variable, label: Variable, ignored_tokens: Sequence[int] | None = None
    ) -> None:
        super().__init__("edit_distance")
        distances, count = layers.edit_distance(input, label, ignored_tokens=ignored_tokens)
        distance = layers.reduce_sum(distances)
        wrong = layers.reduce_sum(layers.cast(distances > 0, "int64"))
        self.total_distance = self._total_of("total_distance", distance)
        self.seq_num = self._total_of("seq_num", count)
        self.instance_error = self._total_of("instance_error", wrong)
        self.metrics += [distance, wrong]

    def eval(self, executor: Any, eval_program: Program | None = None) -> tuple[Array, ...]:
        distance, count, wrong = self._totals(executor, eval_program)
        with np.errstate(invalid="ignore"):
            return (distance / count).astype(np.float32), (wrong / count).astype(np.float32)
