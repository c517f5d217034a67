"""Gives an optimizer's constructor the arguments that all share, in Fluid's order.

    @with_shared_arguments(after={"use_nesterov": "parameter_list"})
    def __init__(self, momentum, use_nesterov=False, **shared)

is called as

    (learning_rate, momentum, parameter_list, use_nesterov, regularization, grad_clip, name)
"""

import functools
import inspect
from collections.abc import Callable, Mapping

from fluidc.fluid_api.optimizers.minimizer import Optimizer

Constructor = Callable[..., None]


def with_shared_arguments(
    default_rate: float | None = None, after: Mapping[str, str] | None = None
) -> Callable[[Constructor], Constructor]:
    """Own arguments follow the learning rate, or else the shared one that `after` names."""

    def decorate(constructor: Constructor) -> Constructor:
        signature = _signature(constructor, default_rate, after or {})

        @functools.wraps(constructor)
        def call_by_name(*positional: object, **named: object) -> None:
            try:
                arguments = signature.bind(*positional, **named)
            except TypeError as error:
                raise TypeError(f"{constructor.__qualname__}(): {error}") from None
            arguments.apply_defaults()
            constructor(**arguments.arguments)

        call_by_name.__signature__ = signature  # type: ignore[attr-defined]
        return call_by_name

    return decorate


def _signature(
    constructor: Constructor, default_rate: float | None, after: Mapping[str, str]
) -> inspect.Signature:
    instance, *own, _ = inspect.signature(constructor).parameters.values()
    _, rate, *others = inspect.signature(Optimizer.__init__).parameters.values()
    if default_rate is not None:
        rate = rate.replace(default=default_rate)
    parameters = [instance]
    for shared in (rate, *others):
        parameters.append(shared)
        parameters += [p for p in own if after.get(p.name, rate.name) == shared.name]
    return inspect.Signature(parameters, return_annotation=None)
