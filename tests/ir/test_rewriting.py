"""The rewrite driver's refusals, and the verifier."""

import pytest

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.patterns import Op, Var
from fluidc.graph_compiler.ir.rewriting import Nodes, Rule, rewrite
from fluidc.graph_compiler.ir.verify import InvalidGraphError, verify
from fluidc.graph_compiler.ops import OPERATORS


def node(type, x, out):
    return Node(OPERATORS[type], {"X": [x]}, {"Out": [out]})


def update(parameter):
    inputs = {"Param": [parameter], "Grad": [parameter], "LearningRate": [parameter]}
    return Node(OPERATORS["sgd"], inputs, {"ParamOut": [Value("w", is_weight=True)]})


def rewritten(graph, replace):
    nodes = Nodes(graph)
    pattern = Op("tanh", Op("exp", Var("x")).named("inner")).named("outer")
    rewrite(nodes, [Rule(pattern, replace)])
    nodes.finish()
    return [each.type for each in graph.nodes]


@pytest.mark.parametrize("is_updated_between", [False, True])
def test_a_read_is_not_moved_across_a_write(is_updated_between):
    w, a, b = Value("w", is_weight=True), Value("a"), Value("b")
    graph = Graph([w], [node("exp", w, a), node("tanh", a, b)], [b])
    graph.nodes.insert(1 if is_updated_between else 2, update(w))
    types = rewritten(graph, lambda match: [node("sin", match["x"], match["outer"])])
    assert types == (["exp", "sgd", "tanh"] if is_updated_between else ["exp", "sin", "sgd"])
    verify(graph)


def test_a_cycle_is_refused():
    x, a, b, c = map(Value, "xabc")
    graph = Graph([x], [node("exp", x, a), node("tanh", a, b), node("relu", a, c)], [b, c])

    def through_a_reader(match):
        return [Node(OPERATORS["split"], {"X": [c]}, {"Out": [match["inner"], match["outer"]]})]

    assert rewritten(graph, through_a_reader) == ["exp", "tanh", "relu"]
    assert rewritten(graph, lambda match: [node("sin", b, b)]) == ["exp", "tanh", "relu"]


W, A, B = Value("w", is_weight=True), Value("a"), Value("b")


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ([node("tanh", A, B), node("exp", W, A)], "reads 'a' before it is written"),
        ([node("exp", W, B), node("tanh", W, B)], "writes 'b' a second time"),
        ([update(W), node("exp", W, B)], "reads 'w' after it has changed in place"),
        ([Node(OPERATORS["exp"], {"Y": [W]}, {"Out": [B]})], "has no slot Y"),
        ([node("exp", W, A)], "'b' is never written"),
    ],
)
def test_verify_names_the_fault(nodes, problem):
    with pytest.raises(InvalidGraphError, match=problem):
        verify(Graph([W], nodes, [B]))
