"""A plan: one program, compiled for a set of feeds and fetches, and for any shapes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fluidc._kernels.runtime import run_isolated
from fluidc._kernels.weights import by_owner, detached
from fluidc.errors import EnforceNotMet, EOFException
from fluidc.graph.program import Program
from fluidc.ir.graph import Value
from fluidc.ops.entropy import mix
from fluidc.ops.optim.collectives import agreed_random_step
from fluidc.ops.values import Lod, SelectedRows, TensorArray, describe
from fluidc.passes import OPTIONAL_PASSES, optimize
from fluidc.passes.lower import lower
from fluidc.runtime.attached import RANK
from fluidc.runtime.codegen import compile_graph, failures
from fluidc.runtime.feeds import Feed
from fluidc.runtime.flags import Options
from fluidc.runtime.scope import Scope


class Plan:
    """Holds no value of any run, so any number of threads can run it at once."""

    def __init__(
        self,
        program: Program,
        feeds: Sequence[str],
        fetches: Sequence[str],
        options: Options,
    ) -> None:
        lowered = lower(program, feeds, fetches)
        self.graph, self.stores, self.fetches = lowered.graph, lowered.stores, fetches
        # Unfused, the operator that is blamed for a NaN is one that the user wrote.
        disabled = OPTIONAL_PASSES if options.check_nan_inf else options.disabled_passes
        self.changes = optimize(self.graph, disabled)
        block, used = program.global_block(), self.graph.use_counts()
        given = set(feeds)
        fed = [value for value in self.graph.params if value.name in given]
        stored = [v for v in self.graph.params if v.name not in given and v in used]
        self.graph.params = fed + stored
        self.feeds = [Feed(block.var(value.name)) for value in fed]
        self.scope_names = [value.name for value in stored]
        self.persistable = {name for name in self.scope_names if block.var(name).persistable}
        nodes = [node for graph in self.graph.walk() for node in graph.nodes]
        self.is_random = any(
            node.op.is_random and not node.bodies and not node.attrs.get("is_test")
            for node in nodes
        )
        self.rank = RANK.get(program)
        self.joins_ranks = any(node.type == "agree_on_state" for node in nodes)
        self.is_startup = not feeds and self._starts_a_model(program)
        if not any(node.type == "private_copy" for node in nodes):
            self._drop_stores_in_place()
        self.function = compile_graph(self.graph, options)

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
        stored = {name: value for name, value in pairs if not value.in_scope or value.name != name}
        self.stores, self.graph.results[count:] = list(stored), stored.values()

    def run(self, feed: Mapping[str, Any], scope: Scope, seed: int) -> tuple[list[Any], list[Lod]]:
        """The fetches, which are the caller's own, and their LoDs."""
        values, lods = [], []
        for entry in self.feeds:
            value, lod = entry.convert(feed[entry.name])
            values.append(value)
            lods.append(lod)
        taken, own = by_owner(values), scope.tensors
        for name in self.scope_names:
            tensor = own.get(name) or scope.find_tensor(name)
            if tensor is None or tensor.array is None:
                raise self._missing(name, feed)
            values.append(tensor.array)
            lods.append(tensor.offsets)
        if self.is_startup:
            scope.random_step = 0
        entropy = self._entropy(scope, seed) if self.is_random else 0
        return run_isolated(self._compute, values, lods, entropy, taken, scope)

    def _compute(
        self, values: list[Any], lods: list[Lod], entropy: int, taken: dict[int, Any], scope: Scope
    ) -> tuple[list[Any], list[Lod]]:
        try:
            results, lods = self.function(values, lods, entropy)
        except (MemoryError, EOFException) as error:
            raise error.with_traceback(None) from None
        except Exception as error:
            self._raise_explained(error)
        count = len(self.fetches)
        fetched = [_owned(value, taken) for value in results[:count]]
        if self.stores:
            # Copy everything first: if memory runs out, the scope is still as it was.
            updates = []
            for name, value, lod in zip(self.stores, results[count:], lods[count:], strict=True):
                tensor = scope.tensor_to_write(name)
                updates.append(
                    (tensor, value if value is tensor.array else _owned(value, taken), lod)
                )
            for tensor, value, lod in updates:
                tensor.adopt(value, lod)
        return fetched, lods[:count]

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

    def _raise_explained(self, error: Exception) -> NoReturn:
        stack = failures(error.__traceback__)
        if not stack:
            raise error
        node, values = stack[-1]
        lines = [f"{node.label}: {error}"]
        unset = [v.name for v, given in values.items() if given is None and v.name != "None"]
        if unset and isinstance(error, AttributeError | TypeError):
            lines = [f"{node.label}: '{unset[0]}' has no value: no operator has written it yet"]
        for slot, inputs in node.inputs.items():
            for value in (v for v in inputs[:4] if v in values and slot != "Captured"):
                feeds = ", ".join(f"'{name}'" for name in self._feeds_behind(value)[:3])
                source = f", from feed {feeds}" if feeds else ""
                lines.append(f"  {slot} = '{value.name}', {describe(values[value])}{source}")
        lines += [f"  {note}" for note in getattr(error, "__notes__", ())]
        if node.origin:
            lines.append(f"  built at {node.origin}")
        # An operator's own ValueError says it all; any other is worth its traceback.
        is_expected = type(error) is ValueError and not node.op.effects
        raise EnforceNotMet("\n".join(lines)) from (None if is_expected else error)

    def _feeds_behind(self, value: Value) -> list[str]:
        sources: dict[Value, list[Value]] = {}
        for graph in self.graph.walk():
            for node in graph.nodes:
                sources.update(dict.fromkeys(node.writes, node.reads))
                steps = node.body.params if node.body else ()
                sources.update(
                    (p, [v]) for p, v in zip(steps, node.inputs.get("Inputs", ()), strict=False)
                )
        seen, pending = {value}, [value]
        while pending:
            fresh = set(sources.get(pending.pop(), ())) - seen
            seen |= fresh
            pending += fresh
        return [v.name for v in self.graph.params[: len(self.feeds)] if v in seen]


def _owned(value: Any, taken: dict[int, Any]) -> Any:
    """`value`, or a copy if it shares memory with the scope or with anything in `taken`."""
    if type(value) is np.ndarray or isinstance(value, np.ndarray | np.generic):
        return detached(value, taken)
    if isinstance(value, SelectedRows):
        return value.to_dense()
    if isinstance(value, TensorArray):
        return TensorArray([item._replace(array=item.array.copy()) for item in value.items()])
    return value
