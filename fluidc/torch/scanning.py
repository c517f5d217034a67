"""Running a user's own cell over a sequence."""

from __future__ import annotations

import functools
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fluidc.errors import NoCompiledForm, warn_once
from fluidc.graph.variable import Variable
from fluidc.layers.recurrence import Recurrence, unroll
from fluidc.torch import bridge, tracing
from fluidc.torch.survey import Survey

_MOST_FORMS = 64
# The line that built one of a trace's layers is none of the user's.
_PLACE = re.compile(r" at .+?:\d+")


class _Form(NamedTuple):
    """A cell, compiled for one signature."""

    native: bridge.Native
    trace: Callable[..., list[Tensor]]
    constants: list[Tensor]
    outputs: pytree.TreeSpec


_forms: weakref.WeakKeyDictionary[nn.Module, OrderedDict[object, _Form | str]]
_forms = weakref.WeakKeyDictionary()


def scan(
    cell: nn.Module,
    inputs: Any,
    state: Any,
    lengths: Any = None,
    *,
    batch_first: bool = False,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run a cell written in PyTorch over time, as `output, state = cell(inputs[t], state)`.

    Inputs, outputs and states may each be a tuple of tensors.

    Args:
        cell: Returns `(output, new_state)`, or just the new state, whose first tensor is then the
            output.
        inputs: `[time, batch, ...]`.
        state: The first state, `[batch, ...]`.
        lengths: Each sequence's length. Past it, a sequence keeps its state and outputs zeros.
        batch_first: Inputs and outputs are `[batch, time, ...]`.
        reverse: Run from the last step to the first.

    Returns:
        All outputs, `[time, batch, ...]`, and the last state.
    """
    if not isinstance(cell, nn.Module):
        raise TypeError(f"cell must be a torch.nn.Module, but is a {type(cell).__name__}")
    steps, input_tree = pytree.tree_flatten(inputs)
    states, state_tree = pytree.tree_flatten(state)
    if not steps or not states or not all(isinstance(x, Tensor) for x in steps + states):
        raise TypeError("inputs and state must each be a tensor, or a tuple of tensors")
    if batch_first:
        steps = [x.transpose(0, 1) if x.dim() > 1 else x for x in steps]
    job = _Scan(cell, input_tree, state_tree, _checked_lengths(steps, states, lengths), reverse)
    found = None if torch.compiler.is_exporting() else _on_fluidc(job, steps, states)
    if isinstance(found, str):
        warn_once(f"scan runs {type(cell).__name__} as a Python loop, because {found}")
    outputs, finals = found if isinstance(found, tuple) else job.in_python(steps, states)
    if batch_first:
        outputs = pytree.tree_map(lambda y: y.transpose(0, 1), outputs)
    return outputs, pytree.tree_unflatten(finals, state_tree)


def _checked_lengths(steps: list[Tensor], states: list[Tensor], lengths: Any) -> Tensor | None:
    leading = steps[0].shape[:2]
    if len(leading) < 2 or not leading[0] or any(x.shape[:2] != leading for x in steps):
        shapes = [list(x.shape) for x in steps]
        raise ValueError(f"inputs need the same steps, at least one, and batch, but are {shapes}")
    count, batch = leading
    if any(state.shape[:1] != (batch,) for state in states):
        shapes = [list(state.shape) for state in states]
        raise ValueError(
            f"each state needs {batch} rows, as the inputs have, but they are {shapes}"
        )
    if lengths is None:
        return None
    lengths = torch.as_tensor(lengths, device="cpu")
    if (
        lengths.shape != (batch,)
        or lengths.is_floating_point()
        or ((lengths < 0) | (lengths > count)).any()
    ):
        raise ValueError(f"lengths must be {batch} integers from 0 to {count}, but is {lengths}")
    return lengths.long()


class _Scan(NamedTuple):
    cell: nn.Module
    input_tree: pytree.TreeSpec
    state_tree: pytree.TreeSpec
    lengths: Tensor | None
    reverse: bool

    def step(
        self, call: Any, x: Sequence[Tensor], old: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        """The output, and the tensors of the new state."""
        result = call(
            pytree.tree_unflatten(x, self.input_tree), pytree.tree_unflatten(old, self.state_tree)
        )
        output, new = None, pytree.tree_leaves(result)
        if len(new) > len(old) and isinstance(result, tuple | list) and len(result) == 2:
            output, result = result
            new = pytree.tree_leaves(result)
        if isinstance(result, dict):
            # Its keys may come in another order.
            new = self.state_tree.flatten_up_to(result)
        shapes = [[list(getattr(s, "shape", ())) for s in group] for group in (old, new)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"the cell took a state of {shapes[0]}, but returned one of {shapes[1]}"
            )
        return new[0] if output is None else output, new

    def in_python(self, steps: list[Tensor], states: list[Tensor]) -> tuple[Any, list[Tensor]]:
        return self.looped(functools.partial(self.step, self.cell), steps, states)

    def looped(
        self, step: Any, steps: list[Tensor], states: list[Tensor]
    ) -> tuple[Any, list[Tensor]]:
        outputs, order = [], -1 if self.reverse else 1
        for time, x in list(enumerate(zip(*(x.unbind() for x in steps), strict=True)))[::order]:
            if self.lengths is None:
                output, states = step(x, states)
            else:
                choose = functools.partial(_where, self.lengths.to(x[0].device) > time)
                # Padding of NaN must not reach a gradient.
                output, new = step(list(map(choose, x)), states)
                output, states = pytree.tree_map(choose, output), list(map(choose, new, states))
            outputs.append(output)
        return pytree.tree_map(lambda *parts: torch.stack(parts), *outputs[::order]), states


def _where(running: Tensor, new: Tensor, old: Tensor | None = None) -> Tensor:
    mask = running.reshape(-1, *[1] * (new.dim() - 1))
    return torch.where(mask, new, new.new_zeros(()) if old is None else old)


@bridge.unseen_by_dynamo
def _on_fluidc(
    job: _Scan, steps: list[Tensor], states: list[Tensor]
) -> tuple[Any, list[Tensor]] | str | None:
    """The results; or why the cell needs a Python loop; or None if this one call does."""
    if bridge.obstacle([*states, *(x for x in steps if x.is_floating_point())]):
        return None
    try:
        return _run(job, steps, states)
    except NoCompiledForm as reason:
        return _PLACE.sub("", str(reason))


def _run(job: _Scan, steps: list[Tensor], states: list[Tensor]) -> tuple[Any, list[Tensor]]:
    survey = Survey(job.cell)
    tensors = [*steps, *states, *survey.tensors.values()]
    if reason := bridge.obstacle([*states, *tensors]):
        raise NoCompiledForm(reason)
    inputs = [*(bridge.declared(x, 1) for x in steps), *map(bridge.declared, tensors[len(steps) :])]
    trees = job.input_tree, job.state_tree, job.lengths is None, job.reverse
    key = *inputs, *survey.tensors, *survey.settings.items(), *trees, torch.is_grad_enabled()
    forms = _forms.setdefault(job.cell, OrderedDict())
    if (form := forms.pop(key, None)) is None:
        try:
            form = _compile(job, steps, states, survey, inputs)
        except NoCompiledForm as error:
            form = str(error)
    forms[key] = form
    if len(forms) > _MOST_FORMS:
        forms.popitem(last=False)
    if isinstance(form, str):
        raise NoCompiledForm(form)
    first_weight = len(steps) + len(states)

    def on_pytorch(*given: Tensor) -> list[Tensor]:
        def step(x: Sequence[Tensor], old: Sequence[Tensor]) -> Any:
            results = form.trace(*x, *old, *given[first_weight : len(tensors)])
            return results[: -len(old)], results[-len(old) :]

        outputs, finals = job.looped(
            step, list(given[: len(steps)]), list(given[len(steps) : first_weight])
        )
        return [*outputs, *finals]

    lengths = [] if job.lengths is None else [job.lengths]
    results = bridge.run(form.native, on_pytorch, [*tensors, *form.constants, *lengths])
    return pytree.tree_unflatten(results[: -len(states)], form.outputs), list(
        results[-len(states) :]
    )


def _compile(
    job: _Scan,
    steps: list[Tensor],
    states: list[Tensor],
    survey: Survey,
    inputs: list[bridge.Input],
) -> _Form:
    weights = survey.tensors
    first_state, first_weight, trees = len(steps), len(steps) + len(states), []

    def step(*given: Tensor) -> list[Tensor]:
        own = dict(zip(weights, given[first_weight:], strict=True))

        def call(*arguments: Any) -> Any:
            return survey.call_with(own, arguments)

        output, new = job.step(call, given[:first_state], given[first_state:first_weight])
        outputs, tree = pytree.tree_flatten(output)
        trees.append(tree)
        return [*outputs, *new]

    examples = [*(x[0] for x in steps), *states, *weights.values()]
    # After the first step, a state has the gradient of whatever it was made from.
    needs = [x.needs_gradient for x in inputs]
    needs[first_state:first_weight] = [any(needs)] * len(states)
    tracing.rehearse(step, examples, needs)
    trace = tracing.traced(step, examples)
    constants = tracing.constants_of(trace)
    if any(constant.requires_grad for constant in constants) or bridge.obstacle(
        [states[0], *constants]
    ):
        raise NoCompiledForm(
            "it reads a tensor that is neither an argument nor the cell's attribute"
        )

    def build(variables: list[Variable]) -> list[Variable]:
        def call(x: list[Variable], old: list[Variable]) -> Any:
            given = [*x, *old, *variables[first_weight : len(inputs)]]
            results = tracing.replay(trace, given, variables[len(inputs) :])
            return results[: -len(old)], results[-len(old) :]

        loop = Recurrence("scan", "time_major")
        loop.lengths, loop.attrs["reverse"] = (
            None if job.lengths is None else variables[-1],
            job.reverse,
        )
        outputs, finals = unroll(
            loop, call, variables[:first_state], variables[first_state:first_weight], {}
        )
        return [*outputs, *finals]

    more = [*map(bridge.declared, constants)]
    more += [] if job.lengths is None else [bridge.declared(job.lengths)]
    return _Form(bridge.compiled(inputs + more, build), trace.forward, constants, trees[0])
