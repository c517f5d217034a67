"""Asking for gradients. One `backward` operator records the request; passes do the calculus."""

from collections.abc import Iterable, Sequence
from typing import Any

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.optimizers.clip import ErrorClipByValue, error_clip_callback
from fluidc.fluid_api.programs import late_settings, unique_name
from fluidc.fluid_api.programs.program import Operator, Program, Role, as_list, name_of
from fluidc.fluid_api.programs.reach import operators_before, reached_by_gradient
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.dtypes import VarType

__all__ = ["append_backward", "gradients"]


def append_backward(
    loss: Variable,
    parameter_list: Sequence[Variable | str] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
    callbacks: Sequence[Any] | None = None,
    checkpoints: Sequence[Variable | str] | None = None,
) -> list[tuple[Variable, Variable]]:
    """Add the gradient of `loss`; return `(parameter, gradient)` for each one that it depends on.

    Every variable on the way gets a `<name>@GRAD`, which is computed only when something uses it.
    `no_grad_set` adds to the variables whose `stop_gradient` is set. With `checkpoints`, the values
    between those variables are not kept for the gradient, but computed again.
    """
    if not isinstance(loss, Variable):
        raise TypeError(f"loss must be a Variable, but is a {type(loss).__name__}")
    if any(callback is not error_clip_callback for callback in callbacks or ()):
        raise UnsupportedError("append_backward does not take callbacks, but error_clip_callback")
    program = loss.block.program
    if parameter_list is None:
        parameters: list[Variable] = [p for p in program.all_parameters() if p.trainable]
    elif isinstance(parameter_list, list | tuple | set):
        parameters = [loss.block.visible_var(name_of(p)) for p in parameter_list]
    else:
        raise TypeError(f"parameter_list must be a list, but is a {type(parameter_list).__name__}")
    kept = checkpoint_names(loss, checkpoints or ())
    found = _request([loss], [None], no_grad_set, overwrite=True, clips_errors=bool(callbacks))
    keep_only(loss, kept)
    return [(p, found[p.name]) for p in parameters if p.name in found]


def checkpoint_names(loss: Variable, checkpoints: Sequence[Variable | str]) -> list[str]:
    return [loss.block.visible_var(name_of(checkpoint)).name for checkpoint in checkpoints]


def keep_only(loss: Variable, checkpoints: list[str]) -> None:
    """Set the checkpoints of the gradient that has just been added."""
    requests = [op for op in loss.block.ops if op.requests_gradients] if checkpoints else []
    if requests:
        requests[-1].attrs["checkpoints"] = checkpoints
        loss.block.program.mark_changed()


def gradients(
    targets: Variable | Sequence[Variable],
    inputs: Variable | Sequence[Variable],
    target_gradients: Variable | Sequence[Variable | None] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
) -> list[Variable | None]:
    """The gradient of `sum(targets * target_gradients)` in each input; None where there is none."""
    target_list = _variables(targets, "targets")
    seeds = [] if target_gradients is None else as_list(target_gradients)
    seeds = seeds or [None] * len(target_list)
    if len(seeds) != len(target_list):
        raise ValueError(f"there are {len(target_list)} targets, but {len(seeds)} target_gradients")
    found = _request(target_list, seeds, no_grad_set, overwrite=False)
    return [found.get(variable.name) for variable in _variables(inputs, "inputs")]


def _variables(values: Any, argument: str) -> list[Variable]:
    if not values or not all(isinstance(value, Variable) for value in as_list(values)):
        raise TypeError(f"{argument} must be a Variable or a list of them, but is {values!r}")
    return as_list(values)


def _request(
    targets: list[Variable],
    seeds: Sequence[Variable | None],
    no_grad_set: Iterable[Variable | str] | None,
    overwrite: bool,
    clips_errors: bool = False,
) -> dict[str, Variable]:
    program = targets[0].block.program
    block = program.current_block()
    stopped = {v.name for v in program.list_vars() if v.stop_gradient}
    stopped.update(map(name_of, no_grad_set or ()))
    reached = reached_by_gradient(block, operators_before(block), targets, stopped)
    late_settings.settle_results(program)
    sparse, found = _read_sparsely(program), {}
    for source in reached:
        name = source.grad_name
        if block.has_var(name) and not (overwrite and isinstance(source, Parameter)):
            name = unique_name.generate(name)
        found[source.name] = gradient = block.create_var(
            name, shape=source.shape, dtype=source.dtype, lod_level=source.lod_level
        )
        is_sparse = isinstance(source, Parameter) and source.name in sparse
        gradient.type = VarType.SELECTED_ROWS if is_sparse else VarType.LOD_TENSOR
    with program.in_role(Role.BACKWARD):
        request = block.append_op(
            "backward",
            {"Targets": targets, "Seeds": [s for s in seeds if s is not None], "Sources": reached},
            {"Gradients": list(found.values())},
            {
                "stopped": sorted(stopped),
                "seeded": [i for i, s in enumerate(seeds) if s is not None],
            },
        )
        if clips_errors:
            _clip_errors(request, found)
    return found


def _clip_errors(request: Operator, gradients: dict[str, Variable]) -> None:
    """Apply each variable's `error_clip`: after the request, unless the gradient goes further."""
    on_the_way: dict[str, ErrorClipByValue] = {}
    for variable in request.block.program.list_vars():
        if (clip := getattr(variable, "error_clip", None)) is None:
            continue
        if not isinstance(clip, ErrorClipByValue):
            raise TypeError(
                f"the error_clip of '{variable.name}' must be an ErrorClipByValue, but is {clip!r}"
            )
        if not (variable.persistable or variable.is_data):
            on_the_way[variable.name] = clip
        elif (gradient := gradients.get(variable.name)) is not None:
            bounds = {"min": clip.min, "max": clip.max}
            request.block.append_op("clip", {"X": gradient}, {"Out": gradient}, bounds)
    if on_the_way:
        request.attrs["clipped"] = list(on_the_way)
        request.attrs["lows"] = [clip.min for clip in on_the_way.values()]
        request.attrs["highs"] = [clip.max for clip in on_the_way.values()]


def _read_sparsely(program: Program) -> set[str]:
    """What only sparse lookups read. Such a parameter's gradient is a set of rows."""
    sparse: set[str] = set()
    dense: set[str] = set()
    for op in (op for block in program.blocks for op in block.ops):
        if op.role is Role.FORWARD and "sub_block" not in op.attrs:
            (sparse if op.attrs.get("is_sparse") else dense).update(op.input_arg_names)
    return sparse - dense
