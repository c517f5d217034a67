"""The few places where Paddle does not do what a program says, and the program may count on that.

A process under the `paddle` alias gets Paddle's result there, and so does a model that Paddle
saved. All others get the right one. The table in docs/from-paddle.md has a row for each quirk.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Quirks(NamedTuple):
    """Which of Paddle's results are wanted. Read them from `quirks.active`, at each use."""

    # A cell, or a decoder's function, makes new unnamed parameters whenever it is used.
    reuse_makes_new_weights: bool = False
    # `InMemoryDataset` leaves the zeros out of a sparse slot.
    dataset_drops_zeros: bool = False
    # The processes of `multiprocess_reader` all start from their parent's `numpy.random` state.
    readers_inherit_random_state: bool = False
    # Arguments such as the `beta` of `swish` do nothing. A model file has the `beta` that counts.
    ignores_arguments: bool = False
    # `dynamic_lstmp` applies `paddles_projection`.
    lstmp_projects_with_cell_activation: bool = False
    # A result has its left operand's dtype, and `[B, 1]` broadcasts against `[B]`.
    combines_by_fluids_rules: bool = False
    # Settings after `minimize` do nothing, and gradients stop where Fluid's layers stop them.
    trains_by_fluids_rules: bool = False
    # The memory of a `DynamicRNN` goes to the longest sequence first, unless it is told otherwise.
    memory_is_not_reordered: bool = False
    # `switch_case` builds its branches, and so numbers their parameters, from the last one on.
    builds_branches_backwards: bool = False
    # The main thread's guards also hold for threads without one that were running before.
    guards_reach_older_threads: bool = False
    # A loaded model and the programs that were built beside it share the weights of the same name,
    # and so do the models in one folder.
    weights_go_by_name: bool = False
    # A load sets the variables that it finds, and a model is saved without inputs that it needs.
    files_may_be_incomplete: bool = False


PADDLES = Quirks(*[True] * len(Quirks._fields))
active = Quirks()

# In a model file, it marks an activation that Paddle would replace, so that Paddle refuses it.
_OURS_ONLY = "fluidc:"


def follow_paddle() -> None:
    """Give Paddle's results in this process from here on."""
    global active
    active = PADDLES


def paddles_projection(attrs: Mapping[str, Any]) -> str:
    """What Paddle's `lstmp` applies to its projection: `proj_activation` only switches it off."""
    if attrs.get("proj_activation") == "identity":
        return "identity"
    return attrs.get("cell_activation", "tanh")


def attributes_to_save(op_type: str, attrs: dict[str, Any]) -> dict[str, Any]:
    """An operator's attributes for a model file, which Paddle must run rightly or not at all."""
    if op_type != "lstmp":
        return attrs
    projection = attrs.get("proj_activation", "tanh")
    if projection == paddles_projection(attrs):
        return attrs
    return {**attrs, "proj_activation": _OURS_ONLY + projection}


def loaded_attributes(op_type: str, attrs: dict[str, Any], is_paddles: bool) -> dict[str, Any]:
    """The attributes with which an operator of a model file computes what it did for its writer."""
    if op_type != "lstmp":
        return attrs
    if is_paddles:
        return {**attrs, "proj_activation": paddles_projection(attrs)}
    projection = attrs.get("proj_activation", "tanh")
    return {**attrs, "proj_activation": projection.removeprefix(_OURS_ONLY)}
