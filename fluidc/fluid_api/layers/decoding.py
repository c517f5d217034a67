"""Decoding: a loop in which each step's output makes the next step's input."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from fluidc.fluid_api.layers import utils
from fluidc.fluid_api.layers.arrays import array_write, create_array, tensor_array_to_tensor
from fluidc.fluid_api.layers.builder import check_variable, current_block, emit
from fluidc.fluid_api.layers.control_flow import While
from fluidc.fluid_api.layers.creation import arange, assign, carry, cast, fill_constant, zeros_like
from fluidc.fluid_api.layers.decode_helpers import (
    DecodeHelper,
    GreedyEmbeddingHelper,
    TrainingHelper,
    apply_function,
    swap_batch_and_time,
)
from fluidc.fluid_api.layers.elementwise import (
    elementwise_max,
    elementwise_min,
    increment,
    logical_and,
    logical_not,
    logical_or,
)
from fluidc.fluid_api.layers.indexing import gather
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.recurrence import Recurrence, unroll
from fluidc.fluid_api.layers.reductions import argmax, is_empty, reduce_all, reduce_max
from fluidc.fluid_api.layers.shaping import concat, reshape
from fluidc.fluid_api.layers.sharing import sharing_weights
from fluidc.fluid_api.layers.utils import map_structure
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["BasicDecoder", "Decoder", "dynamic_decode"]


class Decoder:
    """What `dynamic_decode` runs. Subclass it, with `initialize` and `step`, for your own.

    Inputs, states and outputs may be nested lists, tuples or dicts of `[batch, ...]` variables.
    Each method is called once, to build its part of the loop.

    A decoder that reorders its rows sets `tracks_own_finished = True`. The flags that its `step`
    returns then replace the earlier ones, and the `lengths` of its states, if they have any, are
    the lengths.
    """

    # A decoder that reorders its rows sets this. The flags that its `step` returns then replace
    # the earlier ones, and the `lengths` of its states, if they have any, are the lengths.
    tracks_own_finished = False

    def initialize(self, inits: Any) -> tuple[Any, Any, Variable]:
        """Build what the first step takes.

        Args:
            inits: The `inits` of `dynamic_decode`.

        Returns:
            `(inputs, states, finished)`, where `finished` has a bool for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} must define initialize(inits)")

    def step(
        self, time: Variable, inputs: Any, states: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any, Variable]:
        """Build one step.

        Args:
            time: The step's number from 0, int64 `[1]`.
            inputs, states: What `initialize` or the step before gave.
            **kwargs: The further arguments of `dynamic_decode`.

        Returns:
            `(outputs, next_states, next_inputs, finished)`. States and inputs keep their nesting.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(time, inputs, states)")

    def finalize(
        self, outputs: Any, final_states: Any, sequence_lengths: Variable
    ) -> tuple[Any, Any]:
        """Build what follows the loop. By default that is nothing.

        Args:
            outputs: The steps' outputs, stacked as `[time, batch, ...]`.
            final_states: The states after the last step.
            sequence_lengths: The int64 number of steps that each row took.

        Returns:
            The `(outputs, final_states)` for `dynamic_decode` to return, still time-major.
        """
        return outputs, final_states

    def _padded(self, outputs: Any, finished: Variable) -> Any:
        """`outputs`, but with padding in rows that had finished before this step."""
        return map_structure(lambda x: _padded_with(x, None, finished), outputs)

    def _impute(self, outputs: Any, new_states: Any, old_states: Any, finished: Variable) -> Any:
        """`new_states`, but with the old ones in rows that had finished before this step."""
        return map_structure(
            lambda new, old: emit(
                "freeze_finished", {"New": new, "Old": old, "Finished": finished}
            ),
            new_states,
            old_states,
        )


def _padded_with(x: Variable, padding: Variable | None, finished: Variable) -> Variable:
    """By default with zeros."""
    padding = fill_constant([1], x.dtype, 0) if padding is None else cast(padding, x.dtype)
    inputs = {"New": x, "Old": padding, "Finished": finished}
    return emit("freeze_finished", inputs, is_padding=True)


class BasicDecoder(Decoder):
    """A decoder that runs a cell, and lets a helper pick ids and the next inputs.

    Its outputs are the named tuple `(cell_outputs, sample_ids)`. From `dynamic_decode` these are
    `[batch, time, ...]`, after `output_fn`, and int64 `[batch, time]`.

    Args:
        cell: An `RNNCell`.
        helper: A `TrainingHelper`, `GreedyEmbeddingHelper`, `SampleEmbeddingHelper` or other
            `DecodeHelper`.
        output_fn: Turns the cell's outputs into logits, `[batch, vocabulary]`. By default they are
            the logits.
    """

    class OutputWrapper(NamedTuple):
        cell_outputs: Any
        sample_ids: Variable

    def __init__(
        self, cell: Any, helper: DecodeHelper, output_fn: Callable[[Any], Any] | None = None
    ) -> None:
        self.cell, self.helper, self.output_fn = cell, helper, output_fn

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Variable]:
        """Build what the first step takes.

        Args:
            initial_cell_states: The cell's first states, each `[batch, ...]`.

        Returns:
            `(inputs, initial_cell_states, finished)`, of which the helper gives the first and last.
        """
        inputs, finished = self.helper.initialize()
        return inputs, initial_cell_states, finished

    def step(
        self, time: Variable, inputs: Any, states: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any, Variable]:
        """`Decoder.step`: the cell, `output_fn`, and the helper's `sample` and `next_inputs`."""
        outputs, states = self._run_cell(inputs, states, **kwargs)
        ids = self.helper.sample(time=time, outputs=outputs, states=states)
        ids.stop_gradient = True
        finished, next_inputs, next_states = self.helper.next_inputs(
            time=time, outputs=outputs, states=states, sample_ids=ids
        )
        return self.OutputWrapper(outputs, ids), next_states, next_inputs, finished

    def _padded(self, outputs: Any, finished: Variable) -> Any:
        padded = super()._padded(outputs, finished)
        if not isinstance(self.helper, GreedyEmbeddingHelper) or not hasattr(outputs, "sample_ids"):
            return padded
        ids = _padded_with(outputs.sample_ids, self.helper.end_token, finished)
        return padded._replace(sample_ids=ids)

    def _run_cell(self, inputs: Any, states: Any, /, **kwargs: Any) -> tuple[Any, Any]:
        with sharing_weights(self.cell):
            outputs, states = self.cell(inputs, states, **kwargs)
        return apply_function(self.output_fn, outputs), states


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    *,
    pad_finished: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Repeat `decoder.step`, feeding each step from the last, until every row has finished.

    As in Fluid, a finished row goes on computing while others run, so cut its outputs at its
    length. `pad_finished` saves that work.

    Args:
        decoder: A `BasicDecoder`, `BeamSearchDecoder` or other `Decoder`.
        inits: For `decoder.initialize`. The built-in decoders need the cell's first states.
        max_step_num: The number of the last step allowed, so there are up to `max_step_num + 1`. By
            default there is no limit.
        output_time_major: Outputs are `[time, batch, ...]` instead.
        impute_finished: Freeze the states of a finished row, though not its outputs.
        is_test: A hint without effect.
        return_length: Return the lengths too.
        pad_finished: Freeze the states of a finished row, and make its later outputs zeros and its
            later `sample_ids` the helper's `end_token`. A compiled loop then skips that row. Beam
            search needs no such option, and refuses it.
        **kwargs: Passed to `decoder.step`, and by the built-in decoders to the cell.

    Returns:
        `(outputs, final_states)`, with outputs of `[batch, time, ...]`. `return_length` adds the
        int64 lengths, `[batch]` or `[batch, beam_size]`, which count the end token.

    Example:
        >>> def embed(ids):
        ...     return fluid.embedding(ids, [50, 8], param_attr="words")
        >>> first, state = fluid.data("first", [-1], "int64"), fluid.data("state", [-1, 16])
        >>> helper = layers.GreedyEmbeddingHelper(embed, first, end_token=1)
        >>> decoder = layers.BasicDecoder(layers.GRUCell(16), helper, lambda h: layers.fc(h, 50))
        >>> outputs, _ = layers.dynamic_decode(decoder, state, max_step_num=9)
        >>> ids = run(outputs.sample_ids, first=np.array([0, 7]), state=np.ones((2, 16), "float32"))
        >>> len(ids), ids.shape[1] <= 10
        (2, True)
    """
    if not callable(getattr(decoder, "step", None)):
        raise TypeError(f"dynamic_decode: decoder must be a Decoder, but is {decoder!r}")
    if pad_finished and getattr(decoder, "tracks_own_finished", False):
        raise ValueError("dynamic_decode: pad_finished is not for a decoder that reorders its rows")
    limit = None
    if max_step_num is not None:
        last = integer(max_step_num, "max_step_num", "dynamic_decode")
        limit = fill_constant([1], "int64", max(last, 0) + 1)
    decode = _teacher_forced if _is_teacher_forcing(decoder) else _looped
    outputs, states, lengths = decode(
        decoder, inits, limit, impute_finished or pad_finished, pad_finished, kwargs
    )
    lengths.stop_gradient = True
    # In Fluid, this error is how a decoder says that it has nothing to finalize.
    with contextlib.suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    if not output_time_major:
        outputs = map_structure(swap_batch_and_time, outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)


def _copied(nest: Any, what: str) -> Any:
    return map_structure(lambda x: assign(check_variable(x, what, "dynamic_decode")), nest)


def _overwrite(old: Any, new: Any) -> None:
    """Assign all at once: a value that moves to another place is copied first."""
    targets, values = utils.flatten(old), utils.flatten(new)
    moving = {target.name for target in targets}
    values = [assign(value) if value.name in moving else value for value in values]
    for target, value in zip(targets, values, strict=True):
        carry(value, target)


def _check_nested_alike(old: Any, new: Any, what: str) -> None:
    if utils.outline(old) != utils.outline(new):
        raise ValueError(
            f"dynamic_decode: the step took {what} nested as {utils.outline(old)}, "
            f"but returned {utils.outline(new)}"
        )


def _looped(
    decoder: Decoder,
    inits: Any,
    limit: Variable | None,
    impute: bool,
    pad: bool,
    kwargs: dict[str, Any],
) -> tuple[Any, Any, Variable]:
    """The time-major outputs, final states and lengths of any decoder."""
    inputs, states, finished = _copied(decoder.initialize(inits), "each initial input and state")
    time, lengths = fill_constant([1], "int64", 0), cast(zeros_like(finished), "int64")
    # An empty batch takes one step, which gives the outputs their shapes.
    running = logical_or(logical_not(reduce_all(finished)), is_empty(finished))
    is_own = getattr(decoder, "tracks_own_finished", False)
    outside = current_block()
    with While(running).block():
        with sharing_weights(decoder):
            results = decoder.step(time, inputs, states, **kwargs)
        outputs, new_states, new_inputs, new_finished = results
        _check_nested_alike(inputs, new_inputs, "inputs")
        _check_nested_alike(states, new_states, "states")
        if impute:
            new_states = decoder._impute(outputs, new_states, states, finished)
        if pad:
            outputs = decoder._padded(outputs, finished)
        if is_own and hasattr(new_states, "lengths"):
            new_lengths = new_states.lengths
        else:
            new_lengths = lengths + cast(logical_not(finished), "int64")
        if not is_own:
            new_finished = logical_or(new_finished, finished)
        with default_main_program().in_block(outside):
            arrays = map_structure(lambda x: create_array(x.dtype), outputs)
        map_structure(lambda x, array: array_write(x, time, array), outputs, arrays)
        _overwrite(
            (inputs, states, finished, lengths), (new_inputs, new_states, new_finished, new_lengths)
        )
        increment(time)
        logical_not(reduce_all(finished), running)
        if limit is not None:
            logical_and(running, time < limit, running)
    stacked = map_structure(lambda a: tensor_array_to_tensor(a, 0, use_stack=True)[0], arrays)
    return stacked, states, lengths


def _is_teacher_forcing(decoder: Any) -> bool:
    """Whether every input is known beforehand: no subclass or instance has methods of its own."""
    if type(decoder) is not BasicDecoder or type(decoder.helper) is not TrainingHelper:
        return False
    overridden = {*vars(decoder), *vars(decoder.helper)}
    return overridden.isdisjoint(("initialize", "step", "sample", "next_inputs"))


def _teacher_forced(
    decoder: Any,
    inits: Any,
    limit: Variable | None,
    impute: bool,
    pad: bool,
    kwargs: dict[str, Any],
) -> tuple[Any, Any, Variable]:
    """What `_looped` gives, from the loop of `rnn`, whose step is compiled."""
    helper, zero = decoder.helper, fill_constant([1], "int64", 0)
    lengths = elementwise_max(cast(helper.sequence_length, "int64"), zero)
    if limit is not None:
        lengths = elementwise_min(lengths, limit)
    # Unlike a slice, `gather` refuses a length beyond the steps that there are.
    times = arange(0, reduce_max(concat([zero, reshape(lengths, [-1])])), 1, "int64")
    inputs = map_structure(lambda x: gather(x, times), helper._time_major_inputs())
    loop = Recurrence("dynamic_decode", "time_major")
    loop.lengths = lengths if impute else None
    outputs, states = unroll(loop, decoder._run_cell, inputs, _copied(inits, "inits"), kwargs)
    outputs = decoder.OutputWrapper(outputs, argmax(outputs, -1))
    if pad:
        outputs = decoder._padded(outputs, reshape(times, [-1, 1]) >= reshape(lengths, [1, -1]))
    return outputs, states, lengths
