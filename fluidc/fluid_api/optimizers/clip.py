"""Limits on gradients. Give one to an optimizer as `grad_clip`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fluidc.fluid_api.layers.builder import emit
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.defaults import default_main_program, program_guard
from fluidc.fluid_api.programs.program import Block, Operator, Program, Role, name_of
from fluidc.fluid_api.programs.variable import Parameter, Variable

__all__ = [
    "ErrorClipByValue",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
    "set_gradient_clip",
]

Pairs = list[tuple[Variable, Variable]]
Filter = Callable[[Variable], bool]


class GradientClipBase:
    """Clips the gradients of the parameters that `need_clip` accepts, by default all."""

    def __init__(self, need_clip: Filter | None = None) -> None:
        if need_clip is not None and not callable(need_clip):
            raise TypeError(f"need_clip must be a function of a parameter, but is {need_clip!r}")
        self._need_clip = need_clip

    def __call__(self, params_grads: Pairs) -> Pairs:
        """The same pairs, with clipped gradients."""
        return clip_gradients(params_grads, self)

    def _group(self) -> Hashable:
        """Gradients whose clips agree on this are clipped together."""
        return self

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        raise NotImplementedError


class GradientClipByValue(GradientClipBase):
    """`g = clip(g, min, max)` for each element of each gradient. It is a `grad_clip`.

    Args:
        max: The upper limit.
        min: The lower limit, which is less than `max`. By default `-max`.
        need_clip: A function of a parameter that says whether to clip its gradient. By default all
            are clipped.
    """

    def __init__(self, max: float, min: float | None = None, need_clip: Filter | None = None):
        super().__init__(need_clip)
        self.max, self.min = float(max), float(-max if min is None else min)
        if not self.min < self.max:
            raise ValueError(f"min must be less than max, but they are {self.min} and {self.max}")

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        return [emit("clip", {"X": g}, min=self.min, max=self.max) for g in gradients]


class _ClipByNorm(GradientClipBase):
    def __init__(self, clip_norm: float, need_clip: Filter | None = None) -> None:
        super().__init__(need_clip)
        self.clip_norm = float(clip_norm)
        if not self.clip_norm >= 0:
            raise ValueError(f"clip_norm cannot be negative, but is {clip_norm}")

    def _scaled_together(self, gradients: list[Variable]) -> list[Variable]:
        return emit("clip_by_global_norm", {"X": gradients}, max_norm=self.clip_norm)


class GradientClipByNorm(_ClipByNorm):
    """`g *= clip_norm / max(norm(g), clip_norm)` for each gradient alone. It is a `grad_clip`.

    For PyTorch's `clip_grad_norm_`, use `GradientClipByGlobalNorm`.

    Args:
        clip_norm: The largest L2 norm that a gradient may have.
        need_clip: A function of a parameter that says whether to clip its gradient. By default all
            are clipped.
    """

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        return [self._scaled_together([gradient])[0] for gradient in gradients]


class GradientClipByGlobalNorm(_ClipByNorm):
    """`g *= clip_norm / max(norm, clip_norm)`, with the joint L2 norm of all the gradients.

    It is a `grad_clip`, and does what PyTorch's `clip_grad_norm_` does.

    Args:
        clip_norm: The largest joint norm.
        group_name: With `set_gradient_clip`, clips that have one name share that norm, and must
            agree in `clip_norm`.
        need_clip: A function of a parameter that says whether to count and clip its gradient. By
            default all are.
    """

    def __init__(
        self, clip_norm: float, group_name: str = "default_group", need_clip: Filter | None = None
    ) -> None:
        super().__init__(clip_norm, need_clip)
        self.group_name = group_name

    def _group(self) -> Hashable:
        return self.group_name

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        return self._scaled_together(gradients)


class ErrorClipByValue:
    """As a variable's `error_clip`, keeps each element of its gradient between two limits.

    `minimize` applies it, so what lies before that variable sees the clipped gradient.

    Args:
        max: The upper limit.
        min: The lower limit, which is less than `max`. By default `-max`.
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max, self.min = float(max), float(-max if min is None else min)
        if not self.min < self.max:
            raise ValueError(f"min must be less than max, but they are {self.min} and {self.max}")


def error_clip_callback(block: Block, context: Any) -> None:
    """Among the `callbacks` of `append_backward`, it asks for each variable's `error_clip`."""
    raise TypeError("error_clip_callback is for the callbacks of append_backward, not for calling")


def check_clip(clip: Any, argument: str) -> None:
    if not isinstance(clip, GradientClipBase):
        raise TypeError(
            f"{argument} must be a GradientClipByValue, ByNorm or ByGlobalNorm, but is {clip!r}"
        )


def set_gradient_clip(
    clip: GradientClipBase,
    param_list: Sequence[Variable | str] | None = None,
    program: Program | None = None,
) -> None:
    """Clip some parameters' gradients, unless their optimizer has a `grad_clip`.

    It also reaches an earlier `minimize` that clips nothing, except under the `paddle` alias.

    Args:
        clip: A `GradientClipByValue`, `GradientClipByNorm` or `GradientClipByGlobalNorm`.
        param_list: Parameters, or their names. By default all that the program has so far.
        program: The program that has them. By default the default main program.
    """
    check_clip(clip, "clip")
    block = (program or default_main_program()).global_block()
    parameters = []
    for given in block.all_parameters() if param_list is None else param_list:
        parameter = block.var(name_of(given))
        if not isinstance(parameter, Parameter):
            raise TypeError(f"param_list must hold parameters, but '{parameter.name}' is not one")
        parameters.append(parameter)
    clipped: set[str] = set()
    if not quirks.active.trains_by_fluids_rules:
        for each in block.program.blocks:
            for readers in _unclipped_steps(each):
                chosen = {p: readers[p.name] for p in parameters if p.name in readers}
                _insert_clip(each, clip, chosen)
                clipped.update(parameter.name for parameter in chosen)
    for parameter in parameters:
        if parameter.name in clipped:
            # The updates have it already, so a run must not take it for a late setting.
            vars(parameter)["gradient_clip_attr"] = clip
        else:
            parameter.gradient_clip_attr = clip


def _unclipped_steps(block: Block) -> list[dict[str, Operator]]:
    """For each `minimize` so far, by parameter, the operator that takes its unclipped gradient."""
    steps: list[dict[str, Operator]] = [{}]
    derived: set[str] = set()
    for op in block.ops:
        if op.requests_gradients:
            steps.append({})
        elif op.role is Role.OPTIMIZE:
            if "Grad" in op.inputs and op.input("Grad")[0] not in derived:
                (name,) = op.input("Param" if op.is_update else "X")
                steps[-1][name] = op
            if op.type in ("clip", "clip_by_global_norm", "weight_decay"):
                derived.update(op.output("Out"))
    return steps


def _insert_clip(block: Block, clip: GradientClipBase, readers: dict[Parameter, Operator]) -> None:
    if not readers:
        return
    program, end = block.program, len(block.ops)
    pairs: Pairs = [(p, block.visible_var(op.input("Grad")[0])) for p, op in readers.items()]
    with program_guard(program), program.in_block(block), program.in_role(Role.OPTIMIZE):
        pairs = clip_gradients(pairs, clip)
    for reader, (_, gradient) in zip(readers.values(), pairs, strict=True):
        reader.inputs["Grad"] = [gradient.name]
    moved = set(readers.values())
    start = next(position for position, op in enumerate(block.ops) if op in moved)
    block.ops[start:] = block.ops[end:] + block.ops[start:end]
    program.mark_changed()


def clip_gradients(params_grads: Pairs, clip: GradientClipBase | None) -> Pairs:
    """The pairs after `clip`, or without one after what `set_gradient_clip` chose."""
    groups: dict[Hashable, tuple[GradientClipBase, list[int]]] = {}
    for position, (parameter, gradient) in enumerate(params_grads):
        own = clip or getattr(parameter, "gradient_clip_attr", None)
        if own is None or gradient is None or (own._need_clip and not own._need_clip(parameter)):
            continue
        first, positions = groups.setdefault(own._group(), (own, []))
        if getattr(first, "clip_norm", None) != getattr(own, "clip_norm", None):
            raise ValueError(f"the clips of the group '{own._group()}' differ in clip_norm")
        positions.append(position)
    clipped = list(params_grads)
    for own, positions in groups.values():
        gradients = own._clipped([params_grads[position][1] for position in positions])
        for position, gradient in zip(positions, gradients, strict=True):
            clipped[position] = clipped[position][0], gradient
    return clipped
