"""The table of ONNX's operators, each of which is a function that calls the builder.

    @converter("LeakyRelu")
    def leaky_relu(build: Build, x: Tensor, *, alpha: float = 0.01) -> Tensor:
        return build("leaky_relu", x, alpha=alpha)

The positional parameters are the node's inputs, of which those with a default may be left out. The
keyword-only ones are its attributes, in lower case. A model is checked against these signatures
when it is opened, and a `Literal` lists the values that are supported. What later opsets have made
an input is both, as `axes_` and `axes`.
"""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from fluidc.onnx.importing.model import Node

OLDEST_OPSET, NEWEST_OPSET = 7, 29
# The numbers of `model.DTYPES`.
Element = Literal[1, 2, 3, 5, 6, 7, 9, 10, 11]
Function = TypeVar("Function", bound=Callable[..., Any])
# What is not supported in a node, given also the opset. It is empty if all is.
Check = Callable[[Node, int], str]


class Converter(NamedTuple):
    function: Callable[..., Any]
    check: Check | None


CONVERTERS: dict[str, Converter] = {}


def converter(types: str, check: Check | None = None) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        for type in types.split():
            assert type not in CONVERTERS, f"{type} is declared twice"
            CONVERTERS[type] = Converter(function, check)
        return function

    return declare


@functools.cache
def _parameters(type: str) -> list[inspect.Parameter]:
    """All but `build`."""
    signature = inspect.signature(CONVERTERS[type].function, eval_str=True)
    return list(signature.parameters.values())[1:]


def obstacles(node: Node, opset: int) -> Iterator[str]:
    """What it needs that is not supported. Raises ValueError if it is malformed."""
    if node.type not in CONVERTERS:
        yield f"{node.type:.80}"
        return
    parameters = _parameters(node.type)
    attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    given = {name.lower(): value for name, value in node.attrs.items()}
    unfit = [
        f"{node.type} with {name:.40}={value!r:.40}"
        for name, value in given.items()
        if name not in attributes or not _fits(value, attributes[name].annotation)
    ]
    yield from unfit
    for name, parameter in attributes.items():
        if parameter.default is parameter.empty and name not in given:
            raise ValueError(f"{node} lacks the attribute {name}")
    check = CONVERTERS[node.type].check
    if check and not unfit and (reason := check(node, opset)):
        yield f"{node.type} {reason}"
    elif not unfit:
        _check_inputs(node, parameters)


def _check_inputs(node: Node, parameters: list[inspect.Parameter]) -> None:
    named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        if not all(node.inputs[len(named) :]):
            raise ValueError(f"{node} has an input without a name")
    elif len(node.inputs) > len(named):
        raise ValueError(f"{node} takes {len(named)} inputs, but has {len(node.inputs)}")
    for position, parameter in enumerate(named):
        if parameter.default is parameter.empty and not any(node.inputs[position : position + 1]):
            raise ValueError(f"{node} lacks the input {parameter.name.rstrip('_')}")


def _fits(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return isinstance(value, int | str) and value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is Sequence:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    return isinstance(value, origin or annotation)
