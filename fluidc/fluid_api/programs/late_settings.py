"""Notes on what is changed after `minimize`, which had already settled how each parameter trains.

Programs with several optimizers change these settings between two calls of `minimize`, and mean
them for the second. So each `minimize` clears the notes, and only a run acts on those that are
left: see `runtime/freezing.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from fluidc.errors import user_line
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.attachments import Attachment

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Program
    from fluidc.fluid_api.programs.variable import Variable


class Change(NamedTuple):
    # The value that `minimize` saw.
    settled: Any
    origin: str


# By the names of the variable and of the setting. None until the program has an optimizer.
_CHANGES: Attachment[Mapping[tuple[str, str], Change] | None] = Attachment("late_settings", None)


def changes(program: Program) -> Mapping[tuple[str, str], Change]:
    return _CHANGES.get(program) or {}


def settle(program: Program) -> None:
    """An optimizer has taken all settings as they are now."""
    _CHANGES.set(program, {})


def settle_results(program: Program) -> None:
    """A request for gradients has taken the settings of all but the parameters as they are now."""
    if noted := changes(program):
        parameters = {parameter.name for parameter in program.all_parameters()}
        _CHANGES.set(program, {key: noted[key] for key in noted if key[0] in parameters})
        program.mark_changed()


def note(variable: Variable, setting: str, old: Any, new: Any) -> None:
    program = variable.block.program
    if _CHANGES.get(program) is None or quirks.active.trains_by_fluids_rules:
        return
    if setting == "stop_gradient" and new and not variable.block.find_visible(variable.grad_name):
        return
    noted, key = dict(changes(program)), (variable.name, setting)
    settled = noted.pop(key).settled if key in noted else old
    if not _are_same(new, settled):
        noted[key] = Change(settled, user_line())
    _CHANGES.set(program, noted)
    program.mark_changed()


def _are_same(a: Any, b: Any) -> bool:
    """`a == b`, for settings that may hold a variable in place of a number."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_are_same(a[key], b[key]) for key in a)
    return a is b or (isinstance(a, Real) and isinstance(b, Real) and a == b)


class Setting:
    """An attribute of a variable that `minimize` reads. Its value is in the variable's own dict."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, variable: Variable, value: Any) -> None:
        note(variable, self._name, vars(variable).get(self._name, value), value)
        vars(variable)[self._name] = value
        vars(variable).pop("is_placeholder", None)
