"""Training a program as its settings now say, if they were changed after `minimize`.

What was frozen loses its update. Any other change would take a new optimizer, and is refused.
"""

from collections.abc import Mapping

from fluidc.fluid_api.programs import late_settings
from fluidc.fluid_api.programs.program import Block, Operator, Program, Role
from fluidc.fluid_api.programs.reach import operators_before, reached_by_gradient
from fluidc.fluid_api.programs.variable import Parameter, Variable
from fluidc.graph_compiler.ops.optim.gradient_edits import clip_by_global_norm, weight_decay

_FLAGS = ("trainable", "stop_gradient")


def as_frozen_now(program: Program) -> Program:
    """`program`, or a copy without the updates of the parameters that were frozen late."""
    changes = late_settings.changes(program)
    if not changes:
        return program
    operators = [op for block in program.blocks for op in block.ops]
    trained = {op.input("Param")[0] for op in operators if op.is_update}
    if not trained:
        return program
    variables = {variable.name: variable for variable in program.list_vars()}
    flagged: dict[str, str] = {}
    for (name, setting), change in changes.items():
        if setting in _FLAGS and name in variables:
            flagged[name] = change.origin
        elif name in trained:
            raise ValueError(
                f"the {setting} of '{name}' was changed after minimize (at {change.origin}), which "
                "had already built its update. Set it before minimize, or before making the Trainer"
            )
    stopped = {name for name in flagged if _stops(variables[name])}
    released = {name: origin for name, origin in flagged.items() if name not in stopped}
    frozen, cuts = stopped & trained, stopped - trained
    twin = program.clone()
    late_settings.settle(twin)
    requests = [op for block in twin.blocks for op in block.ops if op.requests_gradients]
    for request in requests:
        _refuse_thawed(request, released, stopped, trained)
    cut_off = _reached(requests, set()) - _reached(requests, cuts)
    # Whoever stops the loss itself means that for the layers that are added later.
    if not trained <= cut_off:
        frozen |= trained & cut_off
        for request in requests:
            request.attrs["stopped"] = sorted({*request.attrs["stopped"], *cuts})
    for block in twin.blocks:
        _drop_updates(block, frozen)
    return twin


def _stops(variable: Variable) -> bool:
    return variable.stop_gradient or (isinstance(variable, Parameter) and not variable.trainable)


def _sources(request: Operator, stopped: set[str]) -> list[Variable]:
    block = request.block
    before = operators_before(block)
    targets = list(map(block.visible_var, request.input("Targets")))
    return reached_by_gradient(block, before[: before.index(request)], targets, stopped)


def _reached(requests: list[Operator], cuts: set[str]) -> set[str]:
    return {
        source.name
        for request in requests
        for source in _sources(request, {*request.attrs["stopped"], *cuts})
    }


def _refuse_thawed(
    request: Operator, released: Mapping[str, str], stopped: set[str], trained: set[str]
) -> None:
    """A parameter that should train from now on has neither an update nor a state for one."""
    if not released:
        return
    stopped = {*request.attrs["stopped"], *stopped}.difference(released)
    known = trained | set(request.input("Sources")).difference(released)
    for source in _sources(request, stopped):
        if isinstance(source, Parameter) and source.trainable and source.name not in known:
            origin = released.get(source.name) or next(iter(released.values()))
            raise ValueError(
                f"'{source.name}' was unfrozen after minimize (at {origin}), which built no update "
                "for it. Leave it frozen, or keep it trainable until minimize is called or the "
                "Trainer is made: it can be frozen and unfrozen from then on"
            )


def _drop_updates(block: Block, frozen: set[str]) -> None:
    kept: list[Operator] = []
    gradients: set[str] = set()
    # Backwards, since a gradient goes from the clip through the regularizer to the update.
    for op in reversed(block.ops):
        if op.role is Role.OPTIMIZE and _serves_only(op, frozen):
            gradients.update(op.input("Grad"))
            continue
        if op.role is Role.OPTIMIZE and op.definition is clip_by_global_norm:
            pairs = zip(op.input("X"), op.output("Out"), strict=True)
            counted = [(given, clipped) for given, clipped in pairs if clipped not in gradients]
            if not counted:
                continue
            op.inputs["X"], op.outputs["Out"] = map(list, zip(*counted, strict=True))
        kept.append(op)
    block.ops = kept[::-1]


def _serves_only(op: Operator, frozen: set[str]) -> bool:
    """Whether it updates, regularizes or overwrites one of these parameters, and no other."""
    if op.is_update:
        names = op.input("Param")
    elif op.definition is weight_decay:
        names = op.input("X")
    else:
        names = [] if "sub_block" in op.attrs else op.output_arg_names
    return len(names) == 1 and names[0] in frozen
