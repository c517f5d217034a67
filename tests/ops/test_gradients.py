"""Finite differences for every differentiable operator in the registry."""

import gradient_samples
import pytest
from support import Given, check_gradients, fresh_state

import fluidc as fluid
from fluidc.fluid_api.execution.executor import PLANS
from fluidc.graph_compiler.ops import OPERATORS

SAMPLES = gradient_samples.all_samples()


@pytest.mark.parametrize("name", SAMPLES)
def test_gradient_matches_finite_differences(name):
    given = Given()
    check_gradients(given, SAMPLES[name](given))


def test_every_differentiable_operator_has_a_sample():
    covered = set()
    for build in SAMPLES.values():
        with fresh_state():
            given = Given()
            outputs = build(given)
            given.run(*(outputs if isinstance(outputs, list | tuple) else [outputs]))
            program = fluid.default_main_program()
            covered.update(op.type for block in program.blocks for op in block.ops)
            graphs = [
                graph for plan in PLANS.entries(program).values() for graph in plan.graph.walk()
            ]
            covered.update(node.type for graph in graphs for node in graph.nodes)
    differentiable = {name for name, op in OPERATORS.items() if op.backward or op.composite}
    assert differentiable - covered == set()
