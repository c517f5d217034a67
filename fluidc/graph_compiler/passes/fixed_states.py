"""Taking out of a loop's states those that its step hands on as they came, such as a context."""

from fluidc.graph_compiler.ir.gradient_requests import gradient_requests, stopped_names
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.control.whiles import while_loop


def hoist_fixed_states(root: Graph) -> None:
    """Such a state is then not copied in each step. Its gradient becomes a sum over the steps,
    which stays accurate however many there are."""
    stopped = stopped_names(root)
    for graph in root.walk():
        finals = {}
        for node in graph.nodes_of(scan):
            if not gradient_requests(node.bodies[0]) and not node.attrs["hold_outputs"]:
                finals[node] = _make_static(node, node.bodies[0], stopped)
        for node in graph.nodes_of(while_loop):
            if not gradient_requests(node.bodies[0]):
                finals[node] = _make_captured(node, node.bodies[0], stopped)
        graph.insert(before={}, after=finals)


def _make_static(scan: Node, body: Graph, stopped: set[str]) -> list[Node]:
    """Returns the nodes that now make the final states."""
    states, copies = scan.inputs.get("InitialStates", []), []
    first_param, first_result = len(scan.inputs["Inputs"]), len(scan.outputs["Outputs"])
    for index in reversed(range(len(states))):
        param, presorted = body.params[first_param + index], scan.attrs["presorted"]
        is_fixed = body.results[first_result + index] is param
        if not is_fixed or param.name in stopped or index in presorted:
            continue
        del body.params[first_param + index], body.results[first_result + index]
        initial, final = states.pop(index), scan.outputs["FinalStates"].pop(index)
        scan.attrs["presorted"] = [i - 1 if i > index else i for i in presorted]
        scan.inputs.setdefault("StaticInputs", []).insert(0, initial)
        body.params.insert(first_param + len(states), param)
        copies.append(scan.derived("without_lod", {"X": [initial]}, {"Out": [final]}))
    return copies


def _make_captured(loop: Node, body: Graph, stopped: set[str]) -> list[Node]:
    """Returns the nodes that now make the last values."""
    carried, copies = loop.inputs["Carried"], []
    for index in reversed(range(len(carried))):
        param, initial = body.params[index], carried[index]
        is_fixed = body.results[index] is param
        if not is_fixed or param.name in stopped or initial is NOTHING or initial.is_weight:
            continue
        del body.params[index], body.results[index], carried[index]
        body.replace_values({param: initial})
        last = loop.outputs["Out"].pop(index)
        copies.append(loop.derived("assign", {"X": [initial]}, {"Out": [last]}))
    loop.update_captures()
    return copies
