"""Handing a value from one plan to another as it is: a fetch would make a sparse one dense."""

import copy
from typing import Any

from fluidc.graph_compiler.ops.registry import operator
from fluidc.graph_compiler.ops.values import Item, Lod


@operator("box", internal=True)
def box(x: Any, x_lod: Lod) -> Item:
    return Item(copy.deepcopy(x), x_lod)
