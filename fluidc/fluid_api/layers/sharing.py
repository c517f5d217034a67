"""Giving a cell, or a decoder's function, the same weights each time that it is used.

Such an *owner* builds its step with ordinary layers, whose parameters get numbered names:

    layers.rnn(cell, x)      # the `fc` in `cell.call` makes fc_0.w_0
    layers.rnn(cell, y)      # it would make fc_1.w_0, and gets fc_0.w_0

A parameter is recognised by the line that makes it, and not by its turn alone, since a cell may
make some of its parameters only on the first call. Nothing is kept on an owner or a program, which
users copy and pickle.
"""

import contextlib
import inspect
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fluidc.errors import user_line
from fluidc.fluid_api.programs import quirks, unique_name
from fluidc.fluid_api.programs.defaults import default_startup_program

_REMEDY = "Name the parameters with param_attr and bias_attr"


class _Place(NamedTuple):
    """Where in its owner a parameter is made."""

    line: str
    layer: str
    # How many such parameters the use had made before.
    turn: int


@dataclass(eq=False)
class _Model:
    """What is known of the names that one generator of names gave out."""

    # For each unnamed parameter, whether an owner brought its name along from another model.
    is_borrowed: dict[str, bool] = field(default_factory=dict)
    # For each line that made one, whether it did so as part of a decoder's function.
    is_in_decoder: dict[str, bool] = field(default_factory=dict)
    # For each that was asked for, in turn, the word that its name is numbered after, such as `fc`.
    stems: list[str] = field(default_factory=list)


class _Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    model: _Model
    startup: "weakref.ref[Any]"


@dataclass(eq=False)
class _Use:
    owner: Any
    weights: dict[_Place, _Weight]
    # The line that uses the owner, and the places that its earlier uses had.
    line: str
    earlier: frozenset[_Place]
    turns: Counter[tuple[str, str]] = field(default_factory=Counter)
    visited: set[_Place] = field(default_factory=set)

    def next_place(self, line: str, layer: str) -> _Place:
        # An owner such as `partial(layers.fc, size=9)` has no lines of its own.
        key = "" if line == self.line else line, layer
        place = _Place(*key, self.turns[key])
        self.turns[key] += 1
        self.visited.add(place)
        return place

    def check_same_layers(self) -> None:
        if self.visited - self.earlier and self.earlier - self.visited:
            raise ValueError(
                f"this {type(self.owner).__name__} now builds other layers than in its last use, "
                f"so it is not clear which weights they share. {_REMEDY} (at {self.line})"
            )


_models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
# By the id of the owner; and for a method, whose object is the owner, by its function.
_weights: dict[int, dict[Any, dict[_Place, _Weight]]] = {}
_kept_alive: list[Any] = []
# From the outermost inwards.
_open_uses: list[_Use] = []


@contextlib.contextmanager
def sharing_weights(owner: Any) -> Iterator[None]:
    """Around a use of `owner`: its unnamed parameters are those of its earlier uses."""
    weights = _weights_of(owner)
    if quirks.active.reuse_makes_new_weights or any(use.weights is weights for use in _open_uses):
        yield
        return
    if inspect.isfunction(owner) and not any(map(_is_of_this_model, weights.values())):
        # A function of a module serves any number of models.
        weights.clear()
    _open_uses.append(use := _Use(owner, weights, user_line(), frozenset(weights)))
    try:
        yield
    finally:
        _open_uses.pop()
    use.check_same_layers()


def numbered_stems() -> list[str]:
    """A list that gains the `stem` of each unnamed parameter from here on."""
    return _current_model().stems


def shared_or_new(new_name: str, layer: str, stem: str, shape: Sequence[int]) -> str:
    """The name for an unnamed parameter of a `layer`, which has drawn `new_name` after `stem`."""
    line, model = user_line(), _current_model()
    model.stems.append(stem)
    if quirks.active.reuse_makes_new_weights:
        return new_name
    _check_not_called_directly(line, model)
    weight = _Weight(new_name, tuple(shape), model, weakref.ref(default_startup_program()))
    places = [(use, use.next_place(line, layer)) for use in _open_uses]
    for use, place in places:
        weight = use.weights.get(place, weight)
    if weight.shape != tuple(shape):
        raise ValueError(
            f"{layer}: a cell or function that is used again shares its weights, but "
            f"'{weight.name}' is {list(weight.shape)}, and this use needs {list(shape)}. For "
            f"separate weights, make another one (at {line})"
        )
    is_borrowed = weight.model is not model
    if model.is_borrowed.setdefault(weight.name, is_borrowed) != is_borrowed:
        raise ValueError(
            f"{layer}: '{weight.name}' is the name both of a new parameter and of one that a cell "
            f"or function had under another unique_name.guard(). {_REMEDY} (at {line})"
        )
    for use, place in places:
        use.weights[place] = weight
    return weight.name


def _weights_of(owner: Any) -> dict[_Place, _Weight]:
    # Python makes a new object for `model.method` each time.
    holder, method = (owner.__self__, owner.__func__) if inspect.ismethod(owner) else (owner, None)
    if id(holder) not in _weights:
        # Another object may get the id later.
        try:
            weakref.finalize(holder, _weights.pop, id(holder))
        except TypeError:
            _kept_alive.append(holder)
    return _weights.setdefault(id(holder), {}).setdefault(method, {})


def _current_model() -> _Model:
    return _models.setdefault(unique_name.current_generator(), _Model())


def _is_of_this_model(weight: _Weight) -> bool:
    return weight.model is _current_model() or weight.startup() is default_startup_program()


def _check_not_called_directly(line: str, model: _Model) -> None:
    """A function that the user calls cannot be watched, so it makes weights of its own there."""
    is_in_decoder = bool(_open_uses) and _is_written_at(_open_uses[-1].owner, line)
    if _open_uses and not is_in_decoder:
        return
    if model.is_in_decoder.setdefault(line, is_in_decoder) != is_in_decoder:
        raise ValueError(
            f"the function at {line} is both called directly and given to a decoder, and would "
            f"have other weights in each. {_REMEDY}"
        )


def _is_written_at(owner: Any, line: str) -> bool:
    if not (inspect.isfunction(owner) or inspect.ismethod(owner)):
        return False
    code = owner.__code__
    return any(line == f"{code.co_filename}:{number}" for _, _, number in code.co_lines())
