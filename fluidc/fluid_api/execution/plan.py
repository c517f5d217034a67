"""A plan: a graph that is compiled for any shapes, and runs on a feed and a scope."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fluidc._kernels.feeds import Inputs
from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.execution.attached import RANK
from fluidc.fluid_api.execution.feeds import Feed, feed_for
from fluidc.fluid_api.execution.lowering import Lowered, lower
from fluidc.fluid_api.execution.misfits import Misfits
from fluidc.fluid_api.execution.precision import options_for
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.compiling import Function, detached
from fluidc.graph_compiler.ops.control.control_flow import private_copy
from fluidc.graph_compiler.ops.optim.collectives import agree_on_state, agreed_random_step
from fluidc.graph_compiler.ops.values import Lod
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.passes import optimize
from fluidc.runtime.keys import mix


def plan_of(
    program: Program, feeds: Sequence[str], fetches: Sequence[str], options: Options
) -> Plan:
    lowered, block, given = lower(program, feeds, fetches), program.global_block(), set(feeds)
    fed = [feed_for(block.var(value.name)) for value in lowered.graph.params if value.name in given]
    return Plan(lowered, fed, options, program)


class Plan:
    """Holds no value of any run, so any number of threads can run it at once."""

    def __init__(
        self, lowered: Lowered, feeds: Sequence[Feed], options: Options, program: Program | None
    ) -> None:
        """`feeds` are some of the graph's params, and the scope has the others."""
        self.options = options = options if program is None else options_for(program, options)
        self.graph, self.stores, self.fetches = lowered.graph, lowered.stores, lowered.fetches
        self.changes = optimize(self.graph, options)
        used, params = self.graph.use_counts(), {value.name: value for value in self.graph.params}
        fed = [params.pop(feed.name) for feed in feeds]
        stored = [value for value in params.values() if value in used]
        self.graph.params, self.feeds = fed + stored, feeds
        block = (Program() if program is None else program).global_block()
        self._misfits = Misfits(block, feeds, [*self.fetches, *self.stores])
        self.scope_names = [value.name for value in stored]
        entries = [(f.name, f.pattern, self._misfits.converter(f)) for f in feeds]
        self._inputs = Inputs(entries, self.scope_names)
        self.persistable = {value.name for value in stored if value.is_weight}
        nodes = [node for graph in self.graph.walk() for node in graph.nodes]
        self.is_random = any(node.draws for node in self.graph.nodes)
        self.rank = 0 if program is None else RANK.get(program)
        self.joins_ranks = any(node.op is agree_on_state for node in nodes)
        self.is_startup = program is not None and not feeds and self._starts_a_model(program)
        if not any(node.op is private_copy for node in nodes):
            self._drop_stores_in_place()
        self.function = Function(self.graph, options)
        is_plain = not (self.stores or self.is_random or self.is_startup)
        self._traced = self.function.compiled.traced if is_plain else None

    def _starts_a_model(self, program: Program) -> bool:
        if program.is_startup is not None:
            return program.is_startup
        # Judge by what it does: it reads nothing, and sets parameters or stores random values.
        sets_parameters = not {p.name for p in program.all_parameters()}.isdisjoint(self.stores)
        return not self.graph.params and bool(self.stores) and (sets_parameters or self.is_random)

    def _drop_stores_in_place(self) -> None:
        """What was updated in the scope's own array needs no storing."""
        count = len(self.fetches)
        pairs = zip(self.stores, self.graph.results[count:], strict=True)
        stored = {name: value for name, value in pairs if not value.is_weight or value.name != name}
        self.stores, self.graph.results[count:] = list(stored), stored.values()

    def run(self, feed: Mapping[str, Any], scope: Scope, seed: int) -> tuple[list[Any], list[Lod]]:
        """The fetches, which are the caller's own, and their LoDs."""
        if self._traced is not None and type(feed) is dict:
            try:
                outcome = self._inputs.run_as_before(self._traced, feed, scope.tensors, detached)
            except MemoryError as error:
                self.function.raise_explained(error)
            if outcome is not None:
                return outcome
        given = self._inputs.collect(feed, scope.tensors)
        if given is None:
            given = self._inputs.collect(feed, self._stored(scope, feed))
        assert given is not None
        if self._misfits.has_seen_one:
            self._misfits.check(given[0])
        if self.is_startup:
            scope.random_step = 0
        entropy = self._entropy(scope, seed) if self.is_random else 0
        values, lods = given
        results, lods = self.function.run(values, lods, entropy)
        if not self.stores:
            return detached(results, values), lods
        return self._store(results, lods, values[: len(self.feeds)], scope)

    def _stored(self, scope: Scope, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors that it reads, from the scope or its parents."""
        tensors = {name: scope.find_tensor(name) for name in self.scope_names}
        for name, tensor in tensors.items():
            if tensor is None or tensor.array is None:
                raise self._missing(name, feed)
        return tensors

    def _store(
        self, results: list[Any], lods: list[Lod], fed: list[Any], scope: Scope
    ) -> tuple[list[Any], list[Lod]]:
        # Copy everything first: if memory runs out, the scope is still as it was.
        count, tensors = len(self.fetches), list(map(scope.tensor_to_write, self.stores))
        new = [i for i, tensor in enumerate(tensors, count) if results[i] is not tensor.array]
        owned = detached(results[:count] + [results[i] for i in new], fed)
        for position, value in zip(new, owned[count:], strict=True):
            results[position] = value
        for tensor, value, lod in zip(tensors, results[count:], lods[count:], strict=True):
            tensor.adopt(value, lod)
        return owned[:count], lods[:count]

    def _entropy(self, scope: Scope, seed: int) -> int:
        if self.joins_ranks:
            scope.random_step = agreed_random_step(scope.random_step, bool(seed))
        if not seed:
            return int.from_bytes(os.urandom(8))
        if self.is_startup:
            return mix(seed, -1)
        scope.random_step += 1
        return mix(seed, scope.random_step + (self.rank << 48))

    def _missing(self, name: str, feed: Mapping[str, Any]) -> EnforceNotMet:
        if name in self.persistable:
            message = f"'{name}' has no value: run the startup program, or load it, first"
        else:
            message = f"'{name}' is needed but was not fed; the feed has {sorted(feed)}"
        reader = next((n for n in self.graph.nodes if any(v.name == name for v in n.reads)), None)
        if reader is not None and reader.origin:
            message += f"\n  read by {reader.label}, built at {reader.origin}"
        return EnforceNotMet(message)
