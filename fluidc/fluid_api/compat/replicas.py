"""One step of a program on several places, which take turns, each using every core.

A step has three phases. Each place computes up to its gradients; these are combined, and the
optimizer runs once; then each place runs whatever had to wait for the update.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.sharding import Feeds
from fluidc.fluid_api.execution.executor import plan_for
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.dependencies import reads_and_writes
from fluidc.fluid_api.programs.program import Operator, Program, Role
from fluidc.fluid_api.programs.variable import Parameter
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.control.gradients import add_gradients
from fluidc.graph_compiler.ops.operands import dense_form
from fluidc.graph_compiler.ops.values import Item, SelectedRows

Values = dict[str, Item]
# One place's copies of the persistable variables that it writes itself, such as running means.
OwnState = dict[str, LoDTensor]


class Phase(NamedTuple):
    """Some of a program's operators, and the values that they pass on."""

    program: Program
    exports: list[str]

    def run(self, feed: dict[str, Any], values: Values, own: OwnState, scope: Scope) -> Values:
        if not self.program.global_block().ops:
            return {}
        feed = {name: value for name, value in feed.items() if name not in values}
        plan = plan_for(self.program, tuple(feed), [n + "@box" for n in self.exports], False)
        for name in plan.stores:
            scope.tensor_to_write(name)
        inner = scope.new_scope()
        inner.tensors = {name: LoDTensor.wrapping(*box) for name, box in values.items()} | own
        inner.random_step = scope.random_step
        boxes, _ = plan.run(feed, inner, self.program.random_seed)
        scope.random_step = inner.random_step
        return dict(zip(self.exports, boxes, strict=True))


class Step:
    """A program cut into its phases, for one list of fetches."""

    def __init__(self, program: Program, loss_name: str | None, fetches: Sequence[str]) -> None:
        block = program.global_block()
        self.fetches = [block.var(name).name for name in fetches]
        self.summed: set[str] = set()
        self.scaled: set[str] = set()
        for op in (op for op in block.ops if op.requests_gradients):
            pairs = zip(op.input("Sources"), op.output("Gradients"), strict=True)
            self.summed.update(g for name, g in pairs if isinstance(block.var(name), Parameter))
            if loss_name in op.input("Targets"):
                self.scaled.update(op.output("Gradients"))
        self.scaled |= self.summed
        kept = {name for name, variable in block.vars.items() if variable.persistable}
        before, update, after = _phases_of(block.ops, self.summed)
        wanted = _reads(after).union(fetches)
        passed_on = _writes(before) & (wanted | _reads(update))
        # Persistable values pass through the scope, except gradients, which are combined first.
        self.phases = (
            _phase(program, before, passed_on - (kept - self.summed)),
            _phase(program, update, _writes(update) & wanted - kept),
            _phase(program, after, set(fetches)),
        )
        self.own_names = kept & _writes(before + after) - _writes(update) - self.summed
        self.stored_gradients = kept & self.summed
        for name in _writes(before) & _reads(update + after):
            if block.var(name).type == VarType.LOD_TENSOR_ARRAY:
                raise UnsupportedError(f"on several places, '{name}' cannot outlive the update")

    def run(
        self, feeds: Feeds, states: list[OwnState], scope: Scope, average: bool
    ) -> list[list[Item]]:
        """For each place, the value of each fetch."""
        before, update, after = self.phases
        places = list(zip(feeds, states, strict=True))
        values = [before.run(feed, {}, own, scope) for feed, own in places]
        shared = self._combine(values, 1 / len(feeds) if average else 1)
        for name in self.stored_gradients & shared.keys():
            scope.tensor_to_write(name).adopt(dense_form(shared.pop(name).array).copy(), ())
        shared |= update.run(feeds[0], values[0] | shared, {}, scope)
        results = []
        for (feed, own), known in zip(places, values, strict=True):
            known = after.run(feed, known | shared, own, scope)
            results.append([Item(dense_form(known[n].array), known[n].lod) for n in self.fetches])
        return results

    def _combine(self, values: list[Values], factor: float) -> Values:
        """Scale the places' gradients, and return the sums of the parameters'."""
        sums: Values = {}
        for known in values:
            for name in self.scaled & known.keys():
                known[name] = Item(_scaled(known[name].array, factor), known[name].lod)
                if name in self.summed:
                    total = sums[name].array if name in sums else None
                    sums[name] = Item(add_gradients(total, known.pop(name).array), ())
        return sums


class OwnStates:
    """The places' own state from step to step. The first place's is the scope itself."""

    def __init__(self) -> None:
        self._others: list[OwnState] = []
        self._left: dict[str, Any] = {}

    def for_step(self, names: set[str], places: int, scope: Scope) -> list[OwnState]:
        """A variable that something else has set since `remember` is copied to all places anew."""
        self._others = [*self._others, *({} for _ in range(places))][: places - 1]
        for name in names:
            tensor = scope.tensor_to_write(name)
            for own in self._others:
                if name not in own or self._left.get(name) is not tensor.array:
                    own[name] = copy.copy(tensor)
        return [{}, *self._others]

    def remember(self, names: set[str], scope: Scope) -> None:
        self._left = {name: scope.tensor_to_write(name).array for name in names}


def _scaled(gradient: Any, factor: float) -> Any:
    if isinstance(gradient, SelectedRows):
        return gradient._replace(values=gradient.values * factor)
    return gradient * factor


def _reads(ops: Sequence[Operator]) -> set[str]:
    return {name for op in ops for name in reads_and_writes(op)[0]}


def _writes(ops: Sequence[Operator]) -> set[str]:
    return {name for op in ops for name in reads_and_writes(op)[1]}


def _phases_of(ops: list[Operator], gradients: set[str]) -> list[list[Operator]]:
    """The operators that can run before the gradients are combined, the update, and the rest."""
    early, late = [], []
    late_reads: set[str] = set()
    late_writes = set(gradients)
    for op in (op for op in ops if not op.marks_feed_or_fetch):
        reads, writes = _reads([op]), _writes([op])
        if op.requests_gradients:
            reads, writes = set(op.input("Targets") + op.input("Seeds")), set()
        if op.role is Role.OPTIMIZE or reads & late_writes or writes & (late_reads | late_writes):
            late.append(op)
            late_reads |= reads
            late_writes |= writes
        else:
            early.append(op)
    end = max((i + 1 for i, op in enumerate(late) if op.role is Role.OPTIMIZE), default=0)
    for position, op in enumerate(late):
        shapes = [op.block.var(name).shape for name in _reads([op])]
        uses_batch = op.role is Role.FORWARD and any(shape[:1] == (-1,) for shape in shapes)
        if op.requests_gradients or (position < end and uses_batch):
            raise UnsupportedError(
                f"on several places a program can update its parameters only once, but {op.type} "
                "uses one update and comes before another; use one place"
            )
    return [early, late[:end], late[end:]]


def _phase(program: Program, ops: list[Operator], names: set[str]) -> Phase:
    twin, chosen = program.clone(), set(ops)
    block = twin.global_block()
    pairs = zip(program.global_block().ops, block.ops, strict=True)
    block.ops = [copied for op, copied in pairs if op in chosen]
    exports = sorted(names)
    written = _writes(ops)
    for name in exports:
        if name not in written:
            # Whatever its kind, it comes from an earlier phase, and does not start empty.
            block.var(name).type = VarType.LOD_TENSOR
        block.append_op("box", {"X": name}, {"Out": block.create_var(name + "@box")})
    return Phase(twin, exports)
