"""Keeping the weights of a loaded model apart from others of the same names.

`load_inference_model` puts the weights in the scope, where programs expect to find them, and the
model and the scope then share those tensors. Before anything else changes one, the model
is given the old value to keep. And if the scope has other weights that are in use, those stay, and
the model keeps its own from the start.

    a = load("a")       # the scope has a's fc_0.w_0
    b = load("b")       # the scope has b's, and a keeps its own
    exe.run(startup)    # the scope has new ones, and b keeps its own
    exe.run(training)
    c = load("c")       # the scope still has the trained ones
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fluidc.fluid_api.execution.locks import fork_safe_lock
from fluidc.fluid_api.execution.scope import SCOPES, Scope, global_scope
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.attachments import Attachment, ProgramCache
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ops.values import Item


class _ModelScope(Scope):
    """A scope as one model sees it: its own weights come first, and all else is the parent's."""

    parent: Scope

    def __init__(self, parent: Scope, tensors: dict[str, LoDTensor]) -> None:
        self.parent, self.tensors = parent, tensors

    @property
    def random_step(self) -> int:
        return self.parent.random_step

    @random_step.setter
    def random_step(self, step: int) -> None:
        self.parent.random_step = step

    def tensor_to_write(self, name: str) -> LoDTensor:
        return self.tensors[name] if name in self.tensors else self.parent.tensor_to_write(name)


class LoadedModel:
    """The weights of one load. The program and its clones keep it alive."""

    def __init__(self, home: Scope) -> None:
        # The weights that it no longer shares. They go wherever the program runs, and into pickles.
        self.kept: dict[str, LoDTensor] = {}
        # All its weights, before the scope that it was loaded into. A pickle has lost that scope.
        self.view: _ModelScope | None = _ModelScope(home, {})

    def __getstate__(self) -> dict[str, Any]:
        return {"kept": self.kept, "view": None}

    def __deepcopy__(self, memo: Any) -> LoadedModel:
        return self

    def keep(self, name: str, tensor: LoDTensor) -> None:
        assert self.view is not None
        self.kept[name] = self.view.tensors[name] = tensor

    def seen_from(self, scope: Scope) -> Scope:
        if self.view is not None and scope is self.view.parent:
            return self.view
        if not self.kept or isinstance(scope, _ModelScope):
            return scope
        return _ModelScope(scope, self.kept)


class _Share(NamedTuple):
    """An entry of `Scope.shares`: a tensor that a scope shares with a loaded model."""

    model: weakref.ref[LoadedModel]
    # Whether a startup program made the variable, so that a built program counts on its shape.
    is_declared: bool
    # Whether the scope had these very values, and a program was using them.
    is_in_use: bool


class _Persistables(NamedTuple):
    """The persistable variables of a program, and those among them that a run may change."""

    names: frozenset[str]
    written: frozenset[str]


LOADED: Attachment[LoadedModel | None] = Attachment("loaded_model", None)
_PERSISTABLES: ProgramCache[_Persistables] = ProgramCache(capacity=1)
_sharing_lock = fork_safe_lock()

# A program is full of cycles, so a model that was dropped keeps its weights until Python collects
# them, and arrays do not prompt that.
_MOST_BYTES_UNCOLLECTED = 4 << 20
_bytes_uncollected = 0


def scope_for(program: Program, scope: Scope | None = None, is_load: bool = False) -> Scope:
    """Where the variables of `program` are, if the caller named `scope` or else none."""
    model = LOADED.get(program)
    if scope is None:
        if model is None and (usual := SCOPES.unguarded()) is not None:
            return usual  # type: ignore[return-value]
        if SCOPES.has_own():
            scope = global_scope()
        elif model is not None and model.view is not None and not quirks.active.weights_go_by_name:
            return model.view
        else:
            scope = _scope_without_guard(program, is_load or bool(program.is_startup))
    return scope if model is None else model.seen_from(scope)


def _scope_without_guard(program: Program, sets_weights: bool) -> Scope:
    """The global scope, unless this thread is plainly working for one that is inside a guard."""
    usual = global_scope()
    rivals = SCOPES.rivals()
    if not rivals:
        return usual
    names = _persistables_of(program).names

    def has_weights(scope: Scope | str) -> bool:
        return isinstance(scope, Scope) and any(scope.find_tensor(n) is not None for n in names)

    others = {scope for scope in rivals if scope is not usual and has_weights(scope)}
    if not others:
        return usual
    if len(others) > 1 or sets_weights or has_weights(usual):
        raise RuntimeError(
            "this thread has no scope_guard, and another thread is inside one whose scope has "
            "this program's variables, so it is unclear which are meant. Enter a scope_guard in "
            "this thread too, or pass scope= to Executor.run"
        )
    (other,) = others
    assert isinstance(other, Scope)
    return other


def _persistables_of(program: Program) -> _Persistables:
    def find() -> _Persistables:
        names = frozenset(v.name for v in program.list_vars() if v.persistable) - {"feed", "fetch"}
        ops = (op for block in program.blocks for op in block.ops)
        return _Persistables(
            names, names.intersection(n for op in ops for n in op.output_arg_names)
        )

    return _PERSISTABLES.get(program, None) or _PERSISTABLES.add(program, None, find)


def note_initial_values(startup: Program, scope: Scope) -> None:
    """Until a program uses what `startup` has just set, a loaded model may take its place."""
    for name in _persistables_of(startup).written:
        holder = scope.holder_of(name)
        array = getattr(holder.tensors.get(name), "array", None)
        if isinstance(array, np.ndarray):
            holder.initial[name] = weakref.ref(array)


def note_use(program: Program, scope: Scope) -> None:
    """Call this before `program` runs in `scope`."""
    holder: Scope | None = scope
    while holder is not None:
        if holder.initial:
            for name in holder.initial.keys() & _persistables_of(program).names:
                holder.initial.pop(name, None)
        if holder.shares:
            written = _persistables_of(program).written
            if written and not holder.shares.keys().isdisjoint(written):
                before_writing(written, scope)
        holder = holder.parent


def before_writing(names: Iterable[str], scope: Scope) -> None:
    """Stop sharing these variables, unless the model itself changes what nothing else uses."""
    if quirks.active.weights_go_by_name:
        return
    own = scope.tensors if isinstance(scope, _ModelScope) else {}
    home = scope.parent if isinstance(scope, _ModelScope) else scope
    for name in names:
        holder = home.holder_of(name)
        share = holder.shares.get(name)
        if share is None:
            continue
        if name not in own or (own[name] is holder.tensors[name] and share.is_in_use):
            _stop_sharing(holder, name)


def _stop_sharing(holder: Scope, name: str) -> None:
    with _sharing_lock:
        share = holder.shares.get(name)
        model = None if share is None else share.model()
        if model is not None:
            # The model keeps the array itself, since another thread may be running it.
            tensor = holder.tensors[name]
            model.keep(name, tensor.sharing_values())
            if isinstance(tensor.array, np.ndarray):
                tensor.adopt(tensor.array.copy(), tensor.offsets)
        holder.shares.pop(name, None)


def place_model(program: Program, weights: Mapping[str, Item], scope: Scope) -> None:
    """Make `weights` those of `program`, and put them in `scope` unless that would lose any."""
    _free_dropped_models(sum(item.array.nbytes for item in weights.values()))
    model = LoadedModel(scope)
    LOADED.set(program, model)
    with _sharing_lock:
        # Half of one model and half of another would be of use to nobody.
        has_room = quirks.active.weights_go_by_name or all(
            _is_spare(scope, name, item) or _is_equal(scope, name, item)
            for name, item in weights.items()
        )
        for name, item in weights.items():
            if has_room or _array_in(scope, name) is None:
                _start_sharing(model, scope, name, item)
            else:
                own = Scope().tensor_to_write(name)
                own.adopt(*item)
                model.keep(name, own)


def _free_dropped_models(new_bytes: int) -> None:
    global _bytes_uncollected
    if _bytes_uncollected > _MOST_BYTES_UNCOLLECTED:
        gc.collect()
        _bytes_uncollected = 0
    _bytes_uncollected += new_bytes


def _start_sharing(model: LoadedModel, scope: Scope, name: str, item: Item) -> None:
    assert model.view is not None
    holder, is_in_use = scope.holder_of(name), not _is_spare(scope, name, item)
    earlier = holder.shares.get(name)
    was_initial = holder.initial.pop(name, None) is not None
    is_declared = was_initial or (earlier is not None and earlier.is_declared)
    _stop_sharing(holder, name)
    model.view.tensors[name] = tensor = holder.tensor_to_write(name)
    tensor.adopt(*item)
    holder.shares[name] = _Share(weakref.ref(model), is_declared, is_in_use)


def _array_in(scope: Scope, name: str) -> Any:
    tensor = scope.find_tensor(name)
    return None if tensor is None else tensor.array


def _has_form_of(array: Any, item: Item) -> bool:
    form = item.array.shape, item.array.dtype
    return isinstance(array, np.ndarray) and (array.shape, array.dtype) == form


def _is_equal(scope: Scope, name: str, item: Item) -> bool:
    array = _array_in(scope, name)
    return _has_form_of(array, item) and np.array_equal(array, item.array)


def _is_spare(scope: Scope, name: str, item: Item) -> bool:
    """Whether `item` can take the place of the variable's value, and nothing is lost."""
    holder, array = scope.holder_of(name), _array_in(scope, name)
    if array is None:
        return True
    if (share := holder.shares.get(name)) is not None:
        return not share.is_in_use and (not share.is_declared or _has_form_of(array, item))
    is_initial = name in holder.initial and holder.initial[name]() is array
    return is_initial and _has_form_of(array, item)
