"""What Dynamo must be told, so that layers and scans reach the backend. Others see no change."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch._higher_order_ops.associative_scan import associative_scan
from torch.utils import _pytree as pytree

from fluidc.torch import modules


def install(backend: Callable[..., Any]) -> None:
    def context_of(wrapper: Any) -> Any:
        is_ours = getattr(wrapper, "compiler_fn", None) is backend
        return _taking_layers if is_ours else contextlib.nullcontext

    # Dynamo runs a model in the context that its backend names. `torch.compile` hides the backend
    # in a wrapper, which this lets it see through.
    vars(backend)["backend_ctx_ctor"] = _taking_layers
    WrapBackendDebug.backend_ctx_ctor = forwarding = functools.cached_property(context_of)
    forwarding.__set_name__(WrapBackendDebug, "backend_ctx_ctor")
    torch.compiler.allow_in_graph(modules.layers_in_graph)
    if inspect.signature(associative_scan).parameters.keys() == _SCAN_PARAMETERS:
        torch.compiler.substitute_in_graph(associative_scan, skip_signature_check=True)(_scanned)


@contextlib.contextmanager
def _taking_layers() -> Iterator[None]:
    """Without `allow_rnn`, Dynamo gives up at a recurrent layer."""
    token = modules.is_for_backend.set(True)
    try:
        with torch._dynamo.config.patch(allow_rnn=True):
            yield
    finally:
        modules.is_for_backend.reset(token)


_SCAN_PARAMETERS = {"combine_fn", "xs", "dim", "reverse", "combine_mode"}
# A copy, for which Dynamo has no substitute.
_as_a_tree = types.FunctionType(associative_scan.__code__, associative_scan.__globals__)


def _scanned(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """`associative_scan` as a loop, which on a CPU is less work than PyTorch's tree.

    Libraries switch to that function when they notice Dynamo, as transformers' Mamba does.
    """
    if not modules.traces_for_backend():
        return _as_a_tree(combine_fn, xs, dim, reverse, combine_mode)
    leaves, tree = pytree.tree_flatten(xs)
    if not leaves or len({leaf.shape[dim] for leaf in leaves}) > 1 or not leaves[0].shape[dim]:
        return _as_a_tree(combine_fn, xs, dim, reverse, combine_mode)
    dim %= leaves[0].dim()
    steps = list(zip(*[leaf.unbind(dim) for leaf in leaves], strict=True))
    first, *others = steps[::-1] if reverse else steps
    # Dynamo would trace pytree's functions anew in each step.
    is_flat = type(xs) is tuple and all(isinstance(x, torch.Tensor) for x in xs)
    totals = [first]
    for step in others:
        if is_flat:
            totals.append(tuple(combine_fn(totals[-1], step)))
        else:
            pair = (pytree.tree_unflatten(each, tree) for each in (totals[-1], step))
            totals.append(tuple(pytree.tree_leaves(combine_fn(*pair))))
    columns = zip(*(totals[::-1] if reverse else totals), strict=True)
    return pytree.tree_unflatten([torch.stack(column, dim) for column in columns], tree)
