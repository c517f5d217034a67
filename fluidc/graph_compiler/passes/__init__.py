"""Named rewrites of a private copy of the program, in the order in which they run."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.graph import Graph
from fluidc.graph_compiler.ir.types import infer_types
from fluidc.graph_compiler.ir.verify import InvalidGraphError, verify
from fluidc.graph_compiler.options import DEFAULTS, Options
from fluidc.graph_compiler.passes.branches import merge_branches
from fluidc.graph_compiler.passes.codes import read_codes, split_coded_grus
from fluidc.graph_compiler.passes.composites import expand_composites
from fluidc.graph_compiler.passes.conv_fusion import fuse_conv
from fluidc.graph_compiler.passes.differentiate import differentiate
from fluidc.graph_compiler.passes.dynamic_rnns import restore_dynamic_rnns
from fluidc.graph_compiler.passes.fixed_states import hoist_fixed_states
from fluidc.graph_compiler.passes.folding import fold_constants, merge_duplicates
from fluidc.graph_compiler.passes.fusion import drop_identities, fuse_fc
from fluidc.graph_compiler.passes.group_updates import group_updates
from fluidc.graph_compiler.passes.loop_groups import pair_loops
from fluidc.graph_compiler.passes.loops import (
    compile_loops,
    find_unread_padding,
    hoist_invariants,
    hoist_lookups,
    sink_projections,
    skip_padding,
)
from fluidc.graph_compiler.passes.maps import fuse_maps
from fluidc.graph_compiler.passes.padded_rnns import restore_padded_rnns
from fluidc.graph_compiler.passes.precision import ask_for_precision
from fluidc.graph_compiler.passes.recomputation import recompute
from fluidc.graph_compiler.passes.sparse_gradients import adapt_sparse_gradients, sparsify_tables
from fluidc.graph_compiler.passes.vocabulary import fuse_vocabulary
from fluidc.graph_compiler.passes.while_arrays import unpack_arrays


class Pass(NamedTuple):
    rewrite: Callable[[Graph], None]
    optional: bool = True

    @property
    def name(self) -> str:
        return self.rewrite.__name__


def find_types(graph: Graph) -> None:
    if graph.dimensions is None:
        infer_types(graph)


# These undo how Fluid's programs spell branches and loops.
_NORMAL_FORM = (
    Pass(merge_branches, optional=False),
    Pass(drop_dead_code, optional=False),
    Pass(unpack_arrays),
    Pass(restore_dynamic_rnns),
    Pass(restore_padded_rnns, optional=False),
)
PASSES = (
    Pass(adapt_sparse_gradients, optional=False),
    *_NORMAL_FORM,
    Pass(drop_dead_code, optional=False),
    Pass(find_types, optional=False),
    Pass(expand_composites, optional=False),
    Pass(split_coded_grus, optional=False),
    Pass(fold_constants),
    Pass(drop_dead_code, optional=False),
    Pass(drop_identities),
    Pass(merge_duplicates),
    Pass(hoist_fixed_states),
    Pass(hoist_invariants),
    Pass(hoist_lookups),
    Pass(drop_dead_code, optional=False),
    Pass(fuse_fc),
    Pass(fuse_conv),
    Pass(sink_projections),
    Pass(fuse_vocabulary),
    Pass(find_unread_padding, optional=False),
    Pass(skip_padding),
    Pass(compile_loops),
    Pass(read_codes, optional=False),
    Pass(fuse_maps),
    Pass(differentiate, optional=False),
    Pass(drop_dead_code, optional=False),
    Pass(recompute),
    Pass(sparsify_tables),
    Pass(group_updates),
    Pass(pair_loops),
)
# The last is the tracing of a graph into native tasks: see `Options`.
OPTIONAL_PASSES = (*dict.fromkeys(p.name for p in PASSES if p.optional), "fuse_steps")
# The tests turn this on.
verifies_each_pass = False


def normalize(graph: Graph) -> None:
    """The first passes alone, for those who read a graph instead of running it."""
    for step in _NORMAL_FORM:
        step.rewrite(graph)
        graph.update_captures()


def _operator_counts(graph: Graph) -> Counter[str]:
    counts = Counter(node.type for node in graph.nodes)
    inner = (node for body in graph.walk() if body is not graph for node in body.nodes)
    return counts + Counter(node.type + " in a body" for node in inner)


def _verify_after(step: Pass, graph: Graph) -> None:
    try:
        verify(graph)
    except InvalidGraphError as error:
        error.add_note(f"after {step.name}:\n{graph}")
        raise


def optimize(graph: Graph, options: Options = DEFAULTS) -> list[tuple[str, Counter[str]]]:
    """Rewrite `graph`. Returns the operators that each optional pass added and removed."""
    # Unfused, the operator that is blamed for a NaN is one that the user wrote.
    disabled = OPTIONAL_PASSES if options.check_nan_inf else options.disabled_passes
    ask_for_precision(graph, options)
    changes, after = [], _operator_counts(graph)
    for step in PASSES:
        if step.name in disabled:
            continue
        step.rewrite(graph)
        graph.update_captures()
        if verifies_each_pass:
            _verify_after(step, graph)
        before, after = after, _operator_counts(graph)
        change = Counter({k: after[k] - before[k] for k in before | after if after[k] != before[k]})
        if step.optional and change:
            changes.append((step.name, change))
    return changes
