"""Running a user's own cell over a sequence.

The first step always runs in PyTorch, and is recorded. If the record stands for every step, the
whole sequence runs on fluidc. Otherwise a Python loop goes on from there, so whatever the cell
does besides computing happens once in each step.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fluidc.errors import NoCompiledForm, warn_once
from fluidc.torch import autocast, bridge, obstacles, survey
from fluidc.torch.compiling import CompiledLoop
from fluidc.torch.graphs.nodes import DTYPES
from fluidc.torch.loops import PythonLoop
from fluidc.torch.recording import Audit, Record, Recorder, saving_as_usual

# For each cell, the steps that have passed an audit and repeated the step before them.
_repeated: weakref.WeakKeyDictionary[nn.Module, set[object]] = weakref.WeakKeyDictionary()
_MOST_REMEMBERED = 256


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
    loop = PythonLoop(steps, states, _checked_lengths(steps, states, lengths), reverse)
    step = functools.partial(_step, cell, input_tree, state_tree)
    found = None if torch.compiler.is_exporting() else _on_fluidc(cell, step, loop)
    if isinstance(found, str):
        _warn(cell, found)
    outputs, finals = found if isinstance(found, tuple) else loop.finish(step)
    if batch_first:
        outputs = pytree.tree_map(lambda y: y.transpose(0, 1), outputs)
    return outputs, pytree.tree_unflatten(finals, state_tree)


def _warn(cell: nn.Module, reason: str) -> None:
    warn_once(f"scan runs {type(cell).__name__} as a Python loop, because {reason}")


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
        or lengths.dtype == torch.bool
        or ((lengths < 0) | (lengths > count)).any()
    ):
        raise ValueError(f"lengths must be {batch} integers from 0 to {count}, but is {lengths}")
    # The backward pass may read them again.
    return lengths.to(torch.int64, copy=True)


def _step(
    cell: nn.Module,
    input_tree: pytree.TreeSpec,
    state_tree: pytree.TreeSpec,
    x: Sequence[Tensor],
    old: Sequence[Tensor],
) -> tuple[Any, list[Tensor]]:
    """The output, and the tensors of the new state."""
    result = cell(pytree.tree_unflatten(x, input_tree), pytree.tree_unflatten(old, state_tree))
    leaves, output = pytree.tree_leaves(result), None
    if len(leaves) > len(old) and isinstance(result, tuple | list) and len(result) == 2:
        output, result = result
    # A tree of its own, since the cell may have changed the containers that it was given.
    new = _leaves_in_order(result, pytree.tree_unflatten(old, state_tree))
    returned = new if output is None else [*pytree.tree_leaves(output), *new]
    if not all(isinstance(leaf, Tensor) for leaf in returned):
        kinds = [type(leaf).__name__ for leaf in returned]
        raise TypeError(f"the cell must return tensors, but returned {kinds}")
    shapes = [[list(state.shape) for state in group] for group in (old, new)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the cell took a state of {shapes[0]}, but returned one of {shapes[1]}")
    return new[0] if output is None else output, new


def _leaves_in_order(new: Any, old: Any) -> list[Any]:
    """Those of `new`, whose dicts may have their keys in another order than those of `old`."""
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        if new.keys() != old.keys():
            raise ValueError(f"the cell took a state of {list(old)}, but returned {list(new)}")
        pairs = [(new[key], old[key]) for key in old]
    elif isinstance(new, tuple | list) and isinstance(old, tuple | list) and len(new) == len(old):
        pairs = list(zip(new, old, strict=True))
    else:
        return pytree.tree_leaves(new)
    return [leaf for pair in pairs for leaf in _leaves_in_order(*pair)]


@bridge.unseen_by_dynamo
def _on_fluidc(
    cell: nn.Module, step: Callable[..., Any], loop: PythonLoop
) -> tuple[Any, list[Tensor]] | str | None:
    """The results; or why the cell needs a Python loop; or None if this one call does."""
    if loop.count == 1 or obstacles.of_context() or not loop.states[0].shape[0]:
        return None
    try:
        return _run(cell, step, loop)
    except NoCompiledForm as reason:
        return str(reason)


def _run(cell: nn.Module, step: Callable[..., Any], loop: PythonLoop) -> tuple[Any, list[Tensor]]:
    _refuse(_obstacle_of([*loop.states, *loop.steps]) or survey.hook_in(cell))
    random_state = torch.get_rng_state()
    first = _recorded(cell, step, loop, is_audited=False)
    compiled = CompiledLoop(first.record, loop, first.fixed)
    known = _repeated.setdefault(cell, set())
    second = None
    if (compiled.signature, first.fixed_calls) not in known:
        second = _recorded(cell, step, loop, is_audited=True)
        if not _repeats(first, second):
            raise NoCompiledForm("its second step does not repeat its first")
    if compiled.draws:
        # A seed must give the same numbers, however many steps were recorded.
        torch.set_rng_state(random_state)
    outputs, finals = compiled.run()
    if compiled.refusal:
        _warn(cell, compiled.refusal)
    if second is not None:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        # The first step may have had further fixed calls, as under `parametrize.cached`.
        known.add((compiled.signature, second.fixed_calls))
    return pytree.tree_unflatten(outputs, first.outputs), finals


def _refuse(reason: str | None) -> None:
    if reason:
        raise NoCompiledForm(reason)


def _obstacle_of(tensors: Sequence[Tensor]) -> str | None:
    for tensor in tensors:
        if reason := obstacles.of_storage(tensor):
            return reason
        if tensor.dtype not in DTYPES and not (tensor.dtype is torch.bfloat16 and autocast.is_on()):
            return f"a tensor is {tensor.dtype}"
        if not tensor.numel():
            return "a tensor is empty"
    return None


class _Step(NamedTuple):
    record: Record
    fixed: list[Tensor]
    fixed_calls: tuple[object, ...]
    outputs: pytree.TreeSpec


def _recorded(
    cell: nn.Module, step: Callable[..., Any], loop: PythonLoop, is_audited: bool
) -> _Step:
    """Take the loop's next step."""
    before = survey.Survey(cell)
    _refuse(before.refusal)
    with saving_as_usual():
        x, old = loop.next_arguments()
        recorder = Recorder([*x, *old])
        with recorder, Audit(recorder) if is_audited else contextlib.nullcontext():
            output, new = step(x, old)
        loop.accept(output, new)
    outputs, tree = pytree.tree_flatten(output)
    record = recorder.record([*outputs, *new])
    _refuse(recorder.refusal or before.change())
    _refuse(_obstacle_of([*old, *new, *outputs, *recorder.fixed]))
    return _Step(record, recorder.fixed, tuple(recorder.fixed_calls), tree)


def _repeats(first: _Step, second: _Step) -> bool:
    if (second.record, second.outputs) != (first.record, first.outputs):
        return False
    return all(map(_are_equal, first.fixed, second.fixed))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    # Two parameters that happen to be equal have gradients of their own.
    if first.shape != second.shape or (first.requires_grad and first.is_leaf):
        return False
    first, second = autocast.widened([first.detach(), second.detach()])
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
