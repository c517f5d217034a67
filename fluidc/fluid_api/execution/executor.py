"""The executor: feeds in, fetches out."""

import abc
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fluidc._kernels.feeds import Request, are_plain_arrays
from fluidc.fluid_api.execution import explain, flags
from fluidc.fluid_api.execution.attached import LOADERS
from fluidc.fluid_api.execution.dataset_runs import (
    FeedSource,
    FetchHandler,
    Reports,
    for_inference,
    run_pass,
)
from fluidc.fluid_api.execution.freezing import as_frozen_now
from fluidc.fluid_api.execution.loaded_models import note_initial_values, note_use, scope_for
from fluidc.fluid_api.execution.places import CPUPlace, check_place
from fluidc.fluid_api.execution.plan import Plan, plan_of
from fluidc.fluid_api.execution.pruning import pruned
from fluidc.fluid_api.execution.scalars import with_number_rows
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.execution.tensor import LoDTensor, LoDTensorArray
from fluidc.fluid_api.programs.attachments import ProgramCache, ProgramSlot
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.program import Operator, Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.values import Lod, TensorArray

PLANS: ProgramCache[Plan] = ProgramCache(capacity=64)
_LATEST: ProgramSlot[Request] = ProgramSlot()
_VARIABLES, _NAME = frozenset([Variable]), operator.attrgetter("name")


class WrappedProgram(abc.ABC):
    """A program together with its own way to run, which `Executor.run` accepts in its place."""

    @abc.abstractmethod
    def unwrapped(self) -> Program: ...

    @abc.abstractmethod
    def run_with(
        self,
        executor: "Executor",
        feed: Any,
        fetch_list: Any,
        scope: Scope,
        return_numpy: bool,
        return_merged: bool,
        use_prune: bool,
    ) -> list[Any]: ...


class Executor:
    """Runs programs on the CPU. It has no state of its own, so threads can share one.

    Args:
        place: `fluid.CPUPlace()`, which is also the default.

    Example:
        >>> doubled = 2 * fluid.data("x", [-1])
        >>> fluid.Executor().run(feed={"x": np.float32([1, 2])}, fetch_list=[doubled])
        [array([2., 4.], dtype=float32)]
    """

    def __init__(self, place: CPUPlace | None = None) -> None:
        check_place(place)
        self.place = place or CPUPlace()

    def close(self) -> None:
        """Nothing is held open; this is here for programs that call it."""

    def run(
        self,
        program: Program | WrappedProgram | None = None,
        feed: Any = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Run a program once. If it has an optimizer, that is a step of training.

        The first run with given feeds and fetches compiles the program; later ones reuse that.

        Args:
            program: A `Program` or a `CompiledProgram`. By default the default main program.
            feed: A dict from the inputs' names to arrays or LoDTensors.
            fetch_list: The variables, or names, to return. If it also holds results of `minimize`,
                only those optimizers and what the fetches need run, whatever `use_prune` says.
            scope: Where the parameters are. By default `global_scope()`.
            return_numpy: False gives LoDTensors, which a result that has a LoD needs.
            return_merged: For a data-parallel `CompiledProgram`, whether the places' values are
                joined along the first axis.
            use_prune: Run only the optimizers and what the fetches need.
            feed_var_name, fetch_var_name, use_program_cache: Hints without effect.

        Returns:
            A list with a value for each fetch. No later run changes them.
        """
        if program is None:
            program = default_main_program()
        if not isinstance(program, Program):
            if not isinstance(program, WrappedProgram):
                raise TypeError(f"program must be a Program, but is a {type(program).__name__}")
            scope = scope_for(program.unwrapped(), scope)
            note_use(program.unwrapped(), scope)
            return program.run_with(
                self, feed, fetch_list, scope, return_numpy, return_merged, use_prune
            )
        scope = scope_for(program, scope)
        note_use(program, scope)
        if type(feed) is not dict:
            feed = single_feed(feed)
        for reader in LOADERS.get(program):
            feed = {**reader.next_feed(feed), **feed}
        request = _LATEST.get(program)
        if (
            request is None
            or use_prune
            or not request.is_repeated_by(feed, fetch_list, flags.options)
        ):
            plan = _plan_to_repeat(program, tuple(feed), fetch_list, use_prune)
        else:
            plan = request.plan
        values, lods = plan.run(feed, scope, program.random_seed)
        if program.is_startup:
            note_initial_values(program, scope)
        if return_numpy and not flags.number_arrays and are_plain_arrays(values, lods):
            return values
        return list(map(as_numpy if return_numpy else as_tensor, values, lods, plan.fetches))

    def train_from_dataset(
        self,
        program: Program | WrappedProgram | None = None,
        dataset: FeedSource | None = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,
        fetch_list: Sequence[Variable | str] | None = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
        fetch_handler: FetchHandler | None = None,
    ) -> None:
        """Run `program` on each batch of `dataset`, in order.

        After every `print_period` batches, `fetch_list` is printed under the labels in
        `fetch_info`. `thread` overrides how many files the dataset reads at a time. `debug` prints
        how long the pass ran, and how long it waited for data.
        """

        def run(part: Program, feed: Any, names: list[str]) -> list[Any]:
            return self.run(part, feed, names, scope=scope, return_numpy=False)

        reports = Reports(fetch_list, fetch_info, print_period, fetch_handler)
        run_pass(run, plain_program(program), dataset, thread, reports, debug)

    def infer_from_dataset(
        self,
        program: Program | WrappedProgram | None = None,
        dataset: FeedSource | None = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,
        fetch_list: Sequence[Variable | str] | None = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
        fetch_handler: FetchHandler | None = None,
    ) -> None:
        """As `train_from_dataset` with `program.clone(for_test=True)`: no weight changes."""
        reporting = debug, fetch_list, fetch_info, print_period, fetch_handler
        program = for_inference(plain_program(program))
        self.train_from_dataset(program, dataset, scope, thread, *reporting)

    def explain(
        self,
        program: Program | WrappedProgram | None = None,
        feed: Any = None,
        fetch_list: Any = None,
    ) -> str:
        """Describe how `run` would compute this: what was fused, what was not, and why.

        Nothing runs: loops are judged by the shapes in `feed`. Without it, every input counts as
        fed, with its declared shape; without `fetch_list`, every result that no operator reads
        counts as fetched.
        """
        program = plain_program(program)
        feeds = explain.default_feeds(program) if feed is None else tuple(single_feed(feed))
        fetches = explain.default_fetches(program) if fetch_list is None else fetch_list
        program = part_to_run(program, feeds, fetches, False)
        plan = plan_of(program, feeds, split_fetches(fetches)[0], flags.options)
        return explain.explain(plan, single_feed(feed))


def plain_program(program: Program | WrappedProgram | None) -> Program:
    """`program`, the one inside a CompiledProgram, or the default for None."""
    if program is None:
        return default_main_program()
    if isinstance(program, WrappedProgram):
        return program.unwrapped()
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, but got a {type(program).__name__}")
    return program


def single_feed(feed: Any) -> Mapping[str, Any]:
    """A feed as a mapping. Loaders give a list with one feed for each place."""
    if isinstance(feed, list | tuple):
        if len(feed) != 1:
            raise ValueError(
                f"feed has {len(feed)} parts, but a Program runs on one place; "
                "use CompiledProgram(program).with_data_parallel()"
            )
        feed = feed[0]
    if feed is not None and not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict of names to values, but is a {type(feed).__name__}")
    return feed or {}


def split_fetches(fetch_list: Any) -> tuple[tuple[str, ...], tuple[Operator, ...]]:
    """The names to fetch, and the optimizer operators that `fetch_list` also holds."""
    if type(fetch_list) is list and _VARIABLES.issuperset(map(type, fetch_list)):
        return tuple(map(_NAME, fetch_list)), ()
    names: list[str] = []
    updates: list[Operator] = []
    for item in fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]:
        if isinstance(item, Variable):
            names.append(item.name)
        elif isinstance(item, str):
            names.append(item)
        elif isinstance(item, Operator):
            updates.append(item)
        elif isinstance(item, list | tuple):
            # What `minimize` returns is (operators, parameter-gradient pairs).
            is_minimize = len(item) == 2 and isinstance(item[0], list) and isinstance(item, tuple)
            inner_names, inner_updates = split_fetches(item[0] if is_minimize else item)
            names += inner_names
            updates += inner_updates
        elif fetch_list is not None:
            raise TypeError(f"fetch_list takes variables and names, not a {type(item).__name__}")
    return tuple(names), tuple(updates)


def plan_for(program: Program, feeds: Sequence[str], fetch_list: Any, prune: bool) -> Plan:
    fetches, updates = split_fetches(fetch_list)
    key = feeds, fetches, updates, prune, flags.options
    plan = PLANS.get(program, key)
    if plan is not None:
        return plan
    if strays := [name for name in feeds if not isinstance(name, str)]:
        raise TypeError(f"the keys of feed must be names, but one is {strays[0]!r}")

    def build() -> Plan:
        return plan_of(part_to_run(program, feeds, fetch_list, prune), feeds, fetches, key[-1])

    return PLANS.add(program, key, build)


def _plan_to_repeat(program: Program, feeds: Sequence[str], fetch_list: Any, prune: bool) -> Plan:
    """Most runs are like the last one, and then find their plan at less cost."""
    fetches, updates = split_fetches(fetch_list)
    if prune or updates:
        return plan_for(program, feeds, fetch_list, prune)

    def build() -> Request:
        options = flags.options
        return Request(
            feeds, fetches, options, Variable, plan_for(program, feeds, fetch_list, prune)
        )

    return _LATEST.fill(program, build).plan


def part_to_run(program: Program, feeds: Sequence[str], fetch_list: Any, prune: bool) -> Program:
    """As in Fluid, fetching an optimizer prunes the program even without `use_prune`."""
    fetches, updates = split_fetches(fetch_list)
    program = as_frozen_now(program)
    return pruned(program, feeds, fetches, updates) if prune or updates else program


def as_tensor(value: Any, lod: Lod, name: str) -> Any:
    if type(value) is TensorArray:
        return LoDTensorArray(LoDTensor.wrapping(*item) for item in value.items())
    return LoDTensor.wrapping(value, lod)


def as_numpy(value: Any, lod: Lod, name: str) -> Any:
    if isinstance(value, TensorArray):
        return [as_numpy(*item, name) for item in value.items()]
    if lod:
        raise RuntimeError(
            f"fetch '{name}' holds sequences (LoD), which a NumPy array cannot describe. Pass "
            "return_numpy=False, then use numpy.array(t) and t.recursive_sequence_lengths()"
        )
    return with_number_rows(value) if flags.number_arrays else value
