"""How a BasicDecoder gets its inputs: from the labels, the best id, or a sampled id."""

from collections.abc import Callable
from typing import Any

from fluidc.fluid_api.layers.activations import softmax
from fluidc.fluid_api.layers.builder import check_variable, emit
from fluidc.fluid_api.layers.creation import cast, fill_constant, fill_constant_batch_size_like
from fluidc.fluid_api.layers.indexing import gather
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.random_tensors import sampling_id
from fluidc.fluid_api.layers.reductions import argmax
from fluidc.fluid_api.layers.shaping import pad, squeeze, transpose
from fluidc.fluid_api.layers.sharing import sharing_weights
from fluidc.fluid_api.layers.utils import flatten, map_structure
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["DecodeHelper", "GreedyEmbeddingHelper", "SampleEmbeddingHelper", "TrainingHelper"]


def swap_batch_and_time(x: Variable) -> Variable:
    return transpose(x, [1, 0, *range(2, len(x.shape))])


def apply_function(function: Callable[[Any], Any] | None, x: Any) -> Any:
    """An `embedding_fn` or `output_fn` of `x`. Like a cell, it keeps its weights."""
    if function is None:
        return x
    with sharing_weights(function):
        return function(x)


class DecodeHelper:
    """Chooses a `BasicDecoder`'s ids and inputs. A subclass defines all three methods."""

    def initialize(self) -> tuple[Any, Variable]:
        """Build what the first step takes.

        Returns:
            `(inputs, finished)`, which are `[batch, ...]` and bool `[batch]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define initialize")

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        """Pick the ids that a step's outputs stand for.

        Args:
            time: The step's number from 0, int64 `[1]`.
            outputs: The cell's outputs after `output_fn`, usually logits `[batch, vocabulary]`.
            states: The cell's new states.

        Returns:
            int64 `[batch]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sample")

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        """Build what the next step takes.

        Args:
            time, outputs, states: As for `sample`.
            sample_ids: What `sample` returned.

        Returns:
            `(finished, next_inputs, next_states)`, where `finished` is bool `[batch]`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define next_inputs")


class TrainingHelper(DecodeHelper):
    """Teacher forcing: step t reads step t of `inputs`, whatever the decoder predicted.

    Args:
        inputs: `[batch, time, ...]`, already embedded, or a nest of such variables.
        sequence_length: `[batch]` integers, at most `time`. A row finishes after that many steps.
        time_major: `inputs` are `[time, batch, ...]` instead.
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
        """`(inputs at step 0, sequence_length <= 0)`."""
        # The last step asks for the inputs of one more.
        self._steps = map_structure(
            lambda x: pad(x, [0, 1] + [0, 0] * (len(x.shape) - 1)), self._time_major_inputs()
        )
        return self._inputs_at(fill_constant([1], "int64", 0)), self.sequence_length <= 0

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        """`argmax(outputs, -1)`, which is reported but not fed back."""
        return argmax(outputs, axis=-1)

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        """`(sequence_length <= time + 1, inputs at step time + 1, states)`."""
        following = time + 1
        finished = self.sequence_length <= cast(following, self.sequence_length.dtype)
        return finished, self._inputs_at(following), states


class GreedyEmbeddingHelper(DecodeHelper):
    """Greedy decoding: the next input is `embedding_fn(argmax(outputs))`.

    Args:
        embedding_fn: Turns int64 `[batch]` ids into the cell's inputs. All its calls by decoders
            share its parameters; name them if you also call it yourself.
        start_tokens: The ids for the first step, an int64 `[batch]` variable.
        end_token: The id with which a row finishes.
    """

    def __init__(
        self, embedding_fn: Callable[[Variable], Any], start_tokens: Variable, end_token: int
    ) -> None:
        kind = type(self).__name__
        self.embedding_fn = embedding_fn
        self.start_tokens = check_variable(start_tokens, "start_tokens", kind)
        self.end_token = fill_constant([1], "int64", integer(end_token, "end_token", kind))

    def initialize(self) -> tuple[Any, Variable]:
        """`(embedding_fn(start_tokens), finished)`, with no row finished."""
        finished = fill_constant_batch_size_like(self.start_tokens, [-1], "bool", False)
        return apply_function(self.embedding_fn, self.start_tokens), finished

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        """`argmax(outputs, -1)`."""
        return argmax(outputs, axis=-1)

    def next_inputs(
        self, time: Variable, outputs: Any, states: Any, sample_ids: Variable
    ) -> tuple[Variable, Any, Any]:
        """`(sample_ids == end_token, embedding_fn(sample_ids), states)`."""
        return sample_ids == self.end_token, apply_function(self.embedding_fn, sample_ids), states


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Sampling: each id is drawn from `softmax(outputs / softmax_temperature)`, and fed back.

    Args:
        embedding_fn, start_tokens, end_token: As for `GreedyEmbeddingHelper`.
        softmax_temperature: A positive number, by default 1. A lower one is greedier.
        seed: With any but 0 or None, every run draws the same numbers.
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
        """An int64 id for each row, drawn from `softmax(outputs / softmax_temperature)`."""
        if self.softmax_temperature is not None:
            outputs = outputs / self.softmax_temperature
        if not self.seed:
            return sampling_id(softmax(outputs))
        return emit("seeded_sampling_id", {"X": softmax(outputs), "Time": time}, seed=self.seed)
