"""What runs where in a compiled graph, for `report`."""

from __future__ import annotations

import bisect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from torch import fx

from fluidc.torch.backend.calls import Call, Store
from fluidc.torch.backend.rolling import Verdict
from fluidc.torch.graphs.moves import Draw, Result
from fluidc.torch.graphs.nodes import Node
from fluidc.torch.graphs.programs import Program
from fluidc.torch.graphs.recurrence import Loop, Recurrent

_PYTORCH = os.path.dirname(os.path.dirname(fx.__file__))
_FLUIDC = os.path.dirname(os.path.dirname(__file__))


def described(
    origins: Sequence[tuple[int, fx.Node]], verdicts: Sequence[Verdict], program: Program | None
) -> Callable[[], list[str]]:
    """A part may yet turn out not to compile, so the lines are made when they are asked for."""
    loops = []
    for first, steps, refusal in verdicts:
        _, call = origins[bisect.bisect_right(origins, first.number, key=lambda pair: pair[0]) - 1]
        where = f"on PyTorch, because {refusal}" if refusal else "on fluidc"
        loops.append(f"a loop of {steps} steps{_line_of(call)}: {where}")
    if program is None:
        return lambda: [*loops, "as it is, with any recurrent layer on fluidc: no loop would gain"]
    return lambda: [*loops, *_lines(program)]


def _line_of(call: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', call.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((_PYTORCH, _FLUIDC))]
    return f" at {os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""


def _counted(labels: Iterable[str]) -> str:
    counts = Counter(labels).items()
    return ", ".join(label if count == 1 else f"{label} x{count}" for label, count in counts)


def _work(nodes: Iterable[Node]) -> str:
    others = Call, Draw, Result, Store
    return _counted(x.primitive.label for x in nodes if not (x.primitive.is_view or x.is_a(others)))


def _lines(program: Program) -> list[str]:
    lines = []
    for part in program.parts:
        refusal = part.function.refusal
        where = f"on PyTorch, but for its loops, because {refusal}" if refusal else "on fluidc"
        lines.append(f"{where}: {_work(part.members)}")
    alone = [node for node in program.on_pytorch if node.is_a((Loop, Recurrent))]
    if alone:
        lines.append(f"on fluidc, each as a call of its own: {_work(alone)}")
    for node in program.nodes:
        if node.is_a(Loop) and node.primitive.function.refusal:
            lines.append(f"a loop runs in Python, because {node.primitive.function.refusal}")
    if work := _work(node for node in program.on_pytorch if not node.is_a((Loop, Recurrent))):
        lines.append(f"on PyTorch, being apart from fluidc's loops: {work}")
    reasons = [node.primitive.reason for node in program.on_pytorch if node.is_a(Call)]
    # What it wraps is a graph of its own.
    reasons = [reason for reason in reasons if not reason.startswith("checkpointed ")]
    if counted := _counted(filter(None, reasons)):
        lines.append(f"on PyTorch, because {counted}")
    return lines
