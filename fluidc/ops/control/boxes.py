"""Handing a value from one plan to another as it is: a fetch would make a sparse one dense."""

import copy
from typing import Any, NamedTuple

from fluidc.ops.registry import operator
from fluidc.ops.values import Lod


class Box(NamedTuple):
    value: Any
    lod: Lod


@operator("box", internal=True)
def box(x: Any, x_lod: Lod) -> Box:
    return Box(copy.deepcopy(x), x_lod)
