"""The compiler for each type of node that has a body."""

from fluidc.graph_compiler.ir.graph import Node
from fluidc.graph_compiler.regions.maps import MapCompiler
from fluidc.graph_compiler.regions.scans import ScanCompiler
from fluidc.graph_compiler.regions.whiles import WhileCompiler

_COMPILERS = {"map": MapCompiler, "scan": ScanCompiler, "loop": WhileCompiler}


def compiler_for(node: Node) -> object:
    return _COMPILERS[node.type](node) if node.is_compiled else None
