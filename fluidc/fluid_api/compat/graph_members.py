"""The members of Program, Block, Operator and Variable that Fluid hides and its users call."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from fluidc.fluid_api.compat.descriptions import OperatorDescription, VariableDescription
from fluidc.fluid_api.compat.members import computed, members_of
from fluidc.fluid_api.execution.attached import LOADERS
from fluidc.fluid_api.programs.dependencies import needed_operators, reads_and_writes, with_nested
from fluidc.fluid_api.programs.program import Block, Operator, Program, Role, as_list, name_of
from fluidc.fluid_api.programs.variable import Parameter, Variable


def _pruned(program: Program, feeds: Sequence[str], targets: Sequence[Any]) -> Program:
    block = program.global_block()
    positions = {op: position for position, op in enumerate(block.ops)}
    names = [name_of(target) for target in targets if not isinstance(target, Operator)]
    for target in targets:
        if not isinstance(target, Operator):
            block.var(name_of(target))
        elif target not in positions:
            raise ValueError(f"the target {target.type} is not in the program's global block")

    twin = program.clone()
    root = twin.global_block()
    wanted = {root.ops[positions[target]] for target in targets if isinstance(target, Operator)}
    # Reading a parameter does not call for its update.
    root.ops = [op for op in root.ops if op in wanted or not _trains(op, bool(wanted))]
    root.ops = needed_operators(root, names, feeds, wanted.__contains__)
    used = {name for op in root.ops for listed in reads_and_writes(op) for name in listed}
    used.update(names)
    root.vars = {name: variable for name, variable in root.vars.items() if name in used}
    if used.isdisjoint(variable.name for variable in block.vars.values() if variable.is_data):
        LOADERS.set(twin, ())
    return twin


def _trains(op: Operator, keeps_preparations: bool) -> bool:
    """Clipping and regularizing prepare an update, and stay if a wanted one needs them."""
    if keeps_preparations:
        return any(part.is_update for part in with_nested(op))
    return op.role is Role.OPTIMIZE


@members_of(Program)
class ProgramMembers:
    def _backward_role_guard(self: Any) -> AbstractContextManager[None]:
        """Operators built inside count as part of the backward pass."""
        return self.in_role(Role.BACKWARD)

    def _optimized_guard(self: Any, param_and_grads: Sequence[Any]) -> AbstractContextManager[None]:
        """Operators built inside count as the optimizer's, and a test clone leaves them out."""
        return self.in_role(Role.OPTIMIZE)

    def _lr_schedule_guard(self: Any, is_with_opt: bool = False) -> AbstractContextManager[None]:
        """Operators built inside count as a schedule's, or `is_with_opt` as the optimizer's."""
        return self.in_role(Role.OPTIMIZE if is_with_opt else Role.SCHEDULE)

    def _prune(self: Any, targets: Any) -> Program:
        """A copy with only what these variables, names or operators need."""
        return _pruned(self, (), as_list(targets))

    def _prune_with_input(self: Any, feeded_var_names: Any, targets: Any) -> Program:
        """As `_prune`, but nothing has to compute the variables that will be fed."""
        return _pruned(self, list(map(name_of, as_list(feeded_var_names))), as_list(targets))

    def _inference_optimize(self: Any, prune_read_op: bool = True) -> Program:
        """A copy in inference mode, which with `prune_read_op` no loader feeds."""
        twin = self.clone()
        if prune_read_op:
            LOADERS.set(twin, ())
        for op in (op for block in twin.blocks for op in block.ops if op.has_attr("is_test")):
            op.attrs["is_test"] = True
        return twin

    def _create_block(self: Any, parent_idx: int | None = None) -> Block:
        """Build in a new block, until `_rollback`."""
        block = self.append_block(self.current_block_idx if parent_idx is None else parent_idx)
        self.current_block_idx = block.idx
        return block

    def _rollback(self: Any) -> None:
        self.current_block_idx = max(self.current_block().parent_idx, 0)

    def _sync_with_cpp(self: Any) -> None:
        """Make the next run see what was edited by hand."""
        self.mark_changed()

    flush = _sync_with_cpp

    def global_seed(self: Any, seed: int = 0) -> None:
        """Set `random_seed`, here and in every Program that is made from now on."""
        self.random_seed = seed
        Program.first_seed = self.random_seed


@members_of(Block)
class BlockMembers:
    _find_var_recursive = Block.find_visible
    _var_recursive = Block.visible_var
    _insert_op = Block.insert_op

    def iter_parameters(self: Any) -> Iterator[Parameter]:
        return iter(self.all_parameters())

    def _prepend_op(self: Any, *arguments: Any, **named: Any) -> Operator:
        return self.insert_op(0, *arguments, **named)

    def _remove_op(self: Any, index: int) -> None:
        del self.ops[index]
        self.program.mark_changed()

    def _slice_ops(self: Any, start: int, end: int) -> list[Operator]:
        return self.ops[start:end]

    def _remove_var(self: Any, name: str) -> None:
        del self.vars[self.var(name).name]
        self.program.mark_changed()

    def _rename_var(self: Any, name: str, new_name: str) -> Variable:
        """Rename a variable, also in each operator that uses it."""
        variable = self.var(name)
        if new_name != name and self.has_var(new_name):
            raise ValueError(f"block {self.idx} already has a variable '{new_name}'")
        for block in self.program.blocks:
            if block.find_visible(name) is variable:
                for op in block.ops:
                    _rename_in(op.inputs, name, new_name)
                    _rename_in(op.outputs, name, new_name)
                    if "sub_block" in op.attrs or op.requests_gradients:
                        _rename_in(op.attrs, name, new_name)
        variable.name = new_name
        self.vars[new_name] = self.vars.pop(name)
        self.program.mark_changed()
        return variable

    def _clone_variable(self: Any, var: Variable, force_persistable: bool = True) -> Variable:
        """Declare here a variable like `var`, which belongs to another program."""
        kept = ("shape", "dtype", "type", "lod_level", "is_data", "need_check_feed")
        declaration = {key: getattr(var, key) for key in kept}
        persistable = force_persistable or var.persistable
        return self.create_var(var.name, persistable=persistable, **declaration)

    def _sync_with_cpp(self: Any) -> None:
        self.program.mark_changed()


def _rename_in(lists: dict[str, Any], old: str, new: str) -> None:
    for key, names in lists.items():
        if isinstance(names, list):
            lists[key] = [new if isinstance(name, str) and name == old else name for name in names]


@members_of(Operator)
class OperatorMembers:
    desc = computed(OperatorDescription)

    @computed
    def idx(self: Any) -> int:
        """The operator's position in its block."""
        return self.block.ops.index(self)

    def to_string(self, throw_on_error: bool = False) -> str:
        return repr(self)

    def _set_attr(self: Any, name: str, value: Any) -> None:
        self.attrs[name] = value.idx if isinstance(value, Block) else value
        self.block.program.mark_changed()

    _update_desc_attr = _set_attr

    def _remove_attr(self: Any, name: str) -> None:
        self.attrs.pop(name, None)
        self.block.program.mark_changed()

    def _rename_input(self: Any, old_name: str, new_name: str) -> None:
        _rename_in(self.inputs, old_name, new_name)
        self.block.program.mark_changed()

    def _rename_output(self: Any, old_name: str, new_name: str) -> None:
        _rename_in(self.outputs, old_name, new_name)
        self.block.program.mark_changed()

    def _block_attr_id(self: Any, name: str) -> int:
        return self.attr(name)

    def _block_attr(self: Any, name: str) -> Block:
        return self.block.program.block(self.attr(name))

    def _is_optimize_op(self: Any) -> bool:
        return self.role is Role.OPTIMIZE


@members_of(Variable)
class VariableMembers:
    desc = computed(VariableDescription)
    op = computed(Variable.last_writer)

    def _set_error_clip(self: Any, error_clip: Any) -> None:
        """Clip the gradient that passes through this variable."""
        self.error_clip = error_clip
