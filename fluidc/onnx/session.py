"""Running an ONNX model, behind the interface of onnxruntime."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fluidc._kernels.threads import limit_own_runs
from fluidc.errors import EnforceNotMet
from fluidc.graph_compiler import options as compiling
from fluidc.graph_compiler.layer_names import checked_layers
from fluidc.onnx.feeds import checked_feed, refusal
from fluidc.onnx.importing.model import Array, Metadata, Port
from fluidc.onnx.importing.reading import Source, read_model
from fluidc.onnx.options import (
    CPU_PROVIDER,
    RunOptions,
    SessionOptions,
    check_providers,
    thread_limit,
)
from fluidc.onnx.plans import Plan, Plans
from fluidc.onnx.reports import plan_lines


class InferenceSession:
    """An ONNX model, from a path or from bytes. Any number of threads can run it at once.

    `precision` is that of the factors of its products: "float32", "bfloat16" or "int8". By
    default it follows `FLAGS_precision`. The weights in `precision_exclude`, or whose names start
    with one of those, stay in float32.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        precision: str | None = None,
        precision_exclude: str | Iterable[str] = (),
    ) -> None:
        precision = compiling.flagged_precision if precision is None else precision
        compiling.check_precision(precision, "precision")
        check_providers(providers, provider_options)
        self._options = SessionOptions() if sess_options is None else sess_options
        self._thread_limit = thread_limit(self._options)
        self.model = model = read_model(path_or_bytes)
        weights = [name for graph in model.graph.walk() for name in graph.constants]
        excluded = checked_layers(precision_exclude, weights, "precision_exclude")
        self._plans = Plans(
            model, compiling.Options(precision=precision, precision_exclude=excluded)
        )
        self._positions = {port.name: position for position, port in enumerate(model.graph.outputs)}
        self._latest: Plan | None = None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """New arrays for these outputs, or with None for all of them."""
        if run_options is not None and run_options.terminate:
            raise EnforceNotMet("the run was not started, since its options say to terminate")
        plan, limit = self._latest, self._thread_limit
        if limit:
            limit_own_runs(limit)
        try:
            results = None if plan is None else plan.run_as_before(input_feed)
            if results is None:
                feed = checked_feed(self.model, input_feed)
                self._latest = plan = self._plans.plan_for(feed)
                results = plan.run(feed)
        finally:
            if limit:
                limit_own_runs(0)
        if not output_names:
            return results
        try:
            return [results[self._positions[name]] for name in output_names]
        except (KeyError, TypeError):
            raise refusal(
                f"output_names must be a list of some of {list(self._positions)!s:.200}, "
                f"but is {output_names!r:.200}"
            ) from None

    def explain(self, input_feed: Mapping[str, Any]) -> str:
        """How it runs on such inputs: which loops are compiled, and what is left to Python."""
        feed = checked_feed(self.model, input_feed)
        return "\n".join(plan_lines(self._plans.plan_for(feed), feed, self._plans.options))

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `type` and a `shape`."""
        return copy.deepcopy(self.model.inputs)

    def get_outputs(self) -> list[Port]:
        return copy.deepcopy(self.model.graph.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        """The inputs that have a default."""
        graph = self.model.graph
        return copy.deepcopy([port for port in graph.inputs if port.name in graph.constants])

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self.model.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        check_providers(providers, provider_options)
