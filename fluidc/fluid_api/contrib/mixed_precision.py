"""Fluid's way to ask for mixed precision. Here that is bfloat16, which needs no loss scaling."""

from collections.abc import Iterable
from typing import Any

from fluidc.fluid_api import layers
from fluidc.fluid_api.execution.precision import set_precision
from fluidc.fluid_api.optimizers.clip import Pairs
from fluidc.fluid_api.optimizers.minimizer import Names
from fluidc.fluid_api.optimizers.wrappers import WrappedOptimizer
from fluidc.fluid_api.programs.program import Program, Role, name_of
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["AutoMixedPrecisionLists", "decorate"]


class AutoMixedPrecisionLists:
    """What `decorate` leaves in float32.

    Args:
        custom_white_list: Types of operators. A hint without effect, since every product is in
            bfloat16 unless it is left out, and nothing else ever is.
        custom_black_list: The types of the operators that stay in float32, such as `"matmul"`.
        custom_black_varnames: An operator that reads or writes one of these stays in float32.
    """

    def __init__(
        self,
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        custom_black_varnames: Iterable[str] | None = None,
    ) -> None:
        self.white_list = _names(custom_white_list)
        self.black_list = _names(custom_black_list)
        self.black_varnames = _names(custom_black_varnames)
        if both := sorted(self.white_list & self.black_list):
            raise ValueError(f"{both} cannot be on both the white list and the black list")

    def _results_left_out(self, program: Program) -> list[str]:
        names = []
        for op in (op for block in program.blocks for op in block.ops if op.role is Role.FORWARD):
            touched = {*op.input_arg_names, *op.output_arg_names}
            if op.type in self.black_list or touched & self.black_varnames:
                names += op.output_arg_names
        return names


def _names(given: Any) -> set[str]:
    return {given} if isinstance(given, str) else set(map(name_of, given or ()))


class OptimizerWithMixedPrecision(WrappedOptimizer):
    """What `decorate` returns."""

    def __init__(self, optimizer: Any, lists: AutoMixedPrecisionLists) -> None:
        super().__init__(optimizer)
        self._lists = lists
        self._loss: Variable | None = None
        self._scaling: Variable | None = None

    def get_loss_scaling(self) -> Variable:
        """A variable that is always 1."""
        if self._scaling is None:
            self._scaling = layers.fill_constant([1], "float32", 1.0)
        return self._scaling

    def get_scaled_loss(self) -> Variable | None:
        """The loss itself, once `minimize` or `backward` has been given it."""
        return self._loss

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
        callbacks: Any = None,
    ) -> Pairs:
        """The wrapped optimizer's `backward`. The loss's program then multiplies in bfloat16."""
        pairs = self._optimizer.backward(
            loss, startup_program, parameter_list, no_grad_set, callbacks
        )
        program, self._loss = loss.block.program, loss
        set_precision(program, "bfloat16", self._lists._results_left_out(program))
        return pairs


def decorate(
    optimizer: Any,
    amp_lists: AutoMixedPrecisionLists | None = None,
    init_loss_scaling: float = 2**15,
    incr_every_n_steps: int = 1000,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
    use_dynamic_loss_scaling: bool = True,
) -> OptimizerWithMixedPrecision:
    """An optimizer whose `minimize` also makes the program multiply in bfloat16.

    Args:
        optimizer: The optimizer that does the work.
        amp_lists: An `AutoMixedPrecisionLists`, with what stays in float32.
        init_loss_scaling, incr_every_n_steps, decr_every_n_nan_or_inf, incr_ratio, decr_ratio,
            use_dynamic_loss_scaling: Hints without effect. bfloat16 has the range of float32, so
            the loss is not scaled and no step is skipped.

    Returns:
        An optimizer, which also has `get_loss_scaling()` and `get_scaled_loss()`.
    """
    lists = AutoMixedPrecisionLists() if amp_lists is None else amp_lists
    if not isinstance(lists, AutoMixedPrecisionLists):
        raise TypeError(f"amp_lists must be an AutoMixedPrecisionLists, but is {amp_lists!r}")
    return OptimizerWithMixedPrecision(optimizer, lists)
