"""Beam search: a Decoder on dense `[batch, beam_size, ...]` tensors, and the older LoD layers."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels.beams import IMPOSSIBLE
from fluidc.fluid_api.layers.builder import check_variable, emit
from fluidc.fluid_api.layers.creation import assign, cast, fill_constant_batch_size_like
from fluidc.fluid_api.layers.decode_helpers import apply_function
from fluidc.fluid_api.layers.decoding import Decoder
from fluidc.fluid_api.layers.elementwise import logical_not
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.sequences import at_least
from fluidc.fluid_api.layers.shaping import expand, reshape, unsqueeze
from fluidc.fluid_api.layers.sharing import sharing_weights
from fluidc.fluid_api.layers.utils import flatten, map_structure
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

__all__ = ["BeamSearchDecoder", "beam_search", "beam_search_decode", "gather_tree"]

# Up to this one, the penalty of a million steps stays within float32.
_LARGEST_PENALTY = 5


class BeamSearchDecoder(Decoder):
    """A decoder that keeps the `beam_size` likeliest sequences of each example.

    A sequence's `log_probs` is the sum of its `log_softmax(logits)`. `dynamic_decode` returns
    int64 ids, `[batch, time, beam_size]`, best beam first, and the named tuple
    `(cell_states, log_probs, finished, lengths)`, each `[batch, beam_size, ...]`.

    The cell itself sees `[batch * beam_size, ...]`, so anything else that it reads goes through
    `tile_beam_merge_with_batch`.

    Args:
        cell: An `RNNCell`.
        start_token: The id that the first step reads.
        end_token: The id with which a beam finishes. It then repeats that id, at no cost.
        beam_size: The number of beams of each example.
        embedding_fn: Turns int64 `[batch, beam_size]` ids into inputs; by default the cell gets the
            ids. All its calls by decoders share its parameters; name them if you also call it.
        output_fn: Turns the cell's outputs, `[batch, beam_size, ...]`, into logits,
            `[batch, beam_size, vocabulary]`. By default they are the logits.
        length_penalty: In each step, sequences rank by
            `log_probs / ((5 + lengths) / 6) ** length_penalty`, as in GNMT. A larger one favours
            longer sequences; 0.6 to 1 is usual. Lengths count the end token.

    Example:
        >>> decoder = layers.BeamSearchDecoder(
        ...     layers.GRUCell(16), start_token=0, end_token=1, beam_size=4,
        ...     embedding_fn=lambda ids: fluid.embedding(ids, [50, 8], param_attr="words"),
        ...     output_fn=lambda h: layers.fc(h, 50, num_flatten_dims=2),
        ... )
        >>> ids, _ = layers.dynamic_decode(decoder, fluid.data("h", [-1, 16]), max_step_num=9)
        >>> run(ids, h=np.ones((2, 16), "float32"))[:, 0].shape
        (2, 4)
    """

    class OutputWrapper(NamedTuple):
        scores: Variable
        predicted_ids: Variable
        parent_ids: Variable

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Variable
        finished: Variable
        lengths: Variable

    tracks_own_finished = True
    # For a subclass that does not call `__init__`.
    length_penalty = 0.0

    def __init__(
        self,
        cell: Any,
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[[Variable], Any] | None = None,
        output_fn: Callable[[Any], Variable] | None = None,
        length_penalty: float = 0.0,
    ) -> None:
        self.cell, self.embedding_fn, self.output_fn = cell, embedding_fn, output_fn
        self.start_token = integer(start_token, "start_token", "BeamSearchDecoder")
        self.end_token = integer(end_token, "end_token", "BeamSearchDecoder")
        self.beam_size = at_least(1, beam_size, "beam_size", "BeamSearchDecoder")
        is_number = isinstance(length_penalty, numbers.Real) and not isinstance(
            length_penalty, bool
        )
        if not is_number or not 0 <= length_penalty <= _LARGEST_PENALTY:
            raise ValueError(
                f"BeamSearchDecoder: length_penalty must be a number from 0 to {_LARGEST_PENALTY}, "
                f"but is {length_penalty!r}"
            )
        self.length_penalty = float(length_penalty)

    @staticmethod
    def tile_beam_merge_with_batch(x: Variable, beam_size: int) -> Variable:
        """Repeat each row for each beam, as PyTorch's `x.repeat_interleave(beam_size, 0)` does.

        Args:
            x: `[batch, ...]`, such as the memory that a cell attends to.
            beam_size: The number of copies.

        Returns:
            `[batch * beam_size, ...]`.
        """
        copies = at_least(1, beam_size, "beam_size", "tile_beam_merge_with_batch")
        return emit("tile_beams", {"X": x}, beam_size=copies)

    # Subclasses written for Fluid call and override these four methods by name.

    def _expand_to_beam_size(self, x: Variable) -> Variable:
        return expand(unsqueeze(x, [1]), [1, self.beam_size] + [1] * (len(x.shape) - 1))

    def _merge_batch_beams(self, x: Variable) -> Variable:
        return reshape(x, [-1, *x.shape[2:]])

    def _split_batch_beams(self, x: Variable) -> Variable:
        return reshape(x, [-1, self.beam_size, *x.shape[1:]])

    def _beam_search_step(
        self, time: Variable, logits: Variable, next_cell_states: Any, beam_state: StateWrapper
    ) -> tuple[OutputWrapper, StateWrapper]:
        _, log_probs, finished, lengths = beam_state
        inputs = {"Logits": logits, "LogProbs": log_probs, "Finished": finished, "Lengths": lengths}
        if self.length_penalty:
            grown = cast(lengths, log_probs.dtype) + cast(logical_not(finished), log_probs.dtype)
            inputs["Penalties"] = ((5 + grown) / 6) ** self.length_penalty
        scores, ids, parents, finished, lengths = emit(
            "beam_step", inputs, end_token=self.end_token
        )
        states = self.StateWrapper(_follow(next_cell_states, parents), scores, finished, lengths)
        return self.OutputWrapper(scores, ids, parents), states

    def _embedded(self, ids: Variable) -> Any:
        return apply_function(self.embedding_fn, ids)

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Variable]:
        """Build what the first step takes, with a copy of each state for each beam.

        Args:
            initial_cell_states: The cell's first states, each `[batch, ...]` and not yet tiled.

        Returns:
            `(inputs, states, finished)`, whose variables are all `[batch, beam_size, ...]`.
        """
        first = check_variable(flatten(initial_cell_states)[0], "inits", "BeamSearchDecoder")

        def for_each_beam(dtype: Any, value: int) -> Variable:
            return fill_constant_batch_size_like(first, [-1, self.beam_size], dtype, value)

        # The beams start out equal, so only the first may be continued.
        dtype = VarType.FP64 if first.dtype == VarType.FP64 else VarType.FP32
        handicaps = np.array([0] + [IMPOSSIBLE] * (self.beam_size - 1), np.float32)
        states = self.StateWrapper(
            cell_states=map_structure(self._expand_to_beam_size, initial_cell_states),
            log_probs=for_each_beam(dtype, 0) + cast(assign(handicaps), dtype),
            finished=for_each_beam("bool", False),
            lengths=for_each_beam("int64", 0),
        )
        return self._embedded(for_each_beam("int64", self.start_token)), states, states.finished

    def step(
        self, time: Variable, inputs: Any, states: StateWrapper, **kwargs: Any
    ) -> tuple[Any, Any, Any, Variable]:
        """`Decoder.step`: extend every beam by every token, and keep the likeliest.

        Its outputs are `(scores, predicted_ids, parent_ids)`, each `[batch, beam_size]`.
        """
        merged = map_structure(self._merge_batch_beams, (inputs, states.cell_states))
        with sharing_weights(self.cell):
            results = self.cell(*merged, **kwargs)
        outputs, cell_states = map_structure(self._split_batch_beams, results)
        logits = apply_function(self.output_fn, outputs)
        chosen, new_states = self._beam_search_step(
            time=time, logits=logits, next_cell_states=cell_states, beam_state=states
        )
        return chosen, new_states, self._embedded(chosen.predicted_ids), new_states.finished

    def finalize(
        self, outputs: OutputWrapper, final_states: Any, sequence_lengths: Variable
    ) -> tuple[Any, Any]:
        """The ids of each final beam, `[time, batch, beam_size]`, and the final states."""
        return gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states

    def _impute(self, outputs: Any, new_states: Any, old_states: Any, finished: Variable) -> Any:
        old, finished = _follow((old_states.cell_states, finished), outputs.parent_ids)
        frozen = super()._impute(outputs, new_states.cell_states, old, finished)
        return new_states._replace(cell_states=frozen)


def _follow(nest: Any, parents: Variable) -> Any:
    """For each new beam, what `nest` holds for its parent."""
    return map_structure(lambda x: emit("gather_beams", {"X": x, "Parents": parents}), nest)


def gather_tree(ids: Variable, parents: Variable) -> Variable:
    """The whole sequences of a beam search, found by following `parents` back from the end.

    Args:
        ids: `[time, batch, beam_size]` integers, the token that each beam took at each step.
        parents: Like `ids`, the beam of the step before that each one continued.

    Returns:
        The shape of `ids`, where each beam has the whole sequence that ends in it.
    """
    return emit("gather_tree", {"Ids": ids, "Parents": parents})


def beam_search(
    pre_ids: Variable,
    pre_scores: Variable,
    ids: Variable | None,
    scores: Variable,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
    name: str | None = None,
    return_parent_idx: bool = False,
) -> tuple[Variable, ...]:
    """One step of a beam search on LoD tensors: the best continuations for each source.

    It is for a loop written by hand; `BeamSearchDecoder` does the whole search. A prefix that ends
    in `end_id` keeps its score, and a source is dropped once all of its best prefixes had ended.

    Args:
        pre_ids: The last id of each prefix, int64 `[prefixes, 1]`.
        pre_scores: The total score of each prefix, `[prefixes, 1]` floats.
        ids: The candidates' ids, `[prefixes, K]`. With None, they are the column numbers.
        scores: The candidates' scores, `[prefixes, K]`, with a LoD.
        beam_size: How many continuations to keep for each source.
        end_id: The id that ends a hypothesis.
        level: The LoD level of `scores` that groups the prefixes by source.
        is_accumulated: `scores` are totals. Otherwise they are probabilities, and the totals are
            `pre_scores + log(scores)`.
        return_parent_idx: Return the prefixes' numbers too.

    Returns:
        The chosen int64 ids and their totals, each `[N, 1]` with a LoD of sources and then
        prefixes. `return_parent_idx` adds the prefix of each row, int32 `[N]`.
    """
    selected = emit(
        "beam_search",
        {"pre_ids": pre_ids, "pre_scores": pre_scores, "ids": ids, "scores": scores},
        name,
        beam_size=at_least(1, beam_size, "beam_size", "beam_search"),
        end_id=integer(end_id, "end_id", "beam_search"),
        level=at_least(0, level, "level", "beam_search"),
        is_accumulated=bool(is_accumulated),
    )
    return selected if return_parent_idx else selected[:2]


def beam_search_decode(
    ids: Variable, scores: Variable, beam_size: int, end_id: int, name: str | None = None
) -> tuple[Variable, Variable]:
    """Whole hypotheses, best first, from what `beam_search` gave at each step.

    Args:
        ids, scores: Tensor arrays with an entry for each step, LoD included.
        beam_size: That of the search. A source with more hypotheses is refused.
        end_id: The id that ends a hypothesis. Its repeats are dropped.

    Returns:
        The ids and their running scores, each `[N]` with a LoD of sources and then hypotheses.
    """
    for argument, array in (("ids", ids), ("scores", scores)):
        if check_variable(array, argument, "beam_search_decode").type != VarType.LOD_TENSOR_ARRAY:
            raise TypeError(f"beam_search_decode: {argument} must be a tensor array, not {array}")
    return emit(
        "beam_search_decode",
        {"Ids": ids, "Scores": scores},
        name,
        beam_size=at_least(1, beam_size, "beam_size", "beam_search_decode"),
        end_id=integer(end_id, "end_id", "beam_search_decode"),
    )
