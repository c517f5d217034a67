"""CompiledProgram and ParallelExecutor. Every program is compiled anyway; these add places."""

from collections.abc import Sequence
from typing import Any, Self

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.replicas import OwnStates, Step
from fluidc.fluid_api.compat.sharding import feeds_per_place, joined
from fluidc.fluid_api.compat.strategies import (
    BuildStrategy,
    ExecutionStrategy,
    GradientScaleStrategy,
)
from fluidc.fluid_api.compat.unsupported import GPU, SERVERS
from fluidc.fluid_api.execution.executor import (
    Executor,
    WrappedProgram,
    as_numpy,
    as_tensor,
    part_to_run,
    split_fetches,
)
from fluidc.fluid_api.execution.places import CPUPlace, check_place, cpu_places
from fluidc.fluid_api.execution.scope import Scope, global_scope
from fluidc.fluid_api.programs.attachments import ProgramCache
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Program, name_of

__all__ = ["BuildStrategy", "CompiledProgram", "ExecutionStrategy", "ParallelExecutor"]

_STEPS: ProgramCache[Step] = ProgramCache(capacity=64)


class CompiledProgram(WrappedProgram):
    """A program that `Executor.run` accepts, and that `with_data_parallel` spreads over places."""

    def __init__(
        self, program_or_graph: Program, build_strategy: BuildStrategy | None = None
    ) -> None:
        if not isinstance(program_or_graph, Program):
            raise TypeError(f"expected a Program, but got a {type(program_or_graph).__name__}")
        self._program = program_or_graph
        self._strategy = build_strategy or BuildStrategy()
        self._places = [CPUPlace()]
        self._loss_name: str | None = None
        self._states = OwnStates()

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: "CompiledProgram | None" = None,
        places: CPUPlace | Sequence[CPUPlace] | None = None,
    ) -> Self:
        """Split each batch among `places`, by default `CPU_NUM` of them.

        Gradients are averaged over the places for one update, and each fetch is the places' values
        end to end. Parameters are in the scope, so `share_vars_from` has nothing left to do.
        """
        self._strategy = build_strategy or self._strategy
        self._loss_name = None if loss_name is None else name_of(loss_name)
        if self._loss_name is not None:
            self._program.global_block().var(self._loss_name)
        if exec_strategy is not None and exec_strategy.num_iteration_per_run != 1:
            raise UnsupportedError("num_iteration_per_run must be 1")
        if self._strategy.num_trainers != 1 or self._strategy.async_mode:
            raise UnsupportedError(f"several trainers are unsupported: {SERVERS}")
        if self._strategy.gradient_scale_strategy == GradientScaleStrategy.Customized:
            raise UnsupportedError("GradientScaleStrategy.Customized is unsupported")
        listed = list(places) if isinstance(places, Sequence) else [places] if places else []
        for place in listed:
            check_place(place)
        self._places = listed or cpu_places()
        if self._strategy.sync_batch_norm and len(self._places) > 1:
            raise UnsupportedError("sync_batch_norm is unsupported on several places")
        return self

    def unwrapped(self) -> Program:
        return self._program

    def run_with(
        self,
        executor: Executor,
        feed: Any,
        fetch_list: Any,
        scope: Scope,
        return_numpy: bool,
        return_merged: bool,
        use_prune: bool,
    ) -> list[Any]:
        feeds = feeds_per_place(self._program, feed, len(self._places))
        if len(feeds) == 1:
            options: dict[str, Any] = {"return_numpy": return_numpy, "use_prune": use_prune}
            results = executor.run(self._program, feeds[0], fetch_list, scope=scope, **options)
            return results if return_merged else [[result] for result in results]
        step = self._step(tuple(feeds[0]), fetch_list, use_prune)
        states = self._states.for_step(step.own_names, len(feeds), scope)
        average = self._strategy.gradient_scale_strategy != GradientScaleStrategy.One
        by_place = step.run(feeds, states, scope, average)
        self._states.remember(step.own_names, scope)
        convert = as_numpy if return_numpy else as_tensor
        return [
            convert(*joined(boxes, name), name)
            if return_merged
            else [convert(value, lod, name) for value, lod in boxes]
            for name, *boxes in zip(step.fetches, *by_place, strict=True)
        ]

    def _step(self, feeds: Sequence[str], fetch_list: Any, prune: bool) -> Step:
        fetches, updates = split_fetches(fetch_list)
        key = self._loss_name, self._program.random_seed, feeds, fetches, updates, prune

        def build() -> Step:
            program = part_to_run(self._program, feeds, fetch_list, prune)
            return Step(program, self._loss_name, fetches)

        return _STEPS.get(self._program, key) or _STEPS.add(self._program, key, build)


class ParallelExecutor:
    """The older spelling of `CompiledProgram(main_program).with_data_parallel(...)`."""

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: "ParallelExecutor | None" = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        if use_cuda:
            raise UnsupportedError(f"use_cuda=True is unsupported: {GPU}")
        if (num_trainers, trainer_id) != (1, 0):
            raise UnsupportedError(f"several trainers are unsupported: {SERVERS}")
        self._scope: Scope = scope or (
            share_vars_from._scope if share_vars_from else global_scope()
        )
        self._compiled = CompiledProgram(main_program or default_main_program())
        self._compiled.with_data_parallel(loss_name, build_strategy, exec_strategy)

    @property
    def device_count(self) -> int:
        """The number of places."""
        return len(self._compiled._places)

    def run(
        self, fetch_list: Any, feed: Any = None, feed_dict: Any = None, return_numpy: bool = True
    ) -> list[Any]:
        """As `Executor.run`. `feed_dict` is an older name for `feed`."""
        feed = feed_dict if feed is None else feed
        return Executor().run(
            self._compiled, feed, fetch_list, scope=self._scope, return_numpy=return_numpy
        )

    def drop_local_exe_scopes(self) -> None:
        """Nothing is left to drop: a run frees its temporaries."""
