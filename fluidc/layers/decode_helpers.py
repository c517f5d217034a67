"""How a BasicDecoder gets its inputs: from the labels, the best id, or a sampled id."""

from collections.abc import Callable
from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.activations import softmax
from fluidc.layers.builder import check_variable, emit
from fluidc.layers.creation import cast, fill_constant, fill_constant_batch_size_like
from fluidc.layers.indexing import gather
from fluidc.layers.integers import integer
from fluidc.layers.random_tensors import sampling_id
from fluidc.layers.reductions import argmax
from fluidc.layers.shaping import pad, squeeze, transpose
from fluidc.layers.unnamed import calling_cell
from fluidc.layers.utils import flatten, map_structure

__all__ = ["DecodeHelper", "GreedyEmbeddingHelper", "SampleEmbeddingHelper", "TrainingHelper"]


def swap_batch_and_time(x: Variable) -> Variable:
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def apply_function(function: Callable[[Any], Any] | None, x: Any) -> Any:
    """An `embedding_fn` or `output_fn` of `x`. Like a cell, it warns if it makes weights twice."""
    if function is None:
        return x
    with calling_cell(function):
        return function(x)


class DecodeHelper:
    """Subclass this, with all three methods, to choose a BasicDecoder's inputs your own way."""

    def initialize(self) -> tuple[Any, Variable]:
        """The first `(inputs, finished)`; `finished` is bool `[batch]`."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize")

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        """The int64 `[batch]` ids that this step's outputs stand for."""
        raise NotImplementedError(f"{type(self).__name__} must define sample")

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        """`(finished, next_inputs, next_states)`."""
        raise NotImplementedError(f"{type(self).__name__} must define next_inputs")


class TrainingHelper(DecodeHelper):
    """Teacher forcing: step t reads step t of `inputs`, until the row's `sequence_length`.

    `inputs` are `[batch, time, ...]`, or `[time, batch, ...]` with `time_major`, and may nest.
    """

    def __init__(self, inputs: Any, sequence_length: Variable, time_major: bool = False) -> None:
        for x in flatten(inputs):
            if len(check_variable(x, "inputs", "TrainingHelper").shape) < 2:
                raise ValueError(f"TrainingHelper: inputs need a batch and a time axis, unlike {x}")
        self.sequence_length = check_variable(sequence_length, "sequence_length", "TrainingHelper")
        self.inputs, self.time_major = inputs, time_major

    def _time_major_inputs(self) -> Any:
        return self.inputs if self.time_major else map_structure(swap_batch_and_time, self.inputs)

    def _inputs_at(self, time: Variable) -> Any:
        return map_structure(lambda x: squeeze(gather(x, time), [0]), self._steps)

    def initialize(self) -> tuple[Any, Variable]:
        # The last step asks for the inputs of one more.
        self._steps = map_structure(
            lambda x: pad(x, [0, 1] + [0, 0] * (len(x.shape) - 1)), self._time_major_inputs()
        )
        return self._inputs_at(fill_constant([1], "int64", 0)), self.sequence_length <= 0

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        return argmax(outputs, axis=-1)

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        following = time + 1
        finished = self.sequence_length <= cast(following, self.sequence_length.dtype)
        return finished, self._inputs_at(following), states


class GreedyEmbeddingHelper(DecodeHelper):
    """Feeds back `embedding_fn(argmax(outputs))`, from int64 `[batch]` `start_tokens`.

    A row finishes when it gives `end_token`.
    """

    def __init__(
        self, embedding_fn: Callable[[Variable], Any], start_tokens: Variable, end_token: int
    ) -> None:
        kind = type(self).__name__
        self.embedding_fn = embedding_fn
        self.start_tokens = check_variable(start_tokens, "start_tokens", kind)
        self.end_token = fill_constant([1], "int64", integer(end_token, "end_token", kind))

    def initialize(self) -> tuple[Any, Variable]:
        finished = fill_constant_batch_size_like(self.start_tokens, [-1], "bool", False)
        return apply_function(self.embedding_fn, self.start_tokens), finished

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        return argmax(outputs, axis=-1)

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        return sample_ids == self.end_token, apply_function(self.embedding_fn, sample_ids), states


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """As GreedyEmbeddingHelper, but ids are drawn from `softmax(outputs / softmax_temperature)`.

    With a `seed` other than 0, every run draws the same numbers.
    """

    def __init__(
        self,
        embedding_fn: Callable[[Variable], Any],
        start_tokens: Variable,
        end_token: int,
        softmax_temperature: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding_fn, start_tokens, end_token)
        if softmax_temperature is not None and not softmax_temperature > 0:
            raise ValueError(f"softmax_temperature must be positive, but is {softmax_temperature}")
        self.softmax_temperature = softmax_temperature
        self.seed = None if seed is None else integer(seed, "seed", "SampleEmbeddingHelper")

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        if self.softmax_temperature is not None:
            outputs = outputs / self.softmax_temperature
        if not self.seed:
            return sampling_id(softmax(outputs))
        return emit("seeded_sampling_id", {"X": softmax(outputs), "Time": time}, seed=self.seed)
