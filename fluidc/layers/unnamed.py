"""Warnings for parameters whose numbered names are not the ones that the user counts on."""

import contextlib
import itertools
import re
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from fluidc.errors import warn_once
from fluidc.graph import unique_name
from fluidc.graph.defaults import default_main_program, default_startup_program
from fluidc.graph.program import Program
from fluidc.graph.variable import Parameter

# The parameters that each cell made first, by program and then by the cell's id. Nothing is kept on
# the cell or the program, which users copy and pickle.
_first_parameters: weakref.WeakKeyDictionary[Program, dict[int, list[str]]]
_first_parameters = weakref.WeakKeyDictionary()
# The ids of the cells whose call is under way, and whether a cell inside it has warned.
_open_calls: dict[int, bool] = {}


@contextlib.contextmanager
def calling_cell(cell: Any) -> Iterator[None]:
    """Around a call of `cell`: warn if it makes other parameters than an earlier call did."""
    if id(cell) in _open_calls:
        yield
        return
    _open_calls[id(cell)] = False
    declared = default_main_program().global_block().vars
    known = len(declared)
    try:
        yield
    finally:
        has_warned = _open_calls.pop(id(cell))
    # Only the newest variables are read, since a Python loop may call a cell thousands of times.
    added = itertools.islice(reversed(declared.values()), max(len(declared) - known, 0))
    parameters = [v.name for v in added if isinstance(v, Parameter) and _is_numbered(v.name)]
    if parameters and _differ_from_first(cell, parameters) and not has_warned:
        _open_calls.update(dict.fromkeys(_open_calls, True))
        warn_once(
            f"this {type(cell).__name__} has been used before, and now makes a second set of "
            "weights, because its parameters have no names. To share them, name each with "
            "param_attr and bias_attr; for separate weights, make another cell"
        )


def _current_generator() -> unique_name.UniqueNameGenerator:
    """A plain function may stand in for the generator. It has no counts, so nothing warns."""
    generator = unique_name.current_generator()
    is_usual = isinstance(generator, unique_name.UniqueNameGenerator)
    return generator if is_usual else unique_name.UniqueNameGenerator()


def _is_numbered(name: str) -> bool:
    """Whether `unique_name` made this name, as it does `fc_0.w_0`."""
    generator = _current_generator()
    key, _, number = name.removeprefix(generator.prefix).rpartition("_")
    return number.isdecimal() and int(number) < generator.ids[key]


def _differ_from_first(cell: Any, parameters: list[str]) -> bool:
    differ = False
    # The programs that train and that decode one model often have only the startup in common.
    for program in (default_main_program(), default_startup_program()):
        by_cell = _first_parameters.setdefault(program, {})
        if id(cell) in by_cell:
            differ = differ or by_cell[id(cell)] != parameters
            continue
        # Another object may get the id later. A cell without weak references goes unwatched.
        with contextlib.suppress(TypeError):
            weakref.finalize(cell, by_cell.pop, id(cell), None)
            by_cell[id(cell)] = parameters
    return differ


class Numbering:
    """A `with` block that notes the numbers drawn in it, and the parameters named after them."""

    def __init__(self) -> None:
        # How many numbers each key, such as `fc`, gave out.
        self.drawn: Counter[str] = Counter()
        self.parameters: list[str] = []
        # The keys whose numbers are part of those parameters' names.
        self.parameter_keys: set[str] = set()
        self._log: list[tuple[str, str]] = []

    def __enter__(self) -> "Numbering":
        self._generator = _current_generator()
        self._outer_log = self._generator.log
        self._generator.log = self._log
        return self

    def __exit__(self, *exception: object) -> None:
        self._generator.log = self._outer_log
        if self._outer_log is not None:
            self._outer_log += self._log
        keys = dict(self._log)
        self.drawn.update(key for _, key in self._log)
        declared = default_main_program().global_block().vars
        self.parameters = [name for name in keys if isinstance(declared.get(name), Parameter)]
        parts = (part for name in self.parameters for part in _numbered_parts(name))
        self.parameter_keys = {keys[part] for part in parts if part in keys}


def _numbered_parts(name: str) -> Iterator[str]:
    """Each stretch of `name` that ends with a number, as `fc_0` does in `fc_0.w_0`."""
    for number in re.finditer(r"_\d+", name):
        yield from (name[start : number.end()] for start in range(number.start() + 1))


def names_depend_on_order(built: Mapping[Any, Numbering], other_order: Sequence[Hashable]) -> bool:
    """Whether the parameters of the branches in `built` would have other names in `other_order`."""
    return _first_numbers(built, list(built)) != _first_numbers(built, other_order)


def _first_numbers(
    built: Mapping[Any, Numbering], order: Sequence[Hashable]
) -> dict[tuple[Hashable, str], int]:
    """For each branch and each key that its parameters are named after, where the numbers start."""
    drawn: Counter[str] = Counter()
    firsts = {}
    for branch in order:
        for key in built[branch].parameter_keys:
            firsts[branch, key] = drawn[key]
        drawn.update(built[branch].drawn)
    return firsts
