"""Weight decay, which optimizers add to gradients after clipping."""

from fluidc.fluid_api.layers.builder import emit
from fluidc.fluid_api.params.param_attr import Regularizer
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["L1Decay", "L1DecayRegularizer", "L2Decay", "L2DecayRegularizer"]


class WeightDecayRegularizer(Regularizer):
    """A pull towards zero. It reaches every row, so it makes a sparse gradient dense."""

    _is_l1 = False

    def __init__(self, regularization_coeff: float = 0.0) -> None:
        self._regularization_coeff = float(regularization_coeff)

    def _added_to(self, gradient: Variable, parameter: Variable) -> Variable:
        inputs = {"X": parameter, "Grad": gradient}
        return emit("weight_decay", inputs, coeff=self._regularization_coeff, l1=self._is_l1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._regularization_coeff})"


class L1DecayRegularizer(WeightDecayRegularizer):
    """`g += regularization_coeff * sign(p)` for a parameter `p`, after any clipping.

    Give it to an optimizer as `regularization`, or to a ParamAttr as `regularizer`, which comes
    first. The fetched loss does not include it, and it makes a sparse gradient dense.

    Args:
        regularization_coeff: The weight of the penalty `sum(abs(p))`.
    """

    _is_l1 = True


class L2DecayRegularizer(WeightDecayRegularizer):
    """`g += regularization_coeff * p` for a parameter `p`, after any clipping.

    Give it to an optimizer as `regularization`, or to a ParamAttr as `regularizer`, which comes
    first. The fetched loss does not include it, and it makes a sparse gradient dense.

    Args:
        regularization_coeff: The weight of the penalty `sum(p ** 2) / 2`. It is the `weight_decay`
            of PyTorch's `SGD` and `Adam`.
    """


def regularized(parameter: Variable, gradient: Variable, default: object) -> Variable:
    """`gradient` with the pull of the parameter's own regularizer, or else of `default`."""
    regularizer = getattr(parameter, "regularizer", None) or default
    if regularizer is None:
        return gradient
    if not isinstance(regularizer, WeightDecayRegularizer):
        raise TypeError(f"a regularizer must be an L1Decay or L2Decay, not {regularizer!r}")
    return regularizer._added_to(gradient, parameter)


L1Decay = L1DecayRegularizer
L2Decay = L2DecayRegularizer
