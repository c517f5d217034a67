"""Loops and branches whose course is decided while the program runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fluidc.errors import user_line, warn_once
from fluidc.fluid_api.layers import utils
from fluidc.fluid_api.layers.builder import Layer, check_variable, current_block, emit
from fluidc.fluid_api.layers.creation import assign, carry, fill_constant
from fluidc.fluid_api.layers.sharing import numbered_stems, sharing_weights
from fluidc.fluid_api.programs import branch_order, quirks, unique_name
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Block
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType

__all__ = ["Switch", "While", "case", "cond", "switch_case", "while_loop"]

Branch = Callable[[], Any]


def _check_condition(value: Any, argument: str, layer: str) -> Variable:
    sizes = check_variable(value, argument, layer).shape
    if value.dtype != VarType.BOOL or any(size not in (1, -1) for size in sizes):
        raise TypeError(f"{layer}: {argument} must be one bool, but is {value}")
    return value


def _check_callable(value: Any, argument: str, layer: str) -> None:
    if not callable(value):
        raise TypeError(f"{layer}: {argument} must be callable, but is a {type(value).__name__}")


def _step_scopes() -> Variable:
    return current_block().create_var(type=VarType.STEP_SCOPES)


@contextlib.contextmanager
def _only_if(condition: Variable) -> Iterator[Block]:
    with default_main_program().in_block() as block:
        yield block
    reads, writes = block.outer_names()
    current_block().append_op(
        "conditional_block",
        {"Cond": condition, "Input": reads},
        {"Out": writes, "Scope": _step_scopes()},
        {"sub_block": block, "is_scalar_condition": True},
    )


class While:
    """A loop: `with While(cond).block():` repeats the block for as long as `cond` holds.

    The block acts by overwriting variables made before it, `cond` among them, as `assign(new, old)`
    does. Gradients pass through such a variable, unless it is persistable or you stop them.

    Args:
        cond: A variable of one bool.
        is_test: A hint without effect.

    Example:
        >>> i = layers.fill_constant([1], "int64", 0)
        >>> running = i < 3
        >>> with layers.While(running).block():
        ...     _ = layers.increment(i)
        ...     _ = layers.assign(i < 3, running)
        >>> run(i).tolist()
        [3]
    """

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        self.cond_var = _check_condition(cond, "cond", "While")
        self.is_test = is_test

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """The `with` block that holds the loop's body."""
        with default_main_program().in_block() as block:
            yield
        reads, writes = block.outer_names()
        current_block().append_op(
            "while",
            {"X": list(dict.fromkeys(reads + writes)), "Condition": self.cond_var},
            {"Out": writes, "StepScopes": _step_scopes()},
            {"sub_block": block, "is_test": bool(self.is_test)},
        )


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
) -> Sequence[Any]:
    """`while cond(*loop_vars): loop_vars = body(*loop_vars)`, while the program runs.

    It overwrites `loop_vars`, so copy with `assign` any whose first value is needed later.

    Args:
        cond: A function of the loop variables that returns a variable of one bool. It is called
            twice, to build the first test and the later ones.
        body: A function of the loop variables that returns their next values, nested alike. It is
            called once, to build the body.
        loop_vars: A non-empty list or tuple of variables or tensor arrays, which may nest.
        is_test: A hint without effect.

    Returns:
        `loop_vars`, which hold the final values.

    Example:
        >>> i, x = layers.fill_constant([1], "int64", 0), layers.ones([1], "float32")
        >>> i, x = layers.while_loop(lambda i, x: i < 5, lambda i, x: [i + 1, x * 2], [i, x])
        >>> run(x).tolist()
        [32.0]
    """
    _check_callable(cond, "cond", "while_loop")
    _check_callable(body, "body", "while_loop")
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"while_loop: loop_vars must be a list, but is {loop_vars!r}")
    if not loop_vars:
        raise ValueError("while_loop: loop_vars is empty")
    old = [check_variable(v, "loop_vars", "while_loop") for v in utils.flatten(loop_vars)]
    running = assign(_check_condition(cond(*loop_vars), "the result of cond", "while_loop"))
    with While(running, is_test, name).block():
        # The body may assign into the lists and dicts that it gets, so it gets copies of them.
        result = body(*utils.map_structure(lambda variable: variable, loop_vars))
        result = result if isinstance(result, list | tuple) else [result]
        if utils.outline(result) != utils.outline(loop_vars):
            raise ValueError(
                f"while_loop: body must return values nested like loop_vars, "
                f"{utils.outline(loop_vars)}, but returned {utils.outline(result)}"
            )
        # All variables change at once, so those that move to another place are copied first.
        new = [
            assign(value) if value is not own and any(value is other for other in old) else value
            for value, own in zip(utils.flatten(result), old, strict=True)
        ]
        for value, own in zip(new, old, strict=True):
            if value is not own:
                carry(value, own)
        assign(cond(*loop_vars), running)
    return loop_vars


def cond(
    pred: Variable,
    true_fn: Branch | None = None,
    false_fn: Branch | None = None,
    name: str | None = None,
) -> Any:
    """`true_fn() if pred else false_fn()`, decided while the program runs.

    Both functions are called now, to build their branches, but only the branch that is taken runs.
    Layers made outside the functions run either way.

    Args:
        pred: A variable of one bool.
        true_fn, false_fn: Functions without arguments that return variables nested alike, or both
            nothing. None is a branch that does nothing.

    Returns:
        The taken branch's results, or None. A size in which the branches differ is declared -1.

    Example:
        >>> x = fluid.data("x", [1])
        >>> y = layers.cond(x > 0, lambda: x * 10, lambda: x - 1)
        >>> run(y, x=np.float32([2])).tolist(), run(y, x=np.float32([-2])).tolist()
        ([20.0], [-3.0])
    """
    _check_condition(pred, "pred", "cond")
    for argument, function in (("true_fn", true_fn), ("false_fn", false_fn)):
        if function is not None:
            _check_callable(function, argument, "cond")
    return _first_that_holds([(pred, true_fn)], false_fn, name)


def _first_that_holds(
    pairs: Sequence[tuple[Variable, Branch | None]], default: Branch | None, name: str | None
) -> Any:
    """One block for each branch, side by side, so that any number of them nest no deeper."""
    outer = current_block()
    layers: list[Layer] = []
    merged: list[Variable] = []
    first: list[Any] = []
    for function, condition in _with_conditions(pairs, default, name, layers):
        with contextlib.nullcontext() if function is None else _only_if(condition):
            result = None if function is None else function()
            first = first or [result]
            _check_same_structure([*first, result])
            values = [] if result is None else utils.flatten(result)
            argument = "false_fn" if function is default else "true_fn"
            for position, value in enumerate(values):
                check_variable(value, f"what {argument} returns", "cond")
                if len(merged) < len(values):
                    with default_main_program().in_block(outer):
                        merged.append(layers[0].variable(type=value.type, stop_gradient=True))
                    carry(value, merged[position])
                else:
                    _merge(value, merged[position])
    for layer in layers[1:]:
        _skip_names(layer, len(merged))
    return None if first[0] is None else utils.pack_sequence_as(first[0], merged)


def _with_conditions(
    pairs: Sequence[tuple[Variable, Branch | None]],
    default: Branch | None,
    name: str | None,
    layers: list[Layer],
) -> Iterator[tuple[Branch | None, Variable]]:
    """Each branch, and whether it is the one to run. `layers` gains a layer for each pair."""
    none_so_far: Any = None
    for pred, function in pairs:
        layers.append(Layer("cond", name))
        # Both are read before the branch runs, since it may overwrite `pred`.
        taken, skipped = assign(pred), emit("logical_not", {"X": pred})
        if none_so_far is not None:
            taken, skipped = _and_then(none_so_far, taken), _and_then(none_so_far, skipped)
        none_so_far = skipped
        yield function, taken
    yield default, none_so_far


def _and_then(first: Variable, second: Variable) -> Variable:
    """`first and second`. Once a branch is taken, a later predicate may be anything, or empty."""
    layer = Layer("case", "case@taken")
    dtypes = {"in_dtype": int(VarType.BOOL), "out_dtype": int(VarType.INT32)}
    mask = layer.op("cast", {"X": first}, dtypes)
    return layer.op("select_input", {"X": [first, second], "Mask": mask})


def _skip_names(layer: Layer, results: int) -> None:
    """Fluid nests a `cond` for each further branch. Later variables are numbered as if we did."""
    unique_name.generate("_generated_var")
    for _ in range(results):
        layer.skip_name()
        unique_name.generate("assign")


def _check_same_structure(returned: list[Any]) -> None:
    outlines = ["nothing" if result is None else utils.outline(result) for result in returned]
    if len(set(outlines)) > 1:
        raise ValueError(
            f"cond: true_fn and false_fn must return values nested alike, "
            f"but return {outlines[0]} and {outlines[1]}"
        )


def _merge(value: Variable, target: Variable) -> None:
    """Assign a later branch's result. Sizes in which the branches differ become unknown."""
    is_mixed = (value.dtype in FLOATS) != (target.dtype in FLOATS)
    if is_mixed and not quirks.active.combines_by_fluids_rules:
        raise TypeError(
            f"cond: one branch returns {NUMPY_DTYPES[target.dtype]} where another returns "
            f"{NUMPY_DTYPES[value.dtype]}; cast one of them (at {user_line()})"
        )
    first = target.shape
    carry(value, target)
    if len(first) == len(value.shape):
        target.shape = tuple(a if a == b else -1 for a, b in zip(first, value.shape, strict=True))
    else:
        target.shape = first


def case(
    pred_fn_pairs: Sequence[tuple[Variable, Branch]],
    default: Branch | None = None,
    name: str | None = None,
) -> Any:
    """`if`, `elif` and `else`: only the first branch whose predicate holds runs.

    Args:
        pred_fn_pairs: A list of `(predicate, function)` tuples. Each predicate is a variable of one
            bool, and each function a branch as for `cond`.
        default: The branch to run if none holds. By default the last pair's.

    Returns:
        The taken branch's results, which all branches nest alike.
    """
    is_list = isinstance(pred_fn_pairs, list | tuple) and len(pred_fn_pairs) > 0
    if not is_list or not all(isinstance(p, tuple) and len(p) == 2 for p in pred_fn_pairs):
        raise TypeError("case: pred_fn_pairs must be a list of (predicate, function) tuples")
    for pred, function in pred_fn_pairs:
        _check_condition(pred, "a predicate in pred_fn_pairs", "case")
        _check_callable(function, "a function in pred_fn_pairs", "case")
    if default is None:
        *pred_fn_pairs, (_, default) = pred_fn_pairs
    _check_callable(default, "default", "case")
    return _first_that_holds(pred_fn_pairs, default, name) if pred_fn_pairs else default()


def switch_case(
    branch_index: Variable, branch_fns: Any, default: Branch | None = None, name: str | None = None
) -> Any:
    """Run only the branch with the number `branch_index`.

    Unnamed parameters are numbered from the first branch on, and under the `paddle` alias, as in
    Paddle, from the last. Name them for weights that go from the one to the other.

    Args:
        branch_index: A variable of one uint8, int32 or int64.
        branch_fns: Branches as for `cond`, in a dict by number, a list of `(number, function)`
            tuples, or a list that is numbered from 0.
        default: The branch for any other number. By default the highest numbered.

    Returns:
        The taken branch's results, which all branches nest alike.
    """
    dtype = check_variable(branch_index, "branch_index", "switch_case").dtype
    if dtype not in (VarType.UINT8, VarType.INT32, VarType.INT64):
        raise TypeError(f"switch_case: branch_index must be an integer, but is {branch_index}")
    if not isinstance(branch_fns, list | tuple | dict) or not branch_fns:
        raise TypeError(f"switch_case: branch_fns must be a list or a dict, but is {branch_fns!r}")
    pairs = list(branch_fns.items() if isinstance(branch_fns, dict) else branch_fns)
    pairs = list(enumerate(pairs)) if all(map(callable, pairs)) else pairs
    if not all(isinstance(p, tuple) and len(p) == 2 and isinstance(p[0], int) for p in pairs):
        raise TypeError("switch_case: branch_fns must hold functions, or (int, function) tuples")
    if len(dict(pairs)) != len(pairs):
        raise ValueError(f"switch_case: branch_fns repeats a key: {[key for key, _ in pairs]}")
    for _, function in pairs:
        _check_callable(function, "each branch", "switch_case")
    if default is not None:
        _check_callable(default, "default", "switch_case")
    return _switch(branch_index, dict(pairs), default, name)


def _switch(
    index: Variable, branches: dict[int, Branch], default: Branch | None, name: str | None
) -> Any:
    """Each branch goes by its key, and the default by None."""
    # An object for each, so that a function that serves two keys has weights for each.
    owners: dict[int | None, Branch] = {key: functools.partial(f) for key, f in branches.items()}
    highest = max(branches)
    owners[None] = owners[highest] if default is None else functools.partial(default)
    ours = list(branches)
    paddles = (sorted(branches)[:-1] if default is None else ours)[::-1]
    is_backwards = quirks.active.builds_branches_backwards
    stems: dict[int | None, set[str]] = {}

    def build(key: int | None) -> Any:
        numbered = numbered_stems()
        start = len(numbered)
        with sharing_weights(owners[key]):
            result = owners[key]()
        stems[key] = set(numbered[start:])
        return result

    def is_chosen(key: int) -> Variable:
        return emit("equal", {"X": index, "Y": fill_constant([1], index.dtype, key)})

    keys = paddles if is_backwards else ours
    pairs = [(is_chosen(key), functools.partial(build, key)) for key in keys]
    result = case(pairs, functools.partial(build, None), name) if pairs else build(None)
    if default is None:
        stems[highest] = stems[None]
    if _builders(stems, [*ours, None]) != _builders(stems, [*paddles, None]):
        branch_order.declare_order(default_main_program(), is_backwards)
        other = "fluidc without the paddle alias" if is_backwards else "Paddle 1.8"
        warn_once(
            f"switch_case: {other} numbers the parameters of these branches otherwise. To "
            "exchange weights with it, name them with param_attr and bias_attr"
        )
    return result


def _builders(
    stems: dict[int | None, set[str]], order: list[int | None]
) -> dict[str, list[int | None]]:
    """For each stem, the branches that number parameters after it, in this order."""
    builders: dict[str, list[int | None]] = {}
    for key in order:
        for stem in stems[key]:
            builders.setdefault(stem, []).append(key)
    return builders


class Switch:
    """`if`, `elif` and `else` as `with` blocks, of which the first whose condition holds runs.

    A block has no results; it acts by assigning to variables made before it.

    Example:
        >>> x, y = fluid.data("x", [1]), layers.zeros([1], "float32")
        >>> with layers.Switch() as switch:
        ...     with switch.case(x < 0):
        ...         _ = layers.assign(x * x, y)
        ...     with switch.default():
        ...         _ = layers.assign(x, y)
        >>> run(y, x=np.float32([-3])).tolist()
        [9.0]
    """

    def __init__(self, name: str | None = None) -> None:
        self._is_open = False
        self._none_so_far: Variable | None = None

    def __enter__(self) -> "Switch":
        self._is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False

    def case(self, condition: Variable) -> contextlib.AbstractContextManager[Block]:
        """A `with` block that runs if `condition` holds and no earlier one did.

        Args:
            condition: A variable of one bool.
        """
        if not self._is_open:
            raise ValueError("Switch: case must be used inside `with Switch() as switch:`")
        taken = _check_condition(condition, "condition", "Switch.case")
        skipped = emit("logical_not", {"X": condition})
        if self._none_so_far is not None:
            taken = emit("logical_and", {"X": self._none_so_far, "Y": taken})
            skipped = emit("logical_and", {"X": self._none_so_far, "Y": skipped})
        self._none_so_far = skipped
        return _only_if(taken)

    def default(self) -> contextlib.AbstractContextManager[Block]:
        """A `with` block that runs if no condition held. It must follow at least one `case`."""
        if not self._is_open or self._none_so_far is None:
            raise ValueError("Switch: default must follow at least one case")
        return _only_if(self._none_so_far)
